"""The terms that a rule has built, computed in a wider dtype and rounded once at the end."""

from dataclasses import replace

import torch

from eqsat_fx.rewrites.analyses.demand import is_needed
from eqsat_fx.rewrites.analyses.linearity import ARITHMETIC
from eqsat_fx.rewrites.conditions import REFUSED, require
from eqsat_fx.rewrites.operators.constants import Constant, constant
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.convolution import Convolve
from eqsat_fx.rewrites.operators.pointwise import Bias, Pointwise, converted
from eqsat_fx.rewrites.operators.resampling import Resample
from eqsat_fx.rewrites.terms.indexed import Structured, View
from eqsat_fx.rewrites.terms.term import Term

_DEPTH = 3
_OURS = " wide"


def is_widening(cast: Term) -> bool:
    """True for a cast that `Widening` made, as opposed to one of the program's."""
    return cast.having(Pointwise).op.spelling.endswith(_OURS)


class Widening:
    """Maps terms of dtype `narrow` to terms of dtype `wide`.

    A law seldom pays alone: it exposes a product to the next one. So an operand that is itself a
    product or a sum is offered computed in `wide` too, beside its cast. `alternatives` pairs them.
    """

    def __init__(self, narrow: torch.dtype, wide: torch.dtype, *, under_bias: bool = False) -> None:
        self.narrow, self.wide, self.under_bias = narrow, wide, under_bias
        self.alternatives: list[tuple[Term, Term]] = []
        self._known: dict[tuple[Term, bool], Term] = {}

    def __call__(self, term: Term) -> Term:
        return self._widened(term, _DEPTH, self.under_bias)

    def _widened(self, term: Term, depth: int, under_bias: bool) -> Term:
        if term.dtype != self.narrow:
            return term
        if (term, under_bias) not in self._known:
            is_new = term.number < 0 and term.op.name != "cast"
            build = self._rebuilt if is_new else self._operand
            self._known[term, under_bias] = build(term, depth, under_bias)
        return self._known[term, under_bias]

    def _rebuilt(self, term: Term, depth: int, under_bias: bool) -> Term:
        op = term.op
        if isinstance(op, Constant):
            return constant(op.value, self.wide, term.device).term
        under_bias |= isinstance(op, Bias)
        op = op.plain if isinstance(op, Bias) else op
        require(isinstance(op, Structured) and op.runnable, REFUSED)
        op = replace(op, dtype=self.wide) if isinstance(op, Pointwise) else op
        return Term(op, [self._widened(x, depth, under_bias) for x in term.operands])

    def _operand(self, term: Term, depth: int, under_bias: bool) -> Term:
        # Spelled unlike a cast of the program's own, whose readers may count on the rounding.
        plain = converted(term, self.wide)
        rounded = Term(replace(plain.op, spelling=plain.op.spelling + _OURS), plain.operands)
        self._known[term, under_bias] = rounded  # two views may define each other
        written = term.definition
        if isinstance(written.op, Constant | View):
            return self._rebuilt(written, depth, under_bias)
        is_product = isinstance(written.op, Contract)
        if is_product and under_bias:  # the program never rounds this product
            return self._rebuilt(written, 0, False)
        is_linear = written.op.name in ARITHMETIC or isinstance(written.op, Convolve | Resample)
        is_sum = is_linear and not is_needed(term)
        uniform = all(x.dtype in (self.narrow, None) for x in written.operands)
        if not (depth and uniform and (is_product or is_sum)):
            return rounded
        recomputed = self._rebuilt(written, depth - 1, False)
        self.alternatives.append((recomputed, rounded))
        return recomputed
