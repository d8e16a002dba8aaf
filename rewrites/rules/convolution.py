"""A convolution composes with the linear maps beside it, and some convolutions are matmuls."""

from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F

from eqsat_fx.rewrites.analyses.branches import branches_of, merged
from eqsat_fx.rewrites.analyses.demand import PARTIAL_SUM, is_needed
from eqsat_fx.rewrites.analyses.linearity import finished, may_go_first, require_room
from eqsat_fx.rewrites.conditions import bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.contraction import Contract, contract, on_pixels
from eqsat_fx.rewrites.operators.convolution import Convolution, Convolve, OnPixels
from eqsat_fx.rewrites.operators.pointwise import add
from eqsat_fx.rewrites.operators.reductions import total
from eqsat_fx.rewrites.operators.resampling import Average, Pad, RangeSums, Smear, padded
from eqsat_fx.rewrites.operators.slices import Concat, sliced
from eqsat_fx.rewrites.operators.spatial import Window
from eqsat_fx.rewrites.terms.axes import (
    Axes,
    Axis,
    Signature,
    among,
    extent,
    fresh,
    leaves,
    merged_axis,
    same_set,
    sizes_of,
    unify,
    without,
)
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, View, opened, source
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Term

family = Family("convolution", phase="algebra")
_MOST_SUMS = 16
IMAGES, FILTERS = (2, 3, 8, 10), (5, 3, 3, 3)


def _place(axis: Axis, axes: Axes) -> int:
    """Of the dimension that is `axis`, where another operator has its own axes for them."""
    found = [i for i, other in enumerate(axes) if leaves([other]) == leaves([axis]) != []]
    where(found, "the sides of the images differ")
    return found[0]


def _plain(f: Convolution) -> Convolution:
    where(f.output_padding is None, "the convolution is transposed")
    return f


@family.rule(
    match(convolution=Convolve),
    law="conv(x, w) = patches(x) @ w, if the windows tile the image",
    example=Example(lambda x, w: F.conv2d(x, w, stride=(2, 5)), IMAGES, (4, 3, 2, 5)),
    loses=Loss.NONE,
)
def convolution_as_matmul(convolution: Term[Convolve]) -> Term:
    op = convolution.op
    where(op.groups == 1, "the convolution is grouped")
    fine, coarse = (op.pixels, op.image[1:]) if op.is_transposed else (op.image[1:], op.pixels)
    for window, n, m in zip(op.frames, fine, coarse, strict=True):
        is_tiled = n == m * window.size and (window.stride == window.size or m == 1)
        where(is_tiled and window.span == window.size and not window.padding, "windows overlap")
    f = opened(convolution)
    c = Convolution.of(f)
    unify([c.channels], [c.depth])
    for side, tap, pixel in zip(c.sides, c.taps, c.pixels, strict=True):
        unify(*(([pixel], [side, tap]) if op.is_transposed else ([side], [pixel, tap])))
    return contract(c.x, c.w, [c.depth, *c.taps * (not op.is_transposed)]).arranged(f.result)


@family.rule(
    match(product=Contract),
    law="w @ x = conv(x, w), for images that Inductor keeps with their channels last",
    example=Example(
        lambda x, w, v: F.conv2d(F.conv2d(x, w).sin(), v), IMAGES, FILTERS, (4, 5, 1, 1)
    ),
    loses=Loss.NONE,
    prominence=-1,
)
def convolve_pixels(product: Term) -> Term:
    found = on_pixels(product)
    where(found, "it is no product of weights and images")
    assert found
    x, w, plan, result = found
    op = OnPixels(Signature.of(plan, [*plan.batch, *plan.n, *plan.m]))
    return Indexed(Term(op, [x.term, w.term]), [*plan.batch, *plan.n, *plan.m]).arranged(result)


@family.rule(
    match(convolution=Convolve.of(pad=Pad)),
    law="conv(pad(x, n), w) = conv(x, w, padding=n)",
    example=Example(lambda x, w: F.conv2d(F.pad(x, (2, 2, 1, 1)), w), IMAGES, FILTERS),
    loses=Loss.NONE,
)
def pad_in_convolution(convolution: Term, pad: Term[Pad]) -> Term:
    where(pad.op.pads_with_zeros and pad.op.before == pad.op.after, "the pad is of another kind")
    f = opened(convolution)
    c = _plain(Convolution.of(f))
    g = c.x.open(pad)
    sides, windows = list(c.sides), list(c.windows)
    for side, longer, width in zip(*pad.op.dimensions(g), pad.op.before, strict=True):
        if width:
            i = _place(longer, c.sides)
            sides[i], windows[i] = side, windows[i]._replace(padding=windows[i].padding + width)
        else:
            unify([side], [longer])
    return c._replace(x=g.operands[0], sides=sides, windows=windows).value().arranged(f.result)


@family.rule(
    match(pool=Average.of(convolution=Convolve)),
    law="avg_pool(conv(x, w), k, stride) = conv(avg_pool(x, k, 1), w, stride)",
    example=Example(lambda x, w: F.avg_pool2d(F.conv2d(x, w, padding=1), 2), IMAGES, FILTERS),
    loses=Loss.CANCELLATION,
    is_harmless=lambda pool: may_go_first(pool, pool),
)
def pool_before_convolving(pool: Term[Average], convolution: Term) -> Term:
    worth(not is_needed(convolution), "the convolution is needed anyway")
    bounded(any(window.stride > 1 for window in pool.op.windows), "the pool has no stride")
    where(pool.op.divisor is None, "the pool has a divisor of its own")
    f = opened(pool)
    c = _plain(Convolution.of(f.operands[0].open(convolution)))
    boxes, windows, pixels = [Window()] * len(c.sides), list(c.windows), list(c.pixels)
    for side, pixel, box in zip(*pool.op.dimensions(f), pool.op.windows, strict=True):
        if side.size != 1 or box.size != 1:
            i = _place(side, c.pixels)
            where(windows[i].stride == 1 and not box.padding, "the pool pads, or both have strides")
            boxes[i], pixels[i] = Window(box.size), pixel
            windows[i] = windows[i]._replace(stride=box.stride)
    where(all(type(side.size) is int for side in c.sides), "the image has a symbolic size")
    widths = [window.padding for window in windows]
    longer = fresh(side.size + 2 * n for side, n in zip(c.sides, widths, strict=True))
    sides = fresh(map(Window.count, boxes, sizes_of(longer)))
    average = Average(UNSIGNED, sizes_of(longer), sizes_of(sides), tuple(boxes))
    x = average.placed(padded(c.x, c.sides, widths, longer), longer, sides)
    windows = [window._replace(padding=0) for window in windows]
    return c._replace(x=x, sides=sides, windows=windows, pixels=pixels).value().arranged(f.result)


def _met(c: Convolution, i: int) -> tuple[range, ...]:
    """For each tap along a side, the places of the image that it multiplies."""
    window, side, count = c.windows[i], c.sides[i].size, c.pixels[i].size
    where(type(side) is type(count) is int, "the image has a symbolic size")
    coarse, fine = (count, side) if c.output_padding is None else (side, count)
    found = []
    for start in range(-window.padding, window.span - window.padding, window.dilation):
        first = max(-(start // window.stride), 0)
        stop = max(min(-((start - fine) // window.stride), coarse), first)
        reached = range(start, start + coarse * window.stride, window.stride)[first:stop]
        places = reached if c.output_padding is None else range(first, stop)
        found.append(places or range(0))
    return tuple(found)


@family.rule(
    match(reduction=named("sum", "mean").of(convolution=Convolve)),
    law="sum(conv(x, w), over pixels) = (for each tap, the sum of what it meets in x) @ w",
    example=Example(lambda x, w: F.conv2d(x, w, padding=1).mean((2, 3)), IMAGES, FILTERS),
    loses=Loss.CANCELLATION | Loss.RANGE,
)
def sum_of_convolution(reduction: Term, convolution: Term) -> Term:
    worth(not is_needed(convolution), "the convolution is needed anyway")
    require_room(reduction, True)
    f = opened(reduction)
    c = Convolution.of(f.operands[0].open(convolution))
    summed = [
        i for i, axis in enumerate(c.pixels) if axis.size != 1 and not without([axis], f.coupled)
    ]
    where(summed, "no side is summed whole")
    worth(sum(c.windows[i].size for i in summed) <= _MOST_SUMS, "each tap would need a loop")
    rest = without(f.coupled, [c.pixels[i] for i in summed])
    ranges, read = [_met(c, i) for i in summed], [c.sides[i] for i in summed]
    sides, windows, pixels = list(c.sides), list(c.windows), list(c.pixels)
    extra = c.output_padding and tuple(
        n * (i not in summed) for i, n in enumerate(c.output_padding)
    )
    for i in summed:
        size = windows[i].size
        sides[i], pixels[i], windows[i] = (
            Axis(size),
            Axis(1),
            Window(size, 1, (size - 1) * bool(extra)),
        )
    made = [sides[i] for i in summed]
    ranges = [each[::-1] if extra else each for each in ranges]
    x = RangeSums(UNSIGNED, sizes_of(read), sizes_of(made), tuple(ranges)).placed(c.x, read, made)
    y = c._replace(x=x, sides=sides, windows=windows, pixels=pixels, output_padding=extra).value()
    return finished(reduction, total(y, rest), f)


def _on_channels(c: Convolution, x: Indexed, w: Indexed, channels: Axes, depth: Axes) -> Indexed:
    axes = {"channels": merged_axis(channels), "depth": merged_axis(depth)}
    return c._replace(x=x, w=w, **axes).value()  # type: ignore[arg-type]


@family.rule(
    match(convolution=Convolve.of(view=View)),
    law="conv(repeat(x, along channels), w) = conv(x, sum(w, along them))",
    example=Example(lambda x, w: F.conv2d(x.repeat(1, 3, 1, 1), w), (2, 1, 8, 10), FILTERS),
    loses=Loss.ACCUMULATION,
)
def convolve_repeated_channels(convolution: Term, view: Term) -> Term:
    f = opened(convolution)
    c = Convolution.of(f)
    (x,) = c.x.open(view).operands
    channels = leaves([c.channels])
    where(c.groups == 1 and not x.spans(channels), "no channel is repeated")
    unify([c.depth], depth := fresh(sizes_of(channels)))
    kept = [own for own, axis in zip(depth, channels, strict=True) if axis in x.axes]
    w = total(c.w, without(depth, kept))
    return _on_channels(c, x, w, among(channels, x.axes), kept).arranged(f.result)


@family.rule(
    match(convolution=Convolve.of(view=View)),
    law="conv(upsample(x, n), w) = conv_transpose(x, sums of neighbouring taps of w, stride=n)",
    example=Example(
        lambda x, w: F.conv2d(x.repeat_interleave(2, 3), w, padding=1), IMAGES, FILTERS
    ),
    loses=Loss.ACCUMULATION,
)
def convolve_repeated_pixels(convolution: Term, view: Term) -> Term:
    f = opened(convolution)
    c = _plain(Convolution.of(f))
    (x,) = c.x.open(view).operands
    where(c.groups == 1 and not x.spans(c.sides), "no pixel is repeated")
    where(type(c.depth.size) is type(extent(c.filters)) is int, "the channels are symbolic")
    sides, windows = [], []
    for side, window in zip(c.sides, c.windows, strict=True):
        kept, copies = among([side], x.axes), without([side], x.axes)
        times = extent(copies)
        where(leaves([side]) == [*kept, *copies] and type(times) is int, "the image is tiled")
        is_dense = window.stride == 1 and window.padding < window.size == window.span
        where(is_dense, "the convolution has a stride, a dilation or a wide padding")
        sides.append(merged_axis(kept))
        windows.append(Window(window.size + times - 1, times, window.size - 1 - window.padding))
    taps = fresh(window.size for window in windows)
    w = Smear(UNSIGNED, sizes_of(c.taps), sizes_of(taps)).placed(c.w, c.taps, taps)
    c = c._replace(x=x, w=w, sides=sides, taps=taps, windows=windows)
    return c._replace(output_padding=(0,) * len(taps)).value().arranged(f.result)


def _is_repeated(piece: Term) -> bool:
    return source(piece).numel != piece.numel


@family.rule(
    match(convolution=Convolve.of(whole=Concat)),
    law="conv(cat(a, b), w) = conv(a, w[:, :n]) + conv(b, w[:, n:])",
    example=Example(
        lambda a, b, w: F.conv2d(torch.cat([a.expand(-1, 2, -1, -1), b], 1), w),
        *[(2, 1, 8, 10)] * 2,
        FILTERS,
    ),
    loses=Loss.ACCUMULATION,
)
def convolve_pieces(convolution: Term, whole: Term) -> Term:
    worth(any(map(_is_repeated, whole.operands)), "no piece repeats its pixels or channels")
    f = opened(convolution)
    c = Convolution.of(f)
    g = c.x.open(whole)
    joined, channels = among(g.coupled, g.result), leaves([c.channels])
    where(c.groups == 1 and channels[: len(joined)] == joined, "the pieces are not channels")
    products, start = [], 0
    for piece in g.operands:
        own: Sequence[Axis] = [*among(piece.axes, g.coupled), *channels[len(joined) :]]
        depth = Axis(extent(own))
        w = sliced(c.w, [c.depth], start, [depth])
        products.append(_on_channels(c, piece, w, own, [depth]))
        start += depth.size
    return reduce(add, products).arranged(f.result)


def _is_unscaled(addition: Term) -> bool:
    branches, _ = branches_of(addition, opened(addition).result)
    return addition.dtype.itemsize >= 4 and all(x.is_unscaled for x in branches)


@family.rule(
    match(addition=named("add", "sub")),
    law="s * conv(x, a) + t * conv(x, b) + ... = conv(x, s * a + t * pad(b) + ...)",
    example=Example(
        lambda x, a, b: F.conv2d(x, a, padding=1) + F.conv2d(x, b), IMAGES, FILTERS, (5, 3, 1, 1)
    ),
    loses=Loss.RANGE | Loss.ACCUMULATION,
    is_harmless=_is_unscaled,
)
def merge_branches(addition: Term) -> Term:
    bounded(PARTIAL_SUM not in addition.eclass.marks, "a later addition takes it in")
    is_written = addition.definition is addition and addition.eclass.op.name == "original"
    bounded(is_written, "the sum is not the program's own")
    result = opened(addition).result
    return merged(*branches_of(addition, result)).arranged(result)


@family.rule(
    match(convolution=Convolve.of(mixed=Contract)),
    law="conv(m @ x, w) = conv(x, w @ m), where m mixes channels",
    example=Example(
        lambda x, m, w: F.conv2d(F.conv2d(x, m), w, padding=1), (2, 2, 8, 10), (3, 2, 1, 1), FILTERS
    ),
    loses=Loss.CANCELLATION | Loss.RANGE,
)
def convolve_mixed(convolution: Term, mixed: Term) -> Term:
    f = opened(convolution)
    c = Convolution.of(f)
    g, channels = c.x.open(mixed), leaves([c.channels])
    m, x = g.operands if g.operands[0].varies_along(channels) else g.operands[::-1]
    is_mix = same_set(m.axes, [*channels, *g.coupled]) and not x.varies_along(channels)
    where(c.groups == 1 and is_mix and channels, "the product does not just mix channels")
    worth(hint(extent(g.coupled)) <= hint(c.channels.size), "the window would read more channels")
    depth = fresh(sizes_of(leaves(g.coupled)))
    renamed = dict(zip(leaves(g.coupled), depth, strict=True))
    unify(channels, [c.depth])
    w = contract(c.w, Indexed(m.term, [renamed.get(axis, axis) for axis in m.axes]), channels)
    return _on_channels(c, x, w, g.coupled, depth).arranged(f.result)
