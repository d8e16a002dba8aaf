"""The terms that run on oneDNN's matmul. They have no gradient, so they come after autograd."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from eqsat_fx.rewrites import layout, onednn_kernels
from eqsat_fx.rewrites.indexed import Indexed
from eqsat_fx.rewrites.operators.contraction import Plan
from eqsat_fx.rewrites.operators.epilogue import Tiled
from eqsat_fx.rewrites.operators.fused import FusedAttention
from eqsat_fx.rewrites.sizes import hint, product
from eqsat_fx.rewrites.term import Facts, Operator, Term, Work


def _on_onednn(work: Work) -> Work:
    return replace(work, matmuls=tuple(x._replace(rate=onednn_kernels.RATE) for x in work.matmuls))


@dataclass(frozen=True)
class OneDnnMatmul(Tiled):
    """`x @ w`, plus a row if there is a third operand. A batch takes a call for each item."""

    @property
    def name(self) -> str:
        return "contract"

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel)

    def run(self, *tensors: torch.Tensor) -> torch.Tensor:
        x, w, *bias = self.matrices(tensors)
        return torch.ops.eqsat.onednn_matmul(x, w, bias[0].flatten() if bias else None)

    def work(self, term: Term) -> Work:
        plan, (x, *_) = self.opened(term.operands)
        (product,) = self.contractions(term)
        work = _on_onednn(product) + Work(calls=2 * plan.matmul.batch)
        if plan.batch:
            work += Work(read=term.nbytes, calls=plan.matmul.batch)
        if not layout.is_strided(x.resolved().axes, [plan.batch, plan.m, plan.k], [-1]):
            work += Work(operations=10 * x.term.nbytes)  # torch transposes one element at a time
        return work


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
        step = onednn_kernels.block_rows(rows, hint(self.fused.shapes[1][2]), self.fused.causal)
        blocks = batch * heads * -(-rows // step)
        return _on_onednn(self.fused.work_on(term.operands, False)) + Work(calls=10 * blocks)


def onednn_product(plan: Plan, *operands: Indexed) -> Indexed:
    op = OneDnnMatmul(Tiled.signed(plan, operands), 1)
    return Indexed(Term(op, [x.term for x in operands]), plan.result)
