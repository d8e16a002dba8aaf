"""The seconds and the bytes that a choice of terms needs, at any values of the symbols."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import networkx as nx

from eqsat_fx.choose.lifetimes import Buffer, buffers
from eqsat_fx.choose.prices import FLOOR, Broadcasts, Choice, broadcasts_in, seconds
from eqsat_fx.choose.probes import Probe, Probes
from eqsat_fx.choose.schedule import scheduled
from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.encode.original import Original
from eqsat_fx.extract.cost import CostModel
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.attention.sequences import SequencePlan
from eqsat_fx.rewrites.operators.epilogue import MatmulEpilogue
from eqsat_fx.rewrites.operators.packing import Live, Pack, Places, Unpack
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms.sizes import Size, hint, normal, quotient, supposing, symbols_in
from eqsat_fx.rewrites.terms.tensors import is_plain, tensors_in
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.saturate.egraph import EGraph
from eqsat_fx.walk import reached

Terms = Mapping[Term, Term]
"""The term of each e-class that a program needs."""


@dataclass(frozen=True, eq=False)
class Difference:
    """E-classes that two programs both need, and the terms by which only one gets them."""

    results: list[Term]
    new: list[Term]
    old: list[Term]

    @cached_property
    def fused(self) -> set[Term]:
        """Fused attention, and the loops around it that are no larger than its q, k or v.

        They lose only on rows of a few keys, and by a fixed factor, so other sizes do not bar them.
        """
        kernels = [term for term in self.new if term.op.is_preferred]
        sizes = {x.numel for kernel in kernels for x in kernel.operands[:3]}
        loops = (term for term in self.new if not term.op.library)
        return {*kernels, *(x for x in loops if any(quotient(n, x.numel) for n in sizes))}

    @cached_property
    def excused(self) -> set[Term]:
        """Whose time is not held against other sizes: those, and the steps of packing.

        Packing is judged on a full batch of the example's sizes. Elsewhere it is linear in the
        rows, and loses only its calls.
        """
        return self.fused | {term for term in self.new if _packs(term)}


class Forecast:
    def __init__(
        self, egraph: EGraph, encoded: Encoded, choice: Choice, model: CostModel, *, freezing: bool
    ) -> None:
        self.egraph, self.encoded, self.model, self.freezing = egraph, encoded, model, freezing
        self.written, self.costs = choice.written, choice.costs
        self._kinds: dict[Hashable, int] = {}
        self._described: dict[Term, tuple[int, list[Size]]] = {}
        self._known: dict[Hashable, float] = {}
        self._totals: dict[Probe, float] = {}
        self._peaks: dict[Probe, float] = {}

    @cached_property
    def probes(self) -> Probes:
        return Probes((x.numel for x in self.written), (x.numel for x in self.egraph.terms))

    def seconds(self, terms: Iterable[Term], probe: Probe) -> float:
        return sum(self._measured(self._seconds, term, probe) for term in terms)

    def written_seconds(self, probe: Probe) -> float:
        if probe not in self._totals:
            self._totals[probe] = self.seconds(self.written.values(), probe)
        return self._totals[probe]

    def buffers(self, chosen: Terms) -> list[Buffer]:
        schedule = scheduled(self.encoded, chosen, self.egraph.origins)
        return buffers(schedule, freezing=self.freezing)

    def nbytes(self, buffer: Buffer, probe: Probe) -> float:
        term = buffer.term
        copies = self.encoded.zones.copies(term) if buffer.is_saved else 1
        if term.dtype and not buffer.is_scratch:
            return copies * probe(term.numel) * term.dtype.itemsize
        return copies * self._measured(_scratch if buffer.is_scratch else _bundle, term, probe)

    def usage(self, buffers: list[Buffer], probe: Probe) -> list[float]:
        """The bytes in use at each step."""
        changes = [0.0] * (2 + max((x.last for x in buffers), default=0))
        for buffer in buffers:
            size = self.nbytes(buffer, probe)
            changes[buffer.first] += size
            changes[buffer.last + 1] -= size
        return list(accumulate(changes))

    def written_peak(self, probe: Probe) -> float:
        if probe not in self._peaks:
            self._peaks[probe] = max(self.usage(self._written_buffers, probe))
        return self._peaks[probe]

    def differences(self, new: Terms, old: Terms) -> list[Difference]:
        """As many as share no work."""

        def behind(results: Iterable[Term], own: Terms, other: Terms) -> list[Term]:
            starts = [own[eclass] for eclass in results]
            return reached(starts, lambda term: [own[x] for x in term.operands if x not in other])

        results = [eclass for eclass, term in new.items() if old.get(eclass, term) is not term]
        groups = nx.utils.UnionFind(results)
        for own, other in ((new, old), (old, new)):
            # Terms that are free all the way down, such as sizes, tie no readers together.
            costly: set[Term] = set()
            for term in _operands_first(behind(results, own, other)):
                shared = [x for x in term.operands if x in costly]
                groups.union(term.eclass, *shared)
                if term.eclass not in other and (shared or self.costs[term] > 2 * FLOOR):
                    costly.add(term.eclass)
        grouped: dict[Term, list[Term]] = {}
        for eclass in results:
            grouped.setdefault(groups[eclass], []).append(eclass)
        return [Difference(x, behind(x, new, old), behind(x, old, new)) for x in grouped.values()]

    @cached_property
    def _written_buffers(self) -> list[Buffer]:
        return self.buffers(self.written)

    @cached_property
    def _broadcasts(self) -> Broadcasts:
        return broadcasts_in(self.egraph)

    def _seconds(self, term: Term) -> float:
        return seconds(term, self.model, self._broadcasts, freezing=self.freezing)

    def _measured(self, measure: Callable[[Term], float], term: Term, probe: Probe) -> float:
        """Terms that are alike, as in repeated layers, are measured once."""
        if term not in self._described:
            sizes = tuple(x.numel for x in (term, *term.operands))
            if isinstance(term.op, Slice):
                sizes += tuple(self._broadcasts.get(term.eclass, ()))
            head = term.op.node.target if isinstance(term.op, Original) else term.op
            kind = self._kinds.setdefault((head, sizes, self.costs.get(term)), len(self._kinds))
            self._described[term] = kind, symbols_in(sizes)
        kind, symbols = self._described[term]
        key = (measure, kind, *map(probe, symbols))
        if key not in self._known:
            with supposing(probe):
                self._known[key] = measure(term)
        return self._known[key]


def _packs(term: Term) -> bool:
    is_ragged = term.op.name == "fused_attention" and term.op.skips_by_data
    return is_ragged or isinstance(term.op, Live | Pack | Places | Unpack | SequencePlan)


def _operands_first(terms: list[Term]) -> list[Term]:
    own = {term.eclass: term for term in terms}
    graph = nx.DiGraph((own[x], term) for term in terms for x in term.operands if x in own)
    graph.add_nodes_from(terms)
    return list(nx.topological_sort(graph))


def _scratch(term: Term) -> float:
    return term.op.work(term).scratch


def _bundle(term: Term) -> float:
    """The bytes of a result that is not one tensor."""
    if isinstance(term.op, Original):
        tensors = filter(is_plain, tensors_in(value_of(term.op.node)))
        return sum(hint(normal(x.numel())) * x.dtype.itemsize for x in tensors)
    if isinstance(term.op, MatmulEpilogue) and not term.requires_grad:
        return 0  # each of its stores is a buffer
    return term.operands[0].nbytes if term.op.library else 0
