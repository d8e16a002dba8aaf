"""One contraction for mm, bmm, addmm, linear, einsum and their kin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.pointwise import Bias, add, mul, rounds_early
from eqsat_fx.rewrites.operators.reductions import total
from eqsat_fx.rewrites.operators.spatial import Spatial
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axes, Axis, among, extent, fresh, leaves, union, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled, opened, source
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Matmul, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
ADDS_BIAS = "the addition in an addmm of the program's, whose sums have the length "


class Plan(NamedTuple):
    """The axes that make up each dimension of the batched matmul."""

    batch: list[Axis]
    m: list[Axis]
    n: list[Axis]
    k: list[Axis]

    @property
    def result(self) -> list[Axis]:
        return [*self.batch, *self.m, *self.n]

    @property
    def matmul(self) -> Matmul:
        return Matmul(*(hint(extent(axes)) for axes in self))


def plan(a: Axes, b: Axes, over: Axes) -> Plan:
    """Groups the axes so that row-major operands need as little copying as possible."""
    batch, m, n = without(among(a, b), over), without(a, b), without(b, a)
    k = among(max(a, b, key=lambda axes: hint(extent(axes))), over)
    for axes, own in ((a, m), (b, n)):
        # A dimension ahead of the summed one, as in (image, channel, pixel), is looped over.
        ahead = among(leaves(axes)[: leaves(axes).index(k[0])], own) if k else []
        if not batch and ahead and hint(extent(without(own, ahead))) >= 64:
            batch, own[:] = ahead, without(own, ahead)
    return Plan(batch, m, n, k)


@dataclass(frozen=True)
class Contract(Labelled):
    """The product of two operands, summed over the coupled axes, which both have."""

    kind: ClassVar[str] = "matmuls"
    library: ClassVar[bool] = True

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        return contract(operands[0], operands[1], coupled)

    def run(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        (left, right), result, over = self.signature.open()
        groups = plan(left, right, over)
        batch, m, n, k = groups
        lead = [batch] if batch else []
        a, b = _matrices(a, left, lead, m, k), _matrices(b, right, lead, k, n)
        product = torch.bmm(a, b) if batch else torch.mm(a, b)
        if groups.result == result:
            return product
        return layout.grouped(product, groups.result, [[axis] for axis in result])

    def work(self, term: Term) -> Work:
        _, (a, b), _, over = opened(term)
        batch, m, n, k = groups = plan(a.axes, b.axes, over)
        size = groups.matmul
        if setting.current().freezing and on_pixels(term):
            size = as_convolution(size, term)
        work = Work((size,), read=a.term.nbytes + b.term.nbytes, written=term.nbytes, calls=1)
        for x, other, shape in (
            (a, b, size._replace(n=size.k, k=size.n)),
            (b, a, size._replace(m=size.k, k=size.m)),
        ):
            if x.term.requires_grad:
                read = term.nbytes + other.term.nbytes
                work += Work((shape,), read=read, written=x.term.nbytes, calls=1)
        return work + a.relayout([batch, m, k], (1, 2)) + b.relayout([batch, k, n], (1, 2))


def at_onednn_rate(size: Matmul) -> Matmul:
    rates = setting.current().target.rates
    return size._replace(rate=rates.onednn / rates.float32)


def as_convolution(size: Matmul, term: Term) -> Matmul:
    """torch convolves on oneDNN."""
    target = setting.current().target.on(term.device)
    is_served = term.dtype == torch.float32 and target.has("onednn", term.dtype)
    return at_onednn_rate(size) if is_served else size


def on_pixels(product: Term) -> tuple[Indexed, Indexed, Plan, list[Axis]] | None:
    """The images, filters, plan and result's axes, if this is a 1x1 convolution.

    Inductor keeps their channels last, which a matmul in the order of the terms would undo. In the
    plan the batch is of images, the rows are pixels and the columns filters.
    """
    if not (setting.current().channels_last and isinstance(product.op, Contract)):
        return None
    _, (w, x), result, over = opened(product)
    if product.is_batched and w.term.facts.depth:  # merged convolutions have their images first
        w, x = x, w
    channels, filters = among(x.axes, over), without(w.axes, over)
    start = x.axes.index(channels[0]) if channels else 0
    images, pixels = x.axes[:start], x.axes[start + len(channels) :]
    is_image = x.term.facts.depth > 0 or isinstance(source(x.term).op, Spatial)
    is_weight = is_image and w.term.facts.depth == 0
    fits = w.axes == [*filters, *channels] and x.axes == [*images, *channels, *pixels]
    if is_weight and fits and pixels and filters and not among(filters, x.axes):
        return x, w, Plan(images, pixels, filters, channels), leaves(result)
    return None


def _matrices(
    x: torch.Tensor, axes: Axes, lead: Sequence[Axes], rows: Axes, columns: Axes
) -> torch.Tensor:
    """A matmul takes either orientation, so a copy never needs to transpose."""
    if among(leaves(axes)[-1:], rows) and not layout.is_strided(axes, [*lead, rows, columns], [-2]):
        return layout.grouped(x, axes, [*lead, columns, rows], expand=True).transpose(-2, -1)
    return layout.grouped(x, axes, [*lead, rows, columns], expand=True)


def contract(a: Indexed, b: Indexed, over: Axes) -> Indexed:
    """The sum of `a * b` over the axes `over`. An axis that one operand lacks is summed first."""
    a, b = a.resolved(), b.resolved()
    shared = among(over, among(a.axes, b.axes))
    only_b = without(among(over, b.axes), shared)
    a, b = total(a, without(over, [*shared, *only_b])), total(b, only_b)
    if not shared:
        return mul(a, b)
    groups = plan(a.axes, b.axes, shared)
    return Contract(UNSIGNED).built([a, b], groups.result, groups.k)


def flops(a: Indexed, b: Indexed) -> int:
    return 2 * hint(extent(union(a.axes, b.axes)))


def _product(call: Call, a: Shaped, b: Shaped) -> tuple[Indexed, list[Axis]]:
    require(call.dtype.is_floating_point and call.dtype.itemsize > 1, "the dtype is unusual")
    require(a.term.dtype == b.term.dtype == call.dtype, "the dtypes differ")
    require(len(a.shape) - len(call.shape) == (len(b.shape) == 1), "the ranks are unusual")
    dims, k = fresh(call.shape), Axis(a.shape[-1])
    if len(b.shape) == 1:
        left, right = [*dims, k], [k]
    else:
        left, right = [*dims[:-1], k], [*dims[:-2], k, dims[-1]]
    require(b.shape == tuple(axis.size for axis in right), "sizes are not provably equal")
    return Contract(UNSIGNED).built([a.aligned(left), b.aligned(right)], dims, [k]), dims


@translates(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _matmul(call: Call, a: Shaped, b: Shaped) -> Term:
    return _product(call, a, b)[0].term


@translates(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _addmm(call: Call, bias: Shaped, a: Shaped, b: Shaped, *, beta: Any, alpha: Any) -> Term:
    """With `beta=0` the bias is not read, and with `alpha=0` the product may not be."""
    require(number(beta) is not None and number(alpha) != 0, "a factor is symbolic or zero")
    require(call.dtype != torch.float16 or alpha == 1, "the unscaled product may overflow")
    product, dims = _product(call, a, b)
    scaled = mul(product, alpha)
    if not beta:
        return scaled.arranged(dims)
    biased = add(scaled, mul(bias.aligned(dims), beta))
    biased.term.marks += (f"{ADDS_BIAS}{a.shape[-1]}",) * (type(a.shape[-1]) is int)
    return (Bias.marked(biased) if rounds_early(call.dtype) else biased).arranged(dims)
