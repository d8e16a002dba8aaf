"""An operator that the optimizer does not look inside, but that a user's pattern names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from eqsat_fx import internals
from eqsat_fx.internals import OpOverload
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms.axes import Axis, among, fresh, unify, union, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled, Opened
from eqsat_fx.rewrites.terms.sizes import Shape
from eqsat_fx.rewrites.terms.term import Facts, Term, Work
from eqsat_fx.rewrites.terms.translators import Shaped


@dataclass(frozen=True)
class Foreign(Labelled):
    """One result of such an operator, which couples all its axes."""

    kind: ClassVar[str] = "other operators"
    runnable: ClassVar[bool] = False
    is_opaque: ClassVar[bool] = True
    library: ClassVar[bool] = True
    target: OpOverload
    arguments: tuple[Any, ...] = field(compare=False)
    """All but the tensors, with lists flattened."""
    spelling: str
    shapes: tuple[Shape, ...]
    """Of the operands, and last of the result."""
    index: int
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.target.name()

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel, self.dtype)

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        read = union(*(x.axes for x in operands))
        require(not without(read, coupled), "it is not known to take a batch")
        return self.built(
            [x.resolved(keeping=coupled) for x in operands], among(coupled, result), coupled
        )

    def split(self, f: Opened) -> None:
        for axes, shape in zip([*(x.axes for x in f.operands), f.result], self.shapes, strict=True):
            unify(among(f.coupled, axes), fresh(shape))

    def work(self, term: Term) -> Work:
        return Work(read=sum(x.nbytes for x in term.operands), written=term.nbytes, calls=1)


def is_named(target: OpOverload) -> bool:
    """True for a pure operator in the pattern that is being declared, or in that of a rule."""
    named = setting.current().foreign
    if named is not None:
        return target in named
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    is_collective = "c10d" in target.namespace
    return not (is_random or is_collective or target.is_view or internals.schema(target).is_mutable)


def foreign(
    target: OpOverload, given: object, results: Sequence[tuple[Shape, torch.dtype]]
) -> list[Term]:
    """`given` holds the call's arguments, with a `Shaped` for each tensor."""
    leaves = internals.pytree.tree_leaves(given, is_leaf=lambda x: isinstance(x, Shaped))
    tensors = [x for x in leaves if isinstance(x, Shaped)]
    require(tensors and all(x.term.dtype for x in tensors), "it reads no tensor")
    others = tuple(x for x in leaves if not isinstance(x, Shaped))
    blanked = internals.pytree.tree_map_only(
        Shaped, lambda x: ..., given, is_leaf=lambda x: isinstance(x, Shaped)
    )
    terms = []
    for index, (shape, dtype) in enumerate(results):
        operands, dims = [x.indexed()[0] for x in tensors], fresh(shape)
        op = Foreign(
            UNSIGNED,
            target,
            others,
            repr(blanked),
            (*(x.shape for x in tensors), shape),
            index,
            dtype,
        )
        terms.append(op.built(operands, dims, [*union(*(x.axes for x in operands)), *dims]).term)
    return terms
