"""Drops the stores of an epilogue that extraction did not choose."""

import operator

import torch
from torch import fx

from eqsat_fx.fx.values import value_key, value_of
from eqsat_fx.kernels.epilogues import parse


def without_idle_stores(graph: fx.Graph) -> fx.Graph:
    """Cuts each kernel's stores down to those that the graph reads, or that autograd will."""
    ours = (
        torch.ops.eqsat.matmul_epilogue,
        torch.ops.eqsat.fused_matmul,
        torch.ops.eqsat.fused_convolution,
    )
    kernels = [each.default for each in ours]
    for node in (node for node in graph.nodes if node.target in kernels):
        if len(node.args) < 4 or any(user.target is not operator.getitem for user in node.users):
            continue
        epilogue, values = parse(node.args[3]), value_of(node)
        reads = {user: epilogue.stores[user.args[1]] for user in node.users}
        saved = epilogue.checkpoints if any(value.requires_grad for value in values) else ()
        kept = [name for name in epilogue.stores if name in saved or name in reads.values()]
        if kept:
            node.update_arg(3, str(epilogue.storing(*kept)))
            node.meta[value_key(node)] = [values[epilogue.stores.index(name)] for name in kept]
            for user, name in reads.items():
                user.update_arg(1, kept.index(name))
    return graph
