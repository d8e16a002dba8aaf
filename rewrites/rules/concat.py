"""The algebra of slice and concat. Each law takes all the pieces in one step."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch

from eqsat_fx.rewrites.analyses.demand import piece_of
from eqsat_fx.rewrites.conditions import bounded, where, worth
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family, Match
from eqsat_fx.rewrites.operators.slices import Concat, Slice, columns, concat
from eqsat_fx.rewrites.terms.axes import among, fresh
from eqsat_fx.rewrites.terms.indexed import Indexed, View, opened
from eqsat_fx.rewrites.terms.patterns import match
from eqsat_fx.rewrites.terms.sizes import Size, at_most, hint, normal, quotient
from eqsat_fx.rewrites.terms.term import Term

family = Family("concat", phase="normalise", exact=True)
FEW = 8
"""So many pieces may be listed again for each link of a chain, or for each slice of a concat."""
_TAKEN_IN = "a long concat lists its pieces"
_DEPTHS = [f"a slice that has passed {n} concats" for n in (1, 2, 3)]


@family.rule(
    match(outer=Slice.of(inner=Slice)),
    law="x[a:b][c:d] = x[a+c:a+d]",
    example=Example(lambda x: x[:, 1:7].split(2, 1)[1].sin(), (3, 8)),
)
def slice_of_slice(outer: Term[Slice], inner: Term[Slice]) -> Term:
    where(outer.op.rows == inner.op.rows, "the slices cut different axes")
    bounded(inner.definition is inner, "the inner slice is not the program's own")
    start = inner.op.start
    return columns(inner.operands[0], outer.op.rows, start + outer.op.start, start + outer.op.stop)


@family.rule(
    match(part=Slice.of(view=View)),
    law="view(x)[a:b] = view(x[a:b])",
    example=Example(
        lambda x: sum(t.sin() * i for i, t in enumerate(x.permute(1, 2, 0), 2)), (3, 2, 4)
    ),
    defines=True,
)
def slice_of_view(part: Term, view: Term) -> Term:
    bounded(view.definition is view and not part.is_batched, "the view is not the program's own")
    f = opened(part)
    (x,) = f.operands[0].open(view).operands
    where(x.spans(among(f.coupled, f.operands[0].axes)), "the view makes the sliced axis")
    return f.on([x]).arranged(f.result)


@family.rule(
    match(part=Slice.of(whole=Concat)),
    law="cat(x, y, z)[a:b] = cat(the parts of x, y and z between a and b)",
    example=Example(lambda x, y: torch.cat([x, y], 1).split([2, 3], 1)[1].sin(), (3, 2), (3, 3)),
    together=lambda whole: whole.number,
)
def slice_of_concat(matches: Sequence[Match]) -> Equalities:
    whole = matches[0].whole
    pieces, rows = whole.operands, whole.op.rows
    edges = [normal(edge) for edge in accumulate(whole.op.widths(pieces), initial=0)]
    hints = [hint(edge) for edge in edges]
    # Slices that overlap, such as all the prefixes, would list the square of the pieces' number.
    spare = 4 * len(pieces)
    for part in (x.part for x in matches if x.part.op.rows == rows):
        start, stop = part.op.start, part.op.stop
        first, last = bisect_right(hints, hint(start)) - 1, bisect_left(hints, hint(stop))
        proofs = (edges[first], start), (start + 1, edges[first + 1]), (edges[last - 1] + 1, stop)
        extra = max(last - first - FEW, 0)
        # In a chain of concats, each link's slice would otherwise visit all the earlier links.
        depth = sum(mark in part.eclass.marks for mark in _DEPTHS)
        if extra > spare or depth == len(_DEPTHS):
            continue
        if all(at_most(*pair) for pair in (*proofs, (stop, edges[last]))):
            spare -= extra
            cuts = [start, *edges[first + 1 : last], stop]
            spans = zip(pieces[first:last], edges[first:], cuts, cuts[1:], strict=False)
            cut = [columns(x, rows, a - at, b - at) for x, at, a, b in spans]
            for x in (x for x in cut if x.number < 0):
                x.marks = tuple(_DEPTHS[: depth + 1])
            yield part, concat(cut, rows)


@family.rule(
    match(whole=Concat.using(Concat)),
    law="cat(x, cat(y, z)) = cat(x, y, z)",
    example=Example(lambda x, y: torch.cat([x, torch.cat([y, x])]), (3, 2), (4, 2)),
    together=lambda whole: whole.number,
)
def concat_of_concat(matches: Sequence[Match]) -> Term:
    whole = matches[0].whole
    bounded(whole.definition is whole, "it is itself a regrouping")
    pieces: list[Term] = []
    pending = whole.operands[::-1]
    # Flattening every link of a chain would list a number of pieces that grows with its square.
    is_link = piece_of(whole) in whole.eclass.marks
    while pending and len(pieces) + len(pending) <= 4096:
        is_long = len(pieces) + len(pending) > FEW
        bounded(not (is_link and is_long), "a later concat takes it in")
        piece = pending.pop()
        if piece.definition.op == whole.op and not (is_long and _TAKEN_IN in piece.marks):
            pending += piece.definition.operands[::-1]
            piece.marks += (_TAKEN_IN,) * is_long
        else:
            pieces.append(piece)
    return concat(pieces + pending[::-1], whole.op.rows)


@family.rule(
    match(whole=Concat.using(part=Slice)),
    law="cat(x[a:b], x[b:c]) = x[a:c], and along another axis a view of it",
    example=Example(lambda x, y: torch.stack([y, *x.unbind(1)[1:]]).sin(), (3, 4), (3,)),
    together=lambda whole: whole.number,
)
def join_slices(matches: Sequence[Match]) -> Term:
    whole = matches[0].whole
    slices: dict[Term, list[Term[Slice]]] = defaultdict(list)
    for part in (x.part for x in matches):
        slices[part.eclass].append(part)
    rows, pieces, joined = whole.op.rows, whole.operands, []
    i = 0
    while i < len(pieces):
        later = range(i + 1, len(pieces))
        runs = [list(_run(x, (pieces[j] for j in later), slices, rows)) for x in slices[pieces[i]]]
        run = max(runs, key=len, default=[])
        joined.append(_joined(run, rows) if len(run) > 1 else pieces[i])
        i += max(len(run), 1)
    worth(len(joined) < len(pieces), "no two neighbours are adjacent slices of one value")
    return concat(joined, rows)


def _run(
    last: Term[Slice], later: Iterable[Term], slices: dict[Term, list[Term[Slice]]], rows: Size
) -> Iterator[Term[Slice]]:
    yield last
    for piece in later:
        following = [part for part in slices[piece] if _continues(last, part, rows)]
        if not following:
            return
        last = following[0]
        yield last


def _continues(a: Term[Slice], b: Term[Slice], rows: Size) -> bool:
    adjacent = a.operands == b.operands and (a.op.rows, a.op.stop) == (b.op.rows, b.op.start)
    return adjacent and (a.op.rows == rows or a.numel == b.numel)


def _joined(run: Sequence[Term[Slice]], rows: Size) -> Term:
    cut = run[0].op
    whole = columns(run[0].operands[0], cut.rows, cut.start, run[-1].op.stop)
    if cut.rows == rows:
        return whole
    outer, piece, inner = fresh((cut.rows, len(run), cut.length))
    stacked = Indexed(whole, [outer, piece, inner]).arranged([piece, outer, inner])
    piece, outer, inner = fresh((len(run), rows, quotient(run[0].numel, rows)))
    return Indexed(stacked, [piece, outer, inner]).arranged([outer, piece, inner])
