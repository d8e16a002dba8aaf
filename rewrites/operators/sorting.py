"""A sort, and its first or last few elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axis, among, extent, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled
from eqsat_fx.rewrites.terms.sizes import hint, runtime
from eqsat_fx.rewrites.terms.term import Facts, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
_COMPARISON = 60
"""In additions of one lane of a vector."""


@dataclass(frozen=True)
class _Ranked(Labelled):
    library: ClassVar[bool] = True
    descending: bool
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

    def work(self, term: Term) -> Work:
        depth = math.log2(max(hint(extent(self.signature.open()[2])), 2))
        steps = _COMPARISON * depth * hint(term.numel)
        return Work(operations=steps / 2, written=term.nbytes, calls=1)


@dataclass(frozen=True)
class Top(_Ranked):
    count: int
    is_last: bool

    def run(self, x: torch.Tensor) -> torch.Tensor:
        (axes,), result, coupled = self.fitted([x])
        rows = [[axis] for axis in without(axes, coupled)]
        x = layout.grouped(x, axes, [*rows, among(coupled, axes)])
        if self.gives_places:
            top = _keys(x, self.descending).topk(self.count, largest=self.is_last).indices
        else:
            top = x.topk(self.count, largest=self.descending != self.is_last).values
        top = top.flip(-1) if self.is_last else top
        order = [*without(axes, coupled), *among(coupled, result)]
        return layout.grouped(top, order, [[axis] for axis in result])

    def work(self, term: Term) -> Work:
        (x,) = term.operands
        steps = _COMPARISON * (hint(x.numel) + math.log2(self.count + 1) * 8 * hint(term.numel))
        keys = 8 * hint(x.numel) * self.gives_places
        return Work(operations=steps, read=x.nbytes + keys, written=term.nbytes + keys, calls=1)


def _keys(x: torch.Tensor, descending: bool) -> torch.Tensor:
    """Integers that rise along a stable sort of the last dimension, in which NaN is greatest."""
    bits = x.detach().float().view(torch.int32).long()
    size = bits & 0x7FFFFFFF
    rank = torch.where(size > 0x7F800000, 0x7FFFFFFF, torch.where(bits < 0, -size, size))
    places = aten.arange.default(runtime(x.size(-1)), dtype=torch.int64, device=x.device)
    return (-rank if descending else rank) * (1 << 32) + places


@translates(aten.sort.default, aten.sort.stable)
def _sort(call: Call, x: Shaped, *given: object, **keywords: object) -> Sequence[Term]:
    dim, descending = given or (keywords["dim"], keywords["descending"])
    require(x.shape and call.dtype.is_floating_point, "it sorts no row of floats")
    assert isinstance(dim, int)
    value, dims = x.indexed()
    require(dims[dim].size != 1, "the row has one element")
    ops = (Sorted(UNSIGNED, bool(descending), places) for places in (False, True))
    return [op.built([value], dims, [dims[dim]]).term for op in ops]
