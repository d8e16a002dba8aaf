"""With frozen weights, scales and shifts, batch norm's among them, fold into the weights."""

from typing import Any

import torch.nn.functional as F

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import where
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.convolution import Convolve
from eqsat_fx.rewrites.operators.pointwise import Argument, add, arguments, div, mul, pointwise_in
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, opened, source
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("fold", phase="algebra")
SCALE, SHIFT = named("mul", "div"), named("add", "sub")


def _with_frozen(f: Opened) -> tuple[Indexed, Any]:
    """The operand that varies and the frozen one beside it, as in `x * s` or `x - b`."""
    a, b = arguments(f)
    if _is_frozen(a) and f.op.name in ("mul", "add"):
        a, b = b, a
    where(_is_frozen(b) and not _is_frozen(a), "no argument is frozen")
    where(
        pointwise_in(f).dtype.is_floating_point
        and {x.dtype for x in f.operands} == {pointwise_in(f).dtype},
        "it promotes",
    )
    where(len({x.term.device for x in f.operands}) == 1, "an operand is on another device")
    return a, b


def _is_frozen(value: Argument) -> bool:
    return value.term.facts.frozen if isinstance(value, Indexed) else isinstance(value, int | float)


def _is_rounded(x: Term, depth: int = 4) -> bool:
    """True for a product. Its error is in proportion to it, and so to any shift that cancels it."""
    term = source(x)
    if isinstance(term.op, Contract | Convolve) or not setting.current().accurate:
        return True
    varying = [y for y in term.operands if not y.facts.frozen]
    is_affine = term.op.name in ("add", "sub", "mul", "div") and len(varying) == 1
    return bool(is_affine and depth) and _is_rounded(varying[0], depth - 1)


def _shift(x: Indexed, addition: Term) -> tuple[Indexed, Indexed]:
    where(x.term.equals(addition), "the shifted value is the frozen one")
    y, b = _with_frozen(x.open(addition))
    where(isinstance(b, Indexed) and b.axes, "the shift is one number")
    where(_is_rounded(y.term), "the shift may cancel an exact value")
    return y, mul(b, -1 if addition.op.name == "sub" else 1)


@family.rule(
    match(term=SCALE.using(linear=named("Contract", "Convolve"))),
    law="(x @ w) * s = x @ (w * s)",
    example=Example(
        lambda x, w, s: F.conv1d(x, w) * s, (2, 3, 8), (4, 3, 3), (4, 1), frozen=(1, 2)
    ),
    loses=Loss.RANGE | Loss.ACCUMULATION,
)
def scale_weights(term: Term, linear: Term) -> Term:
    f = opened(term)
    y, s = _with_frozen(f)
    where(y.term.equals(linear), "the product is the frozen one")
    g, axes = y.open(linear), s.axes if isinstance(s, Indexed) else []
    places = [i for i, w in enumerate(g.operands) if _is_frozen(w) and w.spans(axes)]
    where(places, "no frozen weight has the axes of the scale")
    g.operands[places[0]] = (div if term.op.name == "div" else mul)(g.operands[places[0]], s)
    return g.on(g.operands).arranged(f.result)


@family.rule(
    match(term=SCALE.using(addition=SHIFT)),
    law="(x + b) * s = x * s + b * s",
    example=Example(
        lambda x, w, b, s: (x @ w - b) * s, (5, 3), (3, 4), (4,), (4,), frozen=(1, 2, 3)
    ),
    loses=Loss.RANGE | Loss.ACCUMULATION,
)
def scale_shift(term: Term, addition: Term) -> Term:
    f = opened(term)
    shifted, s = _with_frozen(f)
    x, b = _shift(shifted, addition)
    scale = div if term.op.name == "div" else mul
    return add(scale(x, s), scale(b, s)).arranged(f.result)


@family.rule(
    match(term=SHIFT.using(addition=SHIFT)),
    law="(x + a) + b = x + (a + b)",
    example=Example(lambda x, a, b: x + a - b, (5, 4), (4,), (4,), frozen=(1, 2)),
    loses=Loss.ACCUMULATION,
)
def join_shifts(term: Term, addition: Term) -> Term:
    f = opened(term)
    shifted, b = _with_frozen(f)
    x, a = _shift(shifted, addition)
    where(
        isinstance(b, Indexed) and a.spans(b.axes) and not a.spans(f.result),
        "the shifts differ in shape",
    )
    return add(x, add(a, mul(b, -1 if term.op.name == "sub" else 1))).arranged(f.result)
