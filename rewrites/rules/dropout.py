"""Dropout from a cheaper generator."""

import torch

from eqsat_fx.rewrites.conditions import where
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.dropout import Dropout, redrawn
from eqsat_fx.rewrites.terms.patterns import match
from eqsat_fx.rewrites.terms.term import Term

family = Family("dropout", phase="kernels", loses=Loss.NONE, prominence=-1)


@family.rule(
    match(dropout=Dropout),
    law="dropout(x, p) = x * mask(seed, p) / (1 - p)",
    # At this rate all are kept, so that the two sides can be compared.
    example=Example(lambda x: torch.dropout(x, 1e-12, True), (64, 48)),
)
def cheap_dropout(dropout: Term[Dropout]) -> Term:
    found = redrawn(dropout.op, dropout.operands[0])
    where(found.op.is_native, "there is no such generator for this device or result")
    return found
