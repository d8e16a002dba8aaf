"""What a body computes of frozen weights alone moves ahead of each call, for freezing to fold."""

from collections.abc import Collection, Iterable

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.emit import ZONE
from eqsat_fx.fx.values import evaluate, value_of
from eqsat_fx.rewrites.terms.tensors import tensors_in
from eqsat_fx.sharing.sizes import is_scalar, symbols_of

aten = torch.ops.aten
_PACKED = aten.mm.default, aten.addmm.default


def foldable(graph: fx.Graph, frozen: Collection[str]) -> set[fx.Node]:
    """`frozen` names inputs."""
    found = {x for x in graph.nodes if x.name in frozen or x.op == "get_attr"}
    for node in graph.nodes if frozen else ():
        target, value = node.target, value_of(node)
        is_operator = isinstance(target, internals.OpOverload)
        is_pure = not (is_operator and torch.Tag.nondeterministic_seeded in target.tags)
        is_pure &= node.op == "call_function" and ZONE not in node.meta and not is_scalar(node)
        is_static = tensors_in(value) and not any(symbols_of(value))
        if is_pure and is_static and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found if frozen else set()


def would_be_packed(nodes: Iterable[fx.Node], folded: Collection[fx.Node]) -> bool:
    """True if Inductor would lay out a frozen weight for one of them, as it cannot in a body."""
    return any(
        x.target is aten.convolution.default or (x.target in _PACKED and value_of(x).is_cpu)
        for x in nodes
        if any(y in folded for y in x.all_input_nodes)
    )


def repeated(node: fx.Node, own: Collection[fx.Node], given: dict[fx.Node, fx.Node]) -> fx.Node:
    """`node` for one call: those of `own` that it needs are added at the point of insertion."""
    if node in own and node not in given:
        for x in node.all_input_nodes:
            repeated(x, own, given)
        new = given[node] = node.graph.node_copy(node, lambda x: given.get(x, x))
        with tensors_in(value_of(node))[0].fake_mode:  # type: ignore[attr-defined]
            new.meta["val"] = evaluate(new, *fx.map_arg((new.args, new.kwargs), value_of))
    return given.get(node, node)
