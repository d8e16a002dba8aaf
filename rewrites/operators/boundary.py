"""Stands for the copies of a layer that an abridged graph leaves out.

To the rules it is an unknown elementwise function. So no fact about values passes it, yet slices
and packing do. Its second operand is selected along with the first, and so records how.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from eqsat_fx.rewrites.operators.pointwise import Pointwise, translate_pointwise
from eqsat_fx.rewrites.terms.term import Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates


@torch.library.custom_op("eqsat::boundary", mutates_args=())
def boundary(x: torch.Tensor, places: torch.Tensor, zone: int) -> torch.Tensor:
    """Never left in a graph that is compiled. What reads it is in that `zone`."""
    return torch.empty_like(places, dtype=x.dtype).copy_(x)


boundary.register_fake(lambda x, places, zone: torch.empty_like(places, dtype=x.dtype))
boundary.register_autograd(lambda context, gradient: (gradient, None, None))
torch.library.define("eqsat::handed", "(Tensor[] values, int zone) -> ()")
BOUNDARY, HANDED = torch.ops.eqsat.boundary.default, torch.ops.eqsat.handed.default
"""The second reads the values that the graph computes for the copies which are left out."""
_PERMUTED = 1000


@dataclass(frozen=True)
class Boundary(Pointwise):
    fusible: ClassVar[bool] = False
    library: ClassVar[bool] = True
    is_own: ClassVar[bool] = True

    @property
    def zone(self) -> int:
        return int(self.arguments[-1])

    def work(self, term: Term) -> Work:
        """Nothing is gained by passing a value in another order, and the copies must agree."""
        is_permuted = self.signature.operands[1] != self.signature.result
        return Work(read=term.nbytes * (_PERMUTED if is_permuted else 1), loops=1)


@translates(BOUNDARY, exact=True)
def _boundary(call: Call, x: Shaped, places: Shaped, zone: int) -> Term:
    plain = translate_pointwise(call, x, places, zone).having(Pointwise)
    return Term(replace(Boundary(**vars(plain.op)), weak=()), plain.operands)
