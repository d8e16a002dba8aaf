"""Activations, in terms of the functions that a CPU computes fastest."""

import torch

from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.pointwise import arguments, mul, pointwise
from eqsat_fx.rewrites.refusal import require
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.patterns import named
from eqsat_fx.rewrites.terms.term import Term

aten = torch.ops.aten
rule = Family("activation", phase="algebra", loses=Loss.NONE)


def _sigmoid(value: Indexed, tanh: Term) -> Indexed:
    """(1 + tanh(x)) / 2, where `value` is the result of `tanh`."""
    (x,) = value.open(tanh).operands
    require(tanh.device.type == "cpu", "only a CPU's tanh is slower than its exp")
    require(x.dtype == tanh.dtype and x.dtype.itemsize >= 4, "the steps would round differently")
    return pointwise(aten.sigmoid.default, mul(x, 2))


@rule(
    named("add").using(named("tanh")),
    law="1 + tanh(x) = 2 * sigmoid(2 * x)",
    example=Example(lambda x: x * (1 + x.tanh()), (3, 4)),
)
def tanh_as_sigmoid(addition: Term, tanh: Term) -> Term:
    f = opened(addition)
    require(1 in map(number, arguments(f)) and addition.dtype == tanh.dtype, "1 is not added")
    return mul(_sigmoid(f.operands[f.position(tanh)], tanh), 2).arranged(f.result)


@rule(
    named("sub").using(named("mul").of(named("tanh"), named("tanh"))),
    law="1 - tanh(x) * tanh(x) = 4 * s * (1 - s), where s = sigmoid(2 * x)",
    example=Example(lambda x: torch.ones(()) - x.tanh() * x.tanh(), (3, 4)),
)
def tanh_slope(difference: Term, square: Term, tanh: Term, twin: Term) -> Term:
    f = opened(difference)
    require(number(arguments(f)[0]) == 1 and difference.dtype == tanh.dtype, "it is not from 1")
    a, b = f.operands[f.position(square)].open(square).operands
    require(a.equals(b), "the factors differ")
    s = _sigmoid(a, tanh)
    return mul(mul(s, pointwise(aten.rsub.Scalar, s, 1)), 4).arranged(f.result)
