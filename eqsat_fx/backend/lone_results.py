"""Keeps lists of one tensor from Inductor's C++ wrapper, which takes one for a tensor and crashes.

Each operator of ours that returns a list has a twin that returns its first tensor.
"""

import operator
from typing import Any

import torch
from torch import fx

import eqsat_fx.kernels  # noqa: F401
from eqsat_fx import internals
from eqsat_fx.fx.values import value_of


def _twin(op: internals.OpOverload) -> internals.OpOverload:
    def first(*arguments: Any) -> torch.Tensor:
        return op(*arguments)[0]

    name = f"first_of_{op.overloadpacket.__name__}"
    schema = str(internals.schema(op)).removeprefix(op.name()).removesuffix("[]")
    torch.library.define(f"eqsat::{name}", schema, tags=op.tags)
    torch.library.impl(f"eqsat::{name}", "default", first)
    torch.library.register_fake(f"eqsat::{name}", first)
    return getattr(torch.ops.eqsat, name).default


TWINS = {
    each.default: _twin(each.default)
    for each in (
        torch.ops.eqsat.fused_matmul,
        torch.ops.eqsat.fused_convolution,
        torch.ops.eqsat.attention_backward,
        torch.ops.eqsat.sequence_attention_backward,
        torch.ops.eqsat.blocked_loss,
        torch.ops.eqsat.matmul_epilogue,
    )
}


def unwrap_lone_results(graph: fx.Graph) -> None:
    for node in [x for x in graph.nodes if x.target in TWINS and len(value_of(x)) == 1]:
        node.target, (node.meta["val"],) = TWINS[node.target], value_of(node)
        for reader in [x for x in node.users if x.target is operator.getitem]:
            reader.replace_all_uses_with(node)
            graph.erase_node(reader)
