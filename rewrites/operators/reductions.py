"""Operators that couple the elements of a row: reductions, and normalisations such as softmax."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.constants import Scalar
from eqsat_fx.rewrites.operators.pointwise import add, cast, mul, tiled_steps
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axes, Axis, among, extent, union, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled, source
from eqsat_fx.rewrites.terms.sizes import Size, counts_in, hint, shape_of
from eqsat_fx.rewrites.terms.term import Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
Dims: TypeAlias = int | Sequence[int] | None
"""The `dim` of an ATen reduction. None, or an empty list, stands for all."""


def _logsumexp(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """torch's asks whether `x` is empty, which a count of live rows cannot tell in advance."""
    if not counts_in(shape_of(x)):
        return x.logsumexp(dims)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    peak = wide.detach().amax(dims, True).nan_to_num(0, 0, 0)
    return ((wide - peak).exp().sum(dims).log() + peak.squeeze(dims)).to(x.dtype)


_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": lambda x, dims: x.sum(dims),
    "mean": lambda x, dims: x.mean(dims),
    "amax": lambda x, dims: x.amax(dims),
    "max": lambda x, dims: (
        x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims)).max(-1).values
    ),
    "amin": lambda x, dims: x.amin(dims),
    "any": lambda x, dims: aten.any.dims(x, dims),
    "logsumexp": _logsumexp,
    "var": lambda x, dims, correction: aten.var.correction(x, dims, correction=correction),
    "norm": lambda x, dims, order: torch.linalg.vector_norm(x, order, dims),
}
_ROWWISE: dict[str, Callable[..., torch.Tensor]] = {
    "softmax": lambda x, dim, shifts=False: (x - x.amax(dim, True) if shifts else x).softmax(dim),
    "safe_softmax": lambda x, dim: aten._safe_softmax(x, dim),
    "log_softmax": lambda x, dim: x.log_softmax(dim),
    "cumsum": lambda x, dim: x.cumsum(dim),
    "normalise": lambda x, dim, eps: torch.layer_norm(
        x.movedim(dim, -1), [x.size(dim)], eps=eps
    ).movedim(-1, dim),
}


@dataclass(frozen=True)
class _Coupling(Labelled):
    kind: ClassVar[str] = "norms and reductions"
    function: str
    parameters: tuple[Scalar | None, ...] = ()

    @property
    def name(self) -> str:
        return self.function


@dataclass(frozen=True)
class Reduce(_Coupling):
    reduces: ClassVar[bool] = True

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        x = operands[0].broadcast(coupled).resolved(keeping=coupled)
        # The gradient of `max` goes to the first of several ties, so its order matters.
        over = coupled if self.function == "max" else among(x.axes, coupled)
        return self.built([x], without(x.axes, coupled), over)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        (axes,), _, coupled = self.fitted([x])
        x = layout.reshaped(x, [axis.size for axis in axes] + [1] * (not coupled))
        dims = [axes.index(axis) for axis in coupled] or [-1]
        return _REDUCTIONS[self.function](x, dims, *self.parameters)

    def work(self, term: Term) -> Work:
        x = source(term.operands[0])
        steps = {"var": 4, "logsumexp": 26}.get(self.function, 1)
        steps += tiled_steps(x) if self.function == "amax" else 0
        read = 0 if x.op.fusible else x.nbytes
        work = Work(operations=hint(x.numel) * steps, read=read, written=term.nbytes, loops=1)
        return work + work if term.requires_grad else work


@dataclass(frozen=True)
class Rowwise(_Coupling):
    """Maps each row to a row. `safe_softmax` gives 0, not NaN, for a row of -inf."""

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        x = operands[0].broadcast(coupled).resolved(keeping=coupled)
        return self.built(
            [x], x.axes, coupled if self.function == "cumsum" else among(x.axes, coupled)
        )

    def run(self, x: torch.Tensor) -> torch.Tensor:
        (axes,), _, coupled = self.fitted([x])
        dim = min((axes.index(axis) for axis in coupled), default=len(axes))
        groups = [[axis] for axis in without(axes, coupled)]
        groups.insert(dim, coupled)
        rows = _ROWWISE[self.function](layout.grouped(x, axes, groups), dim, *self.parameters)
        order = [axis for group in groups for axis in group]
        return rows if order == axes else layout.grouped(rows, order, [[axis] for axis in axes])

    def work(self, term: Term) -> Work:
        size, steps = term.nbytes, 29 if "softmax" in self.function else 6
        steps += tiled_steps(term.operands[0]) if self.function == "softmax" else 0
        work = Work(operations=hint(term.numel) * steps, read=2 * size, written=size, loops=3)
        return work + work if term.requires_grad else work


@dataclass(frozen=True)
class SoftmaxGradient(Labelled):
    """The gradient of a softmax's input, from that of its result and the result itself."""

    kind: ClassVar[str] = "norms and reductions"

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        return softmax_gradient(operands[0], operands[1], coupled)

    def run(self, gradient: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        axes, result, coupled = self.fitted([gradient, weights])
        dims = [[axis] for axis in result]
        g, p = (
            layout.grouped(x, on, dims) for x, on in zip((gradient, weights), axes, strict=True)
        )
        spread = g * p
        return spread - p * spread.sum([result.index(axis) for axis in coupled], keepdim=True)

    def work(self, term: Term) -> Work:
        return Work(
            operations=6 * hint(term.numel), read=4 * term.nbytes, written=term.nbytes, loops=3
        )


def softmax_gradient(gradient: Indexed, weights: Indexed, over: Axes) -> Indexed:
    gradient, weights = gradient.resolved(keeping=over), weights.resolved(keeping=over)
    axes = union(weights.axes, gradient.axes)
    require(among(axes, over) and not without(over, axes), "the rows have one element")
    return SoftmaxGradient(UNSIGNED).built([gradient, weights], axes, among(axes, over))


def reduce(function: str, x: Indexed, over: Axes, *parameters: Scalar | None) -> Indexed:
    return Reduce(UNSIGNED, function, parameters).apply([x], list(over), [])


def total(x: Indexed, over: Axes) -> Indexed:
    """The sum over `over`, of which `x` may lack some."""
    present, missing = among(x.axes, over), without(over, x.axes)
    x = reduce("sum", x, present) if present else x
    return mul(x, extent(missing))


def rowwise(function: str, x: Indexed, over: Axes, *parameters: Scalar | None) -> Indexed:
    return Rowwise(UNSIGNED, function, parameters).apply([x], list(over), [])


def _rows(call: Call, x: Shaped, dim: Dims) -> tuple[Indexed, list[Axis]]:
    require(x.shape, "the tensor has no dimension")
    value, dims = x.indexed()
    chosen = [dims[dim]] if isinstance(dim, int) else [dims[i] for i in dim or range(len(dims))]
    return Indexed(cast(value, call.dtype).arranged(dims), dims), among(dims, chosen)


def _reduced(call: Call, function: str, x: Shaped, dim: Dims, *parameters: Scalar | None) -> Term:
    plain = torch.bool if function == "any" else torch.int64
    require(call.dtype.is_floating_point or call.dtype == plain, "the result is a narrow integer")
    value, over = _rows(call, x, dim)
    return (
        Reduce(UNSIGNED, function, parameters).built([value], without(value.axes, over), over).term
    )


@translates(
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.amax.default, aten.amin.default, aten.any.dim, aten.logsumexp.default),
)
def _reduce(call: Call, x: Shaped, dim: Dims = None, keepdim: bool = False, **_: object) -> Term:
    return _reduced(call, call.target.overloadpacket.__name__, x, dim)


@translates(aten.max.dim)
def _max(call: Call, x: Shaped, dim: int, keepdim: bool) -> Sequence[Term | None]:
    """`max` sends its gradient to one of several ties, where `amax` shares it."""
    value, over = _rows(call, x, dim)
    return Reduce(UNSIGNED, "max").built([value], without(value.axes, over), over).term, None


@translates(aten.var.correction)
def _var(call: Call, x: Shaped, dim: Dims, *, correction: Scalar | None, keepdim: bool) -> Term:
    return _reduced(call, "var", x, dim, correction)


@translates(aten.var_mean.correction)
def _var_mean(
    call: Call, x: Shaped, dim: Dims, *, correction: Scalar | None, keepdim: bool
) -> Sequence[Term]:
    return _reduced(call, "var", x, dim, correction), _reduced(call, "mean", x, dim)


@translates(aten.linalg_vector_norm.default)
def _norm(call: Call, x: Shaped, order: float, dim: Dims, keepdim: bool, **_: object) -> Term:
    return _reduced(call, "norm", x, dim, order)


@translates(
    aten._softmax.default,
    aten._safe_softmax.default,
    aten._log_softmax.default,
    aten.cumsum.default,
)
def _along(call: Call, x: Shaped, dim: int, *_: object, **__: object) -> Term:
    require(call.dtype.is_floating_point or call.dtype == torch.int64, "the sum would widen")
    value, over = _rows(call, x, dim)
    function = call.target.overloadpacket.__name__.lstrip("_")
    return Rowwise(UNSIGNED, function).built([value], value.axes, over).term


@translates(aten._softmax_backward_data.default)
def _softmax_backward(call: Call, gradient: Shaped, weights: Shaped, dim: int, _: object) -> Term:
    require(weights.shape and not setting.current().differentiable, "it is not in a joint graph")
    require(gradient.term.dtype == weights.term.dtype == call.dtype, "it changes the dtype")
    value, dims = weights.indexed()
    return softmax_gradient(gradient.aligned(dims), value, [dims[dim]]).arranged(dims)


@translates(aten.native_layer_norm.default)
def _layer_norm(
    call: Call,
    x: Shaped,
    row: Sequence[Size],
    weight: Shaped | None,
    bias: Shaped | None,
    eps: float,
) -> Sequence[Term | None]:
    value, dims = x.indexed()
    wide = torch.promote_types(call.dtype, torch.float32)
    y = rowwise("normalise", cast(value, wide), dims[-len(row) :], eps)
    y = mul(y, cast(weight.aligned(dims), wide)) if weight else y
    y = add(y, cast(bias.aligned(dims), wide)) if bias else y
    return cast(y, call.dtype).arranged(dims), None, None
