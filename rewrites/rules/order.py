"""A choice by order moves before a function that keeps order, and a sort stops where it is read."""

import math

import torch.nn.functional as F

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.linearity import uniform
from eqsat_fx.rewrites.analyses.ranges import bounds
from eqsat_fx.rewrites.conditions import Refusal, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.gather import take_along
from eqsat_fx.rewrites.operators.pointwise import Argument, Bias, Pointwise
from eqsat_fx.rewrites.operators.resampling import MaxPool
from eqsat_fx.rewrites.operators.slices import Slice, sliced
from eqsat_fx.rewrites.operators.sorting import Sorted, Top
from eqsat_fx.rewrites.terms.axes import Axis, around, extent, leaves
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.sizes import hint, normal, quotient
from eqsat_fx.rewrites.terms.term import Term

family = Family("order", phase="algebra", loses=Loss.NONE)
_RISING = ("relu", "sigmoid", "tanh", "exp", "clamp", "clamp_min", "clamp_max", "hardtanh")


def _is_positive(x: Argument) -> bool:
    if isinstance(x, Indexed):
        return bool(x.dtype) and bounds(x).low > 0 and bounds(x).high < math.inf
    return 0 < (number(x) or 0) < math.inf


@family.rule(
    match(
        choice=named("MaxPool", "amax", "amin", "max").of(
            step=named(*_RISING, "leaky_relu", "add", "sub", "mul", "div")
        )
    ),
    law="max(f(x)) = f(max(x)), if f never falls, and so for min and a max pool",
    example=Example(lambda x: F.max_pool2d(x.relu(), 2), (2, 3, 6, 8)),
)
def choose_before_monotone(choice: Term, step: Term[Pointwise]) -> Term:
    worth(hint(choice.numel) < hint(step.numel), "nothing is left out")
    where(step.dtype.is_floating_point and not isinstance(step.op, Bias), "it rounds otherwise")
    # Only a ReLU makes no tie by rounding, other than ties whose gradient is 0.
    has_gradient = step.requires_grad or setting.current().has_backward
    where(step.op.name == "relu" or not has_gradient, "a gradient could go to another element")
    if isinstance(choice.op, MaxPool):
        is_met = all(w.dilation == 1 or not w.padding for w in choice.op.frames)
        where(is_met, "a window may see nothing but padding")
    f = opened(choice)
    g = f.operands[0].open(step)
    x, *others = uniform(g)
    if step.op.name in ("add", "mul") and not (
        isinstance(x, Indexed) and x.varies_along(f.coupled)
    ):
        x, others = others[0], [x]
    where(isinstance(x, Indexed) and x.varies_along(f.coupled), "the function may fall")
    tensors = [y for y in others if isinstance(y, Indexed)]
    where(not any(y.varies_along(f.coupled) for y in tensors), "the function varies in a window")
    if step.op.name in ("mul", "div", "leaky_relu"):
        where(all(map(_is_positive, others)), "the scale may not be positive")
    return g.on([f.on([y]) if y is x else y for y in g.operands]).arranged(f.result)


@family.rule(
    match(part=Slice.of(ranked=Sorted)),
    law="sort(x)[:k] = topk(x, k), with ties in the order that the sort gives them",
    example=Example(lambda x: x.sort(descending=True).values[:, :2].sin(), (3, 9)),
    phase="narrow",
)
def sort_only_the_top(part: Term[Slice], ranked: Term[Sorted]) -> Equalities:
    f, cut = opened(ranked), part.op
    (x,), row = f.operands, leaves(f.coupled)
    before, after = around(x.axes, row)
    start, stop = (quotient(n, extent(after)) for n in (cut.start, cut.stop))
    if cut.rows != extent(before) or start is None or stop is None:
        raise Refusal("the slice is not along the sorted axis")
    is_last = hint(start) > hint(normal(extent(row) - stop))
    count = normal(extent(row) - start) if is_last else stop
    where(type(count) is int, "the number that is read is symbolic")
    worth(2 * count <= hint(extent(row)), "most of the row is read")
    top = Axis(count)

    def best(gives_places: bool) -> Indexed:
        op = Top(UNSIGNED, ranked.op.descending, ranked.op.is_stable, gives_places, count, is_last)
        return op.built([x], [*before, top, *after], [*row, top])

    def read(y: Indexed) -> Term:
        wanted = Axis(normal(stop - start))
        return y.term if count == 1 else sliced(y, [top], 0 if is_last else start, [wanted]).term

    if not (ranked.op.gives_places or ranked.requires_grad):
        yield part, read(best(False))
    # A tie sends a row back to the sort, so the top-k must cost little beside that.
    is_cheap = x.dtype.itemsize >= 4 and 16 * count <= hint(extent(row))
    if is_cheap and not setting.current().portable and x.term.device.type == "cpu":
        places = best(True)
        yield part, read(places if ranked.op.gives_places else take_along(x, places, row))
