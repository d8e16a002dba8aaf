"""Steps that change no value, put where Inductor would drop a copy or a cast that matters.

They go in after extraction, because the rules see through them as they see through any no-op.
"""

from collections.abc import Callable, Iterator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from eqsat_fx import internals
from eqsat_fx.fx.emit import INHERITED
from eqsat_fx.fx.values import has_backward, value_of
from eqsat_fx.rebuild.pinning import lasting_copy
from eqsat_fx.rewrites.terms.sizes import shape_of
from eqsat_fx.rewrites.terms.tensors import storages
from eqsat_fx.rewrites.tracing import Recorder
from eqsat_fx.walk import reached

aten, prims = torch.ops.aten, torch.ops.prims
Read = tuple[fx.Node, int]
"""A node, and the position of one of its arguments."""

_PATCHING = ("select_scatter", "slice_scatter", "diagonal_scatter", "index_put", "scatter")
"""Operators that Inductor runs in place, on their first argument."""


def add_barriers(graph: fx.Graph) -> None:
    for node, position in dict.fromkeys([*_snapshots(graph), *_rebased_copies(graph)]):
        _insert(node, position, lasting_copy)
    for node in list(_widenings(graph)):
        _insert(node, 0, lambda x: x.view(torch.int16).view(x.dtype))
    _keep_early_reads(graph)


def _keep_early_reads(graph: fx.Graph) -> None:
    """The backward must not compute a value again from an input that has since been overwritten."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    overwritten = {_storage(write, 0) for write in writes}
    for node in graph.nodes if writes and has_backward(graph) else ():
        is_forward = node.meta.get("partitioner_tag") != "is_backward"
        computes = node.op == "call_function" and not _is_view(node) and node not in writes
        read = storages([value_of(x) for x in node.all_input_nodes])
        if is_forward and computes and storages(value_of(node)) and overwritten.intersection(read):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _snapshots(graph: fx.Graph) -> Iterator[Read]:
    """Reads that copy an input which the graph overwrites."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    overwritten = {_storage(write, 0) for write in writes}
    if not writes:
        return
    yield from (read for read in _dropped_copies(graph) if _storage(*read) in overwritten)
    # A patch that is only written back, as a cache's is, may be made in place.
    returned = set(storages([value_of(x) for x in graph.output_node().all_input_nodes]))
    chains = [_patches_behind(write.args[1]) for write in writes]
    kept = [c for c in chains if returned.isdisjoint(storages([value_of(x) for x in c]))]
    harmless = {node for chain in kept for node in chain}
    for node in graph.nodes:
        if _is_patch(node) and node not in harmless and _storage(node, 0) in overwritten:
            yield node, 0


def _rebased_copies(graph: fx.Graph) -> Iterator[Read]:
    """Reads by a copy whose own storage `as_strided` counts from."""
    readers = graph.find_nodes(op="call_function", target=aten.as_strided.default)
    inspected = {_storage(reader, 0) for reader in readers}
    for node, position in _dropped_copies(graph) if readers else ():
        if internals.storage(value_of(node)) in inspected:
            yield node, position


def _dropped_copies(graph: fx.Graph) -> Iterator[Read]:
    """Calls that make a new tensor, and that Inductor may replace by this argument."""
    for node in graph.nodes:
        is_idle, position = internals.inductor_no_ops().get(node.target, (None, None))
        if is_idle and isinstance(position, int) and not _is_view(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            x = args[position]
            # Inductor's tests compare sizes, and so would guard on those that may differ.
            fits = isinstance(x, torch.Tensor) and shape_of(x) == shape_of(value_of(node))
            if fits and is_idle(*args, **kwargs):
                yield node, position


def _patches_behind(value: fx.node.Argument) -> list[fx.Node]:
    """The patches, views and copies by which `value` is made."""

    def sources(node: fx.Node) -> list[fx.Node]:
        passes_on = _is_patch(node) or _is_view(node) or node.target is aten.copy.default
        return node.all_input_nodes if passes_on else []

    return list(filter(_is_patch, reached([value] if isinstance(value, fx.Node) else [], sources)))


def _widenings(graph: fx.Graph) -> Iterator[fx.Node]:
    """The second of the program's own casts in `x.half().float()`."""

    def is_cast(node: fx.Node) -> bool:
        is_own = str(node.meta.get("original_aten")) == "aten._to_copy.default"
        return is_own and node.target is prims.convert_element_type.default

    for node in filter(is_cast, graph.nodes):
        narrow = _argument(node, 0)
        while _is_view(narrow) or narrow.target is aten.clone.default:
            narrow = _argument(narrow, 0)
        is_half = value_of(_argument(node, 0)).dtype in (torch.float16, torch.bfloat16)
        if is_half and is_cast(narrow):
            yield node


def _insert(reader: fx.Node, position: int, steps: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Passes one argument of `reader` through `steps`, a chain of operators on one tensor."""
    graph, x = reader.graph, _argument(reader, position)
    with value_of(x).fake_mode, Recorder() as recorder:
        steps(value_of(x))
    with graph.inserting_before(reader):
        for target, (_, *others), _, value in recorder.calls:
            x = graph.call_function(target, (x, *others))
            x.meta.update({k: v for k, v in reader.meta.items() if k in INHERITED}, val=value)
    reader.update_arg(position, x)


def _is_patch(node: fx.Node) -> bool:
    return isinstance(node.target, internals.OpOverload) and node.target.__name__.startswith(
        _PATCHING
    )


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def _argument(node: fx.Node, position: int) -> fx.Node:
    return node.args[position]  # type: ignore[return-value]


def _storage(node: fx.Node, position: int) -> int:
    return internals.storage(value_of(_argument(node, position)))
