"""How much of an example is padding, found by running the few nodes that make its mask."""

import torch
from torch import fx

from eqsat_fx.advice.prediction import Prediction
from eqsat_fx.fx.symbols import counted
from eqsat_fx.fx.values import value_of
from eqsat_fx.internals import FakeTensor, OpOverload
from eqsat_fx.rewrites.terms.tensors import tensors_in
from eqsat_fx.walk import reached

_MOST_NODES = 100
"""A mask that takes more is decided by the model, as an expert's is."""


def dead_share(prediction: Prediction) -> float | None:
    """Of the rows of the first mask by which the result packs. None if there is no telling."""
    graph = prediction.graph
    count = next(filter(counted, graph.nodes), None)
    if count is None:
        return None
    (flags,) = count.all_input_nodes
    if flags.target is torch.ops.aten.constant_pad_nd.default:  # with spare ones, which are no rows
        (flags,) = flags.all_input_nodes
    needed = set(reached([flags], lambda x: x.all_input_nodes))
    known = dict(zip(graph.find_nodes(op="placeholder"), prediction.values.values(), strict=False))
    given = tensors_in([known[x] for x in needed if x in known])
    steps = [x for x in graph.nodes if x in needed and x not in known]
    if len(steps) > _MOST_NODES or not all(map(_is_harmless, steps)):
        return None
    if any(isinstance(x, FakeTensor) or x.is_meta for x in given):
        return None
    with torch.no_grad():
        for node in steps:
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
    return 1 - known[flags].count_nonzero().item() / max(value_of(flags).numel(), 1)


def _is_harmless(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and not node.is_impure()
