"""Reading by index: embedding, index_select, advanced indexing, and the diagonal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from eqsat_fx.internals import OpOverload
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axes, Axis, extent, fresh, leaves, union, without
from eqsat_fx.rewrites.terms.indexed import (
    UNSIGNED,
    Copy,
    Indexed,
    Labelled,
    Opened,
    Structured,
    source,
)
from eqsat_fx.rewrites.terms.sizes import Shape, Size, hint, normal, product, runtime
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
_JUMP = 50
"""The cost of following one index, in additions."""


@dataclass(frozen=True)
class Gather(Labelled):
    """Reads the first operand's coupled axes, as dimensions `extents`, at the other operands."""

    fusible: ClassVar[bool] = True
    extents: Shape
    target: OpOverload
    """`index` wraps a negative index, `index_select` rejects it, `_unsafe_index` checks nothing."""
    is_regular: bool = False
    """The places are linear in the result's axes, so Inductor reads them as it reads a view."""
    sums_in: torch.dtype = torch.float32
    """The backward adds up the gradients of a repeated index in this dtype, or a wider one."""

    @property
    def shows_strides(self) -> bool:
        """Advanced indexing lays its result out as the index is."""
        return self.target is not aten.index_select.default

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        require(operands[0].spans(coupled), "the value has only some of the indexed axes")
        x, *indices = (y.resolved(keeping=coupled) for y in operands)
        made = union(*(index.axes for index in indices))
        require(not x.varies_along(made), "the index shares an axis with the value")
        before, after = _sides(x.axes, coupled)
        return self.built([x, *indices], [*before, *made, *after], coupled)

    def run(self, x: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        if x.requires_grad and x.dtype.itemsize < self.sums_in.itemsize:
            return self.run(x.to(self.sums_in), *indices).to(x.dtype)
        (axes, *index_axes), result, coupled = self.fitted([x, *indices])
        before, after = _sides(axes, coupled)
        if axes != [*before, *coupled, *after]:
            x = layout.grouped(x, axes, [[axis] for axis in (*before, *coupled, *after)])
        x = layout.reshaped(x, [*(a.size for a in before), *self.extents, *(a.size for a in after)])
        made = without(result, axes)
        is_strided = after and hint(normal(x.stride(-1))) > 1
        if is_strided and hint(extent(made)) > hint(extent(coupled)):
            x = Copy().run(x)  # or each row is collected, element by element, each time it is read
        if self.target is aten.index_select.default:
            return x.index_select(len(before), layout.grouped(indices[0], index_axes[0], [made]))
        dims = [[axis] for axis in made] or [[]]
        places = [layout.grouped(i, on, dims) for i, on in zip(indices, index_axes, strict=True)]
        return self.target(x, [None] * len(before) + [i.contiguous() for i in places])

    def work(self, term: Term) -> Work:
        (axes, *_), _, coupled = self.signature.open()
        run = hint(extent(_sides(axes, coupled)[1]))
        return _work(term, 0 if self.is_regular else hint(term.numel) // run)


def _work(term: Term, jumps: int) -> Work:
    """Of a gather that loads and checks an index so many times."""
    x, size = source(term.operands[0]), hint(term.numel)
    work = Work(operations=size + _JUMP * jumps, read=term.nbytes, written=term.nbytes, loops=1)
    if term.requires_grad:
        steps = 8 * size + _JUMP * jumps
        work += Work(operations=steps, read=term.nbytes, written=x.nbytes, loops=2)
    return work


def _sides(axes: Axes, coupled: Axes) -> tuple[list[Axis], list[Axis]]:
    axes, coupled = leaves(axes), leaves(coupled)
    first = min((axes.index(axis) for axis in coupled), default=0)
    return axes[:first], without(axes[first:], coupled)


@dataclass(frozen=True)
class TakeAlong(Labelled):
    """Each row of the result reads the same row of the first operand, at the second's places."""

    fusible: ClassVar[bool] = True

    @property
    def is_indirect(self) -> bool:
        return True

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        x, index = operands
        require(x.spans(coupled), "the value has only some of the indexed axes")
        x = x.resolved(keeping=coupled)
        rows = without(x.axes, coupled)
        index = index.broadcast(rows)
        is_row_major = x.axes[: len(rows)] == rows == index.axes[: len(rows)]
        require(is_row_major or not x.term.requires_grad, "its backward would be slow")
        return self.built([x, index], index.axes, coupled)

    def run(self, x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        (axes, _), result, coupled = self.fitted([x, index])
        dims = [[axis] for axis in result]
        # A dimension of the result that `x` lacks can stand for the indexed one.
        dim = max((i for i, axis in enumerate(result) if axis not in axes), default=len(dims))
        places = layout.grouped(index, result, dims if dim < len(dims) else [*dims, []])
        dims[dim : dim + 1] = [coupled]
        return layout.grouped(x, axes, dims, expand=True).gather(dim, places)

    def work(self, term: Term) -> Work:
        return _work(term, hint(term.numel))


def take_along(x: Indexed, index: Indexed, over: Axes) -> Indexed:
    """`x` at the places `index` of the axes `over`. `index` has all the other axes of `x`."""
    return TakeAlong(UNSIGNED).built([x, index], index.axes, over)


@dataclass(frozen=True)
class Reached(Operator):
    """Which places of dimensions `extents` the index operands, all of one length, name."""

    extents: Shape

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product(self.extents), torch.bool)

    def run(self, *indices: torch.Tensor) -> torch.Tensor:
        like = {"dtype": torch.bool, "device": indices[0].device}
        none = aten.full.default([runtime(size) for size in self.extents], False, **like)
        return none.index_put([i.flatten() for i in indices], aten.full.default([], True, **like))

    def work(self, term: Term) -> Work:
        return Work(operations=8 * hint(term.operands[0].numel), written=term.nbytes, loops=2)


@dataclass(frozen=True)
class Diagonal(Structured):
    """The diagonal of the last two dimensions of (rows, length, length)."""

    rows: Size
    length: Size

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product((self.rows, self.length)))

    def open(self, term: Term) -> Opened:
        rows, i, j, d = fresh((self.rows, *[self.length] * 3))
        return Opened(self, [Indexed(term.operands[0], [rows, i, j])], [rows, d], [i, j, d])

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        require(len(coupled) == 3, "an axis of the diagonal is split")
        (x,), (i, j, d) = operands, coupled
        if not x.spans([i, j]):
            return Indexed(x.term, [d if axis in (i, j) else axis for axis in x.axes])
        rows = without(x.axes, coupled)
        term = Term(Diagonal(extent(rows), self.length), [x.arranged([*rows, i, j])])
        return Indexed(term, [*rows, d])

    def run(self, x: torch.Tensor) -> torch.Tensor:
        return layout.reshaped(x, (self.rows, self.length, self.length)).diagonal(0, 1, 2)


@translates(aten.diagonal.default, exact=True)
def _diagonal(call: Call, x: Shaped, offset: int, a: int, b: int) -> Term:
    require(offset == 0 and x.shape[a] == x.shape[b] != 1, "it is not the diagonal of a square")
    value, dims = x.indexed()
    return Diagonal(1, x.shape[a]).apply([value], [dims[a], dims[b], Axis(x.shape[a])], []).term


def _gathered(
    call: Call, target: OpOverload, x: Shaped, dim: int, indices: Sequence[Shaped]
) -> Term:
    value, dims = x.indexed()
    end = dim + len(indices)
    require(product(x.shape[dim:end]) != 1, "there is one element to choose from")
    made = fresh(call.shape[dim : len(call.shape) - len(dims[end:])])
    operands = [value, *(index.aligned(made) for index in indices)]
    require(all(i.term.dtype in (torch.int32, torch.int64) for i in indices), "the index is a mask")
    op = Gather(UNSIGNED, x.shape[dim:end], target)
    return op.built(operands, [*dims[:dim], *made, *dims[end:]], dims[dim:end]).term


@translates(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(call: Call, x: Shaped, indices: Sequence[Shaped | None]) -> Term:
    used = [i for i, index in enumerate(indices) if index is not None]
    require(used == list(range(used[0], used[-1] + 1)), "the indexed dimensions are apart")
    return _gathered(call, call.target, x, used[0], [i for i in indices if i is not None])


@translates(aten.index_select.default)
def _index_select(call: Call, x: Shaped, dim: int, index: Shaped) -> Term:
    require(x.shape, "the tensor has no dimension")
    return _gathered(call, call.target, x, dim % len(x.shape), [index])


@translates(aten.gather.default)
def _gather(call: Call, x: Shaped, dim: int, index: Shaped, *, sparse_grad: bool) -> Term:
    require(x.shape and len(x.shape) == len(index.shape) and not sparse_grad, "the call is unusual")
    places, dims = index.indexed()
    source_dims = list(dims)
    source_dims[dim] = Axis(x.shape[dim])
    require(x.shape == tuple(axis.size for axis in source_dims), "the index covers only a corner")
    return take_along(Indexed(x.term, source_dims), places, [source_dims[dim]]).term


@translates(aten.embedding.default)
def _embedding(call: Call, table: Shaped, index: Shaped, padding: int, *flags: bool) -> Term:
    plain = padding == -1 and not any(flags)
    require(plain or not table.term.requires_grad, "the gradient is not that of a gather")
    return _gathered(call, aten.index_select.default, table, 0, [index])
