"""Receptive fields: what some pixels of a convolution, a pool or a pad read of its image."""

from typing import NamedTuple

from eqsat_fx.rewrites.conditions import Refusal, where
from eqsat_fx.rewrites.operators.resampling import Average, Pad, padded
from eqsat_fx.rewrites.operators.slices import Slice, columns, sliced
from eqsat_fx.rewrites.operators.spatial import Spatial
from eqsat_fx.rewrites.terms.axes import Axes, Axis, around, extent, leaves, sizes_of
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.sizes import Size, at_most, normal, product, quotient
from eqsat_fx.rewrites.terms.term import Term

FIELD = "a slice that a window reads"


class _Pixels(NamedTuple):
    dim: int
    first: Size
    count: Size  # type: ignore[assignment]
    step: int = 1


def _selected(cut: Slice, result: Axes, pixels: Axes) -> _Pixels:
    for dim, axis in enumerate(pixels):
        if axis.size != 1:
            rows, unit = map(extent, around(result, [axis]))
            first, count, step = (quotient(n, unit) for n in (cut.start, cut.length, cut.width))
            if first is not None and count is not None and cut.rows == rows:
                return _Pixels(dim, first, count)
            if type(step) is not int:
                continue
            steps = quotient(axis.size, step)
            if steps and first is not None and count == 1 and cut.rows == product((rows, steps)):
                return _Pixels(dim, first, steps, step)
    raise Refusal("the slice is not along a side")


def _swapped(axes: Axes, old: Axis, new: Axis) -> list[Axis]:
    before, after = around(axes, [old])
    return [*before, new, *after]


def _excess(n: Size) -> int:
    """`n`, or 0 if that is more."""
    where(type(n) is int or at_most(n, 0), "the field may or may not reach the border")
    return max(n, 0) if type(n) is int else 0


def through_window(selection: Term, producer: Term) -> Term:
    """The slice `selection` of `producer`, as that operator on a slice."""
    op, f = producer.having(Spatial).op, opened(producer)
    where(op.windows, "no window slides along its sides")
    image, pixels = op.dimensions(f)
    dim, first, count, step = _selected(selection.having(Slice).op, f.result, pixels)
    side, window = image[dim - len(pixels)], op.windows[dim]
    start = normal(first * window.stride - window.padding)
    window = window._replace(stride=window.stride * step)
    stop = normal(start + (count - 1) * window.stride + window.span)
    before, after = _excess(normal(-start)), _excess(normal(stop - side.size))
    read, made = Axis(normal(stop - start - before - after)), Axis(count)
    where(at_most(1, read.size), "the pixels read only padding")
    x, window = (
        sliced(f.operands[0], [side], start + before, [read]),
        window._replace(padding=before),
    )
    x.term.marks += (FIELD,) * (x.term.number < 0)
    is_plain = window.stride == 1 or type(read.size) is int
    is_short = isinstance(op, Average) and not at_most(window.size, read.size)  # for avg_pool3d
    if not isinstance(op, Pad) and (is_short or not is_plain or window.count(read.size) != count):
        where(op.pads_with_zeros and is_plain, "the field is padded on one side")
        longer = Axis(normal(read.size + before + after))
        x, read, window = padded(x, [read], [before], [longer]), longer, window._replace(padding=0)
    image[dim - len(pixels)], old, pixels[dim] = read, pixels[dim], made
    windows = [*op.windows[:dim], window, *op.windows[dim + 1 :]]
    narrowed = op.sliding(windows, sizes_of(image), sizes_of(pixels))
    if isinstance(op, Pad) and narrowed.image == narrowed.pixels:
        return x.arranged(_swapped(f.operands[0].axes, side, read))
    coupled = _swapped(_swapped(leaves(f.coupled), side, read), old, made)
    operands: list[Indexed] = [x, *f.operands[1:]]
    return narrowed.built(operands, _swapped(f.result, old, made), coupled).term


def within(part: Term, wider: Term) -> Term | None:
    """`part` as a slice of `wider`, if both are slices of one value and it lies inside."""
    own, other = part.op, wider.op
    if isinstance(own, Slice) and isinstance(other, Slice) and own != other:
        is_inside = at_most(other.start, own.start) and at_most(own.stop, other.stop)
        if own.rows == other.rows and is_inside:
            return columns(wider, own.rows, own.start - other.start, own.stop - other.start)
    return None
