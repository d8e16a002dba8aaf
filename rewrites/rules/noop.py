"""Operators that change nothing, and views, which the operators around them absorb."""

import torch

from eqsat_fx.rewrites.conditions import bounded, where
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.constants import Iota, number
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.gather import Gather
from eqsat_fx.rewrites.operators.pointwise import arguments, cast
from eqsat_fx.rewrites.operators.slices import Concat, Slice
from eqsat_fx.rewrites.terms.axes import are_distinct, unify
from eqsat_fx.rewrites.terms.indexed import Labelled, View, opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("noop", phase="views", exact=True, loses=Loss.NONE)
_SEEN_THROUGH, _MOST_VIEWS = "a view of an operand was seen through", 16
_PAST_MATMUL, _MOST_STEPS = "a step that a view has taken since a matmul", 3


@family.rule(
    match(view=View),
    law="view(x) = x, if every element stays in its place",
    example=Example(lambda x: x.view(x.shape).clone().expand(x.shape).sin(), (3, 4)),
    replaces=True,
)
def identity_view(view: Term[View]) -> Term:
    where(view.op.is_identity, "the view moves or repeats elements")
    return view.operands[0]


@family.rule(
    match(outer=View.of(View)),
    law="view(view(x)) = view(x)",
    example=Example(lambda x: x.permute(1, 2, 0).permute(1, 2, 0).sin(), (2, 3, 4)),
    replaces=True,
)
def compose_views(outer: Term) -> Term:
    _, (x,), result, _ = opened(outer)
    return x.resolved().arranged(result)


@family.rule(
    match(part=Slice),
    law="x[0:n] = x",
    example=Example(lambda x: x.select(1, 0).sin(), (3, 1, 4)),
    replaces=True,
)
def whole_slice(part: Term[Slice]) -> Term:
    where(part.op.length == part.op.width, "the slice leaves something out")
    return part.operands[0]


@family.rule(
    match(whole=Concat),
    law="cat([x]) = x",
    example=Example(lambda x: torch.cat([x, x[:0]]).sin(), (3, 4)),
    replaces=True,
)
def single_piece(whole: Term) -> Term:
    where(len(whole.operands) == 1, "there are several pieces")
    return whole.operands[0]


@family.rule(
    match(term=Labelled.using(view=View)),
    law="f(view(x)) = view(f'(x)), where f' reads x through the view's axes",
    example=Example(lambda x, w: (x.t() @ w).t().sin(), (4, 3), (4, 5)),
    phase="normalise",
    exact=False,
    replaces=True,
    loses=Loss.ACCUMULATION | Loss.GRADIENT_SUM,
)
def absorb_view(term: Term, view: Term) -> Term:
    bounded(isinstance(view.definition.op, View), "the operand was not written as a view")
    f = opened(term)
    return f.on(f.operands).arranged(f.result)


@family.rule(
    match(term=Labelled.using(view=View)),
    law="f(y) = view(f'(x)), once y is found to equal view(x)",
    example=Example(lambda x: torch.stack(x.unbind(1)).sin(), (4, 3)),
    phase="normalise",
    exact=False,
    loses=Loss.ACCUMULATION | Loss.GRADIENT_SUM,
)
def see_through_view(term: Term, view: Term) -> Term:
    bounded(not isinstance(view.definition.op, View), "the operand was written as a view")
    bounded(not isinstance(view.operands[0].definition.op, Slice), "it is a piece of a batch")
    f = opened(term)
    i = f.position(view)
    (f.operands[i],) = f.operands[i].open(view).operands
    where(f.operands[i].term.numel == view.numel, "the view broadcasts")
    # Once f(y) = y is known, each step would offer y as the view of yet another f(f(x)).
    bounded(term.marks.count(_SEEN_THROUGH) < _MOST_VIEWS, "it has been tried on many views")
    # Or each layout in which a kernel can give its result would bring a copy of all later layers.
    past = view.operands[0].marks.count(_PAST_MATMUL)
    bounded(past <= _MOST_STEPS, "the view has come far beyond a matmul")
    term.marks += (_SEEN_THROUGH,)
    moved = f.on(f.operands)
    result = moved.arranged(f.result)
    if (past or isinstance(term.op, Contract)) and result is not moved.term:
        moved.term.marks = moved.term.marks or (_PAST_MATMUL,) * (past + 1)
    return result


@family.rule(
    match(term=named("add", "sub", "mul", "div")),
    law="x + 0 = x - 0 = x * 1 = x / 1 = x",
    example=Example(lambda x: (x * 1 + torch.zeros(4)).sin(), (3, 4)),
    phase="normalise",
    exact=False,
    replaces=True,
)
def neutral_operand(term: Term) -> Term:
    f = opened(term)
    a, b = arguments(f)
    neutral = int(term.op.name in ("mul", "div"))
    if number(a) == neutral and term.op.name in ("add", "mul") and number(b) != neutral:
        a, b = b, a
    where(number(b) == neutral, "no operand is neutral")
    where(getattr(a, "dtype", None) == term.dtype, "the operand is promoted")
    where(a.term.device == term.device, "the operand moves")
    return a.arranged(f.result)


@family.rule(
    match(reduction=named("sum", "mean", "amax", "amin", "max", "logsumexp")),
    law="sum(x) = x along an axis of size 1, and so for a mean, a maximum and the like",
    example=Example(lambda x: x.amax(1).logsumexp(0).sin(), (1, 1, 4)),
    phase="normalise",
    exact=False,
)
def reduce_one_element(reduction: Term) -> Term:
    where(reduction.numel == reduction.operands[0].numel, "the axis is longer")
    _, (x,), result, _ = opened(reduction)
    return x.arranged(result)


@family.rule(
    match(gather=Gather.using(Iota)),
    law="x[arange(n)] = x",
    example=Example(lambda x: x[torch.arange(3)[:, None], torch.arange(4)].sin(), (3, 4)),
    phase="normalise",
    exact=False,
    replaces=True,
)
def gather_in_order(gather: Term[Gather]) -> Term:
    _, (x, *indices), result, coupled = opened(gather)
    indices = [index.resolved() for index in indices]
    for index, size in zip(indices, gather.op.extents, strict=True):
        every = Iota(size, 0, 1, index.term.device)
        where(index.term.definition.op == every, "an index skips or moves elements")
    made = [axis for index in indices for axis in index.axes]
    where(are_distinct(made), "it takes a diagonal")
    unify(coupled, made)
    return x.arranged(result)


@family.rule(
    match(outer=named("cast").of(inner=named("cast"))),
    law="cast(widen(x)) = cast(x)",
    example=Example(lambda x: x.float().double().float().sin(), (3, 4)),
    phase="normalise",
    exact=False,
)
def cast_after_widening(outer: Term, inner: Term) -> Term:
    _, (wide,), result, _ = opened(outer)
    (x,) = wide.open(inner).operands
    floating = x.dtype.is_floating_point and wide.dtype.is_floating_point
    where(floating and wide.dtype.itemsize > x.dtype.itemsize > 1, "the first cast may lose digits")
    return cast(x, outer.dtype).arranged(result)
