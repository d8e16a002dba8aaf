"""How many times each term runs, in a graph where one copy of a layer stands for many."""

from collections.abc import Mapping, Sequence

from eqsat_fx.encode.original import Original
from eqsat_fx.fx.emit import ZONE
from eqsat_fx.rewrites.operators.boundary import Boundary
from eqsat_fx.rewrites.operators.dropout import Seed, draws
from eqsat_fx.rewrites.terms.term import Term


class Zones:
    """Zones are numbered in the program's order, and a term is in the last that it depends on."""

    def __init__(self, copies: Mapping[int, int], terms: Sequence[Term]) -> None:
        """`terms` are the e-graph's own, which grow."""
        self._copies, self._terms = copies, terms
        self._known: list[int] = []
        self._draws: dict[object, int] = {}

    def copies(self, term: Term) -> int:
        return self._copies.get(self.of(term), 1) if self._copies else 1

    def of(self, term: Term) -> int:
        while len(self._known) < len(self._terms):
            self._known.append(self._found(self._terms[len(self._known)]))
        return self._known[term.number] if term.number >= 0 else self._found(term)

    def drawing(self, term: Term) -> int | None:
        """The zone of the program's dropout that the term draws for."""
        found = [term.op.identity] if isinstance(term.op, Seed) else draws(term)
        return self._draws[found[0]] if found and self._copies and self.of(term) >= 0 else None

    def _found(self, term: Term) -> int:
        if isinstance(term.op, Boundary):
            return term.op.zone
        operands = term.operands
        if isinstance(term.op, Original):
            node = term.op.node
            self._draws |= dict.fromkeys(draws(term), node.meta.get(ZONE, 0))
            if ZONE in node.meta:
                return int(node.meta[ZONE])
            operands = operands[: len(node.all_input_nodes)]
        known = self._known
        return max(
            (known[x.number] if x.number >= 0 else self._found(x) for x in operands), default=0
        )
