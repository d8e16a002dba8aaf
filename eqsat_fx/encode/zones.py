"""How many times each term runs, in a graph where one copy of a layer stands for many."""

from collections.abc import Mapping, Sequence

from eqsat_fx.encode.original import Original
from eqsat_fx.fx.emit import ZONE
from eqsat_fx.rewrites.operators.boundary import Boundary
from eqsat_fx.rewrites.operators.dropout import Drawn, Seed, draws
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

    def crossing(self) -> set[Term]:
        """The terms that join one copy of a layer to what lies outside it, as no other copy is."""

        def crosses(term: Term) -> bool:
            own = self.of(term)
            if own in self._copies and own != self.of(term.eclass):
                return True
            read = () if isinstance(term.op, Boundary) else map(self.of, term.operands)
            return any(zone != own and zone in self._copies for zone in read)

        new = (x for x in self._terms if not isinstance(x.op, Original | Drawn))
        return set(filter(crosses, new)) if self._copies else set()

    def drawing(self, term: Term) -> int | None:
        """The zone of the program's dropout that the term draws for."""
        return self.of(term) if self._copies and _draw(term) else None

    def _found(self, term: Term) -> int:
        if isinstance(term.op, Boundary):
            return term.op.zone
        if (draw := _draw(term)) in self._draws and not isinstance(term.op, Original):
            return self._draws[draw]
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


def _draw(term: Term) -> object:
    return term.op.identity if isinstance(term.op, Seed) else next(iter(draws(term)), None)
