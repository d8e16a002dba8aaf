"""Shows Inductor a plain 1 for every size that is 1.

Inductor decides to broadcast a dimension if its size is provably 1, but zeroes the index only if
the size is written `1`. Given `(n + 3) // 4`, or `m - n + 1` where `m` is another name for `n`, it
indexes the dimension as if it were whole, and reads the wrong elements.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from eqsat_fx.fx.emit import INHERITED
from eqsat_fx.fx.values import value_of
from eqsat_fx.internals import has_another_name
from eqsat_fx.rewrites.terms.tensors import is_plain

aten = torch.ops.aten


def spell_out_unit_sizes(graph: fx.Graph) -> None:
    """The last pass before lowering, since other passes may remove what it adds."""
    for node in list(graph.nodes):
        value = value_of(node)
        if node.op == "placeholder" and isinstance(value, torch.SymInt) and has_another_name(value):
            # Inductor gives an input its first name, and any computed size its present one.
            _follow(node, [(operator.add, 0)])
        elif is_plain(value) and (dims := _disguised_units(node)):
            _follow(node, [(aten.squeeze.dims, dims), *((aten.unsqueeze.default, d) for d in dims)])


def _disguised_units(node: fx.Node) -> list[int]:
    """Dimensions whose size is an expression, or which Inductor finds by clamping to one."""
    shape = value_of(node).shape
    dims = {dim for dim, size in enumerate(shape) if _is_expression(size)}
    if node.target is aten.slice.Tensor:
        arguments: Any = fx.map_arg((*node.args, 0), value_of)
        x, dim, *bounds = arguments
        if any(map(_is_expression, (x.shape[dim], *bounds))):
            dims.add(dim % len(shape))
    return [dim for dim in sorted(dims) if statically_known_true(shape[dim] == 1)]


def _is_expression(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _follow(node: fx.Node, steps: list[tuple[Callable[..., Any], fx.node.Argument]]) -> None:
    """Makes the readers of `node` read it through `steps`: operators, each with an argument."""
    graph, readers = node.graph, [user for user in node.users if user.op != "output"]
    if not readers:
        return
    x = node
    with graph.inserting_before(min(readers)):
        for target, argument in steps:
            value = value_of(x) if target is operator.add else target(value_of(x), argument)
            x = graph.call_function(target, (x, argument))
            x.meta.update({k: v for k, v in node.meta.items() if k in INHERITED}, val=value)
    for reader in readers:
        reader.replace_input_with(node, x)
