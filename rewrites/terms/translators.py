"""The table from ATen operators to terms. Each operator's module fills in its own rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

import torch

from eqsat_fx.internals import OpOverload, OpOverloadPacket
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms.axes import Axes, Axis, Signature, extent, fresh
from eqsat_fx.rewrites.terms.indexed import Indexed, View
from eqsat_fx.rewrites.terms.sizes import Shape, Size, are_equal, runtime
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term


@dataclass(frozen=True)
class Resized(Operator):
    """The same value, with its length in other symbols that only a guard equates to its own.

    Labels of `a * b` elements meet logits of `c * d` rows so.
    """

    fusible: ClassVar[bool] = True
    length: Size

    def facts(self, operands: Sequence[Term]) -> Facts:
        return operands[0].facts._replace(numel=self.length)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        return x.flatten()[torch.arange(runtime(self.length), device=x.device)]


class Shaped(NamedTuple):
    """A tensor argument of an ATen call."""

    term: Term
    shape: Shape

    def indexed(self) -> tuple[Indexed, list[Axis]]:
        """The value, and a fresh axis for each dimension."""
        dims = fresh(self.shape)
        return Indexed(self.term, dims), dims

    def aligned(self, dims: Axes) -> Indexed:
        """The value on the axes `dims`, to which it broadcasts."""
        pairs = list(zip(self.shape, dims[len(dims) - len(self.shape) :], strict=True))
        axes = [axis for size, axis in pairs if size != 1]
        if all(size in (1, axis.size) for size, axis in pairs):
            return Indexed(self.term, axes)
        guarded = (size == 1 or are_equal(size, axis.size) for size, axis in pairs)
        require(all(guarded), "sizes are not provably equal")
        return Indexed(Term(Resized(extent(axes)), [self.term]), axes)


class Call(NamedTuple):
    """The ATen call being translated: its operator, and the first tensor that it gave."""

    target: OpOverload
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    results: int


Translator = Callable[..., Term | Sequence[Term | None]]
"""Takes the `Call` and its arguments, with defaults filled in, and gives a term for each result."""

TRANSLATORS: dict[OpOverload, Translator] = {}
MOVES_DATA: set[OpOverload] = set()
F = TypeVar("F", bound=Translator)


def translates(*targets: OpOverload, exact: bool = False) -> Callable[[F], F]:
    """Registers a translator. It is `exact` if its terms only move data."""
    for target in targets:
        if isinstance(target, OpOverloadPacket):
            raise TypeError(f"translates needs an overload of {target}: {target.overloads()}")

    def register(translator: F) -> F:
        TRANSLATORS.update(dict.fromkeys(targets, translator))
        MOVES_DATA.update(targets if exact else ())
        return translator

    return register


def viewed(x: Indexed, axes: Axes) -> Term:
    """The view as the program wrote it, even if it changes nothing: rules simplify it."""
    return Term(View(Signature.of([x.axes], axes)), [x.term])


def unchanged(x: Shaped) -> Term:
    return viewed(*x.indexed())
