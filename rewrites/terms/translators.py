"""The table from ATen operators to terms. Each operator's module fills in its own rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from eqsat_fx.internals import OpOverloadPacket
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms.axes import Axes, Axis, Signature, fresh
from eqsat_fx.rewrites.terms.indexed import Indexed, View
from eqsat_fx.rewrites.terms.sizes import Shape
from eqsat_fx.rewrites.terms.term import Term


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
        require(all(size in (1, axis.size) for size, axis in pairs), "sizes are not provably equal")
        return Indexed(self.term, [axis for size, axis in pairs if size != 1])


class Call(NamedTuple):
    """The ATen call being translated: its operator, and the first tensor that it gave."""

    target: Any
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    results: int


Translator = Callable[..., Term | Sequence[Term | None]]
"""Takes the `Call` and its arguments, with defaults filled in, and gives a term for each result."""

TRANSLATORS: dict[Any, Translator] = {}
MOVES_DATA: set[Any] = set()
F = TypeVar("F", bound=Translator)


def translates(*targets: Any, exact: bool = False) -> Callable[[F], F]:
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
