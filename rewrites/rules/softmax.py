"""The ways to write a softmax out."""

import math

import torch

from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.contraction import Contract, contract
from eqsat_fx.rewrites.operators.pointwise import arguments, cast, div
from eqsat_fx.rewrites.operators.reductions import rowwise
from eqsat_fx.rewrites.refusal import require
from eqsat_fx.rewrites.terms.axes import Axes, Axis, are_distinct, leaves, unify
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.patterns import named
from eqsat_fx.rewrites.terms.term import Term

rule = Family("softmax", phase="recognise", loses=Loss.NONE)
EXP, SUM = named("exp"), named("sum")
SHIFTED = named("sub").of(..., named("amax", "max", "detach"))


def rows_of(x: Indexed, reduced: Indexed, reduction: Term, context: Axes) -> list[Axis]:
    """The axes of `x` that `reduction` runs over, given that it lines up with `x` again."""
    _, (operand,), _, over = reduced.open(reduction)
    return _lined_up(x, operand, over, context)


def _lined_up(x: Indexed, operand: Indexed, over: Axes, context: Axes) -> list[Axis]:
    require(operand.term.equals(x.term), "the reduction is of another value")
    unify(x.axes, operand.axes)
    require(are_distinct(context), "the reduction is broadcast along another axis")
    return leaves(over)


def _undetached(x: Indexed) -> Indexed:
    written = x.term.definition
    return x.open(written).operands[0] if written.op.name == "detach" else x


@rule(
    named("div").of(EXP, SUM),
    law="exp(x) / sum(exp(x)) = softmax(x)",
    example=Example(lambda x: x.exp() / x.exp().sum(1, keepdim=True), (3, 4)),
)
def softmax_written_out(quotient: Term, exp: Term, total: Term) -> Term:
    _, (e, z), result, _ = opened(quotient)
    over = rows_of(e, z, total, result)
    (x,) = e.open(exp).operands
    require(x.dtype == quotient.dtype, "the exponential promotes")
    return rowwise("softmax", x, over).arranged(result)


@rule(
    named("softmax").of(SHIFTED),
    law="softmax(x - max(x)) = softmax(x)",
    example=Example(lambda x: (x - x.amax(1, keepdim=True).detach()).softmax(1), (3, 4)),
)
def unshift_softmax(softmax: Term, difference: Term, shift: Term) -> Term:
    _, (shifted,), result, keys = opened(softmax)
    return rowwise("softmax", _unshifted(shifted, difference, keys, result), keys).arranged(result)


@rule(
    named("softmax").of(named("cast").of(SHIFTED)),
    law="softmax(widen(x - max(x))) = softmax(widen(x))",
    example=Example(
        lambda x: ((y := x.float()) - y.amax(1, keepdim=True)).double().softmax(1), (3, 4)
    ),
)
def unshift_upcast_softmax(softmax: Term, widened: Term, difference: Term, shift: Term) -> Term:
    require(widened.dtype.itemsize > difference.dtype.itemsize, "the cast rounds")
    require(difference.dtype.is_floating_point, "the difference may wrap around")
    _, (wide,), result, keys = opened(softmax)
    x = _unshifted(wide.open(widened).operands[0], difference, keys, result)
    return rowwise("softmax", cast(x, softmax.dtype), keys).arranged(result)


def _unshifted(shifted: Indexed, difference: Term, keys: Axes, result: Axes) -> Indexed:
    x, peak = shifted.open(difference).operands
    peak = _undetached(peak)
    require(peak.term.definition.op.name in ("amax", "max"), "the shift is not a maximum")
    require(not peak.varies_along(keys), "the shift varies along the row")
    _, (operand,), _, over = peak.open(peak.term.definition)
    # Only the row's own maximum is sure to be finite wherever the row is.
    rows = _lined_up(x, _undetached(operand), over, result)
    require(set(rows) == set(leaves(keys)), "the maximum is not the row's")
    return x


@rule(
    named("div").of(Contract.using(EXP), SUM),
    law="(exp(x) @ v) / sum(exp(x)) = softmax(x) @ v",
    example=Example(lambda x, v: x.exp() @ v / x.exp().sum(1, keepdim=True), (3, 4), (4, 5)),
    loses=Loss.HALF_RANGE,
)
def normalise_first(quotient: Term, product: Term, exp: Term, total: Term) -> Term:
    _, (mixed, z), result, _ = opened(quotient)
    f = mixed.open(product)
    e, v = f.operands[f.position(exp)], f.operands[1 - f.position(exp)]
    over = rows_of(e, z, total, [*result, *f.coupled])
    require(set(over) == set(leaves(f.coupled)), "the sum is not along the contracted axis")
    (x,) = e.open(exp).operands
    require(x.dtype == quotient.dtype, "the exponential promotes")
    return contract(rowwise("softmax", x, over), v, over).arranged(result)


@rule(
    named("mul").using(named("reciprocal").of(SUM)),
    law="x * (1 / sum(y)) = x / sum(y)",
    example=Example(lambda x: x.exp() * (1 / x.exp().sum(1, keepdim=True)), (3, 4)),
)
def times_reciprocal(product: Term, reciprocal: Term, total: Term) -> Term:
    f = opened(product)
    require(len(f.operands) == 2 and {x.dtype for x in f.operands} == {total.dtype}, "it promotes")
    i = f.position(reciprocal)
    return div(f.operands[1 - i], f.operands[i].open(reciprocal).operands[0]).arranged(f.result)


@rule(
    EXP.of(named("log_softmax")),
    law="exp(log_softmax(x)) = softmax(x)",
    example=Example(lambda x: x.log_softmax(1).exp(), (3, 4)),
)
def exp_of_log_softmax(exp: Term, logarithm: Term) -> Term:
    _, (y,), result, _ = opened(exp)
    _, (x,), _, over = y.open(logarithm)
    return rowwise("softmax", x, over).arranged(result)


@rule(
    EXP.of(named("sub").of(..., named("logsumexp"))),
    law="exp(x - logsumexp(x)) = softmax(x)",
    example=Example(lambda x: (x - x.logsumexp(1, keepdim=True)).exp(), (3, 4)),
)
def exp_of_normalised(exp: Term, difference: Term, logsumexp: Term) -> Term:
    _, (y,), result, _ = opened(exp)
    x, z = y.open(difference).operands
    return rowwise("softmax", x, rows_of(x, z, logsumexp, result)).arranged(result)


@rule(
    EXP.of(named("sub").of(..., named("log").of(SUM.of(EXP)))),
    law="exp(x - log(sum(exp(x)))) = softmax(x)",
    example=Example(lambda x: (x - x.exp().sum(1, keepdim=True).log()).exp(), (3, 4)),
)
def exp_of_log_written_out(
    exp: Term, difference: Term, log: Term, total: Term, inner: Term
) -> Term:
    _, (y,), result, _ = opened(exp)
    x, z = y.open(difference).operands
    _, (e,), _, over = z.open(log).operands[0].open(total)
    over = _lined_up(x, e.open(inner).operands[0], over, result)
    return rowwise("softmax", x, over).arranged(result)


def _guarded(x: torch.Tensor) -> torch.Tensor:
    dead = ~(~(x == -math.inf)).any(1, keepdim=True)
    return torch.where(dead, 0.0, x.softmax(1))


@rule(
    named("where").of(
        named("not").of(named("any").of(named("not").of(named("eq")))), ..., named("softmax")
    ),
    law="where(all(x == -inf), 0, softmax(x)) = safe_softmax(x)",
    example=Example(_guarded, (3, 4)),
)
def guarded_softmax(
    choice: Term, none: Term, some: Term, live: Term, masked: Term, softmax: Term
) -> Term:
    _, (dead, zero, weights), result, _ = opened(choice)
    _, (flags,), _, over = dead.open(none).operands[0].open(some)
    tested, bound = arguments(flags.open(live).operands[0].open(masked))
    require(number(zero) == 0 and number(bound) == -math.inf, "the guard is for something else")
    _, (x,), _, keys = weights.open(softmax)
    require(
        set(_lined_up(x, tested, over, result)) == set(leaves(keys)), "the guard is not the row's"
    )
    require(x.dtype == choice.dtype, "the guard promotes")
    return rowwise("safe_softmax", x, keys).arranged(result)
