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
from eqsat_fx.rewrites.terms.axes import Axes, extent, leaves
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, source
from eqsat_fx.rewrites.terms.sizes import at_most, product
from eqsat_fx.rewrites.terms.term import Term

ARITHMETIC = ("add", "sub", "mul", "div")
_FEW, _COPIES = 4, 64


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


def may_go_first(term: Term, root: Term) -> bool:
    """True for a map that can move before a product and stay in float32, in computing `root`.

    An average of n results has 1 / sqrt(n) of their rounding error. Taken first, it forgoes that,
    which for so few is within the contract. Its backward adds gradients one by one.
    """
    op = term.op
    if not (isinstance(op, Resample) and op.averaged <= _FEW and term.dtype.itemsize >= 4):
        return False
    return not root.requires_grad or at_most(product(op.pixels), _COPIES * product(op.image))


def may_go_anywhere(term: Term, root: Term) -> bool:
    """The same, for any other place among linear maps."""
    return may_go_first(term, root) and term.having(Resample).op.keeps_detail


def scaled_or_summed(f: Opened, along: Axes) -> tuple[list[Indexed | Any], list[bool]]:
    """The arguments of a sum or a scaling, and which of them vary along these axes."""
    values = uniform(f)
    varying = [isinstance(x, Indexed) and x.varies_along(along) for x in values]
    if f.op.name in ("mul", "div"):
        is_scaled = varying == [True, False] or (varying == [False, True] and f.op.name == "mul")
        where(is_scaled, "both factors vary")
    return values, varying
