"""A law that cancels is computed in float64. On few rows, widening the matrix costs the most."""

import torch

from eqsat_fx.rewrites.conditions import where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.laws.widening import is_widening
from eqsat_fx.rewrites.operators.contraction import Contract, plan
from eqsat_fx.rewrites.operators.native import has_native
from eqsat_fx.rewrites.operators.wide import WideMatmul
from eqsat_fx.rewrites.terms.axes import Signature, same_set, union
from eqsat_fx.rewrites.terms.indexed import opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("algebra", phase="kernels", loses=Loss.NONE)
MOST_ROWS = 64
LEAST_ELEMENTS = 1 << 16
"""Of a matrix whose copy costs more than a call."""


@family.rule(
    match(product=Contract.using(widened=named("cast"))),
    law="a @ b.double() = wide_matmul(a, b), which widens b as it reads it",
    example=Example(lambda a, b: a.double() @ b.double(), (2, 260), (260, 270)),
)
def widen_while_reading(product: Term, widened: Term) -> Term:
    f = opened(product)
    i = f.position(widened)
    a, (b,) = f.operands[1 - i], f.operands[i].open(widened).operands
    where((a.dtype, b.dtype) == (torch.float64, torch.float32), "it is no float32 in float64")
    where(same_set(union(a.axes, b.axes), [*f.result, *f.coupled]), "the cast broadcasts")
    where(b.spans(f.coupled) and a.spans(f.coupled), "the cast broadcasts")
    where(is_widening(widened) or not b.term.requires_grad, "its gradients add up in float64")
    size = plan(a.axes, b.axes, f.coupled).matmul
    worth(size.m <= min(MOST_ROWS, size.n), "there are many rows")
    worth(size.batch * size.k * size.n >= LEAST_ELEMENTS, "the matrix is small")
    where(has_native("wide", a.term), "our kernel cannot be called")
    return Term(WideMatmul(Signature.of([a.axes, b.axes], f.result, f.coupled)), [a.term, b.term])
