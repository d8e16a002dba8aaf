"""The term of a matmul that skips the zero rows of a gradient. It comes after autograd."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from eqsat_fx.rewrites.operators.epilogue import Tiled
from eqsat_fx.rewrites.operators.onednn import on_onednn
from eqsat_fx.rewrites.terms.term import Facts, Term, Work


@dataclass(frozen=True)
class SkippingZeros(Tiled):
    rows: str
    """Of which matrix: "a", "a.T" or "b"."""
    share: float
    """Of them, that costs take not to be zero."""
    onednn: bool

    @property
    def name(self) -> str:
        return "contract"

    @property
    def skips_by_data(self) -> bool:
        return True

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel)

    def run(self, *tensors: torch.Tensor) -> torch.Tensor:
        a, b = self.matrices(tensors)
        return torch.ops.eqsat.matmul_skipping_zeros(a, b, self.rows, self.onednn)

    def work(self, term: Term) -> Work:
        (whole,) = self.contractions(term)
        whole = on_onednn(whole) if self.onednn else whole
        a, b = term.operands
        copied = self.share * (a.nbytes + (term if self.rows == "a" else b).nbytes)
        fewer = tuple(x._replace(rate=x.rate / self.share) for x in whole.matmuls)
        scanned = 2 * (b if self.rows == "b" else a).nbytes
        return replace(whole, matmuls=fewer) + Work(read=scanned + copied, written=copied, calls=12)
