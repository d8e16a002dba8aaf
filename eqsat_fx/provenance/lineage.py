"""A kernel that rules have moved or replaced is still the program's matmul, or its softmax."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from eqsat_fx.rewrites.operators.contraction import on_pixels
from eqsat_fx.rewrites.terms.indexed import source
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.saturate.egraph import EGraph

_MOST_MATCHED = 8
"""A rule that takes all its matches together says little of where one term came from."""


def kind(term: Term) -> str:
    return "convolutions" if on_pixels(term) else term.op.kind


class Lineage:
    def __init__(self, egraph: EGraph) -> None:
        self._steps = egraph.steps
        self._kernels: dict[Term, list[Term]] = defaultdict(list)
        """Those that read each e-class."""
        for term in (x for x in egraph.terms if x.op.library):
            for read in _read(term):
                self._kernels[read].append(term)
        self._parent = cache(self._nearest)

    def _nearest(self, term: Term) -> Term | None:
        """Of the older terms of its kind nearby, the one that shares most operands with it."""
        if not (step := self._steps[term.number]):
            return None
        read, own = _read(term), kind(term)
        near = list(step.matched[:_MOST_MATCHED])
        near += [y for x in read if term.op.library for y in self._kernels[x][:_MOST_MATCHED]]
        older = [x for x in near if x.number < term.number and kind(x) == own]
        return max(older, key=lambda x: len(_read(x).keys() & read), default=None)

    def ancestors(self, term: Term) -> Iterator[Term]:
        while parent := self._parent(term):
            yield (term := parent)

    def first(self, term: Term) -> Term:
        return [term, *self.ancestors(term)][-1]


def _read(term: Term) -> dict[Term, None]:
    return dict.fromkeys(source(x).eclass for x in term.operands)
