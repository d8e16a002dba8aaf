"""What one operator asks of its operands: the rows that it discards, or that it passes on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.attention.masks import anywhere
from eqsat_fx.rewrites.conditions import Refusal, where, worth
from eqsat_fx.rewrites.liveness import gates
from eqsat_fx.rewrites.liveness.masks import Masks, On, Role, Rows
from eqsat_fx.rewrites.operators.constants import constant, positions
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.gather import Gather, Reached, TakeAlong
from eqsat_fx.rewrites.operators.grouped import Grouped
from eqsat_fx.rewrites.operators.pointwise import Pointwise
from eqsat_fx.rewrites.operators.reductions import Reduce, Rowwise
from eqsat_fx.rewrites.operators.slices import Concat, Slice, joined
from eqsat_fx.rewrites.terms.axes import Axes, Axis, among, extent, leaves, union, without
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, View
from eqsat_fx.rewrites.terms.sizes import gcd, hint, normal, quotient
from eqsat_fx.rewrites.terms.term import Term

READERS = ("mul", "where", "contract", "slice", "gather")
"""The names of the operators that may discard rows."""
_ROWWISE = View | Pointwise | Reduce | Rowwise | Contract | Slice | Concat | TakeAlong | Gather
"""These run on any number of rows, none included."""
_LEAST_COLUMNS = 16


class Discard(NamedTuple):
    """Only the rows `kept` of one operand reach the result."""

    place: int
    kept: On


def discard(f: Opened, masks: Masks) -> Discard | None:
    if isinstance(f.op, Slice | Gather):
        x = f.operands[0]
        share = hint(extent(f.result)) / hint(x.term.numel)
        is_part = share < 1 and x.dtype.is_floating_point
        return Discard(0, masks.on(_selected(f), Role.SELECTION, share)) if is_part else None
    if f.op.name not in READERS or not all(x.dtype for x in f.operands):
        return None
    floats = [i for i, x in enumerate(f.operands) if x.dtype.is_floating_point and x.axes]
    for place in sorted(floats, key=lambda i: -f.operands[i].term.facts.depth):
        x = f.operands[place]
        if x.term.facts.depth and (flags := _kept(f, place)):
            flags = anywhere(flags, without(flags.axes, x.axes))
            if flags.axes and gates.depends_on_data(flags.term):
                return Discard(place, masks.on(flags, Role.DATA, gates.chosen_share(flags.term)))
    return None


def _kept(f: Opened, place: int) -> Indexed | None:
    if f.op.name == "where":
        return gates.nonzero(f.operands[0], place == 1)
    if len(f.operands) != 2:
        return None
    x, gate = f.operands[place], f.operands[1 - place]
    # Nothing tells a weight from a mask of floats, but that a weight runs along the features.
    is_for_rows = not gate.varies_along(x.axes[-1:]) or x.term.numel == gate.term.numel
    return gates.support(gate, may_be_given=is_for_rows and not without(gate.axes, x.axes))


def _selected(f: Opened) -> Indexed:
    x, *indices = f.operands
    if isinstance(f.op, Slice):
        return _padded(f, constant(True, torch.bool, x.term.device))
    assert isinstance(f.op, Gather)
    made = union(*(index.axes for index in indices))
    where(all(index.term.device == x.term.device for index in indices), "the index is elsewhere")
    return Indexed(Term(Reached(f.op.extents), [i.arranged(made) for i in indices]), f.coupled)


def _padded(f: Opened, flags: Indexed) -> Indexed:
    """Flags on a slice, as flags on the whole."""
    assert isinstance(f.op, Slice)
    whole, part = without(f.coupled, f.result), among(f.coupled, f.result)
    unit = gcd(f.op.width, f.op.start, f.op.stop)
    before, after = (Axis(quotient(normal(n), unit)) for n in (f.op.start, f.op.width - f.op.stop))
    no = constant(False, torch.bool, flags.term.device)
    pieces = [(no, [before]), (flags, part), (no, [after])]
    values, parts = zip(*(piece for piece in pieces if extent(piece[1]) != 0), strict=True)
    x = f.operands[0]
    return joined(values, parts, whole, among(x.axes, [*flags.axes, *whole]))


def cuts_rows(f: Opened, rows: Axes) -> bool:
    return isinstance(f.op, Slice) and bool(among(rows, f.coupled))


def before_cut(f: Opened, kept: Sequence[On], masks: Masks) -> list[On]:
    """The masks on a slice of rows, moved to the rows that it cuts them from."""
    return [masks.on(_padded(f, x.flags), x.mask.role, x.mask.share) for x in kept]


def followed(f: Opened, rows: Axes) -> list[bool]:
    """Which operands are needed in the same rows alone. Refuses if rows are not apart."""
    takes_any = isinstance(f.op, _ROWWISE) and f.op.name != "cumsum"  # its backward tests a size
    where(takes_any, f"{f.op.name} may not run on any number of rows")
    where(not among(rows, f.coupled), f"{f.op.name} mixes the rows")
    matrices = _matrices(f, rows)
    return [x.spans(rows) and x is not matrices for x in f.operands]


def _matrices(f: Opened, rows: Axes) -> Indexed | None:
    """The operand of a contraction that has a matrix for each group of rows."""
    if not isinstance(f.op, Contract):
        return None
    partial = [x for x in f.operands if x.varies_along(rows) and not x.spans(rows)]
    if not partial:
        return None
    w = max(partial, key=lambda x: hint(extent(without(x.axes, rows))))
    x = f.operands[w is f.operands[0]]
    columns = without(w.axes, [*rows, *f.coupled])
    where(not setting.current().portable, "torch has no matmul by groups")
    where(not without(x.axes, [*rows, *f.coupled]), "a row is more than a vector")
    worth(hint(extent(columns)) >= _LEAST_COLUMNS, "the matrices are narrow")
    return w


def on_packed(f: Opened, rows: Rows) -> Indexed:
    """The operator on the live rows of its operands."""
    followed(f, rows.axes)
    if w := _matrices(f, rows.axes):
        return _grouped(rows.pack(f.operands[w is f.operands[0]]), w, f.coupled, rows)
    operands = [rows.pack(x) if x.varies_along(rows.axes) else x for x in f.operands]
    if isinstance(f.op, TakeAlong | Gather) and not f.operands[1].varies_along(rows.axes):
        raise Refusal("the index is the same for all rows")
    return f.on(operands, [*rows.index.axes, *without(f.result, rows.axes)])


def _grouped(x: Indexed, w: Indexed, over: Axes, rows: Rows) -> Indexed:
    groups, over = among(w.axes, rows.axes), among(w.axes, over)
    columns, index = without(w.axes, [*groups, *over]), leaves(rows.index.axes)
    operands = [
        x.arranged([*index, *over]),
        w.arranged([*groups, *over, *columns]),
        rows.pack(positions(groups, x.term.device)).term,
    ]
    op = Grouped(extent(groups), extent(over), extent(columns))
    return Indexed(Term(op, operands), [*index, *columns])
