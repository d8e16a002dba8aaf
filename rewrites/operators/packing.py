"""Live rows: finding them, packing them together, and putting them back among zeros."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import sympy
import torch
import torch.nn.functional as F

from eqsat_fx import internals
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axes, Axis, extent, leaves, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled
from eqsat_fx.rewrites.terms.sizes import Size, hint, product, runtime
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work

_JUMP = 50
"""The cost of following one index, in additions."""


@dataclass(frozen=True)
class Live(Operator):
    """The places of the true flags, in order. There are `count` of them, which may be none."""

    count: sympy.Symbol
    spare: int
    """False flags that are appended, so that torch never takes two counts for one."""

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.count, torch.int64)._replace(frozen=False)

    def run(self, flags: torch.Tensor) -> torch.Tensor:
        padded = F.pad(flags.flatten(), [0, self.spare])
        return internals.nonzero(padded, runtime(self.count)).select(1, 0)

    def work(self, term: Term) -> Work:
        return Work(operations=_JUMP * hint(term.operands[0].numel), loops=1, calls=1, waits=1)


@dataclass(frozen=True)
class Pack(Labelled):
    """The rows that the second operand names. The coupled axes, in their order, number the rows."""

    fusible: ClassVar[bool] = True

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        x, index = operands
        x = x.broadcast(coupled).resolved(keeping=coupled)
        require(not x.varies_along(index.axes), "the index shares an axis with the value")
        return self.built([x, index], [*index.axes, *without(x.axes, coupled)], coupled)

    def run(self, x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        (axes, _), _, rows = self.fitted([x, index])
        matrix = layout.grouped(x, axes, [rows, *([axis] for axis in without(axes, rows))])
        return matrix.index_select(0, index.flatten())

    def work(self, term: Term) -> Work:
        x, index = term.operands
        steps = hint(term.numel) + _JUMP * hint(index.numel)
        work = Work(operations=steps, read=term.nbytes, written=term.nbytes, loops=1)
        return work + work + Work(written=x.nbytes, loops=1) if term.requires_grad else work


@dataclass(frozen=True)
class Unpack(Operator):
    """A matrix of zeros, but for the rows that the second operand names."""

    rows: Size
    width: Size

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product((self.rows, self.width)))

    def run(self, x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        zeros = x.new_zeros([runtime(self.rows), runtime(self.width)])
        return zeros.index_put([index], x.reshape(index.size(0), runtime(self.width)))

    def work(self, term: Term) -> Work:
        x, index = term.operands
        steps = hint(x.numel) + _JUMP * hint(index.numel)
        work = Work(operations=steps, read=x.nbytes, written=x.nbytes, loops=1)
        return (work + work if term.requires_grad else work) + Work(written=term.nbytes, loops=1)


@dataclass(frozen=True)
class Places(Operator):
    """Where each of the second operand's numbers stands among the first's, which are in order."""

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, operands[1].numel)

    def run(self, known: torch.Tensor, sought: torch.Tensor) -> torch.Tensor:
        return torch.searchsorted(known, sought)

    def work(self, term: Term) -> Work:
        return Work(operations=8 * _JUMP * hint(term.numel), calls=1)


def pack(x: Indexed, rows: Axes, index: Indexed) -> Indexed:
    return Pack(UNSIGNED).apply([x, index], leaves(rows), [])


def unpack(x: Indexed, rows: Axes, index: Indexed) -> Indexed:
    rest = without(x.axes, index.axes)
    operands = [x.arranged([*index.axes, *rest]), index.term]
    return Indexed(Term(Unpack(extent(rows), extent(rest)), operands), [*rows, *rest])


@dataclass(frozen=True)
class Returned(Operator):
    """An output, apart from the value that it is, so that it alone may be zero at padding."""

    @property
    def shows_strides(self) -> bool:
        return True

    def facts(self, operands: Sequence[Term]) -> Facts:
        return operands[0].facts

    def run(self, x: torch.Tensor) -> torch.Tensor:
        return x
