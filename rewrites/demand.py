"""Marks the values that the program needs in full, which no law of linearity can avoid computing."""

from collections.abc import Iterable

from eqsat_fx.rewrites.term import Term

NEEDED = "read in full by an operator that is not linear"
_SHRINKING = ("contract", "sum", "mean", "slice", "gather", "diagonal")
_LINEAR = ("view", "add", "sub", "mul", "div", "cast", "concat")


def mark_needed(readers_first: Iterable[Term]) -> None:
    for term in readers_first:
        name = term.op.name
        if name not in _SHRINKING and (name not in _LINEAR or is_needed(term)):
            for x in term.operands:
                x.marks += (NEEDED,) * (not is_needed(x))


def is_needed(term: Term) -> bool:
    return NEEDED in term.eclass.marks
