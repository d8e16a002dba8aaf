"""FX graph to terms.

Every node becomes a `Original` term, so the program as written is always a candidate. A node whose
operators are known also gets their terms, in the same e-class: that is what rules match.
"""

import operator
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.encode.original import Original
from eqsat_fx.encode.returned import is_marker
from eqsat_fx.encode.zones import Zones
from eqsat_fx.fx.effects import Effects, find_effects, has_effect, is_random
from eqsat_fx.fx.in_place import make_pure
from eqsat_fx.fx.regions import Regions
from eqsat_fx.fx.symbols import Symbols
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import attribute, is_outermost, value_of
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses import demand
from eqsat_fx.rewrites.analyses.biases import mark_biases
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.operators.constants import CPU, Symbol
from eqsat_fx.rewrites.operators.dropout import Dropout, draws
from eqsat_fx.rewrites.operators.packing import Returned
from eqsat_fx.rewrites.terms.sizes import normal, product, shape_of
from eqsat_fx.rewrites.terms.tensors import is_plain
from eqsat_fx.rewrites.terms.term import Facts, Term
from eqsat_fx.rewrites.tracing import Trace
from eqsat_fx.rewrites.translate import Translation, scalar_constant, translate
from eqsat_fx.saturate.egraph import EGraph


@dataclass(frozen=True)
class Encoded:
    graph: fx.Graph
    terms: dict[fx.Node, Term[Original]]
    """The original term of each node. That of the output node is the root."""
    effects: Effects
    regions: Regions
    symbols: Symbols
    zones: Zones


def encode(
    graph: fx.Graph,
    egraph: EGraph,
    tracer: Tracer,
    regions: Regions,
    frozen: Mapping[fx.Node, object],
    weights: Set[fx.Node],
    copies: Mapping[int, int],
) -> Encoded:
    """Adds `graph` to `egraph`. In-place operators of `graph` are made pure where they can be."""
    calls = [n for n in graph.nodes if n.op.startswith("call") and n.target is not operator.getitem]
    calls += [
        n for n in graph.find_nodes(op="call_function", target=operator.getitem) if _indexes(n)
    ]
    position = {node: i for i, node in enumerate(graph.nodes)}
    traces = {n: tracer(n) for n in sorted(calls, key=position.__getitem__)}
    if egraph.rules:
        at_home = {n: trace for n, trace in traces.items() if n not in regions.away}
        make_pure(graph, at_home, tracer)
        traces |= at_home
    zones = Zones(copies, egraph.terms)
    encoded = Encoded(graph, {}, find_effects(graph, traces), regions, Symbols(graph), zones)
    encoder = _Encoder(encoded, egraph, frozen, weights)
    with setting.applied(replace(setting.current(), translating=True)):
        for node in graph.nodes:
            encoder.add(node, traces.get(node))
    readers_first = egraph.terms[::-1]
    translated = [term for term in readers_first if not getattr(term.op, "parts", None)]
    for mark in (demand.mark_needed, demand.mark_summed_away, demand.mark_pieces, mark_biases):
        mark(translated)
    demand.mark_partial_sums(translated)
    demand.mark_detached(readers_first)
    results = (encoded.terms[node] for node in encoded.effects.escaping)
    demand.mark_returned(term for term in results if term.dtype is not None)
    return encoded


def _indexes(getitem: fx.Node) -> bool:
    return isinstance(value_of(getitem.all_input_nodes[0]), torch.Tensor)


class _Encoder:
    def __init__(
        self,
        encoded: Encoded,
        egraph: EGraph,
        frozen: Mapping[fx.Node, object],
        weights: Set[fx.Node],
    ) -> None:
        self.encoded = encoded
        self.egraph = egraph
        self.frozen = frozen
        known = setting.current()
        is_compiled = known.for_inductor and (known.differentiable or is_outermost(encoded.graph))
        self.parameters = weights or (internals.parameters(encoded.graph) if is_compiled else ())
        self.results: dict[fx.Node, Sequence[Term | None]] = {}
        self.last_effect: list[Term] = []

    def add(self, node: fx.Node, trace: Trace | None) -> None:
        encoded, egraph = self.encoded, self.egraph
        inputs: list[Term] = [encoded.terms[x] for x in node.all_input_nodes]
        translated = self._translate(node, trace, inputs)
        ordered = node in encoded.effects.ordered or node in encoded.regions.away
        ordered |= node.op == "output" or (translated is None and has_effect(node, trace))
        ordered |= isinstance(translated, Term) and is_random(trace)
        before = [encoded.terms[x] for x in encoded.regions.entries.get(node, ())]
        op = Original(
            node, self._facts(node, inputs, translated, ordered), weight=self.frozen.get(node)
        )
        is_trained = not inputs and getattr(value_of(node), "requires_grad", False)
        op.is_parameter = is_trained or node.op == "get_attr" or node in self.parameters
        op.trace = trace if translated is None else None
        term = Term(op, inputs + before + (self.last_effect if ordered else []))
        encoded.terms[node] = egraph.add(term, node).having(Original)
        earlier = self.last_effect
        if ordered:
            self.last_effect = [term]
        built: dict[Term, Term] = {}
        if isinstance(translated, Term):
            result = egraph.add(translated, node, built=built)
            definition = result.definition
            egraph.union(term, result)
            term.definition = definition
        elif translated is not None:
            self.results[node] = [x and egraph.add(x, node, built=built) for x in translated]
        op.parts += built.values()
        for draw in draws(term):
            earlier = self.last_effect = [egraph.drawn(draw, term, earlier)]

    def _translate(
        self, node: fx.Node, trace: Trace | None, inputs: list[Term]
    ) -> Translation | None:
        encoded, value = self.encoded, value_of(node)
        if not self.egraph.rules or node in encoded.regions.away or node in encoded.effects.opaque:
            return None
        try:
            if isinstance(value, torch.SymInt) and node.op != "placeholder":
                size = normal(value)
                require("unbacked_bindings" not in node.meta, "it reads a tensor")
                require(encoded.symbols.can_compute(size), "it depends on data")
                return Term(Symbol(size))
            if is_marker(node):
                return Term(Returned(), inputs) if inputs[0].dtype else None
            if node.target is torch.ops.aten.lift_fresh_copy.default:
                (literal,) = node.all_input_nodes
                require(literal.op == "get_attr", "it is an input")
                translated: Any = scalar_constant(attribute(literal))
            elif trace is not None:
                translated = translate(trace, inputs, encoded.symbols.can_compute)
            elif node.target is operator.getitem and node.args[0] in self.results:
                translated = self.results[node.args[0]][node.args[1]]  # type: ignore[index]
            else:
                return None
            if isinstance(translated, Term):
                _check(translated, node)
            elif any(x and isinstance(x.op, Dropout) for x in translated or ()):
                return None  # its mask is a result too
        except Refusal:
            return None
        return translated

    def _facts(
        self, node: fx.Node, inputs: list[Term], translated: Translation | None, ordered: bool
    ) -> Facts:
        value, facts = value_of(node), [x.facts for x in inputs]
        if isinstance(translated, Term):
            return translated.facts._replace(backward=any(f.backward for f in facts))
        is_input = not node.op.startswith("call")
        known = Facts(
            1,
            None,
            CPU,
            frozen=node in self.frozen
            if is_input
            else not ordered and all(f.frozen for f in facts),
            backward=any(f.backward for f in facts)
            or (is_input and node.name.startswith("tangents")),
            depth=max((f.depth for f in facts), default=0) + (not is_input and translated is None),
        )
        if not is_plain(value) or not all(map(self.encoded.symbols.can_compute, shape_of(value))):
            return known
        return known._replace(
            numel=product(shape_of(value)),
            dtype=value.dtype,
            device=value.device,
            requires_grad=value.requires_grad and torch.is_grad_enabled(),
        )


def _check(term: Term, node: fx.Node) -> None:
    """Refuses a term that is not what the node gave, as when a mode that we cannot see was on."""
    value = value_of(node)
    require(is_plain(value), "the result is not a plain tensor")
    expected = (product(shape_of(value)), value.dtype, value.device)
    require(term.facts[:3] == expected, "the size, dtype or device differs")
    if torch.is_grad_enabled():
        require(term.requires_grad == value.requires_grad, "the gradient differs")
