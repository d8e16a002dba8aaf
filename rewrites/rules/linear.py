"""Linear maps along some axes: pools, pads, interpolations, sums, products and convolutions."""

import math
from dataclasses import replace

import torch.nn.functional as F

from eqsat_fx.rewrites.analyses.demand import is_needed
from eqsat_fx.rewrites.analyses.linearity import (
    ARITHMETIC,
    is_linear_in_a_product,
    may_go_anywhere,
    may_go_first,
    require_room,
    scaled_or_summed,
    uniform,
)
from eqsat_fx.rewrites.conditions import bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.pointwise import Pointwise, div, pointwise
from eqsat_fx.rewrites.operators.reductions import reduce
from eqsat_fx.rewrites.operators.resampling import Average, Resample
from eqsat_fx.rewrites.operators.spatial import Window
from eqsat_fx.rewrites.terms.axes import among, leaves, unify, without
from eqsat_fx.rewrites.terms.indexed import Indexed, opened, source
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("linear", phase="algebra", loses=Loss.CANCELLATION)
_MAPS = "Resample", "cumsum", "Contract"
_LONGEST = 16
"""The elements of a window that two pools may become."""


def _stays_accurate(outer: Term, inner: Term) -> bool:
    is_early = inner.op.library and may_go_first(outer, outer)
    return is_early or may_go_anywhere(inner, outer) or may_go_anywhere(outer, outer)


def _flops(*terms: Term) -> float:
    return sum(x.op.work(x).flops for x in map(source, terms))


@family.rule(
    match(outer=named(*_MAPS, "sum", "mean").using(inner=named(*_MAPS, "Convolve"))),
    law="f(g(x)) = g(f(x)), for linear maps along different axes",
    example=Example(lambda x, w: F.avg_pool2d(F.conv2d(x, w), 2), (2, 3, 6, 8), (5, 3, 1, 1)),
    is_harmless=_stays_accurate,
)
def commute_maps(outer: Term, inner: Term) -> Term:
    is_algebra = isinstance(outer.op, Contract) or outer.op.reduces
    worth(not (is_algebra and isinstance(inner.op, Contract)), "the algebra family has that law")
    worth(not is_needed(inner), "the first map is needed anyway")
    where(outer.dtype.is_floating_point, "it is no float")
    require_room(outer, not isinstance(outer.op, Resample))
    f = opened(outer)
    i = f.position(inner)
    g, others = f.operands[i].open(inner), f.operands[:i] + f.operands[i + 1 :]
    along = among(f.coupled, g.result)
    is_shared = among(along, g.coupled) or any(x.varies_along(g.coupled) for x in others)
    where(not is_shared, "the two maps share an axis")
    places = [j for j, x in enumerate(g.operands) if x.varies_along(along)]
    where(len(places) == 1 and g.operands[places[0]].spans(along), "both factors vary")
    first = g.operands[places[0]] = f.on([*others[:i], g.operands[places[0]], *others[i:]])
    second = g.on(g.operands)
    is_less = _flops(first.term, second.term) < 0.9 * _flops(outer, inner)
    bounded(is_less, "the other order is no less work")
    return second.arranged(f.result)


@family.rule(
    match(resampled=Resample.of(term=named(*ARITHMETIC))),
    law="f(a + b) = f(a) + f(b), and f(a * s) = f(a) * s, for a pool or an interpolation",
    example=Example(
        lambda x, w, b: F.avg_pool2d(F.conv2d(x, w, b), 2), (2, 3, 6, 8), (5, 3, 1, 1), (5,)
    ),
    is_harmless=lambda resampled: may_go_first(resampled, resampled),
)
def resample_linear(resampled: Term[Resample], term: Term[Pointwise]) -> Term:
    worth(is_linear_in_a_product(term), "no product would get smaller")
    bounded(resampled.op.shrinks, "the result is no smaller")
    f = opened(resampled)
    values, varying = scaled_or_summed(f.operands[0].open(term), f.coupled)
    if term.op.name in ("add", "sub") and not resampled.op.keeps_constants:  # at the border
        where(all(isinstance(x, Indexed) and x.dtype for x in values), "an addend is a number")
        varying = [True, True]
    values = [f.on([x]) if varies else x for x, varies in zip(values, varying, strict=True)]
    return pointwise(term.op.target, *values, result=term.dtype).arranged(f.result)


@family.rule(
    match(addition=named("add", "sub").of(left=Resample, right=Resample)),
    law="f(a) + f(b) = f(a + b), for a pool or an interpolation",
    example=Example(
        lambda a, b: F.avg_pool2d(a, 2, 1) - F.avg_pool2d(b, 2, 1), (2, 3, 6, 8), (2, 3, 6, 8)
    ),
    is_harmless=lambda addition, left: may_go_anywhere(left, addition),
)
def resample_once(addition: Term[Pointwise], left: Term[Resample], right: Term[Resample]) -> Term:
    where(replace(left.op, signature=right.op.signature) == right.op, "the maps differ")
    f = opened(addition)
    g, h = (x.open(term) for x, term in zip(uniform(f), (left, right), strict=True))
    (sides, pixels), (others, same) = left.op.dimensions(g), right.op.dimensions(h)
    where(leaves(pixels) == leaves(same), "the maps run along different axes")
    unify(sides, others)
    return g.on([pointwise(addition.op.target, *g.operands, *h.operands)]).arranged(f.result)


@family.rule(
    match(outer=named("Average", "sum", "mean").of(inner=Average)),
    law="mean(avg_pool(x)) = mean(x), and two pools are one, if the first one's windows tile x",
    example=Example(lambda x: F.avg_pool2d(F.avg_pool2d(x, 2), 2, 1), (2, 3, 6, 8)),
    loses=Loss.HALF_RANGE,
    is_harmless=lambda outer: outer.op.name != "sum",
)
def compose_averages(outer: Term, inner: Term[Average]) -> Term:
    where(inner.op.tiles, "the windows overlap, or leave something out")
    f = opened(outer)
    g = f.operands[0].open(inner)
    (x,), (sides, pixels) = g.operands, inner.op.dimensions(g)
    if isinstance(outer.op, Average):
        own, made = outer.op.dimensions(f)
        is_plain = outer.op.windows and outer.op.divisor is None
        where(is_plain and not any(w.padding for w in outer.op.windows), "the second pool pads")
        where([leaves([a]) for a in own] == [leaves([a]) for a in pixels], "the sides differ")
        pairs = list(zip(outer.op.windows, inner.op.frames, strict=True))
        windows = [Window(a.size * b.size, a.stride * b.size) for a, b in pairs]
        where(math.prod(w.size for w in windows) <= _LONGEST, "a pool adds one element at a time")
        both = outer.op.sliding(windows, inner.op.image, outer.op.pixels)
        return both.placed(x, sides, made).arranged(f.result)
    where(not without(pixels, f.coupled), "not all the pixels are reduced")
    require_room(outer, outer.op.name == "sum")
    y = reduce(outer.op.name, x, [*without(f.coupled, pixels), *sides])
    return (y if outer.op.name == "mean" else div(y, inner.op.averaged)).arranged(f.result)
