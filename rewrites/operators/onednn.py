"""The term that runs on oneDNN's matmul. It has no gradient, so it comes after autograd."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.operators.contraction import Plan, at_onednn_rate
from eqsat_fx.rewrites.operators.epilogue import Tiled
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.term import Facts, Term, Work


def has_faster_onednn(x: torch.Tensor | Term) -> bool:
    known = setting.current()
    target = known.target.on(x.device)
    fits = known.for_inductor and x.device.type == "cpu" and x.dtype == torch.float32
    return fits and target.has("onednn", x.dtype) and target.rates.onednn > target.rates.float32


def on_onednn(work: Work) -> Work:
    return replace(work, matmuls=tuple(map(at_onednn_rate, work.matmuls)))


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
        work = on_onednn(product) + Work(calls=2 * plan.matmul.batch)
        if plan.batch:
            work += Work(read=term.nbytes, calls=plan.matmul.batch)
        if not layout.is_strided(x.resolved().axes, [plan.batch, plan.m, plan.k], [-1]):
            work += Work(operations=10 * x.term.nbytes)  # torch transposes one element at a time
        return work


def onednn_product(plan: Plan, *operands: Indexed) -> Indexed:
    op = OneDnnMatmul(Tiled.signed(plan, operands), 1)
    return Indexed(Term(op, [x.term for x in operands]), plan.result)
