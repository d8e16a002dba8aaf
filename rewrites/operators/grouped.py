"""A batched matmul on packed rows, each of which remembers its item of the batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from eqsat_fx.kernels.cpu.grouped import grouped_matmul
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.sizes import Size, hint, product, shape_of
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work


@dataclass(frozen=True)
class Grouped(Operator):
    """Of the rows, the matrices, and the number of each row's matrix."""

    kind: ClassVar[str] = "matmuls"
    library: ClassVar[bool] = True
    groups: Size
    k: Size
    n: Size

    @property
    def name(self) -> str:
        return "grouped_matmul"

    @property
    def skips_by_data(self) -> bool:
        return True

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product((operands[2].numel, self.n)))

    def run(self, x: torch.Tensor, w: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        x = layout.reshaped(x, (shape_of(groups)[0], self.k))
        return grouped_matmul(x, layout.reshaped(w, (self.groups, self.k, self.n)), groups)

    def work(self, term: Term) -> Work:
        x, w, groups = term.operands
        rows = hint(groups.numel)
        used = min(hint(self.groups), rows)
        each = Matmul(used, -(-rows // used), hint(self.n), hint(self.k))
        moved, read = x.nbytes + term.nbytes, w.nbytes * used / hint(self.groups)
        once = Work((each,), read=2 * moved + read, written=moved, calls=8 + 3 * used, waits=1)
        return sum([once] * (x.requires_grad + w.requires_grad), once)
