"""Marks each value with what the rest of the program asks of it."""

from collections.abc import Iterable, Sequence

from eqsat_fx.rewrites.operators.resampling import Resample
from eqsat_fx.rewrites.operators.slices import Concat, Slice
from eqsat_fx.rewrites.terms.indexed import View, source
from eqsat_fx.rewrites.terms.term import Term

NEEDED = "read in full by an operator that is not linear"
DETACHED = "requires a gradient, but none reaches it"
_SHRINKING = ("contract", "sum", "mean", "slice", "gather", "diagonal")
_LINEAR = ("view", "add", "sub", "mul", "div", "cast", "concat")


def mark_needed(readers_first: Iterable[Term]) -> None:
    """No law of linearity can avoid computing these."""
    for term in readers_first:
        name = term.op.name
        shrinks = name in _SHRINKING or isinstance(term.op, Resample)
        if not shrinks and (name not in _LINEAR or is_needed(term)):
            for x in term.operands:
                x.marks += (NEEDED,) * (not is_needed(x))


def is_needed(term: Term) -> bool:
    return NEEDED in term.eclass.marks


def mark_detached(readers_first: Sequence[Term]) -> None:
    """Batched with a sibling, these would get a gradient of 0, and 0 * inf is NaN."""
    reached = {readers_first[0].eclass}
    for term in readers_first:
        if term.eclass in reached and (term.requires_grad or term.dtype is None):
            reached.update(term.operands)
    for term in readers_first:
        if term.requires_grad and term.eclass not in reached:
            term.eclass.marks += (DETACHED,)


MOVED = "a packing that has moved up, which is never worse, so that extraction need not weigh it"


def inherit(rows: Term, whole: Term) -> None:
    """What is asked of a value is asked of its live rows."""
    marks = (x for x in (NEEDED, DETACHED) if x in whole.eclass.marks)
    rows.eclass.marks += tuple(x for x in marks if x not in rows.eclass.marks)


def gradient_status(term: Term) -> tuple[bool, bool, bool]:
    """Terms are batched only if this is the same for all of them."""
    return term.requires_grad, term.facts.backward, DETACHED in term.eclass.marks


SUMMED_AWAY = "larger than its operands, and read by reductions alone"


def mark_summed_away(readers_first: Iterable[Term]) -> None:
    """Finds the outer products that Inductor never writes, for no term knows its own readers."""
    stored: set[Term] = set()
    for term in readers_first:
        is_inlined = term.op.fusible or isinstance(term.op, View)
        if not (term.op.reduces or (is_inlined and term.eclass not in stored)):
            stored.update(term.operands)
        elif term.op.fusible and len(term.operands) > 1:
            is_outer = all(source(x).numel != term.numel for x in term.operands)
            term.eclass.marks += (SUMMED_AWAY,) * is_outer


PARTIAL_SUM = "read by additions alone"


def mark_partial_sums(terms: Iterable[Term]) -> None:
    """Tells the links of a chain of additions from its end."""
    added: set[Term] = set()
    others: set[Term] = set()
    for term in terms:
        is_sum = term.op.name in ("add", "sub") and len(term.operands) == 2
        (added if is_sum else others).update(term.operands)
    for term in added - others:
        term.marks += (PARTIAL_SUM,)


RETURNED = "returned in storage of its own"


def mark_returned(results: Iterable[Term]) -> None:
    """As a piece of a larger value, one of these would have to be copied."""
    for term in results:
        term.eclass.marks += (RETURNED,) * (not isinstance(source(term).op, Slice))


def mark_pieces(terms: Iterable[Term]) -> None:
    """Tells the links of a chain of concats from its end."""
    for term in (term for term in terms if isinstance(term.op, Concat)):
        for x in term.operands:
            x.marks += tuple({piece_of(term.having(Concat))}.difference(x.marks))


def piece_of(whole: Term[Concat]) -> str:
    return f"a piece of a concat of {whole.op.rows} rows"
