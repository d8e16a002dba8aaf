"""The order in which chosen terms run."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import fx

from eqsat_fx.choose.checkpoints import is_recomputed
from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.encode.original import Original
from eqsat_fx.fx.symbols import counted
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.operators.gather import Gather
from eqsat_fx.rewrites.operators.packing import Live, Pack
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms.sizes import Size, counts_in
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.walk import reached

_PARTS = Pack, Slice, Gather


def scheduled(
    encoded: Encoded,
    chosen: Mapping[Term, Term],
    origins: Sequence[fx.Node],
    switched: Mapping[Term, Sequence[Term]] | None = None,
) -> dict[Term, fx.Node]:
    """The terms in order, each with the node whose place and tags it takes.

    An e-class in `switched` is computed in one step from the e-classes given there.
    """
    position = {node: i for i, node in enumerate(encoded.graph.nodes)}
    reads = {eclass: term.operands for eclass, term in chosen.items()} | dict(switched or {})
    reads = _after_counts(chosen, reads) if setting.current().counts else reads
    root = encoded.terms[encoded.graph.output_node()].eclass
    needed = {chosen[eclass]: reads[eclass] for eclass in reached([root], reads.__getitem__)}
    is_checkpointed = setting.current().differentiable and any(map(is_recomputed, position))
    wholes = _wholes(encoded, chosen, origins) if is_checkpointed else {}
    places = _places(chosen, origins, position, wholes)
    return {term: places[term.eclass] for term in _in_order(encoded, needed, places, position)}


def _after_counts(
    chosen: Mapping[Term, Term], reads: Mapping[Term, Sequence[Term]]
) -> dict[Term, Sequence[Term]]:
    """A term that needs a count of live rows waits for it, even if no operand has that size."""
    counters = {count: eclass for eclass, term in chosen.items() for count in _counted(term)}
    found = dict(reads)
    for eclass, term in chosen.items():
        needed = [counters.get(x, eclass) for x in counts_in([term.numel, *term.op.sizes])]
        found[eclass] = [*reads[eclass], *(x for x in needed if x is not eclass)]
    return found


def _counted(term: Term) -> Iterable[Size]:
    if isinstance(term.op, Original):
        return counted(term.op.node)
    return [term.numel] * isinstance(term.op, Live)


def _wholes(
    encoded: Encoded, chosen: Mapping[Term, Term], origins: Sequence[fx.Node]
) -> dict[Term, fx.Node]:
    """For a part of a value that is computed without the rest, the node of the whole.

    Its term was made for the last reader, yet it belongs in the checkpoint of the whole.
    """
    found: dict[Term, fx.Node] = {}
    for eclass, term in chosen.items():
        whole = eclass
        while isinstance(whole.op, _PARTS) and whole.operands[0].eclass.number < whole.number:
            whole = whole.operands[0].eclass
        node = origins[whole.number]
        is_at_home = node.op.startswith("call") and node not in encoded.regions.away
        if whole is not eclass and is_at_home and not isinstance(term.op, _PARTS):
            found[eclass] = node
    return found


def _places(
    chosen: Mapping[Term, Term],
    origins: Sequence[fx.Node],
    position: Mapping[fx.Node, int],
    wholes: Mapping[Term, fx.Node],
) -> dict[Term, fx.Node]:
    """The node whose place and tags each e-class takes. `chosen` lists operands first.

    A new term takes those of the first node that needs it: a kernel that a rule made for a
    gradient may serve the forward too, and must then be checkpointed as the forward is.
    """
    places: dict[Term, fx.Node] = {}
    for eclass, term in reversed(list(chosen.items())):
        own = origins[term.number]
        if isinstance(term.op, Original):
            places[eclass] = own
            continue
        candidates = own, origins[eclass.number], places.get(eclass, own), wholes.get(eclass, own)
        place = places[eclass] = min(candidates, key=position.__getitem__)
        for x in term.operands:
            places[x] = min(places.get(x, place), place, key=position.__getitem__)
    return places


def _in_order(
    encoded: Encoded,
    reads: Mapping[Term, Sequence[Term]],
    places: Mapping[Term, fx.Node],
    position: Mapping[fx.Node, int],
) -> Iterator[Term]:
    """Operands first, otherwise in the program's order. A region in another mode stays whole."""
    regions = encoded.regions
    waiting = {term: set(operands) for term, operands in reads.items()}
    readers: dict[Term, list[Term]] = defaultdict(list)
    for term, operands in waiting.items():
        for operand in operands:
            readers[operand].append(term)

    def entry(term: Term) -> tuple[bool, int, int, Term]:
        node = places[term.eclass]
        opens_midway = node in regions.entries and node.prev.op != "placeholder"
        urgent = node.op == "placeholder" or (node in regions.away and not opens_midway)
        return not urgent, position[node], term.number, term

    ready = sorted(entry(term) for term, operands in waiting.items() if not operands)
    while ready:
        *_, term = heapq.heappop(ready)
        yield term
        for reader in readers[term.eclass]:
            waiting[reader].remove(term.eclass)
            if not waiting[reader]:
                heapq.heappush(ready, entry(reader))
