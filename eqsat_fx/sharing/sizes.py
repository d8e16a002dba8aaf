"""Cuts the sizes in a graph loose from the tensors that they were read from.

A size that one layer reads and a later one uses would otherwise tie the two together.
"""

import operator
from collections.abc import Collection, Iterator, Mapping
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch import fx

from eqsat_fx.fx.symbols import parts_of
from eqsat_fx.fx.values import replace_reads, value_key, value_of
from eqsat_fx.rewrites.terms.sizes import Size, normal
from eqsat_fx.rewrites.terms.tensors import SYMBOLIC


def is_scalar(node: fx.Node) -> bool:
    return isinstance(value_of(node), SYMBOLIC)


def is_arithmetic(node: fx.Node) -> bool:
    """True for a call that gives a size, unless it finds that in data."""
    is_call = node.op.startswith("call")
    return is_call and is_scalar(node) and "unbacked_bindings" not in node.meta


def loosened(graph: fx.Graph, hidden: Collection[fx.Node] = ()) -> dict[Size, fx.Node]:
    """Computes each size from the symbols in it, and gives a node for each symbol.

    No symbol is read from a node in `hidden`.
    """
    inputs = graph.find_nodes(op="placeholder")
    symbols: dict[Size, fx.Node] = {}
    for node in filter(is_scalar, inputs):
        if _is_symbol(value_of(node)):
            if (known := symbols.setdefault(normal(value_of(node)), node)) is not node:
                node.replace_all_uses_with(known)
    first = inputs[-1].next if inputs else None
    for node in list(graph.nodes):
        value = value_of(node)
        if "unbacked_bindings" in node.meta and _is_symbol(value):
            symbols.setdefault(normal(value), node)
        elif isinstance(value, torch.Tensor) and node not in hidden:
            for dim, size in enumerate(() if value.is_nested else value.shape):
                if _is_symbol(size) and normal(size) not in symbols:
                    with graph.inserting_before(first if node in inputs else node.next):
                        symbols[normal(size)] = _call(torch.ops.aten.sym_size.int, node, dim)
    for node in list(graph.nodes):
        if _reads_sizes(node) and node not in symbols.values():
            _respell(node, symbols)
    for node in reversed(graph.nodes):
        if _reads_sizes(node) and not node.users and node not in symbols.values():
            graph.erase_node(node)
    return symbols


def drop_unread(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if is_arithmetic(node) and not node.users:
            graph.erase_node(node)


def symbols_of(value: object) -> Iterator[sympy.Symbol]:
    if isinstance(value, torch.Tensor):
        value = [*value.shape, *value.stride(), value.storage_offset()]
    if isinstance(value, list | tuple):
        yield from (symbol for x in value for symbol in symbols_of(x))
    elif isinstance(value, SYMBOLIC):
        yield from value.node.expr.free_symbols


def example(size: int | torch.SymInt) -> int:
    """Its value in the example. A count of rows is taken to be large."""
    if isinstance(size, int):
        return size
    known = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(known.xreplace(dict.fromkeys(known.free_symbols, sympy.Integer(1024))))


def _is_symbol(value: object) -> bool:
    return isinstance(value, torch.SymInt) and isinstance(normal(value), sympy.Symbol)


def _reads_sizes(node: fx.Node) -> bool:
    value = value_of(node)
    sizes = value if isinstance(value, tuple | list) and value else [value]
    is_read = sizes is value or not all(map(is_scalar, node.all_input_nodes))
    is_read |= node.target is operator.getitem
    is_read &= node.op.startswith("call") and "unbacked_bindings" not in node.meta
    return is_read and all(isinstance(x, int | torch.SymInt) for x in sizes)


def _respell(node: fx.Node, symbols: Mapping[Size, fx.Node]) -> None:
    def is_known(size: Size) -> bool:
        if type(size) is int or size in symbols:
            return True
        function, parts = parts_of(size)
        return function is not None and all(map(is_known, parts))

    value = value_of(node)
    is_one = not isinstance(value, tuple | list)
    sizes = [normal(x) for x in ([value] if is_one else value)]
    if node.users and all(map(is_known, sizes)):
        with node.graph.inserting_before(node):
            built = tuple(computed(size, symbols) for size in sizes)
        new = built[0] if is_one else built
        if isinstance(new, fx.Node) or all(x.op != "output" for x in node.users):
            replace_reads(node, new)


def computed(size: Size, symbols: Mapping[Size, fx.Node]) -> Any:
    """A number, or a node at the point of insertion."""
    if type(size) is int or size in symbols:
        return symbols.get(size, size)
    function, parts = parts_of(size)
    return reduce(partial(_call, function), [computed(x, symbols) for x in parts])


def _call(function: Any, a: Any, b: Any) -> fx.Node:
    (x, y), like = fx.map_arg((a, b), value_of), a if isinstance(a, fx.Node) else b
    node: fx.Node = like.graph.call_function(function, (a, b))
    node.meta[value_key(like)] = x.size(y) if isinstance(x, torch.Tensor) else function(x, y)
    return node
