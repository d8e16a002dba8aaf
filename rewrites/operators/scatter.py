"""Writing by index along one dimension, as a router writes its gates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.constants import Scalar, constant, number
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import fresh
from eqsat_fx.rewrites.terms.sizes import Shape, product
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten


@dataclass(frozen=True)
class Scatter(Operator):
    """The first operand, with the third written at the places that the second gives."""

    shape: Shape
    written: Shape
    dim: int

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product(self.shape))

    def run(self, *tensors: torch.Tensor) -> torch.Tensor:
        x, index, values = map(layout.reshaped, tensors, (self.shape, self.written, self.written))
        return x.scatter(self.dim, index, values)

    def work(self, term: Term) -> Work:
        return Work(read=term.nbytes, written=term.nbytes, loops=1)


def reached(scatter: Term[Scatter]) -> Term:
    """Flags for the places that are written."""
    op, device = scatter.op, scatter.device
    no, yes = (
        constant(flag, torch.bool, device).arranged(fresh(shape))
        for flag, shape in ((False, op.shape), (True, op.written))
    )
    return Term(op, [no, scatter.operands[1], yes])


@translates(aten.scatter.src, aten.scatter.value)
def _scatter(call: Call, x: Shaped, dim: int, index: Shaped, values: Shaped | Scalar) -> Term:
    require(x.shape and len(x.shape) == len(index.shape), "the ranks are unusual")
    if isinstance(values, Shaped):
        require(values.shape == index.shape, "the index covers only a corner")
        written = values.term
    else:
        require(number(values) is not None, "the value is symbolic")
        written = constant(values, call.dtype, call.device).arranged(fresh(index.shape))
    require(written.dtype == call.dtype, "the values have another dtype")
    return Term(Scatter(x.shape, index.shape, dim), [x.term, index.term, written])
