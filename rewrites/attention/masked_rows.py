"""The term that computes wholly masked rows as eager does, where our own kernel cannot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from eqsat_fx.kernels.cpu.masked_rows import masked_rows
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.sizes import Shape, product
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work


@dataclass(frozen=True)
class MaskedRows(Operator):
    kind: ClassVar[str] = "attention"
    library: ClassVar[bool] = True
    shapes: tuple[Shape, ...]
    """Of q, k, v and the masks."""
    scale: float

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product((*self.shapes[0][:3], self.shapes[2][3])))

    def run(self, *tensors: Tensor) -> Tensor:
        q, k, v, *masks = map(layout.reshaped, tensors, self.shapes)
        return masked_rows(q, k, v, masks, self.scale)

    def work(self, term: Term) -> Work:
        size = term.nbytes * (1 + 6 * term.requires_grad)
        return Work(written=size, calls=1 + term.requires_grad)
