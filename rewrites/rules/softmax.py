"""The ways to write a softmax out."""

import math

import torch
from torch import Tensor

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import where
from eqsat_fx.rewrites.laws.equations import rule
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.pointwise import cast, mul
from eqsat_fx.rewrites.operators.reductions import rowwise
from eqsat_fx.rewrites.terms.axes import Axes, are_distinct, same_set, unify
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("softmax", phase="recognise", loses=Loss.NONE)


@rule(lambda x: x.exp() / x.exp().sum(-1, True), family=family)
def softmax_written_out(x: Tensor) -> Tensor:
    return x.softmax(-1)


@rule(lambda x: x.log_softmax(-1).exp(), family=family)
def exp_of_log_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@rule(lambda x: (x - x.logsumexp(-1, True)).exp(), family=family)
def exp_of_normalised(x: Tensor) -> Tensor:
    return x.softmax(-1)


@rule(lambda x: (x - x.exp().sum(-1, True).log()).exp(), family=family)
def exp_of_log_written_out(x: Tensor) -> Tensor:
    return x.softmax(-1)


@rule(lambda x, y: x * y.sum(-1, True).reciprocal(), family=family)
def times_reciprocal(x: Tensor, y: Tensor) -> Tensor:
    return x / y.sum(-1, True)


@rule(
    lambda x, v: x.exp().bmm(v) / x.exp().sum(-1, True),
    inputs=[(2, 3, 4), (2, 4, 5)],
    loses=Loss.HALF_RANGE,
    family=family,
)
def normalise_first(x: Tensor, v: Tensor) -> Tensor:
    return x.softmax(-1).bmm(v)


@rule(lambda x: torch.where(~(~(x == -math.inf)).any(-1, True), 0.0, x.softmax(-1)), family=family)
def guarded_softmax(x: Tensor) -> Tensor:
    return torch.ops.aten._safe_softmax(x, -1)


# These two range over the extremes, detached before or after, on either side, and over dtypes.
EXTREMES = "amax", "max", "amin"
SHIFTED = named("sub").using(named(*EXTREMES, "detach"))


@family.rule(
    match(softmax=named("softmax").of(difference=SHIFTED)),
    law="softmax(x - max(x)) = softmax(x) and softmax(max(x) - x) = softmax(-x), and so for min",
    example=Example(lambda x: (x - x.amax(1, keepdim=True).detach()).softmax(1), (3, 4)),
)
def unshift_softmax(softmax: Term, difference: Term) -> Term:
    _, (shifted,), result, keys = opened(softmax)
    return _softmax(shifted.open(difference), keys, result, softmax.dtype)


@family.rule(
    match(softmax=named("softmax").of(widened=named("cast").of(difference=SHIFTED))),
    law="softmax(widen(x - max(x))) = softmax(widen(x))",
    example=Example(
        lambda x: ((y := x.float()) - y.amax(1, keepdim=True)).double().softmax(1), (3, 4)
    ),
)
def unshift_upcast_softmax(softmax: Term, widened: Term, difference: Term) -> Term:
    where(widened.dtype.itemsize > difference.dtype.itemsize, "the cast rounds")
    where(difference.dtype.is_floating_point, "the difference may wrap around")
    _, (wide,), result, keys = opened(softmax)
    (shifted,) = wide.open(widened).operands
    return _softmax(shifted.open(difference), keys, result, softmax.dtype)


def _softmax(difference: Opened, keys: Axes, result: Axes, dtype: torch.dtype) -> Term:
    """Only the row's own maximum or minimum is sure to be finite wherever the row is."""
    x, peak = difference.operands
    if is_negated := peak.varies_along(keys):
        x, peak = peak, x
    # A gradient through the maximum cancels the rounding error of a row that is nearly one-hot.
    # So that softmax keeps its shift, unless it is fused.
    shifts = [True] * (peak.term.requires_grad and setting.current().accurate)
    peak = _undetached(peak)
    where(peak.term.definition.op.name in EXTREMES, "the shift is not a maximum")
    where(not peak.varies_along(keys), "the shift varies along the row")
    _, (operand,), _, over = peak.open(peak.term.definition)
    operand = _undetached(operand)
    where(operand.term.equals(x.term), "the maximum is of another value")
    unify(x.axes, operand.axes)
    where(are_distinct(result) and same_set(over, keys), "the maximum is not the row's")
    x = mul(cast(x, dtype), -1 if is_negated else 1)
    return rowwise("softmax", x, keys, *shifts).arranged(result)


def _undetached(x: Indexed) -> Indexed:
    written = x.term.definition
    return x.open(written).operands[0] if written.op.name == "detach" else x
