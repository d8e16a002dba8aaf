"""Prices the e-graph's terms, and has extraction pick one for each e-class."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from eqsat_fx.choose.checkpoints import joining_checkpoints, recomputed_losses
from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.encode.original import Original
from eqsat_fx.extract.cost import CostModel
from eqsat_fx.extract.graph import CostGraph, ENode
from eqsat_fx.extract.solve import extract
from eqsat_fx.rewrites.analyses.demand import MOVED, RETURNED
from eqsat_fx.rewrites.operators.contraction import on_pixels
from eqsat_fx.rewrites.operators.dropout import Drawn, draws
from eqsat_fx.rewrites.operators.gather import Gather
from eqsat_fx.rewrites.operators.packing import Pack
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms.indexed import Copy, View
from eqsat_fx.rewrites.terms.sizes import Size, hint
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.saturate.egraph import EGraph
from eqsat_fx.walk import reached

FLOOR = 1e-9
"""The least that a term costs, so that of two equal programs the shorter wins."""
MARGIN, LIBRARY_MARGIN = 1.001, 1.03
"""A new term is charged this much of its cost, so that a change must be predicted to pay. The
larger margin is for a library call of a shape that the program does not make, and for a batch of
gathers, which hands its readers another layout."""
PREFERENCE = 0.93
"""The margin of a fused kernel, which also saves memory."""

Broadcasts = Mapping[Term, Sequence[Size]]
"""For each e-class, the lengths of the loops that read it and are not as long as it is."""


@dataclass(frozen=True)
class Priced:
    """The e-graph as plain data. An e-class is known by the number of its oldest term."""

    graph: CostGraph
    terms: list[Term]
    """The term behind each e-node of `graph`."""
    written: dict[int, int]
    """The choice that is the program as written."""

    def without(self, banned: Collection[Term]) -> "Priced":
        """The same with fewer e-nodes. Those of the program as written stay."""
        own = set(self.written.values())
        kept = [i for i, term in enumerate(self.terms) if i in own or term not in banned]
        place = {old: new for new, old in enumerate(kept)}
        graph = CostGraph([self.graph.nodes[i] for i in kept], self.graph.roots)
        written = {eclass: place[i] for eclass, i in self.written.items()}
        return Priced(graph, [self.terms[i] for i in kept], written)


@dataclass(frozen=True, eq=False)
class Switch:
    """Two ways from the e-classes `inputs` to `results`, of which the sizes of a call pick one."""

    inputs: list[Term]
    results: list[Term]
    fast: dict[Term, Term]
    safe: dict[Term, Term]
    """For each e-class on the way, operands first, a term that can run."""
    more: Size
    less: Size
    """`fast` runs where `more >= less`."""


@dataclass(frozen=True)
class Choice:
    """For each e-class that is needed, its term: in the result, and in the program as written."""

    chosen: dict[Term, Term]
    written: dict[Term, Term]
    costs: dict[Term, float]
    optimal: bool
    switches: tuple[Switch, ...] = ()
    """Parts that are emitted in two forms. `chosen` holds the fast one."""


def price(egraph: EGraph, encoded: Encoded, model: CostModel, *, freezing: bool) -> Priced:
    known: dict[Term, float] = {}

    def cost(term: Term) -> float:
        if term not in known:
            known[term] = 0 if freezing and term.facts.frozen else model(term)
        return known[term]

    called = {
        term.op
        for term, step in zip(egraph.terms, egraph.steps, strict=True)
        if term.op.library and (step is None or step.rule.replaces) and not term.is_batched
    }
    barred = joining_checkpoints(egraph) | recomputed_losses(egraph) | encoded.zones.crossing()
    broadcasts = broadcasts_in(egraph)
    terms: list[Term] = []
    nodes: list[ENode] = []
    written: dict[int, int] = {}
    for term in egraph.terms:
        operands = term.operands
        if isinstance(term.op, Original | Drawn):
            written.setdefault(term.eclass.number, len(terms))
        if isinstance(term.op, Original):
            total = FLOOR + sum(map(cost, term.op.priced_as(term)))
            label = term.op.node.name
        elif not term.op.runnable or (term in egraph.retired and not term.is_batched):
            # A batch's operand may have other members than the view that its reader absorbed.
            continue
        elif term in barred or (isinstance(term.op, Pack) and MOVED in term.marks):
            continue
        elif not term.facts.backward and any(x.facts.backward for x in operands):
            continue
        else:
            is_new_call = term.op.library and not term.op.is_own and term.op not in called
            reorders = term.is_batched and isinstance(term.op, Gather)
            margin = LIBRARY_MARGIN if is_new_call or reorders else MARGIN
            margin = PREFERENCE if term.op.is_preferred else margin
            total, label = (FLOOR + cost(term)) * margin, term.op.name
            total += _copying(term, model, broadcasts, freezing=freezing)
        terms.append(term)
        nodes.append(ENode(term.eclass.number, tuple(x.number for x in operands), total, label))
    root = encoded.terms[encoded.graph.output_node()]
    return Priced(CostGraph(nodes, [root.number]), terms, written)


def seconds(term: Term, model: CostModel, broadcasts: Broadcasts, *, freezing: bool) -> float:
    """What `price` charges for a term, before any margin."""
    own = sum(map(model, running(term, freezing=freezing)))
    if isinstance(term.op, Original):
        return own
    return own + _copying(term, model, broadcasts, freezing=freezing)


def running(term: Term, *, freezing: bool) -> list[Term]:
    """What it runs at each call. A node as written counts as the terms that it is priced as."""
    parts = term.op.priced_as(term) if isinstance(term.op, Original) else [term]
    return [x for x in parts if not (freezing and x.facts.frozen)]


def broadcasts_in(egraph: EGraph) -> Broadcasts:
    lengths: dict[Term, list[Size]] = {}
    for reader in (x for x in egraph.terms if x.op.fusible):
        for x in (x for x in reader.operands if x.numel != reader.numel):
            if reader.numel not in lengths.setdefault(x, []):
                lengths[x].append(reader.numel)
    return lengths


def _copying(term: Term, model: CostModel, broadcasts: Broadcasts, *, freezing: bool) -> float:
    """A strided operand is read where it lies, and keeps that whole loop from using vectors."""
    if freezing and term.facts.frozen:
        return 0
    total = 0.0
    for copy in _unforeseen_copies(term):
        loops = broadcasts.get(term.eclass, ()) if copy.op == Copy(is_strided=True) else ()
        total += model(copy) * max([1, *(hint(n) / max(hint(term.numel), 1) for n in loops)])
    return total


def _unforeseen_copies(term: Term) -> list[Term]:
    """A 1x1 convolution that becomes a matmul has its channels put first, and then last again."""
    moved = [found[0].term, term] if (found := on_pixels(term)) else []
    return [*(Term(Copy(), [x]) for x in moved), *filter(None, [_unforeseen_copy(term)])]


def _unforeseen_copy(term: Term) -> Term | None:
    """Readers are priced by the definition of their operand. This is what they would overlook."""
    expected = term.definition
    if _reorders_gradient(term):
        return Term(Copy(), term.operands)
    if term is expected or term.dtype is None:
        return None
    unfused = _is_fusible(expected) and not _is_fusible(term)
    if isinstance(term.op, Slice) and (_transposes(term.operands[0].definition) or term.op.is_thin):
        return Term(Copy(is_strided=True), [term])
    pinned = isinstance(term.op, Slice) and RETURNED in term.eclass.marks
    stored = term.operands[0] if isinstance(term.op, View) else term
    return Term(Copy(), [stored]) if unfused or _transposes(term) or pinned else None


def _transposes(term: Term) -> bool:
    return isinstance(term.op, View) and term.op.transposes


def _reorders_gradient(term: Term) -> bool:
    """A product is made in another order, so its gradient is copied for the backward's matmuls."""
    if not (isinstance(term.op, View) and term.requires_grad):
        return False
    (x,) = term.operands
    return x.definition.op.library and x.numel == term.numel and not term.op.is_identity


def _is_fusible(term: Term) -> bool:
    for _ in range(4):
        if isinstance(term.op, View | Slice):
            term = term.operands[0].definition
    return term.op.fusible and bool(term.operands)


def choose(priced: Priced, time_limit: float, *, exact: bool = True) -> Choice:
    selection = extract(priced.graph, start=priced.written, time_limit=time_limit, exact=exact)
    terms, nodes = priced.terms, priced.graph.nodes
    needed = reached(priced.graph.roots, lambda eclass: nodes[priced.written[eclass]].children)
    written = {term.eclass: term for term in (terms[priced.written[x]] for x in needed)}
    chosen = {terms[index].eclass: terms[index] for index in selection.choices.values()}
    costs = {term: node.cost for term, node in zip(terms, nodes, strict=True)}
    if twice := _drawn_twice(chosen.values()):
        again = choose(priced.without(twice), time_limit, exact=exact)
        return replace(again, costs=costs, optimal=False)
    return Choice(chosen, written, costs, selection.optimal)


def _drawn_twice(terms: Iterable[Term]) -> set[Term]:
    """The readers of one dropout must all see one mask."""
    drawing = [(draw, term) for term in terms for draw in draws(term)]
    counts = Counter(draw for draw, _ in drawing)
    return {x for draw, x in drawing if counts[draw] > 1 and not isinstance(x.op, Original)}
