"""Terms read through labelled axes: the vocabulary in which laws are written."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from eqsat_fx.internals import inductor_prims
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import (
    Axes,
    Axis,
    Signature,
    among,
    compatible,
    leaves,
    unified,
    unify,
    without,
)
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import DType, Facts, Operator, Term, Work


class Indexed:
    """A term with an axis for each of its dimensions. It is constant along any other axis."""

    __slots__ = ("_axes", "term")

    def __init__(self, term: Term, axes: Axes = ()) -> None:
        self.term = term
        self._axes = axes

    @property
    def axes(self) -> list[Axis]:
        return leaves(self._axes)

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    def varies_along(self, axes: Axes) -> bool:
        return bool(among(self._axes, axes))

    def spans(self, axes: Axes) -> bool:
        return not without(axes, self._axes)

    def equals(self, other: Indexed) -> bool:
        return self.term.equals(other.term) and self.axes == other.axes

    def open(self, member: Term) -> Opened:
        """Looks inside `member`, a term of this e-class, in the same axes."""
        inside = opened(member)
        unify(self._axes, inside.result)
        return inside

    def can_open(self, member: Term) -> bool:
        return compatible(self._axes, opened(member).result)

    def resolved(self, keeping: Axes = ()) -> Indexed:
        """The value behind any views, short of a view that supplies one of the axes `keeping`."""
        return self if setting.current().translating else self.behind_views(keeping)

    def behind_views(self, keeping: Axes = ()) -> Indexed:
        x = self
        for _ in range(8):
            view = x.term.definition
            if not isinstance(view.op, View):
                break
            opened = view.op.open(view)
            if not unified(x._axes, opened.result):
                break
            if keeping and without(among(x._axes, keeping), opened.operands[0]._axes):
                break
            x = opened.operands[0]
        return x

    def arranged(self, axes: Axes) -> Term:
        """The term whose row-major order runs through `axes`, which may add axes to broadcast."""
        if self.axes == leaves(axes):
            return self.term
        x = self.resolved()
        require(not without(x._axes, axes), "the value has an axis that its place lacks")
        if x.axes == leaves(axes):
            return x.term
        return Term(View(Signature.of([x._axes], axes)), [x.term])

    def broadcast(self, axes: Axes) -> Indexed:
        """This value with those of `axes` that it lacks put in front."""
        if self.spans(axes):
            return self
        whole = [*without(axes, self._axes), *self.axes]
        return Indexed(self.arranged(whole), whole)

    def stored(self, axes: Axes | None = None) -> Indexed:
        """This value, written out in the order of `axes` or of its own."""
        axes = self.axes if axes is None else axes
        return Indexed(Term(Copy(), [self.arranged(axes)]), axes)

    def relayout(self, groups: Sequence[Axes], unit: Sequence[int] = (-1,)) -> Work:
        """The copy that a library kernel needs to read this value with one dimension per group.

        The kernel needs stride 1 in one of the dimensions `unit`.
        """
        if layout.is_strided(self.resolved().axes, groups, unit):
            return Work()
        size = hint(layout.extent([axis for group in groups for axis in group]))
        size *= self.dtype.itemsize * (1 + self.term.requires_grad)
        return Work(operations=size / 4, read=size, written=size, scratch=size, loops=1)


class Opened(NamedTuple):
    """A term taken apart along fresh axes."""

    op: Structured
    operands: list[Indexed]
    result: Axes
    coupled: Axes

    def on(self, operands: Iterable[Indexed], result: Axes | None = None) -> Indexed:
        """The same operator on other operands, whose independent axes may differ."""
        result = self.result if result is None else result
        return self.op.apply(list(operands), leaves(self.coupled), leaves(result))

    def position(self, member: Term) -> int:
        return next(i for i, x in enumerate(self.operands) if x.term.equals(member))


class Structured(Operator):
    """An operator that states which of its axes it couples and which it treats independently."""

    def open(self, term: Term) -> Opened:
        raise NotImplementedError

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        """Builds this operator on `operands`. The value may have fewer axes than `result`."""
        raise NotImplementedError(f"{type(self).__name__} needs apply")

    def split(self, f: Opened) -> None:
        """Splits the coupled axes of `f` into the dimensions that the operator tells apart."""


def opened(term: Term) -> Opened:
    assert isinstance(term.op, Structured), f"{term} has no axes"
    return term.op.open(term)


@dataclass(frozen=True)
class Labelled(Structured):
    """A structured operator whose signature absorbs the views of its operands."""

    signature: Signature

    def open(self, term: Term) -> Opened:
        axes, result, coupled = self.signature.open()
        return Opened(self, list(map(Indexed, term.operands, axes)), result, coupled)

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel)

    def built(self, operands: Sequence[Indexed], result: Axes, coupled: Axes = ()) -> Indexed:
        """This operator, with the signature of the given axes."""
        signature = Signature.of([x.axes for x in operands], result, coupled)
        return Indexed(Term(replace(self, signature=signature), [x.term for x in operands]), result)

    def fitted(self, tensors: Sequence[object]) -> tuple[list[list[Axis]], list[Axis], list[Axis]]:
        """Opens the signature as finely as the tensors' own dimensions, so that none must merge."""
        operands, result, coupled = self.signature.open()
        for axes, tensor in zip(operands, tensors, strict=True):
            layout.fit(axes, tensor)
        return [leaves(axes) for axes in operands], leaves(result), leaves(coupled)


UNSIGNED = Signature((), (), (), ())
"""The signature of an operator that `built` has yet to place."""


@dataclass(frozen=True)
class View(Labelled):
    """Any chain of reshapes, permutes and broadcasts."""

    @property
    def is_identity(self) -> bool:
        return self.signature.operands[0] == self.signature.result

    @property
    def shows_strides(self) -> bool:
        return self.is_identity

    @property
    def transposes(self) -> bool:
        """True if neighbouring elements of the result lie apart in the operand."""
        (read,), result = self.signature.operands, self.signature.result
        return bool(read) and result[-1] in read[:-1]

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        return operands[0]

    def run(self, x: torch.Tensor) -> torch.Tensor:
        (axes,), result, _ = self.fitted([x])
        return layout.grouped(x, axes, [[axis] for axis in result], expand=True)

    def work(self, term: Term) -> Work:
        (x,) = term.operands
        if x.requires_grad and x.numel != term.numel:
            return Work(operations=hint(term.numel), written=x.nbytes, loops=1)
        return Work(operations=(hint(term.numel) - hint(x.numel)) * inlined_steps(x))


_SCALAR_READ = 16
"""In additions of one lane of a vector."""


@dataclass(frozen=True)
class Copy(Operator):
    """The value, written out in row-major order."""

    is_strided: bool = False
    """Its elements lie apart, so that they are not read as vectors. Only its price differs."""

    def facts(self, operands: Sequence[Term]) -> Facts:
        return operands[0].facts

    def run(self, x: torch.Tensor) -> torch.Tensor:
        dense = x.clone(memory_format=torch.contiguous_format)
        if setting.current().can_store:
            # Inductor takes a clone for one more step of the reader's loop.
            return inductor_prims.force_stride_order(dense, dense.stride())
        return dense

    def work(self, term: Term) -> Work:
        size = term.nbytes * (1 + term.requires_grad)
        steps = _SCALAR_READ * hint(term.numel) * self.is_strided
        return Work(operations=steps, read=size, written=size, loops=1)


def inlined_steps(indices: Term) -> int:
    """The cost of one element of a long integer chain, which Inductor redoes at each read."""
    if indices.dtype != torch.int64:
        return 0
    steps = len(inlined(indices))
    return 4 * steps if steps >= 6 else 0


def inlined(value: Term) -> list[Term]:
    """The nearest of the steps that Inductor takes inside the loop of whatever reads `value`."""
    chain = [source(value)]
    for term in chain:
        if term.op.fusible and len(chain) < 64:
            chain += [x for x in dict.fromkeys(map(source, term.operands)) if x not in chain]
    return [term for term in chain if term.op.fusible and term.operands]


def source(term: Term) -> Term:
    """The definition of the value that `term` is a view of, or its own."""
    return Indexed(term, [Axis(term.numel)]).behind_views().term.definition
