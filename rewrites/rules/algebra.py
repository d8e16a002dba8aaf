"""Laws of contractions over the reals.

Each is offered only where a count of FLOPs or elements says that it can win, which keeps the
e-graph small. Whether it does win is the cost model's decision.
"""

import math
from collections.abc import Iterator
from functools import reduce

import torch
import torch.nn.functional as F

from eqsat_fx.rewrites.analyses.demand import is_needed
from eqsat_fx.rewrites.analyses.linearity import (
    finished,
    is_linear_in_a_product,
    require_room,
    scaled_or_summed,
    uniform,
)
from eqsat_fx.rewrites.attention.partial import Partial
from eqsat_fx.rewrites.conditions import bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family
from eqsat_fx.rewrites.operators.constants import Constant
from eqsat_fx.rewrites.operators.contraction import Contract, contract, flops
from eqsat_fx.rewrites.operators.gather import Gather, Reached, TakeAlong
from eqsat_fx.rewrites.operators.pointwise import (
    Pointwise,
    add,
    div,
    if_else,
    mul,
    pointwise,
)
from eqsat_fx.rewrites.operators.reductions import total
from eqsat_fx.rewrites.operators.resampling import Resample
from eqsat_fx.rewrites.operators.slices import Concat, sliced
from eqsat_fx.rewrites.terms.axes import (
    Axes,
    among,
    are_distinct,
    extent,
    leaves,
    same_set,
    unify,
    union,
    without,
)
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, Structured, opened, source
from eqsat_fx.rewrites.terms.patterns import Same, match, named
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Term

family = Family("algebra", phase="algebra")
SUM_OR_MEAN = named("sum", "mean")
MAX_PIECES = 16


def _size(axes: Axes) -> int:
    return hint(extent(leaves(axes)))


def _holds_infinity(term: Term, depth: int = 4) -> bool:
    """True if the program itself puts an infinity in, as a mask does."""
    term = source(term)
    if isinstance(term.op, Constant):
        return math.isinf(term.op.value)
    passes = depth and term.op.name in ("where", "add", "sub", "mul", "cast")
    return any(_holds_infinity(x, depth - 1) for x in term.operands if passes)


def _sides(product: Term, member: Term) -> tuple[Opened, Opened, Indexed]:
    """A contraction, the operand `member` opened, and the other operand."""
    where(not any(map(_holds_infinity, product.operands)), "an infinity could turn into NaN")
    f = opened(product)
    i = f.position(member)
    return f, f.operands[i].open(member), f.operands[1 - i]


def _regrouped(x: Indexed, y: Indexed, z: Indexed, over: Axes) -> Indexed:
    return contract(x, contract(y, z, without(over, x.axes)), among(over, x.axes))


def _better_orders(inner: Opened, c: Indexed, over: Axes) -> Iterator[tuple[Indexed, Indexed]]:
    """Each (x, y) for which x.(y.c) does less than (x.y).c."""
    a, b = inner.operands
    written = flops(a, b) + 2 * _size(union(inner.result, c.axes))
    for x, y in ((a, b), (b, a)):
        first = without(union(y.axes, c.axes), without(over, x.axes))
        folds = y.term.facts.frozen and c.term.facts.frozen
        if flops(y, c) * (not folds) + 2 * _size(union(x.axes, first)) < written:
            yield x, y


@family.rule(
    match(outer=Contract.using(inner=named("Contract", "mul"))),
    law="(a @ b) @ c = a @ (b @ c), and so for an outer or a Kronecker product",
    example=Example(lambda a, b, c: a @ b @ c, (9, 2), (2, 9), (9, 2)),
    loses=Loss.CANCELLATION | Loss.RANGE,
)
def reassociate(outer: Term, inner: Term) -> Equalities:
    is_outer = len(inner.operands) == 2 and all(x.numel != inner.numel for x in inner.operands)
    where(is_outer or isinstance(inner.op, Contract), "the operand is no outer product")
    f, g, c = _sides(outer, inner)
    where(all(x.dtype == inner.dtype and x.axes for x in g.operands), "a factor is promoted")
    for x, y in _better_orders(g, c, f.coupled):
        yield outer, _regrouped(x, y, c, [*f.coupled, *g.coupled]).arranged(f.result)


def _is_cheap(x: Indexed, c: Indexed, over: Axes, depth: int = 3) -> bool:
    """True if a law can contract `x` with `c` for less than computing `x` first."""
    whole, x = _size(x.axes), x.resolved()
    term = x.term.definition
    if _size(x.axes) < whole or _expands(term):
        return True
    if (
        not depth
        or term.op.name not in ("contract", "mul", "div", "add", "sub", "cast")
        or not x.can_open(term)
    ):
        return False
    f = x.open(term)
    if is_needed(term) and not isinstance(term.op, Contract):
        return False
    if isinstance(term.op, Contract):
        return any(_better_orders(f, c, over))
    full = [y for y in f.operands if y.spans(f.result)]
    if term.op.name in ("mul", "div") and not all(
        y in full[:1] or not y.varies_along(over) or c.spans(y.axes) or not full for y in f.operands
    ):
        return False
    return not full or any(_is_cheap(y, c, over, depth - 1) for y in full)


def _expands(term: Term) -> bool:
    is_map = isinstance(term.op, Gather | Resample)
    return is_map and hint(term.numel) >= 1.5 * hint(term.operands[0].numel)


@family.rule(
    match(product=Contract.using(scaled=named("mul", "div"))),
    law="(a * s) @ c = (a @ c) * s, or a @ (s * c) where s has the summed axis",
    example=Example(lambda a, b, c: (2 * (a @ b)) @ c, (9, 2), (2, 9), (9, 2)),
    loses=Loss.RANGE | Loss.ACCUMULATION,
)
def move_scale(product: Term, scaled: Term) -> Equalities:
    f, g, c = _sides(product, scaled)
    values, scale = uniform(g), div if scaled.op.name == "div" else mul
    for a, s in [values, values[::-1]][: 1 if scale is div else 2]:
        if not isinstance(a, Indexed) or a.dtype is None:
            continue
        axes = s.axes if isinstance(s, Indexed) else []
        enables = _is_cheap(a, c, f.coupled) or not a.spans(g.result)
        own_loop = not source(a.term).op.fusible and not is_needed(scaled)
        if not among(axes, f.coupled):
            if enables or (own_loop and 4 * _size(f.result) <= _size(g.result)):
                yield product, scale(contract(a, c, f.coupled), s).arranged(f.result)
        elif enables or c.spans(axes):
            folds = c.term.facts.frozen and s.term.facts.frozen
            # Frozen work is free, but an outer product of two weights is no less large for that.
            is_small = _size(union(c.axes, axes)) <= _size(g.result)
            if (
                (folds and c.spans(axes))
                or ((enables or folds) and is_small)
                or (own_loop and 4 * _size(c.axes) <= _size(g.result))
            ):
                yield product, contract(a, scale(c, s), f.coupled).arranged(f.result)


@family.rule(
    match(product=Contract.using(addition=named("add", "sub"))),
    law="(a + b) @ c = a @ c + b @ c",
    example=Example(lambda x, w, a, b: x @ (w + a @ b), (2, 9), (9, 9), (9, 2), (2, 9)),
    loses=Loss.CANCELLATION | Loss.RANGE,
)
def distribute(product: Term, addition: Term[Pointwise]) -> Term:
    f, g, c = _sides(product, addition)
    addends = uniform(g)
    where(all(isinstance(x, Indexed) and x.dtype for x in addends), "an addend is a number")
    full = [x for x in addends if x.spans(g.result)]
    worth(not full or any(_is_cheap(x, c, f.coupled) for x in full), "it would only add a product")
    return pointwise(addition.op.target, *(contract(x, c, f.coupled) for x in addends)).arranged(
        f.result
    )


_SHARED = Same()


@family.rule(
    match(
        addition=named("add", "sub").of(left=Contract.using(_SHARED), right=Contract.using(_SHARED))
    ),
    law="x @ a + x @ b = x @ (a + b)",
    example=Example(lambda x, a, b: x @ a + x @ b, (9, 4), (4, 3), (4, 3)),
    loses=Loss.ACCUMULATION,
)
def factor(addition: Term[Pointwise], left: Term, right: Term) -> Term:
    f = opened(addition)
    g, h = (x.open(term) for x, term in zip(uniform(f), (left, right), strict=True))
    (shared, *_) = [x for x in left.operands if x in right.operands]
    i, j = g.position(shared), h.position(shared)
    unify(g.operands[i].axes, h.operands[j].axes)
    lined_up = are_distinct([*f.result, *g.coupled]) and same_set(g.coupled, h.coupled)
    where(lined_up, "the shared operand is read along other axes")
    both = pointwise(addition.op.target, g.operands[1 - i], h.operands[1 - j])
    return contract(g.operands[i], both, g.coupled).arranged(f.result)


@family.rule(
    match(product=Contract.using(whole=Concat)),
    law="cat(a, b) @ w = a @ w[:n] + b @ w[n:]",
    example=Example(lambda u, x, w: torch.cat([u.expand(9, 4), x], 1) @ w, (1, 4), (9, 2), (6, 3)),
    loses=Loss.ACCUMULATION,
)
def contract_pieces(product: Term, whole: Term) -> Term:
    bounded(len(whole.operands) <= MAX_PIECES, "there are too many pieces")
    f, g, w = _sides(product, whole)
    joined = among(g.coupled, g.result)
    where(not without(joined, f.coupled), "the pieces are not joined along the summed axis")
    others = without(f.coupled, joined)
    cheap = any(_is_cheap(x, w, f.coupled) for x in g.operands)
    worth(cheap or _size(g.result) >= 2 * len(g.operands) * _size(f.result), "the copy is cheaper")
    products, start = [], 0
    for piece in g.operands:
        part = among(piece.axes, g.coupled)
        factors = [piece, sliced(w, joined, start, part)][:: -1 if f.position(whole) else 1]
        products.append(contract(factors[0], factors[1], [*part, *others]))
        start += extent(part)
    return reduce(add, sorted(products, key=lambda x: _size(x.axes))).arranged(f.result)


@family.rule(
    match(term=named("cast").of(whole=Concat)),
    law="cast(cat(a, b)) = cat(cast(a), cast(b))",
    example=Example(lambda u, x: torch.cat([u.expand(9, 4), x], 1).double(), (1, 4), (9, 2)),
    loses=Loss.GRADIENT_SUM,
)
def cast_pieces(term: Term, whole: Term) -> Term:
    smaller = [_expands(source(x)) or source(x).numel != x.numel for x in whole.operands]
    worth(any(smaller), "no piece is a broadcast or a gather")
    f = opened(term)
    g = f.operands[0].open(whole)
    return g.on(f.on([piece]).broadcast(piece.axes) for piece in g.operands).arranged(f.result)


@family.rule(
    match(term=Structured.using(gather=Gather)),
    law="f(x[index]) = f(x)[index], if f treats that axis independently",
    example=Example(lambda x, i, w: x[(i > 0).long()] @ w, (2, 4), (9,), (4, 3)),
    loses=Loss.GRADIENT_SUM,
    defines_new=True,  # so that its readers are priced as one loop with the gather
)
def gather_later(term: Term, gather: Term[Gather]) -> Term:
    worth(_expands(gather), "the gather selects fewer elements than there are")
    f = opened(term)
    i = f.position(gather)
    g = f.operands[i].open(gather)
    x, *indices = g.operands
    made = union(*(index.axes for index in indices))
    others = f.operands[:i] + f.operands[i + 1 :]
    where(
        not among(made, f.coupled) and not any(y.varies_along(made) for y in others),
        "the axis is read",
    )
    where(
        not isinstance(term.op, Partial | Concat | Gather | TakeAlong),
        "it only moves data",
    )
    where(term.dtype.is_floating_point, "an unused row could divide by zero")
    if term.requires_grad and term.op.name != "cast":
        # Rows that are never gathered get a gradient of 0, and 0 * NaN would spoil a weight's.
        where(isinstance(term.op, Contract), "an unused row could spoil the gradient")
        reached = Term(Reached(gather.op.extents), [index.arranged(made) for index in indices])
        x = if_else(Indexed(reached, g.coupled), x, 0)
    inner = f.on([*others[:i], x, *others[i:]], [*without(f.result, made), *g.coupled])
    return g.on([inner, *indices]).arranged(f.result)


def _sums_a_batch(reduction: Term, product: Term) -> bool:
    """The matmul then adds up the very products that the program does."""
    f = opened(reduction)
    operands = f.operands[0].open(product).operands
    return reduction.op.name == "sum" and all(x.spans(f.coupled) for x in operands)


@family.rule(
    match(reduction=SUM_OR_MEAN.of(product=Contract)),
    law="sum(a @ b, along an axis of a) = sum(a) @ b",
    example=Example(lambda x, w: F.linear(x, w).mean(0), (9, 4), (3, 4)),
    phase="recognise",
    loses=Loss.CANCELLATION | Loss.RANGE,
    is_harmless=_sums_a_batch,
)
def sum_of_contraction(reduction: Term, product: Term) -> Term:
    worth(not is_needed(product), "the product is needed anyway")
    require_room(reduction, reduction.op.name == "mean")
    f = opened(reduction)
    g = f.operands[0].open(product)
    a, b = g.operands
    return finished(reduction, contract(a, b, [*f.coupled, *g.coupled]), f)


@family.rule(
    match(reduction=SUM_OR_MEAN.of(term=named("add", "sub", "mul", "div"))),
    law="sum(a + b) = sum(a) + sum(b), and sum(a * s) = sum(a) * s",
    example=Example(lambda x, w, b: F.linear(x, w, b).mean(0), (9, 4), (3, 4), (3,)),
    phase="recognise",
    loses=Loss.CANCELLATION | Loss.RANGE,
)
def sum_of_linear(reduction: Term, term: Term[Pointwise]) -> Term:
    worth(is_linear_in_a_product(term), "no contraction would get smaller")
    where(reduction.dtype.is_floating_point, "it may overflow")
    require_room(reduction, True)
    f = opened(reduction)
    values, summed = scaled_or_summed(f.operands[0].open(term), f.coupled)
    if term.op.name in ("add", "sub"):
        where(all(isinstance(x, Indexed) and x.dtype for x in values), "an addend is a number")
        summed = [True, True]
    values = [total(x, f.coupled) if along else x for x, along in zip(values, summed, strict=True)]
    return finished(reduction, pointwise(term.op.target, *values, result=term.dtype), f)


@family.rule(
    match(reduction=SUM_OR_MEAN.of(product=named("mul"))),
    law="sum(a * b) = a @ b",
    example=Example(lambda a, b: (a[:, None] * b).sum(-1), (9, 4), (3, 4)),
    phase="recognise",
    loses=Loss.ACCUMULATION,
)
def sum_of_product(reduction: Term, product: Term) -> Term:
    f = opened(reduction)
    factors = uniform(f.operands[0].open(product))
    where(
        all(isinstance(x, Indexed) and x.spans(f.coupled) for x in factors), "a factor is a scale"
    )
    where(reduction.dtype.is_floating_point and leaves(f.coupled), "it is no float product")
    require_room(reduction, reduction.op.name == "mean")
    a, b = factors
    worth(not same_set(a.axes, b.axes), "it is a dot product, which a loop does as well")
    is_matrix = all(without(x.axes, f.coupled) for x in factors)
    worth(is_matrix or is_linear_in_a_product(product), "a loop does it as well")
    return finished(reduction, contract(a, b, f.coupled), f)
