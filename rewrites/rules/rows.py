"""Compute only the rows that count: those that no mask discards, packed together.

A reader that discards rows packs its operand. The packing moves up through whatever treats rows
apart, and where several readers ask for rows, each takes its own from their union.
"""

import torch
import torch.nn.functional as F

from eqsat_fx.rewrites.analyses import demand
from eqsat_fx.rewrites.attention.partial import Attention
from eqsat_fx.rewrites.conditions import bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family
from eqsat_fx.rewrites.liveness import readers
from eqsat_fx.rewrites.liveness.analysis import Liveness
from eqsat_fx.rewrites.liveness.attention import on_live_rows
from eqsat_fx.rewrites.liveness.masks import On, Rows, demand_on, masks_on, rows_of
from eqsat_fx.rewrites.operators.constants import number, positions
from eqsat_fx.rewrites.operators.dropout import Dropout, redrawn
from eqsat_fx.rewrites.operators.grouped import Grouped
from eqsat_fx.rewrites.operators.packing import Live, Pack, Places, Returned, Unpack, pack
from eqsat_fx.rewrites.operators.reductions import total
from eqsat_fx.rewrites.terms.axes import Axes, among, fresh, same_set, unify, without
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("rows", phase="rows", loses=Loss.NONE, prominence=2)


def _pooled(x: torch.Tensor, w: torch.Tensor, m: torch.Tensor) -> torch.Tensor:
    return (F.linear(x, w).tanh() * (m > 0)).sum(1)


def _attended(x: torch.Tensor, w: torch.Tensor, m: torch.Tensor) -> torch.Tensor:
    h = F.linear(x, w)
    return (h @ h.sin().mT).masked_fill(m.mT > 0.5, -1e9).softmax(-1) @ h.cos()


def _attended_to(
    q: torch.Tensor, x: torch.Tensor, w: torch.Tensor, m: torch.Tensor
) -> torch.Tensor:
    h = F.linear(x, w)
    return (q @ h.mT).masked_fill(m.mT > 0, -1e9).softmax(-1) @ h.cos()


_SHAPES = (2, 7, 4), (3, 4), (2, 7, 1)


def _opened_pack(term: Term) -> tuple[Indexed, Rows, Axes]:
    _, (x, index), result, axes = opened(term)
    return x, Liveness.current().masks.behind(index, axes), result


def _covers(rows: Rows, x: Indexed) -> bool:
    """True if no reader asks for other rows of `x`."""
    asked = Liveness.current().asked_of(x)
    return demand_on(x.axes, asked) <= demand_on(x.axes, rows.masks)


def _movable(term: Term, producer: Term) -> tuple[Indexed, Rows, Axes]:
    liveness = Liveness.current()
    worth(liveness.pays(producer), "no kernel above it could skip rows")
    x, rows, result = _opened_pack(term)
    worth(_covers(rows, x), "other readers ask for more rows")
    bounded(producer.eclass not in liveness.demands.discarding, "it discards rows of its own")
    bounded(isinstance(producer.op, type(liveness.way(producer).op)), "it is another form")
    bounded(
        producer is producer.definition or isinstance(producer.op, Attention), "it is another form"
    )
    return x, rows, result


@family.rule(
    match(reader=named("mul", "where", "Contract", "Slice", "Gather", "Returned")),
    law="x * m = unpack(pack(x, m) * pack(m, m)), and so for a where, a matmul and a selection",
    example=Example(_pooled, *_SHAPES),
)
def skip_discarded_rows(reader: Term) -> Term:
    liveness = Liveness.current()
    worth(any(map(liveness.pays, reader.operands)), "no kernel above it could skip rows")
    if isinstance(reader.op, Returned):
        return _zero_at_padding(reader)
    is_new = reader.eclass not in liveness.known
    bounded(is_new or reader.eclass in liveness.demands.discarding, "it passes its demand on")
    f = opened(reader)
    found = readers.discard(f, liveness.masks)
    where(found, "it discards no rows")
    assert found is not None
    x = f.operands[found.place]
    worth(liveness.pays(x), "no kernel above it could skip rows")
    rows = liveness.masks.rows([found.kept], among(x.axes, found.kept.axes))
    if f.op.name == "mul" or (f.op.name == "where" and number(f.operands[3 - found.place]) == 0):
        return rows.unpack(readers.on_packed(f, rows)).arranged(f.result)
    return f.on([rows.only(y) if y is x else y for y in f.operands]).arranged(f.result)


def _zero_at_padding(output: Term) -> Term:
    liveness, x = Liveness.current(), Indexed(output.operands[0], fresh([output.numel]))
    masks = masks_on(x.axes, liveness.unpadded.get(output.eclass, frozenset()))
    return liveness.masks.rows(masks, rows_of(x.axes, masks)).only(x).arranged(x.axes)


@family.rule(
    match(attention=Attention),
    law="attention(q, k, v, mask) reads k and v only where the mask shows them",
    example=Example(_attended_to, (2, 5, 3), *_SHAPES),
)
def skip_hidden_keys(attention: Term) -> Equalities:
    liveness = Liveness.current()
    worth(liveness.has_masks, "the program has no mask that its data decide")
    worth(not liveness.pays(attention), "its queries are packed too")
    bounded(
        not any(isinstance(x.definition.op, Unpack) for x in attention.operands), "it is packed"
    )
    f = opened(attention)
    return [(attention, x.arranged(f.result)) for x in on_live_rows(f, None)]


@family.rule(
    match(packed=Pack.of(producer=named("Structured", "Dropout"), live=Live)),
    law="pack(f(x, y), m) = f(pack(x, m), pack(y, m)), if f treats the rows apart",
    example=Example(_pooled, *_SHAPES),
    defines_new=True,  # so that a packed chain is priced as the one loop that it is
)
def pack_earlier(packed: Term, producer: Term) -> Equalities:
    x, rows, result = _movable(packed, producer)
    demand.inherit(packed, producer)
    if isinstance(op := producer.op, Dropout):
        whole = rows.pack(Indexed(producer.operands[0], x.axes))
        dropped = Indexed(redrawn(op, whole.term), whole.axes)
        return [(packed, dropped.arranged(result))]
    f = x.open(producer)
    if isinstance(f.op, Attention):
        return [(packed, y.arranged(result)) for y in on_live_rows(f, rows)]
    if readers.cuts_rows(f, rows.axes):
        return [(packed, _from_whole(f, rows).arranged(result))]
    moved = readers.on_packed(f, rows).arranged(result)
    packed.marks += (demand.MOVED,) * (not isinstance(moved.op, Grouped))
    return [(packed, moved)]


def _from_whole(f: Opened, rows: Rows) -> Indexed:
    """Live rows of a slice are live rows of what it is cut from."""
    masks, x = Liveness.current().masks, f.operands[0]
    kept = readers.before_cut(f, rows.masks, masks)
    axes = among(x.axes, [*rows.axes, *f.coupled])
    numbers = f.on([positions(axes, x.term.device)])
    return _among(x, masks.rows(kept, axes), rows.pack(numbers))


def _among(x: Indexed, more: Rows, numbers: Indexed) -> Indexed:
    """The rows `numbers` of `x`, all of which are among `more`."""
    places = Indexed(Term(Places(), [more.index.term, numbers.term]), numbers.axes)
    return pack(more.pack(x), more.index.axes, places)


@family.rule(
    match(packed=Pack.of(..., live=Live)),
    law="pack(x, m) = rows of pack(x, m | n)",
    example=Example(lambda x, w, m: _attended(x, w, m) * (m < 0), *_SHAPES),
)
def join_demands(packed: Term) -> Term:
    liveness = Liveness.current()
    worth(liveness.pays(packed.operands[0]), "no kernel above it could skip rows")
    x, rows, result = _opened_pack(packed)
    bounded(not _covers(rows, x), "no reader asks for other rows")
    masks: list[On] = [*rows.masks, *liveness.asked_of(x)]
    axes = among(x.axes, [*rows.axes, *rows_of(x.axes, masks)])
    if not same_set(axes, rows.axes):
        return rows.pack(liveness.masks.rows(masks, axes).only(x)).arranged(result)
    return _among(x, liveness.masks.rows(masks, rows.axes), rows.index).arranged(result)


@family.rule(
    match(reduction=named("sum").of(spread=Unpack)),
    law="sum(unpack(x), over the rows) = sum(x)",
    example=Example(
        lambda x, w, m: _pooled(x, w, m).sum(0) * 2 + (F.linear(x, w) * (m > 0)).sum(), *_SHAPES
    ),
)
def sum_of_packed(reduction: Term, spread: Term[Unpack]) -> Term:
    _, (x,), result, over = opened(reduction)
    packed, index = spread.operands
    rows, count, width = fresh((spread.op.rows, index.numel, spread.op.width))
    unify(x.axes, [rows, width])
    where(not without([rows], over), "it keeps an axis of the rows")
    return total(Indexed(packed, [count, width]), [count, *without(over, [rows])]).arranged(result)
