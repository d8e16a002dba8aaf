"""Tells the biases of the program's own `addmm`s from what it adds to a matmul afterwards.

A CPU's library adds the terms of a sum to the bias, and so rounds each at the bias's size. That
loses no accuracy only where eager does the same, on a sum that is at least as long.
"""

from collections.abc import Iterable

from eqsat_fx.rewrites.operators.constants import Constant
from eqsat_fx.rewrites.operators.contraction import ADDS_BIAS
from eqsat_fx.rewrites.terms.indexed import source
from eqsat_fx.rewrites.terms.term import Term

_BIAS = "a bias, and no other addend, of sums that are no shorter than "
_PASSING = ("slice", "concat", "gather", "pack", "cast", "mul", "div")


def _length(term: Term, mark: str) -> int:
    lengths = (int(x.removeprefix(mark)) for x in term.marks if x.startswith(mark))
    return min(lengths, default=0)


def mark_biases(terms: Iterable[Term]) -> None:
    lengths: dict[Term, int] = {}
    for term in (x for x in terms if x.op.name in ("add", "sub", *_PASSING)):
        for place, operand in enumerate(term.operands):
            value, length = source(operand).eclass, _length(term, ADDS_BIAS) * (place == 1)
            lengths[value] = min(lengths.get(value, length), length)
    for value, length in lengths.items():
        value.marks += (f"{_BIAS}{length}",) * (length > 0)


def is_bias(term: Term, length: int, depth: int = 4) -> bool:
    """True for a bias of sums of that length, also cut, joined or scaled."""
    term = source(term)
    if _length(term.eclass, _BIAS) >= length:
        return True
    if not depth or term.op.name not in _PASSING:
        return False
    found = [is_bias(x, length, depth - 1) for x in term.operands if not _is_zero(x)]
    return any(found) and (all(found) or term.op.name != "concat")


def _is_zero(term: Term) -> bool:
    op = source(term).op
    return isinstance(op, Constant) and op.value == 0
