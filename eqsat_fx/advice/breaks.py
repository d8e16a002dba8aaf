"""What a graph break costs: the graphs on both sides of it are optimized again as one."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import fx

from eqsat_fx.advice.prediction import Assumptions, Call, predict
from eqsat_fx.advice.unlocks import LEAST_GAIN
from eqsat_fx.report.verdict import Unlock, Verdict


class _Broken(NamedTuple):
    call: Call
    seconds: float
    results: dict[int, weakref.ref[torch.Tensor]]
    place: str
    reason: str


_LAST: list[_Broken] = []
"""The call that has just ended at a break, until the next graph is first called."""


def note(call: Call, verdict: Verdict, results: Sequence[Any], place: str, reason: str) -> None:
    held = {i: weakref.ref(x) for i, x in enumerate(results) if isinstance(x, torch.Tensor)}
    _LAST[:] = [_Broken(call, verdict.after, held, place, reason)]


def with_last_break(verdict: Verdict, assumed: Assumptions) -> Verdict:
    """With one more unlock, if this call reads the results of that one, and joining them pays."""
    if not _LAST:
        return verdict
    earlier, inputs = _LAST.pop(), assumed.call.inputs
    places = {id(x): i for i, held in earlier.results.items() if (x := held()) is not None}
    handed = {i: places[id(x)] for i, x in enumerate(inputs) if id(x) in places}
    if not handed:
        return verdict
    whole = predict(replace(assumed, call=_joined(earlier.call, assumed.call, handed))).verdict
    gain = (earlier.seconds + verdict.after) / whole.after if whole.after else 1
    if gain < LEAST_GAIN:
        return verdict
    proviso = f"for this graph and the one before it, which ended for: {earlier.reason}"
    unlock = Unlock("graph break", gain, f"remove the graph break at {earlier.place}", proviso)
    unlocks = sorted([*(verdict.unlocks or ()), unlock], key=lambda x: -x.gain)
    return replace(verdict, unlocks=unlocks)


def _joined(first: Call, second: Call, handed: Mapping[int, int]) -> Call:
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
