"""What a fused kernel must be given, and what must follow it, to mask as eager does.

The kernel only adds a mask. That equals a fill while the row keeps one moderate score. A row that
keeps none is *dead*: there eager gives NaN for -inf and an even spread for a huge finite mask, and
the kernel's saved logsumexp has lost the digits that its backward needs. A huge positive mask
*lifts* its row, to the same effect.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.axes import Axes, Axis, among, leaves, union, without
from eqsat_fx.rewrites.indexed import Indexed
from eqsat_fx.rewrites.layout import is_strided
from eqsat_fx.rewrites.linear import Linear, Order
from eqsat_fx.rewrites.operators.attention import ABSORBED, MASKING, MODERATE, Parts
from eqsat_fx.rewrites.operators.constants import constant, number, positions
from eqsat_fx.rewrites.operators.pointwise import (
    Pointwise,
    add,
    cast,
    compare,
    conjunction,
    detach,
    disjunction,
    mul,
    negation,
    pointwise,
    where,
)
from eqsat_fx.rewrites.operators.reductions import reduce, rowwise, total
from eqsat_fx.rewrites.ranges import ABSORBING, Region, bounds
from eqsat_fx.rewrites.refusal import require
from eqsat_fx.rewrites.sizes import at_most, normal

aten = torch.ops.aten


@dataclass(frozen=True)
class Masking:
    mask: Indexed | None
    causal: bool = False
    live_queries: Indexed | None = None
    live_keys: Indexed | None = None
    """Queries and keys are zeroed where these are false."""
    poison: Indexed | None = None
    """Added to the result: NaN in a row of -inf, and otherwise 0."""
    gradient_share: Indexed | None = None
    """Scales the incoming gradient: 1/n where n keys tie and the logsumexp has lost log n."""
    recomputed: Indexed | None = None
    """Rows that `masked_rows` computes again."""
    halves: tuple[Parts, Parts] | None = None
    """For those rows, the masks up to the diagonal and past it, where each is smaller than both."""


def maskings(parts: Parts, rows: Axes) -> Iterator[Masking]:
    """The correct ways to mask, for a kernel whose rows are the axes `rows`."""
    parts = _within(parts, Region())
    as_written = parts.recipe.dead_rows == "kernel"
    healthy = as_written or (_keeps_a_score(parts, rows) and not parts.may_be_lifted)
    keys, on_cpu = parts.keys, parts.q.term.device.type == "cpu"
    if len(leaves(rows)) == len(keys) == 1 and parts.recipe.scale > 0:
        (i,), (j,) = leaves(rows), keys
        future = Region(Order(j, i, 1)).range(parts.bias).high
        past = _within(parts, Region(Order(i, j, 0)))
        hidden = future == -math.inf or (future <= MASKING and _keeps_a_score(parts, rows))
        # CUDA's kernels take a mask or `is_causal`, and the CPU's takes both.
        if hidden and (on_cpu or not past.is_biased):
            yield replace(_masking(past, parts, healthy), causal=True)
            return
        if (
            future <= MASKING
            and on_cpu
            and _can_recompute(parts)
            and parts.recipe.dead_rows == "nan"
        ):
            halves = past, _within(parts, Region(Order(j, i, 1)))
            flags = _dead_up_to_diagonal(past, i, j)
            yield replace(_masking(past, parts, True), causal=True, recomputed=flags, halves=halves)
    yield _masking(parts, parts, healthy)


def _masking(given: Parts, whole: Parts, healthy: bool) -> Masking:
    """`given` holds the masks for the kernel, which agree with `whole` wherever it looks."""
    recipe, keys = whole.recipe, whole.keys
    masking = Masking(stored(given.bias, given) if given.is_biased else None)
    if given is whole and masking.mask is not None:
        given = whole = whole.but(bias=masking.mask)
    exact_fill = not given.is_filled or recipe.fill == -math.inf
    if given.is_filled and recipe.dead_rows != "kernel":
        # A filled score is gone even if its key is NaN, so a key that no row keeps is zeroed.
        others = without(given.keep.axes, whole.k.axes)
        masking = replace(masking, live_keys=_any(given.keep, others))
        exact_fill |= not others
    require(exact_fill or recipe.fill <= MASKING, "a filled score may still get weight")
    if healthy or masking.mask is None:
        return masking

    training, device = is_training(whole), whole.q.term.device
    kernel_resolution = torch.finfo(torch.promote_types(whole.q.dtype, torch.float32)).eps
    rounds_alike = device.type == "cpu" and recipe.resolution <= kernel_resolution
    ambiguous = not exact_fill and (training or not rounds_alike or recipe.fill > -1e8)
    if recipe.added and (ambiguous or (training and not rounds_alike)):
        require(_can_recompute(whole), "the kernel cannot reproduce eager in a wholly masked row")
        return replace(masking, recomputed=_dead(whole.bias, whole))

    peak = reduce("amax", whole.bias, among(whole.bias.axes, keys))
    all_minus_inf = compare("eq", peak, -math.inf)
    if recipe.dead_rows == "nan" and bounds(whole.bias).low == -math.inf:
        nan = constant(math.nan, whole.q.dtype, device)
        masking = replace(masking, poison=where(all_minus_inf, nan, 0))
    if not (recipe.added or recipe.fill > -math.inf):
        return masking
    if not exact_fill and (training or not rounds_alike or recipe.fill > ABSORBING):
        masking = replace(masking, live_queries=_any(whole.keep, keys))
    if rounds_alike and not training:
        return masking
    if rounds_alike and recipe.added:
        return replace(masking, gradient_share=_share(whole, peak, kernel_resolution))
    # With its greatest mask taken out, a dead row is an ordinary one to any kernel.
    shift = where(all_minus_inf, constant(0, peak.dtype, device), peak)
    masking = replace(masking, mask=pointwise(aten.sub.Tensor, given.bias, shift))
    if recipe.added:
        masking = replace(masking, live_queries=negation(_absorbs(peak, recipe.resolution)))
    return masking


def stored(bias: Indexed, parts: Parts) -> Indexed:
    """A bias that is no matrix of queries and keys is copied once, for all that read it."""
    bias = bias.resolved()
    matrix = [among(axes, bias.axes) for axes in (without(parts.q.axes, parts.k.axes), parts.keys)]
    if not matrix[1] or is_strided(bias.axes, matrix, [1]):
        return bias
    order = without(among(union(parts.q.axes, bias.axes), bias.axes), union(*matrix))
    return bias.stored([*order, *union(*matrix)])


def _share(parts: Parts, peak: Indexed, resolution: float) -> Indexed:
    ties = total(cast(compare("eq", parts.bias, peak), torch.float32), parts.keys)
    share = where(_absorbs(peak, resolution), pointwise(aten.reciprocal.default, ties), 1)
    return cast(share, parts.q.dtype)


def _absorbs(mask: Indexed, resolution: float) -> Indexed:
    """Where adding `mask` leaves nothing of a score."""
    return compare("gt", pointwise(aten.abs.default, mask), ABSORBED / resolution)


def _dead(bias: Indexed, parts: Parts) -> Indexed:
    kept = where(parts.keep, bias, -math.inf) if parts.is_filled else bias
    dead = compare("lt", reduce("amax", kept, among(kept.axes, parts.keys)), -MODERATE)
    return disjunction(dead, _any(_lifts(bias, parts), parts.keys)) if parts.may_be_lifted else dead


def _dead_up_to_diagonal(past: Parts, row: Axis, key: Axis) -> Indexed:
    def nowhere(flags: Indexed) -> Indexed:
        if flags.varies_along([row]) or row.size != key.size:
            seen = compare("ge", *(positions([axis], past.q.term.device) for axis in (row, key)))
            return negation(_any(conjunction(flags, seen), [key]))
        count = rowwise("cumsum", cast(flags, torch.int64), [key])
        return compare("eq", Indexed(count.term, [row if a is key else a for a in count.axes]), 0)

    dead = nowhere(conjunction(past.keep, compare("ge", past.bias, -MODERATE)))
    if not past.may_be_lifted:
        return dead
    return disjunction(dead, negation(nowhere(_lifts(past.bias, past))))


def _lifts(mask: Indexed, parts: Parts) -> Indexed:
    return compare("gt", mask, ABSORBED / parts.recipe.resolution)


def _any(flags: Indexed, over: Axes) -> Indexed:
    over = among(flags.axes, over)
    return reduce("any", flags, over) if over else flags


def is_training(parts: Parts) -> bool:
    return setting.current().has_backward or any(x.term.requires_grad for x in parts.operands)


def _can_recompute(parts: Parts) -> bool:
    known, recipe = setting.current(), parts.recipe
    plain = recipe.dead_rows == "nan" and not (recipe.dropout or parts.bias.term.requires_grad)
    return plain and not (known.portable or known.has_backward)


def _keeps_a_score(parts: Parts, rows: Axes) -> bool:
    """True if every row provably keeps a moderate score: its first, or one on a diagonal."""
    keys, rows = parts.keys, leaves(rows)
    regions = [Region(fixed=dict.fromkeys(keys, Linear()))]
    if len(rows) == len(keys) == 1 and at_most(rows[0].size, keys[0].size):
        offsets = {0: None, normal(keys[0].size - rows[0].size): None}
        regions += [Region(fixed={keys[0]: Linear.of(rows[0]) + offset}) for offset in offsets]
    return any(
        r.range(parts.keep).low == 1 and r.range(parts.bias).low > -MODERATE for r in regions
    )


def _within(parts: Parts, region: Region) -> Parts:
    return parts.but(bias=_simplified(parts.bias, region), keep=_simplified(parts.keep, region))


def _simplified(x: Indexed, region: Region, depth: int = 8) -> Indexed:
    """A value that equals `x` in the region, without the masks that do nothing there."""
    x = x.resolved()
    if (value := region.range(x).value) is not None:
        return constant(value, x.dtype, x.term.device)
    term = x.term.definition
    if not depth or not isinstance(term.op, Pointwise) or not x.can_open(term):
        return x
    f = x.open(term)
    if not all(y.dtype for y in f.operands):
        return x
    operands = [_simplified(y, region, depth - 1) if y.axes else y for y in f.operands]
    known, name = [number(y) for y in operands], term.op.name
    survivor = None
    if name == "where" and known[0] is not None:
        survivor = operands[1 if known[0] else 2]
    elif name in ("add", "or", "and", "mul") and len(operands) == 2:
        neutral = name in ("and", "mul")
        survivor = (
            operands[1] if known[0] == neutral else operands[0] if known[1] == neutral else None
        )
    if survivor is not None and survivor.dtype == x.dtype and survivor.term.device == x.term.device:
        return survivor
    return (
        x if all(a.equals(b) for a, b in zip(operands, f.operands, strict=True)) else f.on(operands)
    )


def with_share(out: Indexed, share: Indexed) -> Indexed:
    """`out`, passing on only `share` of its gradient."""
    fixed = detach(out)
    damped = add(fixed, mul(pointwise(aten.sub.Tensor, out, fixed), share))
    return where(compare("eq", share, 1), out, damped)
