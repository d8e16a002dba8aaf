"""Values that depend on no tensor, and the selection of one result among several."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import torch

from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms.axes import Axis, extent, fresh
from eqsat_fx.rewrites.terms.indexed import Indexed, source
from eqsat_fx.rewrites.terms.sizes import Size, runtime
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
CPU = torch.device("cpu")
Scalar: TypeAlias = bool | float | Size
"""A number among a call's arguments, which may be a symbolic size."""


@dataclass(frozen=True)
class Constant(Operator):
    """One element."""

    fusible: ClassVar[bool] = True
    value: bool | int | float = field(compare=False)
    spelling: str
    """Tells 0.0 from -0.0, and makes NaN equal to itself."""
    dtype: torch.dtype
    device: torch.device

    def facts(self, operands: Sequence[Term]) -> Facts:
        return Facts(1, self.dtype, self.device, frozen=True)

    def run(self) -> torch.Tensor:
        return aten.full.default([], self.value, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Iota(Operator):
    """The integers `start`, `start + step`, and so on."""

    fusible: ClassVar[bool] = True
    length: Size
    start: Size
    step: int
    device: torch.device

    def facts(self, operands: Sequence[Term]) -> Facts:
        static = type(self.length) is type(self.start) is int
        return Facts(self.length, torch.int64, self.device, frozen=static)

    def run(self) -> torch.Tensor:
        start, end = runtime(self.start), runtime(self.start + self.step * self.length)
        return aten.arange.start_step(start, end, self.step, dtype=torch.int64, device=self.device)


@dataclass(frozen=True)
class Symbol(Operator):
    """A symbolic integer, computed from the inputs' sizes so that it keeps no tensor alive."""

    size: Size

    @property
    def sizes(self) -> Sequence[Size]:
        return [self.size]

    def facts(self, operands: Sequence[Term]) -> Facts:
        return Facts(1, None, CPU)

    def run(self) -> int | torch.SymInt:
        return runtime(self.size)


@dataclass(frozen=True)
class Pick(Operator):
    """One result of an operator that has several."""

    index: int
    numel: Size
    dtype: torch.dtype

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.numel, self.dtype)

    def run(self, results: Sequence[torch.Tensor]) -> torch.Tensor:
        return results[self.index]


def constant(value: bool | int | float, dtype: torch.dtype, device: torch.device) -> Indexed:
    if dtype == torch.bool:
        value = bool(value)
    elif dtype.is_floating_point:
        # Rules read the value, so it is the one that the tensor holds: 0.1 is no bfloat16.
        value = torch.tensor(float(value), dtype=torch.float64, device=CPU).to(dtype).item()
    else:
        require(torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max, "the constant overflows")
        value = int(value)
    return Indexed(Term(Constant(value, repr(value), dtype, device)))


def positions(axes: Sequence[Axis], device: torch.device) -> Indexed:
    """The flat index along `axes`."""

    return Indexed(Term(Iota(extent(axes), 0, 1, device)), axes)


def number(x: object) -> bool | int | float | None:
    """The value of an argument that is one known number throughout."""
    if isinstance(x, Indexed):
        op = source(x.term).op
        return op.value if isinstance(op, Constant) else None
    return x if isinstance(x, bool | int | float) else None


def _filled(call: Call, value: Any) -> Term:
    require(number(value) is not None, "the value is symbolic")
    return constant(value, call.dtype, call.device).arranged(fresh(call.shape))


@translates(aten.full.default, aten.full_like.default)
def _full(call: Call, like: object, value: Shaped | Scalar, **_: object) -> Term:
    return _filled(call, value)


@translates(aten.new_full.default)
def _new_full(
    call: Call, like: Shaped, size: Sequence[Size], value: Shaped | Scalar, **_: object
) -> Term:
    return _filled(call, value)


@translates(aten.scalar_tensor.default)
def _scalar(call: Call, value: Shaped | Scalar, **_: object) -> Term:
    return _filled(call, value)


@translates(aten.fill.Scalar)
def _fill(call: Call, x: Shaped, value: Shaped | Scalar) -> Term:
    require(not x.term.requires_grad, "the result has a gradient")
    return _filled(call, value)


@translates(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
def _zeros(call: Call, *_: object, **__: object) -> Term:
    return _filled(call, 0)


@translates(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def _ones(call: Call, *_: object, **__: object) -> Term:
    return _filled(call, 1)


@translates(torch.ops.prims.iota.default)
def _iota(call: Call, length: Size, *, start: Size, step: Size, **_: object) -> Term:
    integral = type(step) is int and not isinstance(start, float)
    require(call.dtype == torch.int64 and integral, "the range is not of 64-bit integers")
    return Term(Iota(length, start, step, call.device))


@translates(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(call: Call, *bounds: Size, **_: object) -> Term:
    start = bounds[0] if len(bounds) > 1 else 0
    return _iota(call, call.shape[0], start=start, step=bounds[2] if len(bounds) > 2 else 1)
