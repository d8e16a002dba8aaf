"""Values on a grid that depend on the offset `j - i` alone, as relative positions do."""

from typing import NamedTuple

import torch

from eqsat_fx.rewrites.analyses.ranges import bounds
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.constants import Iota
from eqsat_fx.rewrites.operators.gather import Gather
from eqsat_fx.rewrites.operators.pointwise import Pointwise, add
from eqsat_fx.rewrites.terms.axes import Axes, Axis, among, leaves
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed
from eqsat_fx.rewrites.terms.sizes import Size, normal
from eqsat_fx.rewrites.terms.term import Term

_MAX_STEPS = 200


class Grid(NamedTuple):
    """Element (row, column) has the place `column - row + rows - 1` along `offset`."""

    row: Axis
    column: Axis
    offset: Axis


def by_offset(value: Indexed, rows: Axes = ()) -> tuple[Grid, Indexed]:
    """The grid of `value`, and its value at each offset. The grid's row is in `rows`, if one is."""
    grids: list[Grid] = []
    known: dict[tuple[Term, tuple[Axis, ...]], Indexed] = {}

    def difference(x: Indexed) -> Indexed | None:
        form = bounds(x).exact if x.dtype == torch.int64 and len(x.axes) == 2 else None
        factors = dict(form.terms) if form else {}
        if not form or set(factors) != set(x.axes) or sum(factors.values()) != 0:
            return None
        if not grids:
            i, j = x.axes[::-1] if among(x.axes[1:], rows) else x.axes
            grids.append(Grid(i, j, Axis(normal(i.size + j.size - 1))))
        i, j, offset = grids[0]
        require(set(factors) == {i, j} and type(factors[j]) is int, "there are two grids")
        return _steps(offset, form.offset - factors[j] * (i.size - 1), factors[j], x.term)

    def visit(x: Indexed) -> Indexed:
        x = x.resolved()
        key, term = (x.term.eclass, tuple(x.axes)), x.term.definition
        if key not in known:
            require(len(known) < _MAX_STEPS, "the index takes too many steps")
            known[key] = x
            if x.axes and isinstance(term.op, Pointwise) and x.can_open(term):
                f = x.open(term)
                known[key] = difference(x) or f.on([visit(y) for y in f.operands])
        return known[key]

    vector = visit(value)
    require(grids, "the index is no function of a difference of positions")
    i, j, _ = grid = grids[0]
    require(leaves(grid) == list(grid), "a reshape cuts across the grid")
    require(not vector.varies_along([i, j]), "the index also depends on the position itself")
    return grid, vector


def windows(vector: Indexed, offset: Axis, along: Axis, step: Size, window: Axis) -> Indexed:
    """Stretches of `vector`: the last one along `along` begins at 0, and the others `step` on."""
    others = [axis for axis in vector.axes if axis is not offset]
    stored = vector.stored([*others, offset])
    places = _steps(window, 0, 1, vector.term)
    if along.size != 1:
        places = add(_steps(along, step * (along.size - 1), -step, vector.term), places)
    read = Gather(UNSIGNED, (offset.size,), torch.ops.aten._unsafe_index.Tensor, is_regular=True)
    return read.built([stored, places], [*others, along, window], [offset])


def _steps(axis: Axis, start: Size, step: int, like: Term) -> Indexed:
    return Indexed(Term(Iota(axis.size, normal(start), step, like.device)), [axis])
