"""One slice and one concat for split, chunk, unbind, select, narrow, cat and stack.

Both see their flat operands as matrices of `rows` rows, and cut or join columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.gather import Gather
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axes, Axis, among, around, extent, fresh, leaves, without
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, Structured, source
from eqsat_fx.rewrites.terms.sizes import (
    Size,
    at_most,
    gcd,
    hint,
    normal,
    product,
    quotient,
    runtime,
)
from eqsat_fx.rewrites.terms.term import Facts, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates, unchanged

aten = torch.ops.aten


@dataclass(frozen=True)
class Slice(Structured):
    """Columns `start` to `stop` of a `rows` by `width` matrix."""

    rows: Size
    width: Size
    start: Size
    stop: Size

    @property
    def length(self) -> Size:
        return normal(self.stop - self.start)

    @property
    def is_thin(self) -> bool:
        """Its rows are too short to be read as vectors."""
        return hint(self.length) < 4 < hint(self.rows)

    @staticmethod
    def are_apart(cuts: Sequence["Slice"]) -> bool:
        return all(at_most(a.stop, b.start) for a, b in pairwise(cuts))

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product((self.rows, self.length)))

    def open(self, term: Term) -> Opened:
        unit = gcd(self.width, self.start, self.stop)
        rows, whole, part, inner = fresh(
            (self.rows, quotient(self.width, unit), quotient(self.length, unit), unit)
        )
        operand = Indexed(term.operands[0], [rows, whole, inner])
        return Opened(self, [operand], [rows, part, inner], [whole, part])

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        start = quotient(self.start, gcd(self.width, self.start, self.stop))
        return sliced(operands[0], without(coupled, result), start, among(coupled, result))

    def run(self, x: torch.Tensor) -> torch.Tensor:
        x, dim, (start, stop) = exposed(x, self.rows, self.width, (self.start, self.stop))
        return aten.slice.Tensor(x, dim, runtime(start), runtime(stop))

    def work(self, term: Term) -> Work:
        return (
            Work(read=term.nbytes, written=term.nbytes, loops=1) if term.requires_grad else Work()
        )


def split(x: torch.Tensor, cuts: Sequence[Slice]) -> tuple[torch.Tensor, ...]:
    """The slices `cuts`, which are apart and in order, by one operator."""
    rows, width = cuts[0].rows, cuts[0].width
    edges = list(dict.fromkeys([0, *(edge for c in cuts for edge in (c.start, c.stop)), width]))
    x, dim, bounds = exposed(x, rows, width, edges)
    pieces = x.split_with_sizes([runtime(b - a) for a, b in pairwise(bounds)], dim)
    starting_at = dict(zip(edges, pieces, strict=False))
    return tuple(starting_at[cut.start] for cut in cuts)


def exposed(
    x: torch.Tensor, rows: Size, width: Size, bounds: Sequence[Size]
) -> tuple[torch.Tensor, int, list[Size]]:
    """`x` with one dimension along which the column `bounds` lie, and the bounds in its units."""
    unit = gcd(width, *bounds)
    outer, whole, inner = fresh((rows, quotient(width, unit), unit))
    layout.fit([outer, whole, inner], x)
    before, after = leaves([outer]), leaves([inner])
    x = layout.reshaped(x, [axis.size for axis in (*before, whole, *after)])
    return x, len(before), [quotient(bound, unit) for bound in bounds]


@dataclass(frozen=True)
class Concat(Structured):
    """The operands, each a matrix of `rows` rows, side by side."""

    rows: Size

    def widths(self, operands: Sequence[Term]) -> list[Size]:
        return [quotient(x.numel, self.rows) for x in operands]

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, normal(sum(x.numel for x in operands)))

    def open(self, term: Term) -> Opened:
        widths = self.widths(term.operands)
        unit = gcd(*widths)
        parts = fresh(quotient(width, unit) for width in widths)
        rows, whole, inner = fresh((self.rows, normal(sum(part.size for part in parts)), unit))
        pieces = [Indexed(x, [rows, p, inner]) for x, p in zip(term.operands, parts, strict=True)]
        return Opened(self, pieces, [rows, whole, inner], [whole, *parts])

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        own = set(coupled)
        parts = [[axis for axis in x.axes if axis in own] for x in operands]
        whole = among(coupled, result)
        require(normal(sum(map(extent, parts))) == extent(whole), "a piece is broadcast")
        return joined(operands, parts, whole, result)

    def run(self, *pieces: torch.Tensor) -> torch.Tensor:
        widths = [quotient(normal(x.numel()), self.rows) for x in pieces]
        rows, inner = fresh((self.rows, gcd(*widths)))
        lengths = [quotient(width, inner.size) for width in widths]
        layout.fit([rows, Axis(lengths[0]), inner], pieces[0])
        before, after = ([axis.size for axis in leaves([side])] for side in (rows, inner))
        if after and set(lengths) == {1}:
            # A stack needs no dimension of its own: it is a cat along the next one.
            lengths, after = [after[0]] * len(pieces), after[1:]
        shaped = [
            layout.reshaped(x, [*before, n, *after]) for x, n in zip(pieces, lengths, strict=True)
        ]
        return torch.cat(shaped, len(before))

    def work(self, term: Term) -> Work:
        """Inductor computes a fusible piece straight into its place. A gather has paid for that."""
        sources = [source(x) for x in term.operands]
        read = sum(x.nbytes for x, y in zip(term.operands, sources) if not y.op.fusible)
        paid = sum(y.nbytes for y in sources if isinstance(y.op, Gather))
        return Work(read=read, written=term.nbytes - paid, loops=1 + len(term.operands) / 4)


def columns(x: Term, rows: Size, start: Size, stop: Size) -> Term:
    width = quotient(x.numel, rows)
    if (normal(start), normal(stop)) == (0, width):
        return x
    return Term(Slice(rows, width, normal(start), normal(stop)), [x])


def concat(pieces: Sequence[Term], rows: Size) -> Term:
    return pieces[0] if len(pieces) == 1 else Term(Concat(rows), pieces)


def sliced(x: Indexed, along: Axes, start: Size, part: Axes) -> Indexed:
    """The stretch of `x` along `along` that begins at `start` and is indexed by `part`."""
    before, after = around(x.axes, along)
    unit = extent(after)
    bounds = normal(start * unit), normal((start + extent(part)) * unit)
    return Indexed(columns(x.term, extent(before), *bounds), [*before, *part, *after])


def joined(pieces: Sequence[Indexed], parts: Sequence[Axes], whole: Axes, result: Axes) -> Indexed:
    """The pieces, each along its own axes in `parts`, laid end to end along `whole`."""
    before, after = around(result, whole)
    terms = [x.arranged([*before, *part, *after]) for x, part in zip(pieces, parts, strict=True)]
    return Indexed(concat(terms, extent(before)), result)


def _cut(x: Shaped, dim: int, start: Size, length: Size) -> Term:
    rows, unit = product(x.shape[:dim]), product(x.shape[dim:][1:])
    width, stop = normal(x.shape[dim] * unit), normal((start + length) * unit)
    return Term(Slice(rows, width, normal(start * unit), stop), [x.term])


def _from_front(index: Size, size: Size) -> Size:
    if at_most(0, index):
        return index
    require(at_most(index, -1), "the sign of the index is not known")
    return normal(size + index)


@translates(aten.slice.Tensor, exact=True)
def _slice(call: Call, x: Shaped, dim: int, start: Size, end: Size, step: Size) -> Term:
    size, length = x.shape[dim], call.shape[dim]
    if size == length:
        return unchanged(x)
    start = _from_front(start or 0, size)
    start = max(start, 0) if type(start) is int else start
    require(at_most(0, start), "the start may be clamped")
    if step == 1:
        return _cut(x, dim, start, length)
    require(type(start) is type(step) is int, "the step is symbolic")
    first, phase = divmod(start, step)
    require(at_most((first + length) * step, size), "the last step is incomplete")
    blocks = (*x.shape[:dim], length, step, *x.shape[dim:][1:])
    covered = _cut(x, dim, first * step, normal(length * step))
    return _cut(Shaped(covered, blocks), dim % len(x.shape) + 1, phase, 1)


@translates(aten.select.int, exact=True)
def _select(call: Call, x: Shaped, dim: int, index: Size) -> Term:
    return _cut(x, dim, _from_front(index, x.shape[dim]), 1)


@translates(aten.split_with_sizes.default, exact=True)
def _split_with_sizes(call: Call, x: Shaped, sizes: Sequence[Size], dim: int) -> list[Term | None]:
    starts = accumulate(sizes, initial=0)
    return [_cut(x, dim, a, n) if n != 0 else None for a, n in zip(starts, sizes, strict=False)]


@translates(aten.split.Tensor, exact=True)
def _split(call: Call, x: Shaped, size: Size, dim: int) -> list[Term | None]:
    last = normal(x.shape[dim] - size * (call.results - 1))
    return _split_with_sizes(call, x, [*[size] * (call.results - 1), last], dim)


@translates(aten.unbind.int, exact=True)
def _unbind(call: Call, x: Shaped, dim: int) -> list[Term | None]:
    return _split(call, x, 1, dim)


@translates(aten.cat.default, aten.stack.default, exact=True)
def _cat(call: Call, pieces: Sequence[Shaped], dim: int) -> Term:
    terms = [x.term for x in pieces if x.term.numel != 0]
    require(all(x.dtype == call.dtype for x in terms), "the pieces are promoted")
    rows = product(call.shape[:dim])
    require(all(quotient(x.numel, rows) is not None for x in terms), "sizes are not provably equal")
    return Term(Concat(rows), terms)
