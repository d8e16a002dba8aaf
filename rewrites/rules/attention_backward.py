"""The backward of attention in a joint graph, replaced together with its forward.

With P the weights and dO the incoming gradient, autograd wrote

    dS = P * (dP - sum(P * dP)), where dP = dO @ v
    dq = dS @ k        dk = dS @ q        dv = P @ dO

and took dS back through each scale, cast and fill of the scores. The three gradients and the result
share one kernel, so extraction switches them together or not at all.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from eqsat_fx.rewrites.attention.native import native_gradients, on_offer
from eqsat_fx.rewrites.attention.partial import Parts, ScoresGradient, Weights
from eqsat_fx.rewrites.conditions import where
from eqsat_fx.rewrites.laws.equations import rule
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.pointwise import mul
from eqsat_fx.rewrites.operators.reductions import SoftmaxGradient
from eqsat_fx.rewrites.rules.attention import QKV, step
from eqsat_fx.rewrites.terms.axes import Axes, are_distinct, same_set, unify, union, without
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.patterns import Same, match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("attention", phase="recognise", loses=Loss.NONE, keeps_gradients=False)
EXAMPLE = Example(
    lambda q, k, v, m: (q @ k.mT / 3).masked_fill(m > 1, -1e9).softmax(-1) @ v,
    *QKV,
    (5, 6),
    graph="joint",
)


def _identify(xs: Sequence[Indexed], ys: Sequence[Indexed], *contexts: Axes) -> None:
    """Requires that two lists hold the same values, and lines up their axes."""
    where(all(x.term.equals(y.term) for x, y in zip(xs, ys, strict=True)), "the operands differ")
    for x, y in zip(xs, ys, strict=True):
        unify(x.axes, y.axes)
    where(all(map(are_distinct, contexts)), "the operands are read along other axes")


@rule(lambda g, p: -p * (g * p).sum(-1, True) + g * p, family=family)
def softmax_gradient_fused(g: Tensor, p: Tensor) -> Tensor:
    return torch.ops.aten._softmax_backward_data(g, p, -1, p.dtype)


@rule(lambda g, p: g * p - p * (g * p).sum(-1, True), family=family)
def softmax_gradient_written_out(g: Tensor, p: Tensor) -> Tensor:
    return torch.ops.aten._softmax_backward_data(g, p, -1, p.dtype)


def _start(gradient: Term, casts: Sequence[Term], product: Term, weights: Term) -> Term:
    _, (dp, p), result, keys = opened(gradient)
    parts = Parts.of(p.open(weights))
    where(not parts.has_gain, "each score has its own scale")
    for cast in casts:
        where(cast.dtype.itemsize > product.dtype.itemsize, "the gradient is rounded")
        (dp,) = dp.open(cast).operands
    a, b = dp.open(product).operands
    v, incoming = (a, b) if a.varies_along(keys) else (b, a)
    where(same_set(keys, parts.keys) and not incoming.varies_along(keys), "it is not dO @ v")
    where(v.spans(keys) and v.dtype == parts.q.dtype, "the values do not fit the kernel")
    summed = without(v.axes, result)
    where(same_set(summed, without(incoming.axes, result)), "it is not dO @ v")
    return parts.but(rest=[v, incoming]).as_term(ScoresGradient, result, gradient.dtype).term


@family.rule(
    match(gradient=SoftmaxGradient.of(product=Contract, weights=Weights)),
    law="softmax_gradient(dO @ v, weights(q, k)) = dscores(q, k, v, dO)",
    example=EXAMPLE,
)
def start_scores_gradient(gradient: Term, product: Term, weights: Term) -> Term:
    return _start(gradient, [], product, weights)


@family.rule(
    match(gradient=SoftmaxGradient.of(cast=named("cast").of(product=Contract), weights=Weights)),
    law="softmax_gradient(widen(dO @ v), weights(q, k)) = dscores(q, k, v, dO)",
    example=Example(
        lambda q, k, v: (q @ k.mT).double().softmax(-1).to(v.dtype) @ v, *QKV, graph="joint"
    ),
)
def start_upcast_scores_gradient(gradient: Term, cast: Term, product: Term, weights: Term) -> Term:
    return _start(gradient, [cast], product, weights)


def _conjuncts(x: Indexed, wanted: bool = True) -> Iterator[tuple[Indexed, bool]]:
    """Values, each with the truth that it must have for `x` to be `wanted`."""
    term = x.term.definition
    if term.op.name == "not" and term.operands[0].dtype == term.dtype:
        yield from _conjuncts(x.open(term).operands[0], not wanted)
    elif term.op.name == "and" and wanted:
        for operand in x.open(term).operands:
            yield from _conjuncts(operand)
    else:
        yield x, wanted


@family.rule(
    match(term=named("mul", "div", "cast", "where").using(partial=ScoresGradient)),
    law="dscores * c, cast(dscores) and where(keep, dscores, 0) are dscores",
    example=EXAMPLE,
)
def follow_scores_gradient(term: Term, partial: Term[ScoresGradient]) -> Term:
    f, parts, place, others = step(term, partial)
    factor, unmasked = partial.op.factor, partial.op.unmasked
    where(term.numel == partial.numel, "the gradient is broadcast")
    where(term.dtype == parts.q.dtype or term.dtype.itemsize > parts.q.dtype.itemsize, "it rounds")
    if term.op.name == "where":
        where(number(others[1]) == 0, "the gradient is not zeroed")
        masks = list(_conjuncts(parts.keep))
        for x, truth in _conjuncts(others[0], place == 1):
            found = {i for i, (y, wanted) in enumerate(masks) if y.equals(x) and wanted == truth}
            where(found, "the mask is not the forward's")
            unmasked |= found
    elif others:
        scale = number(others[0]) or 0
        where(scale and (place == 0 or term.op.name == "mul"), "the scale is not a known number")
        factor = factor * scale if term.op.name == "mul" else factor / scale
    return parts.as_term(
        ScoresGradient, f.result, term.dtype, factor=factor, unmasked=unmasked
    ).term


def _queries(parts: Parts) -> Axes:
    return without(
        union(parts.q.axes, parts.bias.axes, parts.keep.axes), [*parts.k.axes, *parts.v.axes]
    )


def _gradients(parts: Parts) -> list[list[Indexed]]:
    """Those of q, k and v, by each kernel call that is on offer."""
    incoming = parts.rest[1]
    ours = list(native_gradients(parts, incoming))
    return on_offer(parts, ours, lambda call: call.gradients(incoming))


@family.rule(
    match(product=Contract.using(partial=ScoresGradient)),
    law="dscores @ k and dscores @ q are the kernel's gradients of q and k",
    example=EXAMPLE,
    phase="kernels",
)
def fuse_score_gradients(product: Term, partial: Term[ScoresGradient]) -> Equalities:
    f = opened(product)
    i = f.position(partial)
    parts, other = Parts.of(f.operands[i].open(partial)), f.operands[1 - i]
    zeroed = len(partial.op.unmasked) == len(list(_conjuncts(parts.keep)))
    where(zeroed or parts.recipe.fill == -math.inf, "filled scores would get a gradient")
    of_q = same_set(f.coupled, parts.keys)
    _identify([parts.k if of_q else parts.q], [other], [*f.result, *f.coupled], f.operands[i].axes)
    where(of_q or same_set(f.coupled, _queries(parts)), "the product does not sum over all queries")
    for dq, dk, _ in _gradients(parts):
        gradient = dq if of_q else dk
        where(same_set(gradient.axes, f.result), "the gradient has other axes")
        yield product, mul(gradient, partial.op.factor / parts.recipe.scale).arranged(f.result)


_INCOMING = Same()


@family.rule(
    match(
        product=Contract.using(_INCOMING, weights=Weights),
        partial=ScoresGradient.of(..., ..., ..., ..., ..., _INCOMING),
    ),
    law="weights @ dO is the kernel's gradient of v",
    example=EXAMPLE,
    phase="kernels",
)
def fuse_value_gradient(product: Term, weights: Term, partial: Term) -> Equalities:
    f, g = opened(product), opened(partial)
    i, parts = f.position(weights), Parts.of(g)
    forward = Parts.of(f.operands[i].open(weights))
    where(forward.recipe == parts.recipe, "the weights differ")
    given, expected = [*forward.operands, f.operands[1 - i]], [*parts.operands[:4], parts.rest[1]]
    _identify(given, expected, [*f.result, *f.coupled], g.result)
    where(same_set(forward.keys, parts.keys), "the weights differ")
    where(same_set(f.coupled, _queries(parts)), "the product does not sum over all queries")
    for _, _, gradient in _gradients(parts):
        where(same_set(gradient.axes, f.result), "the gradient has other axes")
        yield product, gradient.arranged(f.result)
