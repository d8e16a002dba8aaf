"""The term that gives a fused attention a gradient for its bias, where our own kernel cannot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from eqsat_fx.kernels.cpu.blocked_backward import BLOCK, with_attention_gradient
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.sizes import Shape, hint
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work


@dataclass(frozen=True)
class WithAttentionGradient(Operator):
    kind: ClassVar[str] = "attention"
    library: ClassVar[bool] = True
    shapes: tuple[Shape, ...]
    """Of the result, q, k, v, bias and keep."""
    scale: float

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, operands[0].numel)

    def run(self, *tensors: Tensor) -> Tensor:
        return with_attention_gradient(*map(layout.reshaped, tensors, self.shapes), self.scale)

    def work(self, term: Term) -> Work:
        batch, heads, rows, depth = map(hint, self.shapes[1])
        count, keys, width = batch * heads, hint(self.shapes[2][2]), hint(self.shapes[3][3])
        wide = [Matmul(count, rows, keys, size) for size in (depth, width)]
        deep = [Matmul(count, rows, size, keys) for size in (depth, depth, width)]
        size = sum(x.nbytes for x in term.operands)
        blocks = count * -(-rows * keys // BLOCK)
        steps = 140 + 200 * (term.operands[5].numel != 1)  # unfused passes; a fill takes three more
        return Work((*wide, *deep), steps * count * rows * keys, size, size, calls=12 * blocks)
