"""Opens the checkpoints of a Dynamo graph, so that the forward stage sees their bodies.

A body's nodes join the graph around it, tagged as torch would tag them on their way through
autograd. The partitioner reads only those tags, and it replays any random operator that has them.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from eqsat_fx import internals
from eqsat_fx.fx.symbols import counted
from eqsat_fx.fx.values import attribute, value_of
from eqsat_fx.internals import dynamo
from eqsat_fx.rewrites.terms.tensors import storages


def opened(graph: fx.Graph) -> fx.Graph:
    """A graph with no checkpoint left, or this one if any of them must stay closed.

    torch numbers those that stay as it meets them, so they could not be ordered among ours.
    """
    calls = _calls(graph)
    if not calls or not all(map(_can_open, calls)):
        return graph
    new = internals.empty_like(graph)
    copies: dict[fx.Node, fx.Node] = {}
    bodies = {call.args[0] for call in calls}
    for node in graph.nodes:
        if node in calls:
            results = _inline(new, node, copies, calls[node])
            copies |= {item: results[item.args[1]] for item in node.users}  # type: ignore[index]
        elif node not in copies and node not in bodies:
            copies[node] = internals.copy_node(new, node, copies.__getitem__)
    return new


def keep_counts(graph: fx.Graph) -> None:
    """A size that depends on data is found once. The backward cannot bind it a second time."""
    for node in graph.nodes:
        if counted(node):
            node.meta.pop("recompute", None)
            node.meta.pop("ac_graph_id", None)


def extents(graph: fx.Graph) -> list[tuple[int, int]]:
    """Where each checkpoint starts, and its length. A cache that reads code alone sees no tags."""
    calls = _calls(graph)
    return [(i, len(_body(x).graph.nodes)) for i, x in enumerate(graph.nodes) if x in calls]


def _calls(graph: fx.Graph) -> dict[fx.Node, int]:
    nodes = (x for x in graph.nodes if dynamo.is_checkpoint(x))
    return {node: number for number, node in enumerate(nodes)}


def _body(call: fx.Node) -> fx.GraphModule:
    return attribute(call.all_input_nodes[0])


def _can_open(call: fx.Node) -> bool:
    """A policy names the operators as they are written. Tags do not reach into a further body."""
    body = _body(call)
    if dynamo.has_policy(body) or any(
        x.op in ("get_attr", "call_module") for x in body.graph.nodes
    ):
        return False
    is_flat = len(call.args[1:]) == len(body.graph.find_nodes(op="placeholder"))
    if not is_flat or any(x.target is not operator.getitem for x in call.users):
        return False
    # Writes and aliases are found by the storage of example values.
    return all(
        isinstance(a, fx.Node)
        and isinstance(b, fx.Node)
        and storages(value_of(a)) == storages(value_of(b))
        for a, b in _same_values(call)
    )


def _same_values(call: fx.Node) -> Iterator[tuple[object, object]]:
    """Each input and result, outside the body and inside."""
    graph = _body(call).graph
    yield from zip(call.args[1:], graph.find_nodes(op="placeholder"), strict=True)
    results = graph.output_node().args[0]
    yield from ((item, results[item.args[1]]) for item in call.users)  # type: ignore[index]


def _inline(
    graph: fx.Graph, call: fx.Node, outer: dict[fx.Node, fx.Node], number: int
) -> list[fx.Node]:
    body = _body(call).graph
    given = [outer[x] for x in call.args[1:] if isinstance(x, fx.Node)]
    copies = dict(zip(body.find_nodes(op="placeholder"), given, strict=True))
    for node in body.nodes:
        if node.op.startswith("call"):
            copies[node] = internals.copy_node(graph, node, copies.__getitem__)
            copies[node].meta.update(
                recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=number
            )
    results: Any = body.output_node().args[0]
    return fx.map_arg(results, copies.__getitem__)
