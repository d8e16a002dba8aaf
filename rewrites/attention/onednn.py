"""Attention on oneDNN's matmul. It has no gradient, so it comes after autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from eqsat_fx.kernels.cpu import onednn
from eqsat_fx.rewrites.attention.fused import FusedAttention
from eqsat_fx.rewrites.operators.onednn import on_onednn
from eqsat_fx.rewrites.terms.sizes import hint, product
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work


@dataclass(frozen=True)
class OneDnnAttention(Operator):
    """The result of `fused`, a block of rows at a time."""

    library: ClassVar[bool] = True
    fused: FusedAttention

    @property
    def name(self) -> str:
        return self.fused.name

    @property
    def is_preferred(self) -> bool:
        return self.fused.is_preferred

    def facts(self, operands: Sequence[Term]) -> Facts:
        q, _, v, *_ = self.fused.shapes
        return self.derived(operands, product((*q[:3], v[3])))

    def run(self, *tensors: torch.Tensor) -> torch.Tensor:
        op = self.fused
        return op.cropped(
            torch.ops.eqsat.onednn_attention(*op.prepared(tensors), op.causal, op.scale)
        )

    def work(self, term: Term) -> Work:
        batch, heads, rows, _ = map(hint, self.fused.shapes[0])
        step = onednn.block_rows(rows, hint(self.fused.shapes[1][2]), self.fused.causal)
        blocks = batch * heads * -(-rows // step)
        return on_onednn(self.fused.work_on(term.operands, False)) + Work(calls=10 * blocks)
