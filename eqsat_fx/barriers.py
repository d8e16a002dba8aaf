"""Steps that change no value, put where Inductor would drop a copy or a cast that matters.

They go in after extraction, because the rules see through them as they see through any no-op.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.emit import INHERITED
from eqsat_fx.values import ancestors, is_plain, value_of

aten, prims = torch.ops.aten, torch.ops.prims
_COPIED = {aten.clone.default: 0, aten.repeat.default: 0, aten.constant_pad_nd.default: 0}
_COPIED |= {aten.copy.default: 1, aten.slice_scatter.default: 1}
"""Operators that Inductor takes for no-ops when the sizes allow, and the argument that is left."""
_PATCHING = ("select_scatter", "slice_scatter", "diagonal_scatter", "index_put", "scatter")
"""Operators that Inductor runs in place, on their first argument."""


def add_barriers(graph: fx.Graph) -> None:
    for node, position in dict.fromkeys([*_snapshots(graph), *_rebased_copies(graph)]):
        is_bool = value_of(_argument(node, position)).dtype == torch.bool
        flip = aten.logical_not.default if is_bool else aten.neg.default
        _insert(node, position, (flip,), (flip,))
    for node in list(_widenings(graph)):
        narrow = value_of(_argument(node, 0)).dtype
        _insert(node, 0, (aten.view.dtype, torch.int16), (aten.view.dtype, narrow))


def _snapshots(graph: fx.Graph) -> Iterator[tuple[fx.Node, int]]:
    """Reads that copy an input which the graph overwrites with something else."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    overwritten = {_storage(write, 0): write for write in writes}
    for node in graph.nodes if writes else ():
        if node.target in _COPIED and _storage(node, _COPIED[node.target]) in overwritten:
            yield node, _COPIED[node.target]
        is_patch = str(getattr(node.target, "__name__", "")).startswith(_PATCHING)
        if is_patch and (write := overwritten.get(_storage(node, 0))):
            # A patch that is written back, as a cache's is, may be made in place.
            yield from [(node, 0)] * (node not in ancestors(write))


def _rebased_copies(graph: fx.Graph) -> Iterator[tuple[fx.Node, int]]:
    """Reads by a copy whose own storage `as_strided` counts from."""
    readers = graph.find_nodes(op="call_function", target=aten.as_strided.default)
    inspected = {_storage(reader, 0) for reader in readers}
    for target, position in _COPIED.items() if readers else ():
        for node in graph.find_nodes(op="call_function", target=target):
            if _storage(node, position) and internals.storage(value_of(node)) in inspected:
                yield node, position


def _widenings(graph: fx.Graph) -> Iterator[fx.Node]:
    """The second of the program's own casts in `x.half().float()`."""

    def is_cast(node: fx.Node) -> bool:
        is_own = str(node.meta.get("original_aten")) == "aten._to_copy.default"
        return is_own and node.target is prims.convert_element_type.default

    for node in graph.find_nodes(op="call_function", target=prims.convert_element_type.default):
        narrow = _argument(node, 0)
        is_half = value_of(narrow).dtype in (torch.float16, torch.bfloat16)
        if is_half and is_cast(node) and is_cast(narrow):
            yield node


def _argument(node: fx.Node, position: int) -> fx.Node:
    return node.args[position]  # type: ignore[return-value]


def _storage(node: fx.Node, position: int) -> int | None:
    """None for an argument that is no plain tensor."""
    given = node.args[position]
    value = value_of(given) if isinstance(given, fx.Node) else None
    return internals.storage(value) if is_plain(value) else None  # type: ignore[arg-type]


def _insert(reader: fx.Node, position: int, *steps: tuple[Any, ...]) -> None:
    """Passes one argument of `reader` through each (operator, other arguments) in turn."""
    graph, x = reader.graph, _argument(reader, position)
    with graph.inserting_before(reader), value_of(x).fake_mode:
        for target, *others in steps:
            value = target(value_of(x), *others)
            x = graph.call_function(target, (x, *others))
            x.meta.update({k: v for k, v in reader.meta.items() if k in INHERITED}, val=value)
    reader.update_arg(position, x)
