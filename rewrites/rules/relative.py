"""Relative positions: what depends on `j - i` alone is computed once for each offset."""

import torch

from eqsat_fx.rewrites.analyses.offsets import by_offset, windows
from eqsat_fx.rewrites.conditions import where
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.contraction import Contract, contract
from eqsat_fx.rewrites.operators.gather import Gather, TakeAlong
from eqsat_fx.rewrites.operators.slices import columns, joined, sliced
from eqsat_fx.rewrites.terms.axes import Axis, among, extent, leaves, unify, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, opened
from eqsat_fx.rewrites.terms.patterns import match
from eqsat_fx.rewrites.terms.sizes import Size, normal, quotient
from eqsat_fx.rewrites.terms.term import Term

family = Family("relative", phase="algebra", loses=Loss.NONE)


def _buckets(rows: int, keys: int, count: int) -> torch.Tensor:
    return (torch.arange(keys) - torch.arange(rows)[:, None] + 2).clamp(0, count - 1)


@family.rule(
    match(gather=Gather),
    law="table[f(j - i)] = windows of table[f(each offset)]",
    example=Example(lambda x, t: x + t[_buckets(len(x), x.size(1), len(t))], (6, 7, 3), (5, 3)),
    keeps_gradients=False,  # before autograd, nothing can make Inductor store the short vector
    defines=True,
)
def look_up_offsets(gather: Term[Gather]) -> Term:
    where(len(gather.operands) == 2 and not gather.op.is_regular, "it is no table lookup")
    f = opened(gather)
    table, index = f.operands
    (i, j, offset), vector = by_offset(index)
    return windows(f.on([table, vector]), offset, i, 1, j).arranged(f.result)


@family.rule(
    match(gather=TakeAlong),
    law="gather(q @ p, f(j - i)) = skew(q @ p[f(the offsets that a block of rows meets)])",
    example=Example(lambda q, p: (q @ p).gather(1, _buckets(len(q), 7, p.size(1))), (6, 4), (4, 5)),
    defines=True,
    loses=Loss.GRADIENT_SUM,
)
def skew_product(gather: Term) -> Term:
    _, (x, index), result, buckets = opened(gather)
    x = x.resolved(keeping=buckets)
    where(isinstance(x.term.definition.op, Contract), "the gathered value is no product")
    _, (q, p), _, depth = x.open(x.term.definition)
    q, p = (q, p) if p.varies_along(buckets) else (p, q)
    (i, j, offset), vector = by_offset(index, rows=q.axes)
    is_product = q.spans([i]) and not (q.varies_along(buckets) or p.varies_along([i]))
    where(is_product and not x.varies_along([j]), "the rows are not those of one factor")
    where(vector.axes == [offset], "each head has its own offsets")

    row = Axis(_block(i.size))
    # The last column is never read. It gives the matmul a round width.
    block, window = Axis(quotient(i.size, row.size)), Axis(normal(row.size + j.size))
    unify([i], [block, row])
    (row,) = among(q.axes, [row])
    last = sliced(vector, [offset], offset.size - 1, [])
    padded = Axis(normal(offset.size + 1))
    vector = joined([vector, last], [[offset], []], [padded], [padded])
    places = windows(vector, padded, block, row.size, window)
    lookup = Gather(UNSIGNED, (extent(buckets),), torch.ops.aten.index_select.default)
    wide = contract(q, lookup.apply([p, places], leaves(buckets), []), depth)
    return _skewed(wide, row, window, j).arranged(result)


def _block(rows: Size) -> Size:
    """A block of n rows wastes n columns, and a short one wastes the matmul."""
    fitting = [n for n in range(16, 129) if quotient(rows, n) is not None]
    return min(fitting, key=lambda n: abs(n - 64), default=rows)


def _skewed(x: Indexed, row: Axis, window: Axis, column: Axis) -> Indexed:
    """Read with a pitch one shorter, each row of `x` begins one column earlier than the last."""
    others = without(x.axes, [row, window])
    count, rows, pitch = extent(others), row.size, window.size - 1
    flat = columns(x.arranged([*others, row, window]), count, rows - 1, rows - 1 + rows * pitch)
    return Indexed(columns(flat, normal(count * rows), 0, column.size), [*others, row, column])
