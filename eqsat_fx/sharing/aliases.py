"""Shows the graph around a partitioned region which of the region's results share memory.

The forward of a region returns what its backward needs, its own operands among them. Inductor takes
each result for a new buffer, and would write over one while another still reads it.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from eqsat_fx.fx.emit import INHERITED
from eqsat_fx.fx.values import evaluate, value_of
from eqsat_fx.rewrites.terms.sizes import Size, normal
from eqsat_fx.sharing.calls import Call, calls_in
from eqsat_fx.sharing.faking import blank, faking


def expose_aliases(graph: fx.Graph) -> None:
    """Views move out of the bodies, and each call gets example values of its own."""
    bodies = defaultdict(list)
    for call in calls_in(graph):
        if call.is_partitioned:
            bodies[call.name].append(call)
    if not bodies:
        return
    with faking(graph, gradients=False, is_lowered=True) as mode, mode:
        for calls in bodies.values():
            _expose(calls)


def _expose(calls: Sequence[Call]) -> None:
    body = calls[0].body
    output = body.graph.output_node()
    old: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    roots = {x: _root(x) for x in old if isinstance(x, fx.Node) and _is_tensor(x)}
    counts = Counter(roots[x] for x in old if x in roots)
    moved = {x for x, root in roots.items() if root.op == "placeholder" or counts[root] > 1}
    # Inductor may close the gaps in a result, and the backward would not know.
    moved |= {x for x, root in roots.items() if _elements(x) != _elements(root)}
    bases = list(dict.fromkeys(y for x, y in roots.items() if x in moved and y.op != "placeholder"))
    new: list[Any] = [*(None if x in moved else x for x in old), *bases]
    for call in calls:
        values = [blank(value_of(x)) if _is_tensor(x) else x and value_of(x) for x in new]
        call.node.meta["val"] = tuple(values)
        outside = dict(zip(body.graph.find_nodes(op="placeholder"), call.operands, strict=True))
        items = list(call.node.users)
        with call.node.graph.inserting_before(call.node.next):
            for i, base in enumerate(bases, len(old)):
                outside[base] = _added(call, operator.getitem, (call.node, i), {})
            for item in items:
                if old[place := item.args[1]] in moved:  # type: ignore[index]
                    item.replace_all_uses_with(_outside(old[place], outside, call))  # type: ignore[index]
                else:
                    item.meta["val"] = values[place]  # type: ignore[index]
        for item in items:
            if not item.users:
                item.graph.erase_node(item)
    output.args = (tuple(new),)
    body.graph.eliminate_dead_code()
    body.recompile()


def _is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value_of(node), torch.Tensor)


def _elements(node: fx.Node) -> Size:
    return normal(value_of(node).numel())


def _root(node: fx.Node) -> fx.Node:
    """The node that made the memory which `node` shows."""
    while True:
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        if not _is_view(maker):
            return node
        node = maker.all_input_nodes[0]


def _is_view(node: fx.Node) -> bool:
    is_unsafe = node.target is torch.ops.aten._unsafe_view.default
    return is_unsafe or getattr(node.target, "is_view", False)


def _outside(node: fx.Node, known: dict[fx.Node, Any], call: Call) -> Any:
    """A view in a body, or a size that it needs, as a node after the call."""
    if node not in known:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: _outside(x, known, call))
        known[node] = _added(call, node.target, args, kwargs)
    return known[node]


def _added(call: Call, target: Any, args: Any, kwargs: Any) -> fx.Node:
    node = call.node.graph.call_function(target, args, kwargs)
    kept = (key for key in INHERITED if key in call.node.meta and key != "custom")
    node.meta |= {key: call.node.meta[key] for key in kept}
    node.meta["val"] = evaluate(node, *fx.map_arg((args, kwargs), value_of))
    return node
