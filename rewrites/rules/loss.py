"""A loss on the logits of a linear layer runs in blocks, so that the logits are never stored.

`loss` stands for a weighted sum of log-probabilities. It takes in the steps between the matmul and
the softmax, then the matmul, and then the linear steps that read it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eqsat_fx.kernels.cpu.blocked_loss import pays
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.demand import RETURNED
from eqsat_fx.rewrites.conditions import bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.blocked_loss import (
    BlockedLoss,
    Likelihood,
    LogitLoss,
    LogSoftmax,
    LogSumExp,
)
from eqsat_fx.rewrites.operators.constants import constant, number
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.gather import TakeAlong
from eqsat_fx.rewrites.operators.pointwise import (
    Argument,
    arguments,
    cast,
    compare,
    div,
    if_else,
    mul,
    pointwise,
)
from eqsat_fx.rewrites.operators.reductions import total
from eqsat_fx.rewrites.terms.axes import (
    Axes,
    are_distinct,
    extent,
    leaves,
    same_set,
    unify,
    without,
)
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Opened, View, opened
from eqsat_fx.rewrites.terms.patterns import Same, match, named
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Term

aten = torch.ops.aten
family = Family("loss", phase="kernels", loses=Loss.NONE, prominence=-1)
READER = named("TakeAlong", "sum", "mean")
_X = Same()


def _example(loss: Callable[[Tensor, Tensor], Tensor]) -> Example:
    """`loss` takes the logits and a column of labels."""

    def function(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        labels = torch.arange(hidden.size(0)) % max(weight.size(0), 1)
        return loss(F.linear(hidden, weight, bias), labels[:, None])

    return Example(function, (6, 4), (5, 4), (5,))


def _require_kernel(term: Term) -> None:
    known = setting.current()
    where(not known.portable, "the result must run with torch alone")
    where(term.dtype.is_floating_point and term.dtype.itemsize > 1, "the dtype is unusual")
    worth(not known.has_backward, "the backward reads the logits")


def _is_alike(a: Indexed, b: Indexed, *axes: Axes) -> bool:
    """True if the two are one value, whose axes then coincide and leave each of `axes` apart."""
    if a.term.equals(b.term):
        unify(a.axes, b.axes)
    return a.equals(b) and all(map(are_distinct, axes))


def _read(f: Opened, term: Term) -> tuple[Indexed, Any]:
    """The operand `term` of a pointwise operator, and its other argument, if it has one."""
    x = f.operands[f.position(term)]
    where(x.spans(f.result), "the value is broadcast")
    return x, next((y for y in arguments(f) if y is not x), None)


def _is_first(f: Opened, x: Indexed) -> bool:
    return arguments(f)[0] is x


@family.rule(
    match(logarithm=named("log").of(summed=named("sum").of(power=named("exp")))),
    law="log(sum(exp(x))) = logsumexp(x)",
    example=_example(lambda z, t: z.exp().sum(1, True).log() - z.gather(1, t)),
)
def logsumexp_written_out(logarithm: Term, summed: Term, power: Term) -> Term:
    _require_kernel(logarithm)
    f = opened(logarithm)
    g = f.operands[0].open(summed)
    (x,) = g.operands[0].open(power).operands
    where(x.dtype == logarithm.dtype, "the dtype changes")
    return LogSumExp(UNSIGNED, "logsumexp").apply([x], leaves(g.coupled), []).arranged(f.result)


@family.rule(
    match(addition=named("add").using(summed=named("logsumexp").of(shifted=named("sub")))),
    law="logsumexp(x - m) + m = logsumexp(x)",
    example=_example(
        lambda z, t: (z - (m := z.amax(1, True))).logsumexp(1, True) + m - z.gather(1, t)
    ),
)
def unshift_logsumexp(addition: Term, summed: Term, shifted: Term) -> Term:
    _require_kernel(addition)
    f = opened(addition)
    value, added = _read(f, summed)
    g = value.open(summed)
    x, shift = arguments(g.operands[0].open(shifted))
    where(all(isinstance(y, Indexed) for y in (x, shift, added)), "an operand is a number")
    where(shift.equals(added), "the shifts differ")
    where(x.dtype == shift.dtype == addition.dtype, "the dtype changes")
    return LogSumExp(UNSIGNED, "logsumexp").apply([x], leaves(g.coupled), []).arranged(f.result)


@family.rule(
    match(difference=named("sub").of(_X, summed=named("logsumexp").of(_X))),
    law="x - logsumexp(x) = log_softmax(x)",
    example=_example(lambda z, t: (z - z.logsumexp(1, True)).gather(1, t)),
)
def log_softmax_written_out(difference: Term, summed: Term) -> Term:
    _require_kernel(difference)
    _, (x, norm), result, _ = opened(difference)
    _, (y,), _, classes = norm.open(summed)
    rows = without(result, classes) if _is_alike(x, y, result) else None
    where(rows is not None and same_set(rows, norm.axes), "the sum is not that of the row")
    where(not norm.varies_along(classes), "the sum is not that of the row")
    return LogSoftmax(UNSIGNED, "log_softmax").apply([x], leaves(classes), []).arranged(result)


def _loss(logits: Indexed, f: Opened, dtype: torch.dtype, factor: int = 1) -> Likelihood:
    """What `f`, a gather or a sum along the classes, gives for `factor * log_softmax(logits)`."""
    rows = without(logits.axes, f.coupled)
    where(leaves(f.coupled) and logits.spans(f.coupled), "there is one class")
    where(same_set(f.result, rows), "a row does not give one value")
    sizes = hint(extent(rows)), hint(extent(f.coupled))
    worth(pays(*sizes, logits.term.device), "the logits are small")
    wide = torch.promote_types(torch.promote_types(logits.dtype, dtype), torch.float32)
    share = constant(factor, wide, logits.term.device)
    loss = Likelihood({"logits": logits}, dtype, f.result, (), f.coupled)
    if isinstance(f.op, TakeAlong):
        where(f.operands[1].dtype == torch.int64, "the labels are not 64-bit integers")
        return loss.having(labels=f.operands[1], picked=share)
    return loss.having(spread=div(share, extent(f.coupled)) if f.op.name == "mean" else share)


def _normalised(logp: Indexed, term: Term, f: Opened) -> Indexed:
    _, (logits,), _, classes = logp.open(term)
    where(same_set(classes, f.coupled), "the softmax is along other axes")
    return logits


@family.rule(
    match(reader=READER.of(logp=named("log_softmax"))),
    law="log_softmax(z)[t] = loss(z), and so for its sum or mean along the row",
    example=_example(lambda z, t: z.log_softmax(1).gather(1, t)),
)
def read_log_softmax(reader: Term, logp: Term) -> Term:
    _require_kernel(reader)
    f = opened(reader)
    return _loss(_normalised(f.operands[0], logp, f), f, reader.dtype).term


@family.rule(
    match(reader=READER.of(converted=named("cast").of(logp=named("log_softmax")))),
    law="cast(log_softmax(z))[t] = cast(loss(z))",
    example=_example(lambda z, t: z.log_softmax(1).float().gather(1, t)),
)
def read_cast_log_softmax(reader: Term, converted: Term, logp: Term) -> Term:
    _require_kernel(reader)
    f = opened(reader)
    is_exact = reader.dtype.itemsize > logp.dtype.itemsize
    where(is_exact or isinstance(f.op, TakeAlong), "each addend is rounded")
    (x,) = f.operands[0].open(converted).operands
    loss = _loss(_normalised(x, logp, f), f, reader.dtype if is_exact else logp.dtype)
    return cast(Indexed(loss.term, f.result), reader.dtype).arranged(f.result)


@family.rule(
    match(difference=named("sub").using(summed=named("logsumexp").of(_X), taken=TakeAlong.of(_X))),
    law="logsumexp(z) - z[t] = loss(z)",
    example=_example(lambda z, t: z.logsumexp(1, True) - z.gather(1, t)),
)
def logsumexp_less_logit(difference: Term, summed: Term, taken: Term) -> Term:
    _require_kernel(difference)
    f = opened(difference)
    norm, logit = _read(f, summed)
    where(isinstance(logit, Indexed) and logit.term.equals(taken), "the operands are one")
    g, h = norm.open(summed), logit.open(taken)
    is_row = _is_alike(g.operands[0], h.operands[0], [*f.result, *h.coupled])
    where(is_row and same_set(g.coupled, h.coupled), "the sum is not that of the row")
    where(logit.spans(f.result), "the value is broadcast")
    factor = -1 if _is_first(f, norm) else 1
    return _loss(h.operands[0], h._replace(result=f.result), difference.dtype, factor).term


def _factor(value: Argument, loss: Likelihood) -> Argument:
    """A number or a tensor by which the kernel can weight each row."""
    if not isinstance(value, Indexed) or value.dtype is None:
        return value
    where(not value.term.requires_grad, "the factor needs a gradient")
    where(not value.varies_along(loss.classes), "the factor varies along the row")
    return cast(value, loss.wide)


def _step(partial: Term, step: Term) -> tuple[Likelihood, Opened]:
    loss = Likelihood.of(partial)
    bounded(not any(x.equals(step) for x in step.operands), "the step changes nothing")
    worth(RETURNED not in step.eclass.marks, "the logits are returned")
    return loss, loss.values["logits"].open(step)


def _on_logits(loss: Likelihood, logits: Any) -> Term:
    where(isinstance(logits, Indexed) and logits.dtype, "the logits are a number")
    where(logits.spans([*loss.rows, *loss.classes]), "the logits are broadcast")
    is_float = logits.dtype.is_floating_point and logits.dtype.itemsize > 1
    before = loss.values["logits"].dtype
    is_exact = logits.dtype == before or logits.dtype.itemsize < before.itemsize
    where(is_float and is_exact, "the logits are rounded")
    return loss.having(logits=logits).term


def _widest(f: Opened, loss: Likelihood) -> tuple[Indexed, Any]:
    """The operand that has every axis, and the other argument."""
    x = next((y for y in f.operands if y.spans([*loss.rows, *loss.classes])), None)
    where(x, "the logits are broadcast")
    assert x is not None
    return x, next(y for y in arguments(f) if y is not x)


@family.rule(
    match(partial=LogitLoss.of(step=named("cast", View.__name__))),
    law="loss(widen(z)) = loss(z), and so for a view",
    example=_example(lambda z, t: F.cross_entropy(z.double(), t[:, 0])),
)
def widened_logits(partial: Term, step: Term) -> Term:
    loss, f = _step(partial, step)
    return _on_logits(loss, f.operands[0])


@family.rule(
    match(partial=LogitLoss.of(step=named("mul", "div"))),
    law="loss(z * s) = loss(z), with the scale s",
    example=_example(lambda z, t: F.cross_entropy(z / 0.7, t[:, 0])),
)
def scaled_logits(partial: Term, step: Term) -> Term:
    loss, f = _step(partial, step)
    x, factor = _widest(f, loss)
    where("bias" not in loss.values, "a bias is added after the scale")
    where(step.op.name == "mul" or _is_first(f, x), "the logits are the divisor")
    scale = loss.values.get("scale") or constant(1, loss.wide, step.device)
    scale = (mul if step.op.name == "mul" else div)(scale, _factor(factor, loss))
    return _on_logits(loss.having(scale=scale), x)


@family.rule(
    match(partial=LogitLoss.of(step=named("tanh"))),
    law="loss(c * tanh(z)) = loss(z), with the cap c",
    example=_example(lambda z, t: F.cross_entropy(3 * (z / 3).tanh(), t[:, 0])),
)
def capped_logits(partial: Term, step: Term) -> Term:
    loss, f = _step(partial, step)
    where(not {"bias", "cap"} & loss.values.keys(), "a bias or a cap follows")
    cap = loss.values.get("scale") or constant(1, loss.wide, step.device)
    return _on_logits(loss.having(scale=None, cap=cap), f.operands[0])


@family.rule(
    match(partial=LogitLoss.of(step=named("add", "sub"))),
    law="loss(z + b) = loss(z), with the bias b, or without it if it is one number for each row",
    example=_example(lambda z, t: F.cross_entropy(z - z.amax(1, True).detach(), t[:, 0])),
)
def shifted_logits(partial: Term, step: Term) -> Term:
    loss, f = _step(partial, step)
    x, shift = _widest(f, loss)
    where(step.op.name == "add" or _is_first(f, x), "the logits are subtracted")
    if not (isinstance(shift, Indexed) and shift.varies_along(loss.classes)):
        where("cap" not in loss.values, "the shift comes before a cap")
        return _on_logits(loss, x)
    where(step.op.name == "add" and "bias" not in loss.values, "there is more than one addition")
    where(same_set(shift.axes, loss.classes), "the addend is no bias")
    return _on_logits(loss.having(bias=cast(shift, step.dtype)), x)


@family.rule(
    match(partial=LogitLoss.of(product=Contract)),
    law="loss(h @ w) = blocked_loss(h, w)",
    example=_example(lambda z, t: F.cross_entropy(z, t[:, 0], reduction="none")),
    prominence=2,
)
def blocked_loss(partial: Term, product: Term) -> Term:
    loss, (_, (hidden, weight), _, depth) = _step(partial, product)
    if hidden.varies_along(loss.classes):
        hidden, weight = weight, hidden
    where(same_set(weight.axes, [*loss.classes, *depth]), "the rows do not share one weight")
    where(same_set(hidden.axes, [*loss.rows, *depth]), "both factors have classes")
    return replace(loss, depth=depth).having(logits=None, hidden=hidden, weight=weight).term


def _kernel(reader: Term, kernel: Term, x: Indexed) -> Likelihood:
    """The loss that `reader` reads as `x`, in the reader's dtype."""
    bounded(not reader.equals(kernel), "the step changes nothing")
    loss = Likelihood.of(kernel, x.axes)
    is_exact = kernel.dtype == reader.dtype or kernel.dtype.itemsize < reader.dtype.itemsize
    fits = reader.dtype.is_floating_point and reader.dtype.itemsize <= loss.wide.itemsize
    where(is_exact and fits, "the loss is rounded, or is wider than the kernel")
    return replace(loss, dtype=reader.dtype)


def _scaled(
    loss: Likelihood, by: Callable[[Indexed, Argument], Indexed], factor: Argument
) -> Likelihood:
    """A share of 0 stays 0 under any factor, as a gradient that `where` has stopped does.

    The offset then gives the loss its NaN, as for a mean of no rows.
    """
    value, offset = number(factor), loss.values.get("offset")
    if value and math.isfinite(value):
        shares = {name: by(x, factor) for name, x in loss.shares.items()}
        return loss.having(**shares, offset=offset and by(offset, factor))
    shares = {k: if_else(compare("ne", x, 0), by(x, factor), 0) for k, x in loss.shares.items()}
    offset = offset or constant(0, loss.wide, loss.values["hidden"].term.device)
    return loss.having(**shares, offset=by(offset, factor))


@family.rule(
    match(reader=named("neg", "mul", "div", "cast").using(kernel=BlockedLoss)),
    law="blocked_loss(h, w) * s = blocked_loss(h, w), with each row's share times s",
    example=_example(lambda z, t: -z.log_softmax(1).gather(1, t) * (t + 1) / 3),
)
def scaled_loss(reader: Term, kernel: Term) -> Term:
    f = opened(reader)
    x, factor = _read(f, kernel)
    loss, name = _kernel(reader, kernel, x), reader.op.name
    where(name != "div" or _is_first(f, x), "the loss is the divisor")
    if name != "cast":
        factor = -1 if name == "neg" else _factor(factor, loss)
        loss = _scaled(loss, div if name == "div" else mul, factor)
    return replace(loss, groups=f.result).term


@family.rule(
    match(reader=named("where").using(kernel=BlockedLoss)),
    law="where(m, blocked_loss(h, w), 0) = blocked_loss(h, w), with a share of 0 outside m",
    example=_example(lambda z, t: F.cross_entropy(z, t[:, 0], ignore_index=1, reduction="sum")),
)
def masked_loss(reader: Term, kernel: Term) -> Term:
    f = opened(reader)
    x, _ = _read(f, kernel)
    mask, *branches = arguments(f)
    where(any(number(y) == 0 for y in branches), "the other value is not 0")
    loss = _kernel(reader, kernel, x)
    zero = constant(0, loss.wide, reader.device)
    masked = {
        name: if_else(mask, *((y, zero) if branches[0] is x else (zero, y)))
        for name, y in loss.values.items()
        if name == "offset" or name in loss.shares
    }
    return replace(loss.having(**masked), groups=f.result).term


@family.rule(
    match(reader=named("sum", "mean").of(kernel=BlockedLoss)),
    law="sum(blocked_loss(h, w)) = blocked_loss(h, w), summed in the kernel",
    example=_example(lambda z, t: z.log_softmax(1).gather(1, t).mean()),
)
def summed_loss(reader: Term, kernel: Term) -> Term:
    _, (x,), result, over = opened(reader)
    loss = _kernel(reader, kernel, x)
    offset = loss.values.get("offset")
    loss = loss.having(offset=offset and total(offset, over))
    loss = replace(loss, groups=result, members=[*over, *loss.members])
    return (_scaled(loss, div, extent(over)) if reader.op.name == "mean" else loss).term


@family.rule(
    match(reader=named("add", "sub").of(left=BlockedLoss.of(_X), right=BlockedLoss.of(_X))),
    law="blocked_loss(h, w) + blocked_loss(h, w) = blocked_loss(h, w), with the shares added",
    example=_example(lambda z, t: F.cross_entropy(z, t[:, 0], label_smoothing=0.25)),
)
def added_losses(reader: Term, left: Term, right: Term) -> Term:
    f = opened(reader)
    where(all(x.spans(f.result) for x in f.operands), "a loss is broadcast")
    a, b = (_kernel(reader, *pair) for pair in zip((left, right), f.operands, strict=True))
    for axes in ("members", "classes", "depth"):
        unify(getattr(a, axes), getattr(b, axes))
    own = {"picked", "spread", "offset"} | ({"labels"} - (a.values.keys() & b.values.keys()))
    for name in (a.values.keys() | b.values.keys()) - own:
        is_shared = name in a.values and name in b.values and a.values[name].equals(b.values[name])
        where(is_shared, "the losses have other logits or labels")
    where(a.wide == b.wide, "the dtypes differ")
    b = _scaled(b, mul, -1) if reader.op.name == "sub" else b
    sums = {
        name: pointwise(aten.add.Tensor, a.values[name], y) if name in a.values else y
        for name, y in b.values.items()
        if name in own
    }
    return replace(a.having(**sums), groups=f.result).term
