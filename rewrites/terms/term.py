"""Terms, their facts, and what every operator must say about itself."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Generic, NamedTuple, TypeAlias, cast

import torch
from typing_extensions import TypeVar

from eqsat_fx.rewrites.terms.patterns import Operand, Pattern
from eqsat_fx.rewrites.terms.sizes import Size, hint

DType: TypeAlias = torch.dtype | Any
"""`Any` stands for None, which patterns rule out for most readers in a way that mypy cannot see."""


class Facts(NamedTuple):
    """What is known of a value. A value that is no plain tensor has no dtype."""

    numel: Size
    dtype: DType
    device: torch.device
    requires_grad: bool = False
    frozen: bool = False
    """Computed from frozen weights and constants alone."""
    backward: bool = False
    """Depends on an incoming gradient, so no forward value may use it."""
    depth: int = 0
    """Library kernels on the longest path from the inputs."""


class Matmul(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    rate: float = 1
    """Its speed, as a multiple of that of torch's own matmul."""


@dataclass(frozen=True)
class Work:
    """What one term makes the device do once Inductor has fused what it can."""

    matmuls: tuple[Matmul, ...] = ()
    operations: float = 0
    """Arithmetic outside matmuls, in additions."""
    read: float = 0
    written: float = 0
    """Bytes, as is `read`."""
    loops: float = 0
    """Generated kernels."""
    calls: float = 0
    """Library kernels."""
    scratch: float = 0
    """The part of `written` that goes to copies, which are freed when the kernel returns."""
    waits: float = 0
    """How often the host must learn a number from the device."""

    def __add__(self, other: Work) -> Work:
        return Work(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def flops(self) -> float:
        return self.operations + sum(2 * x.batch * x.m * x.n * x.k for x in self.matmuls)


class Operator:
    """The head of a term: a hashable value that holds everything but the operands."""

    runnable: ClassVar[bool] = True
    """False for a step of recognition, which extraction never picks."""
    is_opaque: ClassVar[bool] = False
    """Nor does any rule offer a form that runs, so only the program's own node can."""
    library: ClassVar[bool] = False
    """Runs as a kernel of its own, which Inductor fuses with nothing."""
    is_own: ClassVar[bool] = False
    """That kernel is ours, so its speed holds no surprise at a shape that the program lacks."""
    fusible: ClassVar[bool] = False
    """Inductor computes it inside the loop of whatever reads it."""
    kind: ClassVar[str] = "copies and lookups"
    """The kind of work that a report counts it as."""
    reduces: ClassVar[bool] = False
    """Gives one element for each row of its operand."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def is_preferred(self) -> bool:
        """A fused kernel in place of unfused work, which wins a near tie."""
        return False

    @property
    def skips_by_data(self) -> bool:
        """A kernel whose time hangs on the values of a mask, or of its operands."""
        return False

    @property
    def shows_strides(self) -> bool:
        """A node with this among its parts may fail, or give other strides, on other strides."""
        return not self.runnable

    @property
    def is_indirect(self) -> bool:
        """Reads its operand at places that another operand gives."""
        return False

    @property
    def sizes(self) -> Sequence[Size]:
        """Those that `run` needs as numbers, besides the lengths of its operands and its result."""
        return ()

    def facts(self, operands: Sequence[Term]) -> Facts:
        raise NotImplementedError

    def run(self, *operands: Any) -> Any:
        """Computes the value in plain PyTorch. The rebuild records this to emit the term.

        Operands and result may have any shape and strides: only the row-major order counts.
        """
        raise NotImplementedError(f"{type(self).__name__} needs run")

    def work(self, term: Term) -> Work:
        """Includes the backward pass if the term requires a gradient."""
        return Work()

    def derived(
        self, operands: Sequence[Term], numel: Size, dtype: torch.dtype | None = None
    ) -> Facts:
        """The facts of a result that inherits all else from its operands."""
        facts = [operand.facts for operand in operands]
        dtype = dtype or facts[0].dtype
        return Facts(
            numel,
            dtype,
            next((f.device for f in facts if f.device.type != "cpu"), facts[0].device),
            dtype.is_floating_point and any(f.requires_grad for f in facts),
            all(f.frozen for f in facts),
            any(f.backward for f in facts),
            max(f.depth for f in facts) + self.library,
        )

    @classmethod
    def of(cls, /, *operands: Operand, **bound: Pattern | type) -> Pattern:
        """The pattern of this operator on the given operands; `...` stands for any value."""
        return Pattern((cls.__name__,)).of(*operands, **bound)

    @classmethod
    def using(cls, /, *operands: Operand, **bound: Pattern | type) -> Pattern:
        """The pattern of this operator with the given operands in any position."""
        return cls.of().using(*operands, **bound)


Kind = TypeVar("Kind", bound=Operator)
Op = TypeVar("Op", bound=Operator, default=Operator, covariant=True)


class Term(Generic[Op]):
    """An e-node, which also serves as a handle on its e-class.

    Rules build terms freely. One gets a number, and joins the e-graph, when a rule returns it.
    """

    __slots__ = (
        "_definition",
        "_facts",
        "_operands",
        "is_batched",
        "marks",
        "number",
        "op",
        "parent",
    )

    def __init__(self, op: Op, operands: Sequence[Term] = ()) -> None:
        self.op: Final = op
        self._operands = tuple(operands)
        self._facts = op.facts(self._operands)
        self._definition: Term = self
        self.number = -1
        self.parent: Term = self
        self.is_batched = False
        """Descends from a batching step. Batching it again would never end."""
        self.marks: tuple[str, ...] = ()
        """Left by a rule or an analysis for later rules. They never decide what is equal."""

    @property
    def eclass(self) -> Term:
        """The oldest term known to equal this one."""
        term: Term = self
        while term.parent is not term:
            term.parent = term.parent.parent
            term = term.parent
        return term

    @property
    def operands(self) -> list[Term]:
        return [operand.eclass for operand in self._operands]

    @property
    def definition(self) -> Term:
        """The member of the e-class that facts are read from: the program's own, normalised."""
        return self.eclass._definition

    @definition.setter
    def definition(self, term: Term) -> None:
        self.eclass._definition = term

    @property
    def facts(self) -> Facts:
        return self.eclass._facts

    @property
    def numel(self) -> Size:
        return self._facts.numel

    @property
    def dtype(self) -> DType:
        return self._facts.dtype

    @property
    def device(self) -> torch.device:
        return self._facts.device

    @property
    def requires_grad(self) -> bool:
        return self.facts.requires_grad

    @property
    def nbytes(self) -> int:
        return hint(self.numel) * self.dtype.itemsize if self.dtype else 0

    def having(self, kind: type[Kind]) -> Term[Kind]:
        """This term, whose operator the caller knows to be of that kind."""
        assert isinstance(self.op, kind), f"{self} is no {kind.__name__}"
        return cast("Term[Kind]", self)

    def equals(self, other: Term) -> bool:
        return self.eclass is other.eclass

    def adopt(self, operands: Sequence[Term]) -> None:
        """Swaps the operands for equal ones."""
        self._operands = tuple(operands)

    def __repr__(self) -> str:
        return f"{self.op.name}#{self.number}({', '.join(str(x.number) for x in self.operands)})"
