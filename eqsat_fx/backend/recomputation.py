"""Where a loss runs in blocks, the backward computes the operands of matmuls again.

With the logits gone, the peak of memory lies in the activations. The partitioner saves whatever a
matmul of the backward reads, such as a GELU's result beside its input. Here it may save the input
alone, which costs one more elementwise pass.
"""

from itertools import takewhile

import torch
from torch import fx

from eqsat_fx.fx.values import is_outermost, value_of
from eqsat_fx.sharing.calls import mark_of

aten = torch.ops.aten
_LEFT_FACTOR = {aten.mm.default: 0, aten.addmm.default: 1}


def recomputing_pays(graph: fx.Graph, around: fx.Graph | None = None) -> bool:
    """True if that pass is over fewer elements a row than the logits and their gradient have.

    The joint graph of a shared layer finds the loss in the forward graph `around` it.
    """
    mark = None if is_outermost(graph) else mark_of(graph)
    losses = (around if mark and around else graph).find_nodes(
        op="call_function", target=torch.ops.eqsat.blocked_loss.default
    )
    if not losses:
        return False
    width = 0
    for node in takewhile(lambda x: x is not losses[0] and not _is_backward(x), graph.nodes):
        if node.target is aten.convolution.default:
            return False
        if node.target in _LEFT_FACTOR:
            width += _size(node.args[_LEFT_FACTOR[node.target]], 1)
    return 0 < width * (mark.copies if mark else 1) <= 2 * _size(losses[0].args[1], 0)


def _is_backward(node: fx.Node) -> bool:
    return any(x.name.startswith("tangents") for x in node.all_input_nodes)


def _size(node: fx.node.Argument, dim: int) -> int:
    """A symbolic one counts for nothing."""
    assert isinstance(node, fx.Node)
    size = value_of(node).size(dim)
    return size if type(size) is int else 0
