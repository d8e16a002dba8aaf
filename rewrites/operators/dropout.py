"""Dropout. The program's own may give way to one on fewer rows, or to a fused kernel's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.constants import CPU
from eqsat_fx.rewrites.operators.native import has_native
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
_SCALAR_DRAW, _NATIVE_DRAW = 130, 12
"""In additions: of whole vectors for the first, as on a CPU Inductor draws one number at a time."""


@dataclass(frozen=True)
class Dropout(Operator):
    """As the program wrote it. Only its own node can run it, and so draw the numbers of eager."""

    kind: ClassVar[str] = "elementwise"
    runnable: ClassVar[bool] = False
    probability: float
    draw: object

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, operands[0].numel)._replace(frozen=False)

    def work(self, term: Term) -> Work:
        size = term.nbytes
        lanes = setting.current().target.vector_bytes // 4
        steps = _SCALAR_DRAW * lanes if term.device.type == "cpu" else 40
        return Work(operations=steps * hint(term.numel), read=size, written=size, loops=1)


@dataclass(frozen=True)
class Redrawn(Dropout):
    """The same with other numbers: on other rows, or from our own generator."""

    runnable: ClassVar[bool] = True
    is_native: bool

    @property
    def name(self) -> str:
        return "dropout"

    def run(self, x: torch.Tensor) -> torch.Tensor:
        if not self.is_native:
            return aten.native_dropout(x, self.probability, True)[0]
        mask = torch.ops.eqsat.dropout_mask(Seed(self.draw).run(), x.numel(), self.probability)
        return x * mask.view(x.shape) * (1 / (1 - self.probability))

    def work(self, term: Term) -> Work:
        work = super().work(term)
        if not self.is_native:
            return work
        return replace(work, operations=_NATIVE_DRAW * hint(term.numel), loops=2, calls=3)


def redrawn(op: Dropout, x: Term) -> Term[Redrawn]:
    return Term(Redrawn(op.probability, op.draw, has_native("dropout", x, torch.float32)), [x])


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
def _dropout(call: Call, x: Shaped, probability: Any, train: bool | None) -> Sequence[Term | None]:
    require(train and setting.current().differentiable, "autograd has seen its mask")
    require(setting.current().may_redraw, "it must draw the numbers of eager")
    require(isinstance(probability, float) and 0 < probability < 1, "the rate is unusual")
    return Term(Dropout(probability, object()), [x.term]), None
