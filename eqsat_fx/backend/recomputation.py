"""Where a loss runs in blocks, the backward computes the operands of matmuls again.

With the logits gone, the peak of memory lies in the activations. The partitioner saves whatever a
matmul of the backward reads, such as a GELU's result beside its input. Here it may save the input
alone, which costs one more elementwise pass.
"""

import torch
from torch import fx

from eqsat_fx.fx.values import value_of

aten = torch.ops.aten
_LEFT_FACTOR = {aten.mm.default: 0, aten.addmm.default: 1}


def recomputing_pays(graph: fx.Graph) -> bool:
    """True if that pass is over fewer elements a row than the logits and their gradient have."""
    width = 0
    for node in graph.nodes:
        if node.target is aten.convolution.default:
            return False
        if node.target in _LEFT_FACTOR:
            width += _size(node.args[_LEFT_FACTOR[node.target]], 1)
        if node.target is torch.ops.eqsat.blocked_loss.default:
            return 0 < width <= 2 * _size(node.args[1], 0)
    return False


def _size(node: fx.node.Argument, dim: int) -> int:
    """A symbolic one counts for nothing."""
    assert isinstance(node, fx.Node)
    size = value_of(node).size(dim)
    return size if type(size) is int else 0
