"""What the laws of linearity ask about the terms around a product."""

from typing import Any

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.demand import is_needed
from eqsat_fx.rewrites.conditions import where
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.convolution import Convolve
from eqsat_fx.rewrites.operators.pointwise import arguments, div, pointwise_in
from eqsat_fx.rewrites.operators.resampling import Resample
from eqsat_fx.rewrites.terms.axes import extent, leaves
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, source
from eqsat_fx.rewrites.terms.term import Term

ARITHMETIC = ("add", "sub", "mul", "div")
_FEW = 4


def uniform(f: Opened) -> list[Indexed | Any]:
    """The arguments of a pointwise term in which nothing is promoted."""
    where(
        all(x.dtype in (pointwise_in(f).dtype, None) for x in f.operands), "an operand is promoted"
    )
    where(
        len({x.term.device for x in f.operands if x.dtype}) == 1, "an operand is on another device"
    )
    return arguments(f)


def is_linear_in_a_product(term: Term, depth: int = 5) -> bool:
    term = source(term)
    if is_needed(term):
        return False
    if isinstance(term.op, Contract | Convolve):
        return True
    full = [x for x in term.operands if x.numel == term.numel or isinstance(term.op, Resample)]
    linear = depth > 0 and (term.op.name in ARITHMETIC or isinstance(term.op, Resample))
    return linear and any(is_linear_in_a_product(x, depth - 1) for x in full)


def require_room(reduction: Term, grows: bool) -> None:
    """Even `numerics="fast"`, which widens nothing, spares float16 a sum that the program lacks."""
    is_widened = setting.current().accurate
    where(is_widened or not grows or reduction.dtype != torch.half, "the sum may overflow")


def finished(reduction: Term, summed: Indexed, f: Opened) -> Term:
    """The sum or the mean `reduction`, which `f` opens, from its sum."""
    return (
        div(summed, extent(leaves(f.coupled))) if reduction.op.name == "mean" else summed
    ).arranged(f.result)


def averages_few(term: Term) -> bool:
    """An average of n results has 1 / sqrt(n) of their rounding error. Taken first, it forgoes
    that, which for so few is within the contract."""
    is_few = isinstance(term.op, Resample) and term.op.averaged <= _FEW
    return is_few and term.dtype.itemsize >= 4
