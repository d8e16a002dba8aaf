"""Dropout. The program's own may give way to one on fewer rows, or to a fused kernel's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.constants import CPU
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten


@dataclass(frozen=True)
class Dropout(Operator):
    """As the program wrote it. Only its own node can run it, and so draw the numbers of eager."""

    runnable: ClassVar[bool] = False
    probability: float
    draw: object

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, operands[0].numel)._replace(frozen=False)

    def work(self, term: Term) -> Work:
        size = term.nbytes
        return Work(operations=40 * hint(term.numel), read=size, written=size, loops=1)


@dataclass(frozen=True)
class Redrawn(Dropout):
    """The same on other rows, with other numbers."""

    runnable: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "dropout"

    def run(self, x: torch.Tensor) -> torch.Tensor:
        return aten.native_dropout(x, self.probability, True)[0]


@dataclass(frozen=True)
class Seed(Operator):
    """From torch's generator, for a kernel that draws the mask of one of the program's dropouts."""

    identity: object

    def facts(self, operands: Sequence[Term]) -> Facts:
        return Facts(3, torch.float32, CPU)

    def run(self) -> torch.Tensor:
        return torch.rand(3, dtype=torch.float32, device=CPU)


@dataclass(frozen=True)
class Drawn(Operator):
    """Stands for a dropout having run, in whichever form, and for the effects before it."""

    def facts(self, operands: Sequence[Term]) -> Facts:
        return Facts(1, None, CPU)


def draws(term: Term) -> list[object]:
    """The identities of the program's dropouts that running the term performs."""
    parts = getattr(term.op, "parts", None) or [term]
    return [x.op.draw for x in parts if getattr(x.op, "draw", None)]  # type: ignore[attr-defined]


@translates(aten.native_dropout.default)
def _dropout(call: Call, x: Shaped, probability: Any, train: Any) -> Sequence[Term | None]:
    require(train and setting.current().differentiable, "autograd has seen its mask")
    require(isinstance(probability, float) and 0 < probability < 1, "the rate is unusual")
    return Term(Dropout(probability, object()), [x.term]), None
