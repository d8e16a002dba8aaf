"""Convolutions and inference-mode batch norm. A 1x1 convolution is a contraction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.contraction import as_convolution, contract
from eqsat_fx.rewrites.operators.pointwise import add, mul, pointwise, rounds_early
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axis, among, extent, fresh, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled, opened
from eqsat_fx.rewrites.terms.sizes import Shape, hint, product
from eqsat_fx.rewrites.terms.term import Matmul, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
_REORDERING = 60
"""In additions, for each weight that oneDNN must put into its own layout."""


@dataclass(frozen=True)
class Convolve(Labelled):
    """Independent along images and, without groups, along filters."""

    library: ClassVar[bool] = True
    image: Shape
    kernel: Shape
    """Of one image and of one filter, channels first."""
    geometry: tuple[tuple[int, ...], ...]
    """Stride, padding and dilation."""
    groups: int

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        x, w = operands
        require(not among(x.axes, w.axes), "each image has filters of its own")
        made = without(among(coupled, result), w.axes)
        filters = among(coupled, among(w.axes, result)) or without(w.axes, coupled)
        require(not without(w.axes, [*coupled, *filters]), "the groups would be mixed")
        x, w = (y.resolved(keeping=coupled) for y in operands)
        sizes = extent(among(x.axes, coupled)), extent(without(among(w.axes, coupled), filters))
        whole = product(self.image), product(self.kernel)
        require(sizes == whole, "an image or a filter is broadcast")
        if self.groups == 1:  # otherwise a filter's place says which group it reads
            filters = among(filters, w.axes)
        return self.built([x, w], [*without(x.axes, coupled), *filters, *made], coupled)

    def run(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        (image, kernel), result, coupled = self.signature.open()
        images, filters = among(result, image), among(result, kernel)
        x = _as(x, image, images, among(coupled, image), self.image)
        w = _as(w, kernel, filters, without(among(coupled, kernel), filters), self.kernel)
        none = [0] * len(self.image[1:])
        return aten.convolution.default(x, w, None, *self.geometry, False, none, self.groups)

    def work(self, term: Term) -> Work:
        _, (x, w), result, _ = opened(term)
        filters = hint(extent(among(result, w.axes)))
        shape = Matmul(1, hint(term.numel) // filters, filters, hint(product(self.kernel)))
        once = Work((shape,), read=x.term.nbytes + w.term.nbytes, written=term.nbytes, calls=4)
        if setting.current().channels_last and term.device.type == "cpu":
            once = replace(once, matmuls=(as_convolution(shape, term),))
            is_packed = setting.current().freezing and w.term.facts.frozen
            once += Work(operations=0 if is_packed else _REORDERING * hint(w.term.numel))
        return sum([once] * (x.term.requires_grad + w.term.requires_grad), once)


def _as(
    t: torch.Tensor, axes: list[Axis], lead: list[Axis], rest: list[Axis], shape: Shape
) -> torch.Tensor:
    if axes != [*lead, *rest]:
        t = layout.grouped(t, axes, [[axis] for axis in (*lead, *rest)])
    return layout.reshaped(t, (extent(lead), *shape))


@translates(aten.convolution.default)
def _convolution(call: Call, x: Shaped, w: Shaped, bias: Shaped | None, *rest: Any) -> Term:
    stride, padding, dilation, transposed, _, groups = rest
    geometry = tuple(map(tuple, (stride, padding, dilation)))
    plain = all(type(n) is int for n in (*stride, *padding, *dilation, groups))
    require(plain and not transposed and call.dtype.is_floating_point, "the convolution is unusual")
    require(not (bias and rounds_early(call.dtype)), "the bias is added before rounding")
    dims = images, filters, *pixels = fresh(call.shape)
    if groups == 1 and set(w.shape[2:]) == set(stride) == {1} and set(padding) == {0}:
        channels = Axis(x.shape[1])
        left, right = Indexed(w.term, [filters, channels]), x.aligned([images, channels, *pixels])
        y = contract(left, right, [channels])
    else:
        image, kernel = Axis(product(x.shape[1:])), Axis(product(w.shape[1:]))
        operands = [Indexed(x.term, [images, image]), Indexed(w.term, [filters, kernel])]
        coupled = [image, *[filters] * (groups > 1), kernel, *pixels]
        op = Convolve(UNSIGNED, x.shape[1:], w.shape[1:], geometry, groups)
        y = op.built(operands, dims, coupled)
    return (add(y, Indexed(bias.term, [filters])) if bias else y).arranged(dims)


@translates(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(call: Call, x: Shaped, *rest: Any) -> Sequence[Term | None]:
    *tensors, _, eps = rest
    require(all(t is None or t.term.dtype == call.dtype for t in tensors), "the dtypes differ")
    require(call.dtype.itemsize >= 4, "each step would round to half precision")
    value, dims = x.indexed()
    weight, bias, mean, variance = (t and Indexed(t.term, [dims[1]]) for t in tensors)
    scale = pointwise(aten.rsqrt.default, add(variance, eps))
    y = mul(pointwise(aten.sub.Tensor, value, mean), mul(scale, weight) if weight else scale)
    return (add(y, bias) if bias else y).arranged(dims), None, None


@translates(aten.native_batch_norm.default)
def _batch_norm_in_either_mode(call: Call, x: Shaped, *rest: Any) -> Sequence[Term | None]:
    weight, bias, mean, variance, training, momentum, eps = rest
    require(mean and variance and not training, "it uses the statistics of the batch")
    return _batch_norm(call, x, weight, bias, mean, variance, momentum, eps)
