"""A sort, and its first or last few elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

import eqsat_fx.kernels.cpu.top_places  # noqa: F401
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axis, among, around, extent
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Facts, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
_COMPARISON = 60
"""In additions of one lane of a vector."""


@dataclass(frozen=True)
class _Ranked(Labelled):
    kind: ClassVar[str] = "other operators"
    library: ClassVar[bool] = True
    descending: bool
    is_stable: bool
    gives_places: bool
    """Or values."""

    def facts(self, operands: Sequence[Term]) -> Facts:
        dtype = torch.int64 if self.gives_places else None
        return self.derived(operands, self.signature.numel, dtype)

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        raise Refusal("values and places would be sorted apart")


@dataclass(frozen=True)
class Sorted(_Ranked):
    """One result of a sort. It runs only as the program wrote it."""

    runnable: ClassVar[bool] = False
    is_opaque: ClassVar[bool] = True

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        x = operands[0].broadcast(coupled)
        return self.built([x], x.axes, coupled)

    def work(self, term: Term) -> Work:
        depth = math.log2(max(hint(extent(self.signature.open()[2])), 2))
        steps = _COMPARISON * depth * hint(term.numel)
        return Work(operations=steps / 2, written=term.nbytes, calls=1)


@dataclass(frozen=True)
class Top(_Ranked):
    count: int
    is_last: bool

    def run(self, x: torch.Tensor) -> torch.Tensor:
        (axes,), _, coupled = self.signature.open()
        row = among(coupled, axes)
        before, after = around(axes, row)
        x = layout.reshaped(x, [extent(part) for part in (before, row, after)])
        if self.gives_places:
            settings = self.count, self.descending, self.is_stable, self.is_last
            return torch.ops.eqsat.top_places(x.detach(), *settings)
        values = x.topk(self.count, 1, largest=self.descending != self.is_last).values
        return values.flip(1) if self.is_last else values

    def work(self, term: Term) -> Work:
        (x,) = term.operands
        steps = _COMPARISON * (hint(x.numel) + math.log2(self.count + 1) * 8 * hint(term.numel))
        calls = 1 + 8 * self.gives_places
        return Work(operations=steps, read=x.nbytes, written=term.nbytes, calls=calls)


@translates(aten.sort.default, aten.sort.stable)
def _sort(call: Call, x: Shaped, *given: object, **keywords: object) -> Sequence[Term]:
    dim, descending = given or (keywords["dim"], keywords["descending"])
    require(x.shape and call.dtype.is_floating_point, "it sorts no row of floats")
    assert isinstance(dim, int)
    value, dims = x.indexed()
    require(dims[dim].size != 1, "the row has one element")
    ops = (
        Sorted(UNSIGNED, bool(descending), bool(keywords.get("stable")), places)
        for places in (False, True)
    )
    return [op.built([value], dims, [dims[dim]]).term for op in ops]
