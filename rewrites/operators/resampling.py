"""Pools, pads and interpolations. All but the max pool are linear maps with fixed coefficients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F

from eqsat_fx.internals import OpOverload
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.spatial import Spatial, Window, windows_of
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import (
    Axes,
    Axis,
    among,
    extent,
    fresh,
    leaves,
    sizes_of,
    unify,
    without,
)
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, source
from eqsat_fx.rewrites.terms.sizes import Shape, Size, at_most, hint, product, runtime
from eqsat_fx.rewrites.terms.term import Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates, unchanged, viewed

aten = torch.ops.aten
_INDEXED_READ, _SCATTERING = 8, 4
"""A read at a computed place, in additions; and its backward, in such reads."""


@dataclass(frozen=True)
class Planewise(Spatial):
    """Treats every plane of an image alike, and so every axis but those of its sides."""

    kind: ClassVar[str] = "pools and resampling"

    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        """Takes and gives a batch of images, channels first."""
        raise NotImplementedError

    @property
    def steps(self) -> float:
        """The cost of one pixel, in additions."""
        return 1

    @property
    def shrinks(self) -> bool:
        return hint(product(self.pixels)) < hint(product(self.image))

    def placed(self, x: Indexed, sides: Axes, pixels: Axes) -> Indexed:
        """This operator on the axes `sides` of `x`, in whose place `pixels` come."""
        x = x.broadcast(sides).resolved(keeping=sides)
        before, after = _around(x.axes, sides)
        return self.built([x], [*before, *pixels, *after], [*sides, *pixels])

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        ends = (i for i in range(len(coupled) + 1) if extent(coupled[:i]) == product(self.image))
        end = next(ends)
        return self.placed(operands[0], coupled[:end], coupled[end:])

    def run(self, x: torch.Tensor) -> torch.Tensor:
        (axes,), result, coupled = self.fitted([x])
        sides, pixels = among(coupled, axes), among(coupled, result)
        before, after = _around(axes, sides)
        images, planes = (before, after) if after else (before[:-1], before[-1:])
        shape = extent(images), extent(planes), *self.image
        y = self.mapped(layout.ordered(x, axes, [*images, *planes, *sides], shape))
        order = [*images, *planes, *pixels]
        return y if order == result else layout.grouped(y, order, [[axis] for axis in result])

    def work(self, term: Term) -> Work:
        x, steps = source(term.operands[0]), self.steps * hint(term.numel)
        read = x.nbytes if hint(x.numel) <= steps else term.nbytes
        work = Work(operations=steps, read=read, written=term.nbytes, loops=1)
        if term.requires_grad:
            work += Work(operations=_SCATTERING * steps, read=term.nbytes, written=read, loops=1)
        return work


def _around(axes: Axes, sides: Axes) -> tuple[list[Axis], list[Axis]]:
    axes = leaves(axes)
    first = min(map(axes.index, leaves(sides)), default=len(axes))
    return axes[:first], without(axes[first:], sides)


@dataclass(frozen=True)
class Resample(Planewise):
    """A linear map."""

    @property
    def keeps_constants(self) -> bool:
        return False

    @property
    def averaged(self) -> float:
        """The most elements that count for much in one pixel."""
        return math.inf

    @property
    def keeps_detail(self) -> bool:
        """No large part of an image can cancel in it."""
        return self.averaged == 1


@dataclass(frozen=True)
class Interpolate(Resample):
    target: OpOverload
    settings: tuple[bool | float | None, ...]
    """Whether corners are aligned, if the mode has that, and the scales that were asked for."""

    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        return self.target(x, [runtime(n) for n in self.pixels], *self.settings)

    @property
    def _mode(self) -> str:
        return self.target.overloadpacket.__name__

    @property
    def steps(self) -> float:
        reach = 1 if "nearest" in self._mode else 4 if "cubic" in self._mode else 2
        shrinking = hint(product(self.image)) / hint(product(self.pixels))
        return _INDEXED_READ * reach ** len(self.image) * max(shrinking * self._smooths, 1)

    @property
    def keeps_detail(self) -> bool:
        return super().keeps_detail or all(map(at_most, self.image, self.pixels))

    @property
    def _smooths(self) -> bool:
        return self._mode.endswith("_aa")

    @property
    def keeps_constants(self) -> bool:
        return True

    @property
    def averaged(self) -> float:
        return math.inf if self._smooths else 1 if "nearest" in self._mode else 2 ** len(self.image)


@dataclass(frozen=True)
class _Pool(Planewise):
    frames: tuple[Window, ...]
    rounds_up: bool = False
    """A last window may hang over the padding."""

    @property
    def windows(self) -> Sequence[Window]:
        return () if self.rounds_up else self.frames

    @property
    def steps(self) -> float:
        return 2 * math.prod(window.size for window in self.frames)

    def sliding(self, windows: Sequence[Window], image: Shape, pixels: Shape) -> Self:
        return replace(self, frames=tuple(windows), image=image, pixels=pixels)


@dataclass(frozen=True)
class MaxPool(_Pool):
    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        pool = getattr(F, f"max_pool{len(self.frames)}d")
        return pool(x, *zip(*self.frames, strict=True), self.rounds_up)


@dataclass(frozen=True)
class Average(_Pool, Resample):
    counts_padding: bool = True
    divisor: int | None = None

    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        pool = getattr(F, f"avg_pool{len(self.frames)}d")
        size, stride, padding, _ = zip(*self.frames, strict=True)
        divisor = [self.divisor] * (self.divisor is not None)
        return pool(x, size, stride, padding, self.rounds_up, self.counts_padding, *divisor)

    @property
    def tiles(self) -> bool:
        """Each element is in just one mean."""
        sides = zip(self.image, self.pixels, self.frames, strict=True)
        fits = all(n == m * w.size and w == Window(w.size, w.size) for n, m, w in sides)
        return fits and self.divisor is None

    @property
    def pads_with_zeros(self) -> bool:
        return self.counts_padding or self.divisor is not None

    @property
    def keeps_constants(self) -> bool:
        is_padded = any(window.padding for window in self.frames)
        return self.divisor is None and not (is_padded and self.counts_padding)

    @property
    def averaged(self) -> float:
        return math.inf if self.divisor else math.prod(window.size for window in self.frames)


@dataclass(frozen=True)
class AdaptiveAverage(Resample):
    """One whose windows differ."""

    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        pool = getattr(aten, f"_adaptive_avg_pool{len(self.pixels)}d").default
        return pool(x, [runtime(n) for n in self.pixels])

    @property
    def steps(self) -> float:
        return _INDEXED_READ * math.prod(
            hint(n) // hint(m) + 1 for n, m in zip(self.image, self.pixels, strict=True)
        )

    @property
    def keeps_constants(self) -> bool:
        return True


@dataclass(frozen=True)
class Pad(Resample):
    before: tuple[int, ...]
    after: tuple[int, ...]
    mode: str = "constant"
    """As in `F.pad`. The constant is 0."""

    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        widths = [n for pair in zip(self.before[::-1], self.after[::-1]) for n in pair]
        return F.pad(x, widths, self.mode) if any(widths) else x

    @property
    def windows(self) -> Sequence[Window]:
        return [Window(padding=n) for n in self.before] if self.pads_with_zeros else ()

    @property
    def pads_with_zeros(self) -> bool:
        return self.mode == "constant"

    def sliding(self, windows: Sequence[Window], image: Shape, pixels: Shape) -> Self:
        require(all(window.stride == 1 for window in windows), "a pad has no stride")
        before = tuple(window.padding for window in windows)
        after = tuple(int(m - n - k) for m, n, k in zip(pixels, image, before, strict=True))
        return replace(self, image=image, pixels=pixels, before=before, after=after)

    @property
    def keeps_constants(self) -> bool:
        return not self.pads_with_zeros

    @property
    def averaged(self) -> float:
        return 1


def padded(x: Indexed, sides: Axes, before: Sequence[int], pixels: Axes) -> Indexed:
    """`x` among zeros, so many of them `before` it, on the longer axes `pixels`."""
    image, longer = sizes_of(sides), sizes_of(pixels)
    if image == longer:
        unify(sides, pixels)
        return x
    op = Pad(UNSIGNED, (), (), (), ()).sliding([Window(padding=n) for n in before], image, longer)
    return op.placed(x, sides, pixels)


@dataclass(frozen=True)
class RangeSums(Resample):
    """Along each side, one pixel for each range: the sum of the places in it."""

    ranges: tuple[tuple[range, ...], ...]

    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        for dim, ranges in enumerate(self.ranges, 2):
            parts = [aten.slice.Tensor(x, dim, r.start, r.stop, r.step) for r in ranges]
            x = torch.stack([part.sum(dim) for part in parts], dim)
        return x

    @property
    def steps(self) -> float:
        first_pass = sum(map(len, self.ranges[0])) * hint(product(self.image[1:]))
        return first_pass / hint(product(self.pixels))


@dataclass(frozen=True)
class Smear(Resample):
    """Reverses each side, and adds up its copies at every shift that fits into the pixels."""

    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        x = x.flip(list(range(2, x.dim())))
        for back, (n, m) in enumerate(zip(self.image[::-1], self.pixels[::-1], strict=True)):
            shifts = (F.pad(x, [0, 0] * back + [i, m - n - i]) for i in range(m - n + 1))
            x = reduce(torch.add, shifts)
        return x

    @property
    def steps(self) -> float:
        return _INDEXED_READ * math.prod(m - n + 1 for n, m in zip(self.image, self.pixels))


def _on_last(call: Call, x: Shaped, op: Planewise) -> Term:
    require(call.dtype.is_floating_point, "the result is rounded to integers")
    value, dims = x.indexed()
    rank = len(op.image)
    pixels = fresh(op.pixels)
    return op.built([value], [*dims[:-rank], *pixels], [*dims[-rank:], *pixels]).term


def _rank(call: Call) -> int:
    return int(next(filter(str.isdecimal, call.target.overloadpacket.__name__)))


def _shapes(call: Call, x: Shaped, rank: int) -> tuple[Any, Shape, Shape]:
    return UNSIGNED, x.shape[-rank:], call.shape[-rank:]


def _picks_surely(centre: Fraction, side: Size, pixels: Size, scale: float | None) -> bool:
    """False if a pixel lies on the line between two sources, where rounding decides."""
    if type(side) is not int or type(pixels) is not int:
        return False
    step = 1 / Fraction(scale) if scale else Fraction(side, pixels)
    if step.denominator in (1, 2, 4, 8, 16, 32) and side < 1 << 16:  # nothing is rounded
        return True
    places = (float(step) * (i + float(centre)) for i in range(not centre, pixels))
    return all(abs(place - round(place)) > 1e-6 * place for place in places)


@translates(
    *(getattr(aten, f"_upsample_nearest_exact{rank}d").default for rank in (1, 2, 3)),
    *(aten.upsample_linear1d.default, aten.upsample_bilinear2d.default),
    *(aten.upsample_trilinear3d.default, aten.upsample_bicubic2d.default),
    *(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default),
)
def _interpolate(call: Call, x: Shaped, size: Sequence[Size], *settings: Any) -> Term:
    scales = settings[-len(size) :]
    if x.shape == call.shape and all(scale in (None, 1) for scale in scales):
        return unchanged(x)
    if "nearest" in (mode := call.target.name()):
        centre = Fraction("exact" in mode, 2)
        is_sure = all(map(partial(_picks_surely, centre), x.shape[2:], size, scales))
        require(is_sure, "which pixel it picks hangs on the dtype and the layout")
    return _on_last(call, x, Interpolate(*_shapes(call, x, len(size)), call.target, settings))


@translates(*(getattr(aten, f"upsample_nearest{rank}d").default for rank in (1, 2, 3)))
def _upsample(call: Call, x: Shaped, size: Sequence[Size], *scales: float | None) -> Term:
    """A power of two is a broadcast. Other factors round their source index in floating point."""
    value, dims = x.indexed()
    axes = dims[:2]
    for axis, after, scale in zip(dims[2:], size, scales, strict=True):
        factors = [n for n in (1, 2, 4, 8, 16, 32) if after == n * axis.size and scale in (None, n)]
        if not factors:
            return _interpolate(call, x, size, *scales)
        axes += [axis, Axis(factors[0])]
    return viewed(value, axes)


def _rounds_up(call: Call, x: Shaped, windows: Sequence[Window], ceil_mode: bool) -> bool:
    _, image, pixels = _shapes(call, x, len(windows))
    is_static = all(type(n) is int for n in image)
    return ceil_mode and not (is_static and pixels == tuple(map(Window.count, windows, image)))


@translates(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _average(call: Call, x: Shaped, size: Any, stride: Any, padding: Any, *rest: Any) -> Term:
    ceil_mode, counts_padding, divisor = rest
    windows = windows_of(_rank(call), size, stride or size, padding, [1])
    settings: Any = windows, _rounds_up(call, x, windows, ceil_mode), counts_padding, divisor
    return _on_last(call, x, Average(*_shapes(call, x, len(windows)), *settings))


@translates(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average(call: Call, x: Shaped, size: Sequence[Size]) -> Term:
    _, image, pixels = shapes = _shapes(call, x, _rank(call))
    if all(type(n) is type(m) is int and n % m == 0 for n, m in zip(image, pixels, strict=True)):
        windows = tuple(Window(n // m, n // m) for n, m in zip(image, pixels, strict=True))
        return _on_last(call, x, Average(*shapes, windows))
    return _on_last(call, x, AdaptiveAverage(*shapes))


@translates(
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
    torch.ops.prims._low_memory_max_pool_with_offsets.default,
)
def _max_pool(call: Call, x: Shaped, size: Any, stride: Any, *rest: Any) -> Sequence[Term | None]:
    padding, dilation, ceil_mode = rest
    rank = len(size) if call.target.namespace == "prims" else _rank(call)
    windows = windows_of(rank, size, stride or size, padding, dilation)
    op = MaxPool(*_shapes(call, x, rank), windows, _rounds_up(call, x, windows, ceil_mode))
    return _on_last(call, x, op), None


def _padding(call: Call, x: Shaped, widths: Sequence[Size], mode: str) -> Term:
    if all(n == 0 for n in widths):
        return unchanged(x)
    require(all(type(n) is int and n >= 0 for n in widths), "it crops, or a width is symbolic")
    before, after = tuple(widths[::2][::-1]), tuple(widths[1::2][::-1])
    return _on_last(call, x, Pad(*_shapes(call, x, len(before)), before, after, mode))


@translates(aten.constant_pad_nd.default, exact=True)
def _pad(call: Call, x: Shaped, widths: Sequence[Size], value: object) -> Term:
    is_zero = repr(value) in ("0", "0.0")
    require(is_zero or all(n == 0 for n in widths), "it pads with another number than 0")
    return _padding(call, x, widths, "constant")


@translates(*(getattr(aten, f"reflection_pad{rank}d").default for rank in (1, 2, 3)))
def _reflect(call: Call, x: Shaped, widths: Sequence[Size]) -> Term:
    return _padding(call, x, widths, "reflect")


@translates(*(getattr(aten, f"replication_pad{rank}d").default for rank in (1, 2, 3)))
def _replicate(call: Call, x: Shaped, widths: Sequence[Size]) -> Term:
    return _padding(call, x, widths, "replicate")
