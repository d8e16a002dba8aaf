"""What a program does besides computing values: its side effects, and the storage it exposes."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.sizes import hint, normal, shape_of
from eqsat_fx.rewrites.terms.tensors import (
    SYMBOLIC,
    is_plain,
    is_spread_out,
    storages,
    strides_of,
    tensors_in,
)
from eqsat_fx.rewrites.tracing import Recorded, Trace, written
from eqsat_fx.rewrites.translate import has_false_strides
from eqsat_fx.walk import reached

_READS_STORAGE = ("as_strided", "resize", "set", "_reshape_alias", "view_as_complex", "is_set_to")
_WRITES_LATER = ("auto_functionalized", "triton_kernel_wrapper", "register_hook", "retain_grad")
_MATMULS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv")


@dataclass(frozen=True)
class Effects:
    ordered: set[fx.Node]
    """Run once each, and in the program's order."""
    opaque: set[fx.Node]
    """Kept as written, because their storage matters as well as their value."""
    escaping: set[fx.Node]
    """Own a storage that the caller gets."""


def find_effects(graph: fx.Graph, traces: Mapping[fx.Node, Trace | None]) -> Effects:
    holders: dict[int, list[fx.Node]] = defaultdict(list)
    mutated: set[int] = set()
    inspected: set[int] = set()
    for node in graph.nodes:
        for storage in storages(value_of(node)):
            holders[storage].append(node)
        if node.op.startswith("call"):
            mutated.update(*(storages(value_of(x)) for x in writes(node, traces.get(node))))
            if reads_storage(node, traces.get(node)):
                inspected.update(*(storages(value_of(x)) for x in node.all_input_nodes))
    touching = {node for storage in mutated for node in holders[storage]}
    touching |= {user for node in touching for user in node.users}
    shown = [node for storage in inspected for node in holders[storage]]
    opaque = touching.union(shown)
    if not setting.current().for_inductor:  # its results have the strides that it foresees
        opaque |= _carriers_of_false_strides(traces, [graph.output_node(), *shown])
    opaque |= {node for node in graph.nodes if _is_placed_by_hand(node)}

    outputs: dict[int, list[fx.Node]] = defaultdict(list)
    for node in graph.output_node().all_input_nodes:
        for storage in storages(value_of(node)):
            outputs[storage].append(node)
    escaping = set()
    for storage, (first, *others) in outputs.items():
        owner, *views = holders[storage]
        is_input = owner.op in ("placeholder", "get_attr")
        if others or is_input or first in opaque or not is_spread_out(value_of(first)):
            chain = _between(owner, [first, *others], set(views))
            opaque.update(
                x for x in chain if not _repeats(x, chain | {owner} if is_input else chain)
            )
            first = owner
        if not is_input and is_plain(value_of(first)):
            escaping.add(first)
    return Effects({n for n in touching if n.op.startswith("call")}, opaque, escaping)


def writes(node: fx.Node, trace: Trace | None) -> list[fx.Node]:
    """The inputs that a call may write to."""
    inputs = node.all_input_nodes
    if trace is not None:
        targets = storages([written(call) for call in trace.calls])
        pairs = zip(inputs, trace.inputs, strict=True)
        return [x for x, value in pairs if targets and set(targets) & set(storages(value))]
    name = str(getattr(node.target, "__name__", node.target))
    if name.startswith(("register_hook", "retain_grad", "triton_kernel_wrapper_mutation")):
        return inputs
    is_higher_order = isinstance(node.target, internals.HigherOrderOperator)
    is_functional = is_higher_order and "val" in node.meta and not name.startswith("wrap")
    if is_functional or _is_bookkeeping(node):
        return []
    if isinstance(node.target, internals.OpOverloadPacket):
        overloads = [getattr(node.target, name) for name in node.target.overloads()]
        if any(internals.schema(overload).is_mutable for overload in overloads):
            return inputs
    updated = [x for x in inputs if any(map(internals.was_written, tensors_in(value_of(x))))]
    if node.op == "call_module":
        # A module may update its own buffers, as batch norm does.
        state = [x for x in node.graph.find_nodes(op="get_attr") if not _is_trainable(x)]
        updated += [x for x in state if str(x.target).startswith(f"{name}.")]
    return updated


def _is_trainable(node: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value_of(node)))


def has_effect(node: fx.Node, trace: Trace | None) -> bool:
    """True unless the node is known to be a pure function of its inputs."""
    if "unbacked_bindings" in node.meta:
        return True
    if trace is None:
        return not _is_bookkeeping(node)
    return value_of(node) is None or any(
        call.target.namespace not in ("aten", "prims")
        or torch.Tag.nondeterministic_seeded in call.target.tags
        for call in trace.calls
    )


def is_random(trace: Trace | None) -> bool:
    """For a node that has terms. torch tags each fused attention as random, dropout or none."""
    dropouts = torch.ops.aten.native_dropout.default, torch.ops.aten.bernoulli_.float
    return trace is not None and any(call.target in dropouts for call in trace.calls)


def _is_bookkeeping(node: fx.Node) -> bool:
    """An input, one result of several, or arithmetic on sizes."""
    if not node.op.startswith("call"):
        return True
    if node.target is operator.getitem:
        return isinstance(value_of(node.all_input_nodes[0]), list | tuple)
    scalars = all(isinstance(value_of(x), (*SYMBOLIC, int)) for x in node.all_input_nodes)
    return isinstance(value_of(node), SYMBOLIC) and (scalars or node.target in ("size", "stride"))


def reads_storage(node: fx.Node, trace: Trace | None) -> bool:
    if trace is None:
        name = str(getattr(node.target, "__name__", node.target))
        return name.startswith((*_WRITES_LATER, *_READS_STORAGE))
    return any(
        call.target.__name__.split(".")[0].rstrip("_").removesuffix("_scatter") in _READS_STORAGE
        or (call.target is torch.ops.aten.view.dtype and call.result.dtype != call.args[0].dtype)
        for call in trace.calls
    ) or "storage_offset" in str(node.target)


def _carriers_of_false_strides(
    traces: Mapping[fx.Node, Trace | None], shown: list[fx.Node]
) -> set[fx.Node]:
    """The nodes that hand on to `shown` strides that fake tensors do not foresee.

    No rewritten value could be pinned to those. A matmul has a layout of its own, and so ends them.
    """

    def calls(node: fx.Node) -> Sequence[Recorded]:
        return trace.calls if (trace := traces.get(node)) else ()

    def carries(node: fx.Node) -> bool:
        is_matmul = any(x.target.overloadpacket.__name__ in _MATMULS for x in calls(node))
        return bool(tensors_in(value_of(node))) and not is_matmul

    first = [node for node in traces if any(map(_may_be_transposed, calls(node)))]
    below = set(reached(first, lambda node: filter(carries, node.users)))
    return below.intersection(reached(shown, lambda x: below.intersection(x.all_input_nodes)))


def _may_be_transposed(call: Recorded) -> bool:
    """Operands that lie in row-major order give a result that does."""
    tensors = tensors_in([call.args, call.result])
    if not (tensors and all(map(is_plain, tensors)) and has_false_strides(call)):
        return False
    steps = ([hint(n) for n in map(normal, x.stride()) if n != 0] for x in tensors)
    return any(strides != sorted(strides, reverse=True) for strides in steps)


def _is_placed_by_hand(node: fx.Node) -> bool:
    """The partitioner has been told on which side the node goes, or to save it."""
    tag, policy = node.meta.get("partitioner_tag"), node.meta.get("recompute")
    return str(tag).startswith("must_be") or getattr(policy, "name", "").startswith("MUST_SAVE")


def _between(owner: fx.Node, outputs: list[fx.Node], views: set[fx.Node]) -> set[fx.Node]:
    """The views that lead from `owner` to `outputs`."""

    def inner(nodes: list[fx.Node]) -> list[fx.Node]:
        return [node for node in nodes if node in views and node is not owner]

    return set(reached(inner(outputs), lambda node: inner(node.all_input_nodes)))


def _repeats(view: fx.Node, kept: set[fx.Node]) -> bool:
    """True for a view that reads the same memory in the same way as one of `kept`, its input."""
    if not view.all_input_nodes or view.all_input_nodes[0] not in kept:
        return False
    pair = value_of(view), value_of(view.all_input_nodes[0])
    if not all(map(is_plain, pair)):
        return False
    a, b = ((shape_of(x), strides_of(x), normal(x.storage_offset()), x.requires_grad) for x in pair)
    return a == b and "detach" not in str(view.target)
