"""Products with a matrix that has structure: one-hot rows, a diagonal, an inverse."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import Refusal, where
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.constants import Iota, number
from eqsat_fx.rewrites.operators.contraction import Contract, contract
from eqsat_fx.rewrites.operators.gather import Gather
from eqsat_fx.rewrites.operators.inverse import Inverse, solve
from eqsat_fx.rewrites.operators.pointwise import compare, conjunction, if_else, pointwise
from eqsat_fx.rewrites.operators.reductions import total
from eqsat_fx.rewrites.operators.scatter import Scatter
from eqsat_fx.rewrites.terms.axes import (
    Axes,
    among,
    are_distinct,
    extent,
    fresh,
    same_set,
    unify,
    without,
)
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.sizes import at_most
from eqsat_fx.rewrites.terms.term import Term

aten = torch.ops.aten
family = Family("structured", phase="algebra", loses=Loss.NONE)
_DENSE = "the matrix is not known to be one-hot"
_SHORT_SUM = 1024
"""So many gradients may be added one by one in float32, where a matmul adds them in blocks."""


class Indicator(NamedTuple):
    """A matrix that is 0 but where the place along `columns` is `place`."""

    columns: Axes
    place: Indexed
    value: Indexed | None = None
    """What it holds there, if that is not 1."""


def _is_places(x: Indexed) -> bool:
    return x.term.definition.op == Iota(x.term.numel, 0, 1, x.term.device)


def _indicator(x: Indexed, term: Term, summed: Axes) -> Indicator:
    if isinstance(term.op, Scatter):
        base, written, one = term.operands
        is_one_hot = number(Indexed(base)) == 0 and number(Indexed(one)) == 1
        shape, dim = term.op.shape, term.op.dim % len(term.op.shape)
        where(is_one_hot and term.op.written == (*shape[:dim], 1, *shape[dim + 1 :]), _DENSE)
        unify(x.axes, dims := fresh(shape))
        where(not without([dims[dim]], summed), "the one-hot axis is not summed")
        return Indicator([dims[dim]], Indexed(written, without(dims, [dims[dim]])))
    where(term.op.name in ("cast", "where", "eq"), _DENSE)
    first, *others = (y.resolved() for y in x.open(term).operands)
    if term.op.name == "eq":
        where(others and first.dtype == others[0].dtype == torch.int64, _DENSE)
        for places, index in ((first, others[0]), (others[0], first)):
            if _is_places(places) and places.axes and not without(places.axes, summed):
                where(not index.varies_along(places.axes), _DENSE)
                return Indicator(places.axes, index)
        raise Refusal("the one-hot axis is not summed")
    found = _indicator(first, first.term.definition, summed)
    where(found.value is None, "a value is rounded")
    if not others:
        return found
    value, zero = others
    where(number(zero) == 0 and value.dtype == term.dtype, _DENSE)
    return found if number(value) == 1 else found._replace(value=value)


@family.rule(
    match(product=Contract.using(matrix=named("cast", "where", "Scatter"))),
    law="one_hot(i) @ w = w[i], and diag(d) @ w = d * w",
    example=Example(
        lambda i, w: F.one_hot((i > 0).long() + (i > 1), 4).to(w.dtype) @ w, (9,), (4, 3)
    ),
)
def contract_indicator(product: Term, matrix: Term) -> Term:
    f = opened(product)
    i = f.position(matrix)
    columns, index, value = _indicator(f.operands[i], matrix, f.coupled)
    w, rest, count = f.operands[1 - i], without(f.coupled, columns), extent(columns)
    if _is_places(index) and index.term.numel == count:
        unify(index.axes, columns)
        where(all(are_distinct(x.axes) for x in (w, value or w)), "it takes a diagonal")
    else:
        where(not (value and value.varies_along(columns)), "each column has its own value")
        is_short = at_most(index.term.numel, _SHORT_SUM) or not setting.current().accurate
        op = Gather(UNSIGNED, (count,), aten.index_select.default)
        op = op if is_short or w.dtype.itemsize < 4 else replace(op, sums_in=torch.float64)
        inside = conjunction(compare("ge", index, 0), compare("lt", index, count))
        rows = op.apply([w, pointwise(aten.mul.Tensor, index, inside)], among(columns, columns), [])
        w, value = if_else(inside, rows, 0), value and if_else(inside, value, 0)
    return (contract(value, w, rest) if value else total(w, rest)).arranged(f.result)


@family.rule(
    match(product=Contract.using(inverse=Inverse)),
    law="inv(a) @ b = solve(a, b)",
    example=Example(
        lambda a, b: torch.linalg.inv(a.tanh().float() / 9 + torch.eye(len(a))) @ b.float(),
        (6, 6),
        (6, 2),
    ),
)
def solve_for_product(product: Term, inverse: Term[Inverse]) -> Term:
    f = opened(product)
    i = f.position(inverse)
    g, b = f.operands[i].open(inverse), f.operands[1 - i]
    rows, columns = fresh([inverse.op.side] * 2)
    unify(g.coupled, [rows, columns])
    # The rows of a matrix go with the columns of its inverse.
    a = Indexed(inverse.operands[0], [*without(g.result, g.coupled), columns, rows])
    equations, unknowns = (columns, rows) if same_set(f.coupled, [columns]) else (rows, columns)
    is_product = same_set(f.coupled, [equations]) and not b.varies_along([unknowns])
    where(is_product, "it is no matrix product")
    return solve(a, b, equations, unknowns).arranged(f.result)
