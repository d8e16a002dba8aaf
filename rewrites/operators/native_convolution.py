"""A convolution as our C++ matmul on pixels. Like Inductor's own, it keeps channels last."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch

from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.contraction import Plan, on_pixels
from eqsat_fx.rewrites.operators.convolution import Convolve
from eqsat_fx.rewrites.operators.native_matmul import NativeMatmul
from eqsat_fx.rewrites.operators.spatial import Window
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axis, among, extent, leaves, without
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.sizes import Shape, hint
from eqsat_fx.rewrites.terms.term import Matmul, Term, Work

_ONE_BY_ONE = 1, 1, 1, 1, 0, 0, 1, 1
_FEW_CHANNELS = 8
_MOST_SQUARES = 56
"""Winograd's method transforms the filters once for so many squares of pixels."""
_GATHERING = 40
"""Copying one weight of a filter that is not packed, whose taps lie apart, in additions."""
_SPREADING = 90
"""One of its transforms, to or from 16 values, in additions."""


class Unfolded(NamedTuple):
    """In `plan` the batch is of images, the rows are pixels and the columns filters."""

    images: Indexed
    filters: Indexed
    plan: Plan
    result: list[Axis]
    image: Shape
    window: tuple[int, ...]


def is_on_images(product: Term) -> bool:
    return isinstance(product.op, Convolve) or on_pixels(product) is not None


def unfolded(product: Term) -> Unfolded:
    found = _unfolded(product)
    is_static = all(type(n) is int for n in (*found.image, *found.window))
    require(is_static, "Inductor cannot order the strides of a view of such images")
    return found


def _unfolded(product: Term) -> Unfolded:
    if found := on_pixels(product):
        plan = found[2]
        return Unfolded(*found, (extent(plan.k), extent(plan.m), 1), _ONE_BY_ONE)
    _, (x, w), result, coupled = opened(product)
    op = product.having(Convolve).op
    require(op.groups == 1 and len(op.image) <= 3, "it is grouped, or has three dimensions")
    require(not op.is_transposed, "it is transposed")
    image, windows = op.image, op.windows
    if len(image) == 2:  # a line is an image of one row
        image, windows = (image[0], 1, image[1]), (Window(), *windows)
    window = tuple(n for pair in zip(*windows, strict=True) for n in pair)
    images, filters = among(result, x.axes), among(result, w.axes)
    plan = Plan(images, without(result, [*images, *filters]), filters, among(coupled, w.axes))
    is_plain = x.axes == [*images, *among(coupled, x.axes)] and w.axes == [*filters, *plan.k]
    require(is_plain, "an operand is read in another order")
    return Unfolded(x, w, plan, leaves(result), image, window)


@dataclass(frozen=True)
class NativeConvolution(NativeMatmul):
    kind: ClassVar[str] = "convolutions"
    image: Shape = ()
    window: tuple[int, ...] = ()
    winograd: bool = False

    @staticmethod
    def ordered(plan: Plan) -> list[Axis]:
        return [*plan.batch, *plan.n, *plan.m]

    def run(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (batch, m, n, _, of_filters, *of_extras), _, k = self.signature.open()
        images = layout.reshaped(tensors[0], (extent(batch), *self.image))
        filters = layout.grouped(tensors[1], of_filters, [k, n])
        extras = [layout.grouped(x, axes, [batch, m, n]) for x, axes in zip(tensors[2:], of_extras)]
        columns = filters.size(1) if self.is_packed else None
        if self.is_packed:
            filters = torch.ops.eqsat.packed_filters(filters, self.window[0] * self.window[1])
        results = torch.ops.eqsat.fused_convolution(
            images, filters, extras, self.epilogue, self.window, columns, self.winograd
        )
        return tuple(x.transpose(1, 2) for x in results)

    def work(self, term: Term) -> Work:
        size = self.opened(term.operands)[0].matmul
        work = self.kernel_work(term, size._replace(batch=1, m=size.batch * size.m))
        if self.window == _ONE_BY_ONE:
            return work
        work = self._by_winograd(work, size) if self.winograd else work
        each = 16 if hint(self.image[0]) < _FEW_CHANNELS else 4
        copied = hint(min(term.operands[0].numel, size.batch * size.m * size.k, key=hint))
        gathered = 0 if self.is_packed else _GATHERING * size.n * size.k
        return replace(work, operations=work.operations + each * copied + gathered)

    def _by_winograd(self, direct: Work, size: Matmul) -> Work:
        sides = zip(map(hint, self.image[1:]), self.window[4:6], strict=True)
        squares = size.batch * math.prod((n + 2 * padding - 1) // 2 for n, padding in sides)
        channels, (own,) = hint(self.image[0]), direct.matmuls
        parts = -(-squares // _MOST_SQUARES)
        spread = squares * (channels + size.n) + parts * channels * size.n
        return replace(
            direct,
            matmuls=(own._replace(m=squares, k=16 * channels),),
            operations=direct.operations + _SPREADING * spread,
        )
