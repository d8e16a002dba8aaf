"""Computes now what depends on frozen weights alone."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.effects import find_effects, has_effect
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import attribute, evaluate, value_of
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.tensors import is_plain, storages, tensors_in


class Folding:
    """The weight-only part of a graph. `values` holds what the rest of the graph reads of it."""

    def __init__(self, graph: fx.Graph, weights: Mapping[fx.Node, torch.Tensor]) -> None:
        self.graph, self.weights = graph, weights
        self.constant = _constant_nodes(graph, weights)
        self.values = self._compute(self._frontier())

    def replace(self, stand_ins: Mapping[fx.Node, fx.Node]) -> list[fx.Node]:
        """Reads each value from its stand-in. Gives the weights that are then read no more."""
        read = [node for node in self.weights if node.users]
        for node, stand_in in stand_ins.items():
            stand_in.meta["val"] = value_of(node)
            node.replace_all_uses_with(stand_in)
        for node in reversed(self.constant):
            if not node.users:
                self.graph.erase_node(node)
        return [node for node in read if not node.users]

    def _frontier(self) -> list[fx.Node]:
        """The tensors to store. A view is free, so that its base is stored in its place.

        What reads no weight, such as a causal mask, stays: a compiler fuses it into its reader.
        """
        weighty = set(self.weights)
        for node in self.constant:
            if not weighty.isdisjoint(node.all_input_nodes):
                weighty.add(node)
        stored: list[fx.Node] = []
        folded: set[fx.Node] = set()
        for node in reversed(self.constant):
            if node not in weighty:
                continue
            if folded.issuperset(node.users):
                folded.add(node)
            elif is_plain(value_of(node)) and not _is_view(node):
                stored.append(node)
                folded.add(node)
        return stored[::-1]

    def _compute(self, wanted: list[fx.Node]) -> dict[fx.Node, torch.Tensor]:
        kept = set(wanted)
        last_reader: dict[fx.Node, fx.Node] = {}
        for node in reversed(self.constant):
            if node in kept or node in last_reader:
                for operand in node.all_input_nodes:
                    last_reader.setdefault(operand, node)
        known: dict[fx.Node, Any] = {node: x.detach() for node, x in self.weights.items()}
        with torch.no_grad(), internals.autocast_as({}):
            for node in self.constant:
                if node in kept or node in last_reader:
                    arguments = fx.map_arg((node.args, node.kwargs), known.__getitem__)
                    known[node] = evaluate(node, *arguments)
                    for operand in node.all_input_nodes:
                        if last_reader[operand] is node and operand not in kept:
                            del known[operand]
        return {node: known[node] for node in wanted}


def fresh_names(taken: Iterable[str]) -> Iterator[str]:
    used = set(taken)
    return (name for i in itertools.count() if (name := f"folded_{i}") not in used)


def fold_attributes(module: fx.GraphModule) -> fx.GraphModule:
    """`module` with its weight-only work as buffers, and with no parameter that trains."""
    module = fx.GraphModule(module, internals.copy_graph(module.graph))
    graph = module.graph
    attributes = {node: attribute(node) for node in graph.find_nodes(op="get_attr")}
    weights = {node: x for node, x in attributes.items() if isinstance(x, torch.Tensor)}
    folding = Folding(graph, weights)
    held = {str(node.target): x for node, x in attributes.items()}
    held |= {str(n.target): attribute(n) for n in graph.find_nodes(op="call_module")}
    stand_ins = {}
    for (node, value), name in zip(folding.values.items(), fresh_names(held), strict=False):
        held[name] = value
        with graph.inserting_before(node):
            stand_ins[node] = graph.create_node("get_attr", name)
    for unread in folding.replace(stand_ins):
        graph.erase_node(unread)
    return fx.GraphModule(untrainable(held), graph)


def untrainable(state: Mapping[str, Any]) -> dict[str, Any]:
    """The same tensors, tied as before, with parameters that need no gradient."""
    twins = {
        id(x): torch.nn.Parameter(x.detach(), requires_grad=False)
        for x in state.values()
        if isinstance(x, torch.nn.Parameter)
    }
    return {name: twins.get(id(x), x) for name, x in state.items()}


def _constant_nodes(graph: fx.Graph, weights: Mapping[fx.Node, torch.Tensor]) -> list[fx.Node]:
    """The pure calls on weights and constants, but for those whose storage the caller gets."""
    fakes = [t for node in graph.nodes for t in tensors_in(value_of(node))]
    mode = internals.detect_fake_mode(fakes[:1]) or internals.FakeTensorMode()
    tracer = Tracer(mode)
    with setting.applied(setting.Setting(mode.shape_env)):
        traces = {n: tracer(n) for n in graph.nodes if n.op in ("call_function", "call_method")}
        changing = find_effects(graph, traces).ordered
    candidates: dict[fx.Node, None] = {}
    returned = {s for x in graph.output_node().all_input_nodes for s in storages(value_of(x))}
    for node, trace in traces.items():
        if (
            all(x in weights or x in candidates for x in node.all_input_nodes)
            and node not in changing
            and not has_effect(node, trace)
            and returned.isdisjoint(storages(value_of(node)))
        ):
            candidates[node] = None
    return list(candidates)


def _is_view(node: fx.Node) -> bool:
    """True for a tensor that shares the storage of one that it reads."""
    read = [value_of(x) for x in node.all_input_nodes]
    shared = storages([x for x in read if isinstance(x, torch.Tensor)])
    is_piece = any(isinstance(x, list | tuple) for x in read) and _is_view(node.all_input_nodes[0])
    return is_piece or not set(shared).isdisjoint(storages(value_of(node)))
