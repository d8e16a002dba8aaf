"""Turns an in-place operator on a private intermediate, as in `scores += mask`, into a pure one."""

from collections import defaultdict

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import evaluate, value_key, value_of
from eqsat_fx.rewrites.terms.tensors import is_plain, is_spread_out, storages, strides_of
from eqsat_fx.rewrites.tracing import Trace, out_of_place, written


def make_pure(graph: fx.Graph, traces: dict[fx.Node, Trace | None], tracer: Tracer) -> None:
    """Rewrites `graph` and `traces` wherever no other view of the storage is read afterwards."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    holders: dict[int, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        for storage in storages(value_of(node)):
            holders[storage].append(node)
    for node, trace in list(traces.items()):
        if not (trace and len(trace.calls) == 1 and _updates_first_argument(node, trace)):
            continue
        target = node.all_input_nodes[0]
        sharing = holders[internals.storage(value_of(target))]
        earlier = [x for x in sharing if position[x] < position[node]]
        later = [x for x in sharing if position[x] > position[node]]
        stale = [x for x in earlier if x is not target and _read_after(x, node, position)]
        if (
            stale
            or not is_spread_out(value_of(target))
            or any(traces.get(x) is None for x in sharing)
        ):
            continue
        if any(
            traces.get(user) is None for x in earlier for user in x.users if user.op != "output"
        ):
            continue
        if (value := _rewrite(node, trace, tracer)) is None:
            continue
        for user in [u for u in target.users if position[u] > position[node]]:
            user.replace_input_with(target, node)
        node.meta[value_key(node)] = value
        for view in later:
            with tracer.fake_mode:
                args, kwargs = fx.map_arg((view.args, view.kwargs), value_of)
                in_place = any(written(call) for call in traces[view].calls)  # type: ignore[union-attr]
                view.meta[value_key(view)] = args[0] if in_place else evaluate(view, args, kwargs)
        holders[internals.storage(value)] = [node, *later]
        for changed in {node, *later, *(user for x in (node, *later) for user in x.users)}:
            if changed in traces:
                traces[changed] = tracer(changed)


def _updates_first_argument(node: fx.Node, trace: Trace) -> bool:
    (call,) = trace.calls
    return (
        bool(trace.inputs)
        and [id(x) for x in written(call)] == [id(trace.inputs[0])] == [id(trace.result)]
        and out_of_place(call.target) is not None
        and torch.Tag.nondeterministic_seeded not in call.target.tags
        and is_plain(value_of(node))
    )


def _read_after(value: fx.Node, node: fx.Node, position: dict[fx.Node, int]) -> bool:
    return any(position[user] > position[node] for user in value.users)


def _rewrite(node: fx.Node, trace: Trace, tracer: Tracer) -> torch.Tensor | None:
    """Makes `node` call the pure twin, and gives its value, if dtype and layout stay the same."""
    (call,), old = trace.calls, value_of(node)
    nodes = dict(zip(map(id, trace.inputs), node.all_input_nodes, strict=True))
    leaves = internals.pytree.tree_leaves((call.args, call.kwargs))
    if not all(id(x) in nodes or isinstance(x, int | float | None) for x in leaves):
        return None
    args, kwargs = internals.pytree.tree_map(
        lambda x: nodes.get(id(x), x), (call.args, call.kwargs)
    )
    twin = out_of_place(call.target)
    with tracer.fake_mode:
        value = twin(*fx.map_arg(args, value_of), **fx.map_arg(kwargs, value_of))
    if (value.dtype, strides_of(value)) != (old.dtype, strides_of(old)):
        return None
    if value.grad_fn and "NotImplemented" in value.grad_fn.name():
        return None  # as for `copy`, which only exists for graphs that autograd is done with
    node.op, node.target, node.args, node.kwargs = "call_function", twin, tuple(args), kwargs
    return value
