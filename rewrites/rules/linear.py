"""Linear maps along some axes: pools, pads, interpolations, sums, products and convolutions."""

import torch.nn.functional as F

from eqsat_fx.rewrites.analyses.demand import is_needed
from eqsat_fx.rewrites.analyses.linearity import (
    ARITHMETIC,
    averages_few,
    is_linear_in_a_product,
    require_room,
    uniform,
)
from eqsat_fx.rewrites.conditions import bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.pointwise import Pointwise, pointwise
from eqsat_fx.rewrites.operators.resampling import Resample
from eqsat_fx.rewrites.terms.axes import among
from eqsat_fx.rewrites.terms.indexed import Indexed, opened, source
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("linear", phase="algebra", loses=Loss.CANCELLATION)
_MAPS = "Resample", "cumsum", "Contract"


def _flops(*terms: Term) -> float:
    return sum(x.op.work(x).flops for x in map(source, terms))


@family.rule(
    match(outer=named(*_MAPS, "sum", "mean").using(inner=named(*_MAPS, "Convolve"))),
    law="f(g(x)) = g(f(x)), for linear maps along different axes",
    example=Example(lambda x, w: F.avg_pool2d(F.conv2d(x, w), 2), (2, 3, 6, 8), (5, 3, 1, 1)),
    is_harmless=lambda outer, inner: averages_few(outer) or averages_few(inner),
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
    is_harmless=lambda resampled: averages_few(resampled),
)
def resample_linear(resampled: Term[Resample], term: Term[Pointwise]) -> Term:
    worth(is_linear_in_a_product(term), "no product would get smaller")
    bounded(resampled.op.shrinks, "the result is no smaller")
    f = opened(resampled)
    values = uniform(f.operands[0].open(term))
    varying = [isinstance(x, Indexed) and x.varies_along(f.coupled) for x in values]
    if term.op.name in ("mul", "div"):
        is_scaled = varying == [True, False] or (varying == [False, True] and term.op.name == "mul")
        where(is_scaled, "both factors vary")
    elif not resampled.op.keeps_constants:  # a bias fades towards the border
        where(all(isinstance(x, Indexed) and x.dtype for x in values), "an addend is a number")
        varying = [True, True]
    values = [f.on([x]) if varies else x for x, varies in zip(values, varying, strict=True)]
    return pointwise(term.op.target, *values, result=term.dtype).arranged(f.result)
