"""Has a long sum of products added up as it is computed, where `addmm` would lose accuracy.

Inductor would fuse all the additions into one loop, which needs all the products at once.
"""

import torch
from torch import fx

from eqsat_fx.fx.values import value_of

aten = torch.ops.aten
MOST_HELD, SPARE_BYTES = 3, 32e6
"""So many products may meet in one loop, as the gradients of q, k and v do, or so many bytes."""


def add_up_as_computed(graph: fx.Graph) -> None:
    held: dict[fx.Node, int] = {}
    partial_sums: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        own = [x for x in node.all_input_nodes if len(x.users) == 1]
        held[node] = sum(held.get(x, x.target is aten.mm.default) for x in own)
        pending = partial_sums[node] = [x for x in own if held.get(x, 0) > 1]
        if held[node] > MOST_HELD and _may_be_large(value_of(node), held[node]):
            while pending:
                earlier = pending.pop()
                # ATen's own kernel joins no loop. Inductor loses track of one that adds in place.
                earlier.meta["should_fallback"] = True
                pending += partial_sums[earlier]


def _may_be_large(x: torch.Tensor, count: int) -> bool:
    size = count * x.numel() * x.element_size()
    return x.is_cpu and (type(size) is not int or size > SPARE_BYTES)
