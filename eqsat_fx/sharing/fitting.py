"""Gives a value the shape and the strides that the body of a layer was made for."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from eqsat_fx.fx.values import value_key, value_of
from eqsat_fx.rewrites.terms.sizes import Size, normal, shape_of
from eqsat_fx.rewrites.terms.tensors import strides_of
from eqsat_fx.rewrites.tracing import Recorder
from eqsat_fx.sharing.calls import Unshared
from eqsat_fx.sharing.sizes import computed, example

aten = torch.ops.aten
RESHAPES = aten.view.default, aten.reshape.default, aten._unsafe_view.default


def laid_out(
    node: fx.Node, like: Tensor, spread: Tensor | None, symbols: Mapping[Size, fx.Node]
) -> fx.Node:
    """The same elements in the same order, after a broadcast to the shape of `spread`."""

    def fitted(x: Tensor) -> Tensor:
        if spread is not None and shape_of(x) != shape_of(spread):
            x = x.expand(spread.shape)
        x = x if shape_of(x) == shape_of(like) else x.reshape(like.shape)
        if strides_of(x) == strides_of(like):
            return x
        order = sorted(range(x.dim()), key=lambda dim: -example(like.stride()[dim]))
        dense = x.permute(order).clone(memory_format=torch.contiguous_format)
        return dense.permute([order.index(dim) for dim in range(x.dim())])

    result = recorded(node, fitted, symbols)
    if strides_of(value_of(result)) != strides_of(like):
        raise Unshared("the value that layers hand on has gaps")
    return result


def recorded(
    node: fx.Node, steps: Callable[[Tensor], Tensor], symbols: Mapping[Size, fx.Node]
) -> fx.Node:
    """Adds `steps`, a chain of operators on one tensor, at the point of insertion."""

    def argument(x: Any) -> Any:
        return computed(normal(x), symbols) if isinstance(x, torch.SymInt) else x

    graph, key = node.graph, value_key(node)
    with value_of(node).fake_mode, Recorder() as recorder:
        steps(value_of(node))
    for target, (_, *others), keywords, value in recorder.calls:
        if target is not aten.detach.default:  # autograd's own bookkeeping
            target = aten.reshape.default if target in RESHAPES and key != "val" else target
            arguments: Any = fx.node.map_aggregate(others, argument)
            node = graph.call_function(target, (node, *arguments), dict(keywords))
            node.meta[key] = value
    return node
