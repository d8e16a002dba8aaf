"""Attention: a softmax between two contractions, along the axis that the second one sums.

Each rule takes one step of the spelling into a `Scores` or `Weights` term, so the steps compose in
any order. attention/partial.py defines those terms.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import egglog
import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.ranges import ABSORBING, bounds
from eqsat_fx.rewrites.attention.kernel_calls import KernelCall, kernel_calls, with_blocked_backward
from eqsat_fx.rewrites.attention.masks import anywhere, is_training, stored
from eqsat_fx.rewrites.attention.native import native_results, on_offer, suffices
from eqsat_fx.rewrites.attention.partial import MODERATE, Attention, Parts, Scores, Weights
from eqsat_fx.rewrites.conditions import where, worth
from eqsat_fx.rewrites.laws.language import EClass, member, operand, tagged
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family
from eqsat_fx.rewrites.operators.constants import constant, number
from eqsat_fx.rewrites.operators.contraction import Contract, contract
from eqsat_fx.rewrites.operators.dropout import Dropout
from eqsat_fx.rewrites.operators.pointwise import (
    Argument,
    Pointwise,
    add,
    arguments,
    cast,
    compare,
    conjunction,
    detach,
    div,
    if_else,
    mul,
    negation,
    pointwise,
)
from eqsat_fx.rewrites.operators.reductions import reduce
from eqsat_fx.rewrites.rules.softmax import EXTREMES
from eqsat_fx.rewrites.terms.axes import Axes, among, leaves, same_set, without
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, opened, source
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

feeds_softmax = egglog.relation("feeds_softmax", EClass, egg_fn="feeds_softmax")
_FLOORS = ("maximum", "clamp_min", "clamp")
QKV = (2, 5, 4), (2, 6, 4), (2, 6, 4)


def _feeds_softmax() -> Iterator[egglog.RewriteOrRule]:
    """Works back from each softmax, so that no other contraction is taken for scores."""
    n, i = egglog.vars_("n i", egglog.i64)
    result, x = egglog.vars_("result x", EClass)
    for name in ("softmax", "safe_softmax"):
        yield egglog.rule(tagged(n, egglog.String(name)), operand(n, i, x)).then(feeds_softmax(x))
    for name in ("add", "sub", "mul", "div", "neg", "where", "cast", "tanh", *_FLOORS):
        facts = feeds_softmax(result), member(n, result), tagged(n, egglog.String(name))
        yield egglog.rule(*facts, operand(n, i, x)).then(feeds_softmax(x))


family = Family("attention", phase="recognise", loses=Loss.NONE, facts=_feeds_softmax)


def step(term: Term, partial: Term) -> tuple[Opened, Parts, int, list[Indexed | Any]]:
    """A pointwise term on a partial attention: itself, the parts, their place, and the others."""
    f = opened(term)
    where(term.dtype.is_floating_point, "the result is not a float")
    x = f.operands[f.position(partial)]
    values = arguments(f)
    place = next(i for i, value in enumerate(values) if value is x)
    return f, Parts.of(x.open(partial)), place, values[:place] + values[place + 1 :]


def _scores(parts: Parts, f: Opened, dtype: torch.dtype) -> Term:
    return parts.but(bias=cast(parts.bias, dtype)).as_term(Scores, f.result, dtype).term


def _masked(parts: Parts, dtype: torch.dtype, **changes: object) -> Parts:
    return parts.but(resolution=max(parts.recipe.resolution, torch.finfo(dtype).eps), **changes)


def _tensor(value: Any, like: Term) -> Indexed:
    is_number = not isinstance(value, Indexed) and number(value) is not None
    value = constant(value, like.dtype, like.device) if is_number else value
    where(
        getattr(value, "dtype", None) and value.term.device == like.device, "the term is symbolic"
    )
    return cast(value, like.dtype)


def _is_by_a_number(term: Term, scores: Term) -> bool:
    """The kernel applies a number itself, in float32."""
    return all(number(x) is not None for x in step(term, scores)[3])


def _scaled(parts: Parts, factor: float) -> Parts:
    where(math.isfinite(factor) and factor != 0, "the scale is zero or not finite")
    recipe = parts.recipe
    change = (
        {"scale": recipe.scale * factor} if recipe.cap is None else {"cap": recipe.cap * factor}
    )
    if not parts.is_biased:
        return parts.but(**change)
    fill = recipe.fill * factor if factor > 0 or not parts.is_filled else math.inf
    added = recipe.added or abs(factor) > 1 or factor < 0
    return parts.but(bias=mul(parts.bias, factor), fill=fill, added=added, **change)


@family.rule(
    match(product=Contract.of().given(feeds_softmax)),
    law="q @ k = scores(q, k)",
    example=Example(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *QKV),
)
def start_scores(product: Term) -> Term:
    _, (q, k), result, depth = opened(product)
    return Parts.plain(q, k, depth).as_term(Scores, result, product.dtype).term


@family.rule(
    match(term=named("mul", "div", "neg").using(scores=Scores).given(feeds_softmax)),
    law="scores(q, k, bias) * t = scores(q * t, k, bias * t)",
    example=Example(lambda q, k, v, t: (q @ k.mT * t / 3).softmax(-1) @ v, *QKV, (2, 1, 1)),
    loses=Loss.HALF_RANGE,
    is_harmless=_is_by_a_number,
)
def scale_scores(term: Term, scores: Term) -> Term:
    f, parts, place, others = step(term, scores)
    factor: Any = others[0] if others else -1
    dividing = term.op.name == "div"
    where(not dividing or place == 0, "the scores are the divisor")
    parts = parts.but(bias=cast(parts.bias, term.dtype))
    if (known := number(factor)) is not None:
        where(known != 0, "the scale is zero")
        return _scores(_scaled(parts, 1 / known if dividing else known), f, term.dtype)
    where(parts.recipe.cap is None, "a tensor scales capped scores")
    axes = factor.axes if isinstance(factor, Indexed) else []
    where(not _tells_scores_apart(axes, parts), "each score has its own scale")
    on_k = among(axes, without(parts.k.axes, parts.q.axes))
    factor, scale = cast(factor, term.dtype) if axes else factor, div if dividing else mul
    x = parts.k if on_k else parts.q
    parts = parts.but(**{"k" if on_k else "q": cast(scale(cast(x, term.dtype), factor), x.dtype)})
    return _scores(_with_scaled_bias(parts, scale, factor), f, term.dtype)


def _tells_scores_apart(axes: Axes, parts: Parts) -> bool:
    q, k = parts.q.axes, parts.k.axes
    return bool(among(axes, without(k, q)) and among(axes, without(q, k)))


def _with_scaled_bias(parts: Parts, scale: Callable[..., Indexed], factor: Argument) -> Parts:
    if not parts.is_biased:
        return parts
    fill = math.inf if parts.is_filled else -math.inf
    return parts.but(bias=scale(parts.bias, factor), added=True, fill=fill)


@family.rule(
    match(term=named("mul", "div").using(scores=Scores).given(feeds_softmax)),
    law="scores(q, k, bias, gain) * m = scores(q, k, bias * m, gain * m)",
    example=Example(
        lambda q, k, v: (q @ k.mT * (m := q.new_ones(5, 6).tril()) - 1e9 * (1 - m)).softmax(-1) @ v,
        *QKV,
    ),
    loses=Loss.HALF_RANGE,
    is_harmless=lambda term, scores: not step(term, scores)[1].is_biased,
)
def multiply_scores(term: Term, scores: Term) -> Term:
    f, parts, place, (factor,) = step(term, scores)
    where(term.op.name == "mul" or place == 0, "the scores are the divisor")
    where(getattr(factor, "dtype", None), "the scale is a number")
    where(factor.term.device == term.device, "the scale is on another device")
    is_apart = _tells_scores_apart(factor.axes, parts) or parts.recipe.cap is not None
    worth(number(factor) is None and (is_apart or term.dtype == torch.half), "q or k can carry it")
    scale = div if term.op.name == "div" else mul
    gain = _gain(parts, scale, cast(factor, torch.promote_types(term.dtype, torch.float32)))
    parts = parts.but(bias=cast(parts.bias, term.dtype))
    parts = _with_scaled_bias(parts, scale, cast(factor, term.dtype))
    return _scores(parts.but(keep=gain), f, term.dtype)


def _gain(parts: Parts, scale: Callable[..., Indexed], factor: Indexed) -> Indexed:
    if parts.has_gain:
        return scale(cast(parts.keep, factor.dtype), factor)
    gain = factor if scale is mul else pointwise(torch.ops.aten.reciprocal.default, factor)
    return if_else(parts.keep, gain, 0) if parts.is_filled else gain


@family.rule(
    match(term=named("add", "sub").using(scores=Scores).given(feeds_softmax)),
    law="scores(q, k, bias) + b = scores(q, k, bias + b)",
    example=Example(lambda q, k, v, b: (q @ k.mT + b.detach()).softmax(-1) @ v, *QKV, (5, 6)),
)
def bias_scores(term: Term, scores: Term) -> Term:
    f, parts, place, (other,) = step(term, scores)
    shift = source(other.term) if isinstance(other, Indexed) else None
    shift = source(shift.operands[0]) if shift and shift.op.name == "detach" else shift
    worth(not shift or shift.op.name not in EXTREMES, "it is the shift of the softmax")
    bias = _tensor(other, term)
    if term.op.name == "sub":
        parts, bias = (parts, mul(bias, -1)) if place == 0 else (_scaled(parts, -1), bias)
    added = parts.recipe.added or bounds(bias).low < -MODERATE
    bias = add(cast(parts.bias, term.dtype), bias) if parts.is_biased else bias
    parts = _masked(parts, term.dtype, bias=bias, sum_dtype=term.dtype)
    return _scores(parts.but(added=added or parts.may_be_lifted), f, term.dtype)


@family.rule(
    match(term=named("where").using(scores=Scores).given(feeds_softmax)),
    law="where(m, scores(q, k, bias, keep), c) = scores(q, k, where(m, bias, c), keep & m)",
    example=Example(
        lambda q, k, v, m: (q @ k.mT).masked_fill(m > 1, -1e9).softmax(-1) @ v, *QKV, (5, 6)
    ),
)
def fill_scores(term: Term, scores: Term) -> Term:
    f, parts, place, (condition, other) = step(term, scores)
    where(condition.dtype == torch.bool, "the condition is not boolean")
    fill, bias = _tensor(other, term), cast(parts.bias, term.dtype)
    kept = condition if place == 1 else negation(condition)
    parts = _masked(
        parts,
        term.dtype,
        bias=if_else(condition, bias, fill) if place == 1 else if_else(condition, fill, bias),
        keep=if_else(kept, parts.keep, 0) if parts.has_gain else conjunction(parts.keep, kept),
        fill=max(parts.recipe.fill, bounds(fill).high),
    )
    return _scores(parts, f, term.dtype)


@family.rule(
    match(term=named(*_FLOORS).using(scores=Scores).given(feeds_softmax)),
    law="max(scores(q, k, bias), c) = scores(q, k, max(bias, c)), if c absorbs any score",
    example=Example(
        lambda q, k, v, b: (q @ k.mT + b).clamp_min(-1e35).softmax(-1) @ v, *QKV, (5, 6)
    ),
)
def floor_scores(term: Term[Pointwise], scores: Term) -> Term:
    f, parts, place, (floor, *ceiling) = step(term, scores)
    least = number(floor)
    where(place == 0 or term.op.name == "maximum", "the scores are the bound")
    where(least is not None and least <= ABSORBING, "a score may be clamped")
    where(ceiling in ([], [None]) and not term.op.keywords, "a score may be clamped")
    where(not is_training(parts), "a clamped score has no gradient")
    where(scores.dtype == term.dtype, "the floor promotes")
    where(parts.is_biased, "the floor can only be meant for a product that overflows")
    floor = _tensor(least, term)
    bias = pointwise(torch.ops.aten.maximum.default, parts.bias, floor)
    fill = max(parts.recipe.fill, bounds(floor).high)
    return _scores(parts.but(bias=bias, fill=fill), f, term.dtype)


@family.rule(
    match(term=named("tanh").of(scores=Scores).given(feeds_softmax)),
    law="tanh(scores(q, k)) = scores(q, k, cap=1)",
    example=Example(
        lambda q, k, v: ((q @ k.mT / 30).tanh() * 30).softmax(-1) @ v, *QKV, device="cuda"
    ),
)
def cap_scores(term: Term, scores: Term) -> Term:
    f, parts, _, _ = step(term, scores)
    where(parts.recipe.cap is None and not (parts.is_biased or parts.is_filled), "a mask is capped")
    return _scores(parts.but(cap=1.0), f, term.dtype)


@family.rule(
    match(term=named("cast").of(partial=named("Scores", "Weights"))),
    law="cast(scores) = scores, and so for weights, in a dtype at least as precise as that of q",
    example=Example(lambda q, k, v: (q @ k.mT).double().softmax(-1).to(v.dtype) @ v, *QKV),
)
def cast_stage(term: Term, partial: Term) -> Term:
    f, parts, _, _ = step(term, partial)
    precise = term.dtype == parts.q.dtype or term.dtype.itemsize > parts.q.dtype.itemsize
    where(precise, "the cast rounds more coarsely than the kernel would")
    if isinstance(partial.op, Weights):
        return parts.as_term(Weights, f.result, term.dtype).term
    if term.dtype.itemsize < partial.dtype.itemsize and parts.is_biased:
        parts = _masked(parts, term.dtype, sum_dtype=term.dtype)
    return _scores(parts, f, term.dtype)


@family.rule(
    match(softmax=named("softmax", "safe_softmax").of(scores=Scores)),
    law="softmax(scores(q, k), along an axis of k alone) = weights(q, k)",
    example=Example(lambda q, k, v: v.mT @ (k @ q.mT).softmax(-2), *QKV),
)
def softmax_of_scores(softmax: Term, scores: Term) -> Term:
    _, (x,), result, keys = opened(softmax)
    parts = Parts.of(x.open(scores))
    q, k = (parts.q, parts.k) if parts.k.varies_along(keys) else (parts.k, parts.q)
    where(leaves(keys), "there is only one key")
    where(
        k.spans(keys) and not q.varies_along(keys),
        "the softmax is not along an axis of the keys alone",
    )
    dead_rows = "zero" if softmax.op.name == "safe_softmax" else "nan"
    parts = parts.but(q=q, k=k, coupled=[*among(k.axes, keys), *parts.coupled], dead_rows=dead_rows)
    parts = parts.but(in_doubles=softmax.dtype == torch.float64)
    return parts.as_term(Weights, result, softmax.dtype).term


@family.rule(
    match(dropout=Dropout.of(weights=Weights)),
    law="dropout(weights(q, k), p) = weights(q, k, dropout=p)",
    example=Example(
        lambda q, k, v: torch.dropout((q @ k.mT).softmax(-1), 0.1, True) @ v, *QKV, device="cuda"
    ),
)
def drop_weights(dropout: Term[Dropout], weights: Term[Weights]) -> Term:
    f = opened(weights)
    where(not weights.op.recipe.dropout, "the weights are dropped twice")
    parts = Parts.of(f).but(dropout=dropout.op.probability, draw=dropout.op.draw)
    return parts.as_term(Weights, f.result, weights.dtype).term


@family.rule(
    match(product=Contract.using(gated=named("mul").using(weights=Weights))),
    law="(weights * t) @ v = (weights @ v) * t or weights @ (t * v), as the axes of t allow",
    example=Example(lambda q, k, v, t: ((q @ k.mT).softmax(-1) * t) @ v, *QKV, (2, 1, 1)),
    loses=Loss.HALF_RANGE,
)
def gate_weights(product: Term, gated: Term, weights: Term) -> Term:
    f = opened(product)
    g = f.operands[f.position(gated)].open(gated)
    v, w = f.operands[1 - f.position(gated)], g.operands[g.position(weights)]
    gates = [x for x in arguments(g) if x is not w]
    where(len(gates) == 1 and {x.dtype for x in g.operands} == {product.dtype}, "the gate promotes")
    (gate,) = gates
    if not isinstance(gate, Indexed) or not gate.varies_along(f.coupled):
        return mul(contract(w, v, f.coupled), gate).arranged(f.result)
    where(v.spans(gate.axes), "each weight has its own gate")
    return contract(w, mul(v, gate), f.coupled).arranged(f.result)


@family.rule(
    match(product=Contract.using(hidden=named("where").using(weights=Weights))),
    law="where(m, weights, 0) @ v = where(any(m), weights @ where(m, v, 0), 0)",
    example=Example(
        lambda q, k, v, m: (q @ k.mT).softmax(-1).masked_fill(m > 1, 0) @ v, *QKV, (5, 1)
    ),
)
def hide_weights(product: Term, hidden: Term, weights: Term) -> Term:
    f = opened(product)
    condition, *branches = f.operands[f.position(hidden)].open(hidden).operands
    v, first = f.operands[1 - f.position(hidden)], branches[0].term.equals(weights)
    w, zero = branches if first else branches[::-1]
    where(number(zero) == 0 and w.dtype == product.dtype, "the weights are not zeroed")
    where(condition.dtype == torch.bool, "the condition is not boolean")
    kept = condition if first else negation(condition)
    shown = kept
    if kept.varies_along(f.coupled):
        where(v.spans(kept.axes), "each weight has its own mask")
        shown, v = reduce("any", kept, among(kept.axes, f.coupled)), if_else(kept, v, 0)
    if not (w.term.requires_grad or v.term.requires_grad):
        return if_else(shown, contract(w, v, f.coupled), 0).arranged(f.result)
    if shown is kept and setting.current().accurate:
        # Eager keeps an infinite v that no row shows from the gradients of q and k.
        v = if_else(anywhere(shown, without(shown.axes, v.axes)), v, 0)
    attention = _without_nan_weights(Parts.of(w.open(weights)), v, f, shown)
    return if_else(shown, attention, 0).arranged(f.result)


def _without_nan_weights(parts: Parts, v: Indexed, f: Opened, shown: Indexed) -> Indexed:
    """Hiding a row of NaN weights afterwards would still leave NaN in the gradient of v."""
    where(same_set(f.coupled, parts.keys), "the product does not sum over the softmax's axis")
    where(v.dtype == parts.q.dtype, "the two products run in different dtypes")
    q = if_else(shown, parts.q, 0) if parts.q.spans(shown.axes) else parts.q
    parts = parts.but(q=q, rest=[v])
    if parts.recipe.dead_rows != "nan" or bounds(parts.bias).low > -math.inf:
        return parts.as_term(Attention, f.result, v.dtype)
    peak = reduce("amax", parts.bias, among(parts.bias.axes, parts.keys))
    poison = if_else(compare("eq", peak, -math.inf), constant(math.nan, v.dtype, v.term.device), 0)
    return add(parts.but(dead_rows="zero").as_term(Attention, f.result, v.dtype), poison)


@family.rule(
    match(product=Contract.using(weights=Weights)),
    law="weights(q, k) @ v = attention(q, k, v), if the product sums over the keys",
    example=Example(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *QKV),
)
def attend(product: Term, weights: Term) -> Term:
    f = opened(product)
    i = f.position(weights)
    parts, v = Parts.of(f.operands[i].open(weights)), f.operands[1 - i]
    where(
        same_set(f.coupled, parts.keys), "the second product does not sum over the softmax's axis"
    )
    where(v.dtype == parts.q.dtype, "the two products run in different dtypes")
    return parts.but(rest=[v]).as_term(Attention, f.result, product.dtype).term


@family.rule(
    match(attention=Attention),
    law="attention(q, k, v) = scaled_dot_product_attention(q, k, v, mask, is_causal)",
    example=Example(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *QKV),
    phase="kernels",
)
def fuse_attention(attention: Term) -> Equalities:
    f = opened(attention)
    parts = Parts.of(f)
    results = on_offer(parts, native_results(parts), KernelCall.result)
    return [(attention, x.arranged(f.result)) for x in results]


@family.rule(
    match(attention=Attention),
    law="attention(q, k, v, learned bias) = the fused forward, with a backward in blocks",
    example=Example(lambda q, k, v, b: (q @ k.mT + b).softmax(-1) @ v, *QKV, (5, 6)),
    phase="kernels",
)
def fuse_learned_bias(attention: Term) -> Equalities:
    f = opened(attention)
    parts = Parts.of(f)
    worth(
        attention.device.type == "cpu" and parts.bias.term.requires_grad,
        "the kernel's own backward serves",
    )
    worth(not suffices(parts), "our own kernel gives the bias its gradient")
    where(not setting.current().portable, "the CPU kernel gives a bias no gradient")
    where(parts.recipe.dead_rows == "nan", "a row of -inf must give 0")
    where(not parts.has_gain, "each score has its own scale")
    where(
        parts.bias.dtype == parts.q.dtype and parts.q.dtype.itemsize >= 4, "the scores are rounded"
    )
    parts = parts.but(bias=stored(parts.bias, parts))
    q, k, bias, keep, v = (detach(x) if x.term.requires_grad else x for x in parts.operands)
    fixed = parts.but(q=q, k=k, bias=bias, keep=keep, rest=[v])
    for call in kernel_calls(fixed):
        result = fixed.as_term(Attention, call.dims.of_result(), attention.dtype)
        yield attention, with_blocked_backward(result, parts, call.dims).arranged(f.result)
