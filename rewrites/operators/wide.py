"""A contraction in float64 that reads its larger operand in float32, where it lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.operators.contraction import plan
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Signature
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work

_CALLS = 3
"""A call from Python, in those of a library kernel."""


@dataclass(frozen=True)
class WideMatmul(Operator):
    kind: ClassVar[str] = "matmuls"
    library: ClassVar[bool] = True
    signature: Signature

    @property
    def name(self) -> str:
        return "wide_matmul"

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel)

    def run(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        (left, right), result, over = self.signature.open()
        batch, m, n, k = groups = plan(left, right, over)
        a = layout.grouped(a, left, [batch, m, k], expand=True)
        b = layout.grouped(b, right, [batch, k, n], expand=True)
        ops = torch.ops.eqsat
        kernel = ops.trained_wide_matmul if a.requires_grad or b.requires_grad else ops.wide_matmul
        return layout.grouped(kernel(a, b), groups.result, [[axis] for axis in result])

    def work(self, term: Term) -> Work:
        axes, _, over = self.signature.open()
        a, b = map(Indexed, term.operands, axes)
        batch, _, n, k = groups = plan(a.axes, b.axes, over)
        rates = setting.current().target.on(term.device).rates
        size = groups.matmul._replace(rate=max(rates.float32, rates.onednn) / 2 / rates.float64)
        total = a.term.nbytes + b.term.nbytes + term.nbytes
        work = b.relayout([batch, k, n], (1, 2))
        for x in (term, *(x for x in term.operands if x.requires_grad)):
            work += Work((size,), read=total - x.nbytes, written=x.nbytes, calls=_CALLS)
        return work
