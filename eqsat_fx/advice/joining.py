"""The graphs on both sides of a graph break, as the one graph that they would be without it."""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from torch import fx

from eqsat_fx.advice.prediction import Call


def joined(first: Call, second: Call, handed: Mapping[int, int]) -> Call:
    """`handed` maps the places of inputs of `second` to those of the outputs of `first`."""
    graph, held = fx.Graph(), dict[str, Any]()
    inputs, weights = list[Any](), set[int]()
    shared: dict[int, fx.Node] = {}
    nodes: dict[fx.Node, Any] = {}
    for call in (first, second):
        placeholders = call.module.graph.find_nodes(op="placeholder")
        for place, (node, value) in enumerate(zip(placeholders, call.inputs, strict=True)):
            if call is second and place in handed:
                continue
            if id(value) not in shared:
                shared[id(value)] = graph.placeholder(f"input_{len(inputs)}")
                weights |= {len(inputs)} if place in call.weights else set()
                inputs.append(value)
            nodes[node] = shared[id(value)]

    def copied(call: Call) -> list[Any]:
        for node in call.module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                nodes[node] = new = graph.node_copy(node, nodes.__getitem__)
            if node.op in ("get_attr", "call_module"):
                new.target = f"held_{len(held)}"
                held[new.target] = attrgetter(str(node.target))(call.module)
        return list(fx.map_arg(call.module.graph.output_node().args, nodes.__getitem__)[0])  # type: ignore[arg-type]

    results = copied(first)
    placeholders = second.module.graph.find_nodes(op="placeholder")
    nodes.update({placeholders[place]: results[output] for place, output in handed.items()})
    kept = [x for output, x in enumerate(results) if output not in handed.values()]
    graph.output([*kept, *copied(second)])
    return replace(
        first,
        module=fx.GraphModule(held, graph),
        inputs=inputs,
        weights=frozenset(weights),
        training=first.training or second.training,
    )
