"""The inverse of a matrix, and the solution of a linear system. Both raise if it is singular."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axis, among, extent, leaves, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled
from eqsat_fx.rewrites.terms.sizes import Size, hint
from eqsat_fx.rewrites.terms.term import Matmul, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

_RATE = 0.4
"""Of a factorisation and its triangular solves, as a share of a matmul's."""


@dataclass(frozen=True)
class _Factorised(Labelled):
    kind: ClassVar[str] = "other operators"
    library: ClassVar[bool] = True
    side: Size

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        raise Refusal("it stays as its rule made it")

    def work(self, term: Term) -> Work:
        n = hint(self.side)
        count = hint(term.operands[0].numel) // (n * n)
        columns = hint(term.numel) // (n * count)
        shapes = Matmul(count, n, n // 3, n, _RATE), Matmul(count, n, columns, n, _RATE)
        work = Work(shapes, read=sum(x.nbytes for x in term.operands), written=term.nbytes, calls=4)
        return work + Work(shapes[1:] * 2, calls=4) if term.requires_grad else work


@dataclass(frozen=True)
class Inverse(_Factorised):
    """It runs only as the program wrote it."""

    runnable: ClassVar[bool] = False
    is_opaque: ClassVar[bool] = True

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        (x,) = operands
        require(x.axes == leaves(result), "a singular matrix that is left out would not raise")
        return self.built([x], result, coupled)


@dataclass(frozen=True)
class Solve(_Factorised):
    """Couples the equations, which both operands have, and the unknowns."""

    def run(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        (of_a, of_b), result, coupled = self.signature.open()
        equations, unknowns = among(coupled, of_b), without(coupled, of_b)
        batch, columns = without(of_a, coupled), without(of_b, of_a)
        # The matrix is never transposed, so that it gets the pivots that its inverse would.
        is_left = among(of_a, coupled) == [*equations, *unknowns]
        a = layout.reshaped(a, (extent(batch), self.side, self.side))
        b = layout.grouped(b, of_b, [batch, equations, columns], expand=True)
        x = torch.linalg.solve(a, b) if is_left else torch.linalg.solve(a, b.mT, left=False).mT
        return layout.grouped(x, [*batch, *unknowns, *columns], [[axis] for axis in result])


def solve(a: Indexed, b: Indexed, equations: Axis, unknowns: Axis) -> Indexed:
    coupled = [equations, unknowns]
    result = [*without(a.axes, coupled), unknowns, *without(b.axes, a.axes)]
    return Solve(UNSIGNED, extent([equations])).built([a, b], result, coupled)


@translates(torch.ops.aten.linalg_inv.default)
def _inverse(call: Call, x: Shaped) -> Term:
    require(call.dtype.is_floating_point and x.shape[-1] != 1, "it is no real matrix")
    value, dims = x.indexed()
    return Inverse(UNSIGNED, x.shape[-1]).built([value], dims, dims[-2:]).term
