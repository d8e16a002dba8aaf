"""Convolutions and inference-mode batch norm. A 1x1 convolution is a contraction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.contraction import as_convolution, contract
from eqsat_fx.rewrites.operators.pointwise import add, mul, pointwise, rounds_early
from eqsat_fx.rewrites.operators.spatial import Spatial, Window, windows_of
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import (
    Axis,
    Signature,
    among,
    extent,
    fresh,
    sizes_of,
    unify,
    without,
)
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Opened, opened
from eqsat_fx.rewrites.terms.sizes import Shape, Size, hint, product
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
_REORDERING = 60
"""In additions, for each weight that oneDNN must put into its own layout."""


@dataclass(frozen=True)
class Convolve(Spatial):
    """Independent along images and, without groups, along filters. An image has channels first."""

    kind: ClassVar[str] = "convolutions"
    library: ClassVar[bool] = True
    depth: Size
    """The channels that one filter reads."""
    frames: tuple[Window, ...]
    groups: int
    output_padding: tuple[int, ...] | None = None
    """Only a transposed convolution has this. Its windows lead from the pixels to the image."""

    @property
    def is_transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def kernel(self) -> Shape:
        """The shape of one filter."""
        return self.depth, *(window.size for window in self.frames)

    @property
    def windows(self) -> Sequence[Window]:
        return () if self.is_transposed else self.frames

    @property
    def pads_with_zeros(self) -> bool:
        return True

    def sliding(self, windows: Sequence[Window], image: Shape, pixels: Shape) -> Self:
        return replace(self, frames=tuple(windows), image=image, pixels=pixels)

    def split(self, f: Opened) -> None:
        Convolution.of(f)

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
        order = [*images, *among(coupled, image)]
        x = layout.ordered(x, image, order, (extent(images), *self.image))
        depth, taps = fresh((self.depth, product(self.kernel[1:])))
        unify(without(among(coupled, kernel), filters), [depth, taps])
        order, shape = [*filters, depth, taps], (extent(filters), *self.kernel)
        if self.is_transposed:
            groups, own = fresh((self.groups, extent(filters) // self.groups))
            unify(filters, [groups, own])
            order, shape = [groups, depth, own, taps], (self.image[0], own.size, *self.kernel[1:])
        w = layout.ordered(w, kernel, order, shape)
        _, *geometry = map(list, zip(*self.frames, strict=True))
        extra = list(self.output_padding or [0] * len(self.frames))
        return aten.convolution.default(
            x, w, None, *geometry, self.is_transposed, extra, self.groups
        )

    def work(self, term: Term) -> Work:
        _, (x, w), result, _ = opened(term)
        images, filters = (hint(extent(among(result, y.axes))) for y in (x, w))
        pixels = hint(product(self.image[1:] if self.is_transposed else self.pixels))
        shape = Matmul(images, pixels, filters, hint(product(self.kernel)))
        once = Work((shape,), read=x.term.nbytes + w.term.nbytes, written=term.nbytes, calls=4)
        if term.dtype == torch.float64:  # torch writes out every window first
            unfolded = 8 * images * pixels * shape.k * self.groups
            once += Work(operations=unfolded, read=unfolded, written=unfolded, scratch=unfolded)
        elif setting.current().channels_last and term.device.type == "cpu":
            once = replace(once, matmuls=(as_convolution(shape, term),))
            is_packed = setting.current().freezing and w.term.facts.frozen
            once += Work(operations=0 if is_packed else _REORDERING * hint(w.term.numel))
        return sum([once] * (x.term.requires_grad + w.term.requires_grad), once)


class Convolution(NamedTuple):
    """A convolution, with an axis for each of its dimensions."""

    x: Indexed
    w: Indexed
    filters: list[Axis]
    channels: Axis
    depth: Axis
    """The channels as a filter has them."""
    sides: list[Axis]
    taps: list[Axis]
    pixels: list[Axis]
    windows: Sequence[Window]
    groups: int = 1
    output_padding: tuple[int, ...] | None = None

    @staticmethod
    def of(f: Opened) -> Convolution:
        op, (x, w) = f.op, f.operands
        assert isinstance(op, Convolve)
        (channels, *sides), pixels = op.dimensions(f)
        filters, (depth, *taps) = among(f.result, w.axes), fresh(op.kernel)
        unify(without(among(f.coupled, w.axes), filters), [depth, *taps])
        axes = filters, channels, depth, sides, taps, pixels
        return Convolution(x, w, *axes, op.frames, op.groups, op.output_padding)

    @property
    def images(self) -> list[Axis]:
        return without(self.x.axes, [self.channels, *self.sides])

    def value(self) -> Indexed:
        image, kernel = [self.channels, *self.sides], [self.depth, *self.taps]
        settings = self.depth.size, tuple(self.windows), self.groups, self.output_padding
        op = Convolve(UNSIGNED, sizes_of(image), sizes_of(self.pixels), *settings)
        coupled = [*image, *self.filters * (self.groups > 1), *kernel, *self.pixels]
        return op.built(
            [self.x.broadcast(image), self.w], [*self.images, *self.filters, *self.pixels], coupled
        )


@dataclass(frozen=True)
class OnPixels(Operator):
    """A contraction that runs as a 1x1 convolution, so that its images keep their channels last."""

    kind: ClassVar[str] = "convolutions"
    library: ClassVar[bool] = True
    signature: Signature
    """Of images, pixels, filters and channels, one operand each."""

    @property
    def name(self) -> str:
        return "convolve"

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel)

    def run(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        (images, pixels, filters, channels), *_ = self.signature.open()
        layout.fit([*images, *channels, *pixels], x)
        *rows, columns = among(pixels, pixels)
        x = layout.reshaped(x, (extent(images), extent(channels), extent(rows), columns.size))
        w = layout.reshaped(w, (extent(filters), extent(channels), 1, 1))
        return aten.convolution.default(x, w, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)

    def work(self, term: Term) -> Work:
        size = Matmul(*(hint(extent(axes)) for axes in self.signature.open()[0]))
        size = as_convolution(size, term) if setting.current().freezing else size
        read = sum(x.nbytes for x in term.operands)
        once = Work((size,), read=read, written=term.nbytes, calls=1)
        return sum([once] * sum(x.requires_grad for x in term.operands), once)


@translates(aten.convolution.default)
def _convolution(call: Call, x: Shaped, w: Shaped, bias: Shaped | None, *rest: Any) -> Term:
    stride, padding, dilation, transposed, extra, groups = rest
    plain = all(type(n) is int for n in (*extra, groups))
    require(plain and call.dtype.is_floating_point, "the convolution is unusual")
    require(not (bias and rounds_early(call.dtype)), "the bias is added before rounding")
    rank = len(x.shape) - 2
    windows = windows_of(rank, w.shape[2:], stride, padding, dilation)
    dims = images, filters, *pixels = fresh(call.shape)
    if groups == 1 and not transposed and all(window[:3] == (1, 1, 0) for window in windows):
        channels = Axis(x.shape[1])
        left, right = Indexed(w.term, [filters, channels]), x.aligned([images, channels, *pixels])
        y = contract(left, right, [channels])
    else:
        (channels, *sides), (depth, *taps) = fresh(x.shape[1:]), fresh(w.shape[1:])
        layers = [filters, depth]
        if transposed:
            require(type(filters.size) is type(w.shape[0]) is int, "the channels are symbolic")
            group, depth, own = layers = fresh((groups, w.shape[0] // groups, w.shape[1]))
            unify([filters], [group, own])
        left, right = Indexed(x.term, [images, channels, *sides]), Indexed(w.term, [*layers, *taps])
        extra = tuple((list(extra) * rank)[:rank]) if transposed else None
        axes = [filters], channels, depth, sides, taps, pixels
        y = Convolution(left, right, *axes, windows, groups, extra).value()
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
