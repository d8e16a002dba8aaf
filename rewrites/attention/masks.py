"""What a fused kernel must be given, and what must follow it, to mask as eager does.

The kernel only adds a mask. That equals a fill while the row keeps one moderate score. A row that
keeps none is *dead*: there eager gives NaN for -inf and an even spread for a huge finite mask, and
the kernel's saved logsumexp has lost the digits that its backward needs. A huge positive mask
*lifts* its row, to the same effect.

The CPU's kernel rounds a float32 sum as eager does, so its dead rows need only small repairs. For
any other, each row's greatest mask is taken out. That leaves no dead row, and gives the masks that
matter the most digits in a narrow dtype.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.linear import Linear, Order
from eqsat_fx.rewrites.analyses.ranges import ABSORBING, Region, bounds
from eqsat_fx.rewrites.attention import cuda
from eqsat_fx.rewrites.attention.partial import ABSORBED, MASKING, MODERATE, Parts
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.constants import constant, number, positions
from eqsat_fx.rewrites.operators.pointwise import (
    Pointwise,
    add,
    cast,
    compare,
    conjunction,
    detach,
    disjunction,
    if_else,
    mul,
    negation,
    pointwise,
)
from eqsat_fx.rewrites.operators.reductions import reduce, rowwise, total
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms.axes import Axes, Axis, among, leaves, union, without
from eqsat_fx.rewrites.terms.indexed import Copy, Indexed, opened
from eqsat_fx.rewrites.terms.layout import is_strided
from eqsat_fx.rewrites.terms.sizes import at_most, normal

aten = torch.ops.aten
_BLURRED = 1 / 64
"""A logsumexp whose rounding step is above this gives the backward weights that do not sum to 1."""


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
    live_rows: Indexed | None = None
    """The result is zeroed where this is false."""
    absorbed: Indexed | None = None
    """Rows whose scores are lost in the mask. They count as 0, yet pass on their gradient."""
    twin: Axis | None = None
    """Of size 2. It doubles the depth, to carry the gradient of those scores to the keys."""

    def depth(self, axes: Axes) -> Axes:
        return [self.twin, *axes] if self.twin else axes

    def queries_and_keys(self, parts: Parts) -> tuple[Indexed, Indexed]:
        """In an absorbed row, q.k becomes zero(q).k + q.zero(k), where zero(x) has x's gradient."""
        q, k = zeroed(parts.q, self.live_queries), zeroed(parts.k, self.live_keys)
        if not self.absorbed:
            return q, k
        faded = if_else(self.absorbed, _zero_with_gradient(q), q)
        if not self.twin:
            return faded, k
        first = compare("eq", positions([self.twin], q.term.device), 0)
        return (
            if_else(first, faded, if_else(self.absorbed, detached(q), 0)),
            if_else(first, k, _zero_with_gradient(k)),
        )


def zeroed(x: Indexed, live: Indexed | None) -> Indexed:
    return x if live is None else if_else(live, x, 0)


def detached(x: Indexed) -> Indexed:
    return detach(x) if x.term.requires_grad else x


def _zero_with_gradient(x: Indexed) -> Indexed:
    if not x.term.requires_grad:
        return constant(0, x.dtype, x.term.device)
    return pointwise(aten.sub.Tensor, x, detach(x))


def mask_dtype(parts: Parts, mask: Indexed) -> torch.dtype:
    """The fused kernel takes a mask in the dtype of q. The CPU's also takes float32 beside half."""
    if _on_cpu(parts) and mask.dtype != parts.q.dtype:
        return torch.promote_types(parts.q.dtype, torch.float32)
    return parts.q.dtype


def _on_cpu(parts: Parts) -> bool:
    return not cuda.serves(parts.q.term.device)


def maskings(parts: Parts, rows: Axes) -> Iterator[Masking]:
    """The correct ways to mask, for a kernel whose rows are the axes `rows`."""
    parts = within(parts, Region())
    as_written = parts.recipe.dead_rows == "kernel"
    healthy = as_written or (_keeps_a_score(parts, rows) and not parts.may_be_lifted)
    keys, on_cpu = parts.keys, _on_cpu(parts)
    if len(leaves(rows)) == len(keys) == 1 and parts.recipe.scale > 0:
        (i,), (j,) = leaves(rows), keys
        past = up_to_diagonal(parts, rows)
        # CUDA's kernels take a mask or `is_causal`, and the CPU's takes both.
        if past and (on_cpu or not past.is_biased):
            yield replace(_masking(past, parts, healthy), causal=True)
            return
        if is_hidden_above_diagonal(parts, rows) and _can_recompute(parts):
            past, _ = halves = at_the_diagonal(parts, rows)
            flags = _dead_up_to_diagonal(past, i, j)
            yield replace(_masking(past, parts, True), causal=True, recomputed=flags, halves=halves)
    yield _masking(parts, parts, healthy)


def _greatest_future(parts: Parts, rows: Axes) -> float:
    if not len(leaves(rows)) == len(parts.keys) == 1:
        return math.inf
    return Region(Order(parts.keys[0], leaves(rows)[0], 1)).range(parts.bias).high


def is_hidden_above_diagonal(parts: Parts, rows: Axes) -> bool:
    return _greatest_future(parts, rows) <= MASKING


def up_to_diagonal(parts: Parts, rows: Axes) -> Parts | None:
    """With the masks that remain there, if no key past the diagonal gets any weight."""
    future = _greatest_future(parts, rows)
    if future == -math.inf or (future <= MASKING and _keeps_a_score(parts, rows)):
        return within(parts, Region(Order(leaves(rows)[0], parts.keys[0], 0)))
    return None


def at_the_diagonal(parts: Parts, rows: Axes) -> tuple[Parts, Parts]:
    """With the masks that remain up to the diagonal, and with those past it."""
    (i,), (j,) = leaves(rows), parts.keys
    return within(parts, Region(Order(i, j, 0))), within(parts, Region(Order(j, i, 1)))


def _masking(given: Parts, whole: Parts, healthy: bool) -> Masking:
    """`given` holds the masks for the kernel, which agree with `whole` wherever it looks."""
    recipe, keys = whole.recipe, whole.keys
    require(not (given if healthy else whole).has_gain, "the fused kernel cannot scale each score")
    mask = stored(given.bias, given) if given.is_biased else None
    masking, exact_fill = Masking(mask), not given.is_filled or recipe.fill == -math.inf
    if given is whole and mask is not None:
        given = whole = whole.but(bias=mask)
    if given.is_filled and recipe.dead_rows != "kernel":
        # A filled score is gone even if its key is NaN, so a key that no row keeps is zeroed.
        others = without(given.keep.axes, whole.k.axes)
        masking = replace(masking, live_keys=anywhere(given.keep, others))
        exact_fill |= not others
    require(exact_fill or recipe.fill <= MASKING, "a filled score may still get weight")
    if mask is None:
        return masking

    # The kernel adds a fill to the score, which a large score would outweigh.
    is_weak = not exact_fill and recipe.fill > ABSORBING
    firm = if_else(given.keep, mask, -math.inf) if is_weak else mask
    is_rounded = _loses_digits(mask, mask_dtype(whole, mask))
    if healthy:
        is_blurred = not whole.may_be_lifted and _blurs(bounds(whole.bias).high, whole)
        fits = not (is_rounded or is_blurred) or recipe.dead_rows == "kernel"
        return replace(masking, mask=firm if fits else _shifted(firm, _peak(whole)))

    training = is_training(whole)
    rounds_alike = _on_cpu(whole) and recipe.resolution <= _kernel_step(whole) and not is_rounded
    if recipe.added:
        ambiguous = not exact_fill and (training or not rounds_alike or recipe.fill > -1e8)
        differs = ambiguous or (training and not rounds_alike)
        may_differ = differs or (training and _may_keep_scores(whole))
        if may_differ and _can_recompute(whole) and not is_rounded:
            return replace(masking, mask=firm, recomputed=_dead(whole.bias, whole))
        if differs:
            lost = not training and -recipe.fill * _sum_step(whole) > ABSORBED
            require(exact_fill or lost, "the kernel cannot reproduce eager in a wholly masked row")

    if recipe.added or recipe.fill > -math.inf:
        shifts = not rounds_alike or (training and not recipe.added)
    else:
        shifts = is_rounded or not _on_cpu(whole)
    peak = _peak(whole)
    if bounds(whole.bias).low == -math.inf:
        # The gradient of a row of NaN is NaN too. Eager's fill keeps it from the keys.
        shields = training and given.is_filled and recipe.dead_rows == "nan"
        live_rows = compare("ne", peak, -math.inf) if shifts or shields else None
        masking = replace(masking, live_rows=live_rows)
        if recipe.dead_rows == "nan":
            nan = constant(math.nan, whole.q.dtype, whole.q.term.device)
            masking = replace(masking, poison=if_else(compare("eq", peak, -math.inf), nan, 0))
    if given.is_filled and _needs_live_queries(whole, exact_fill, rounds_alike):
        masking = replace(masking, live_queries=anywhere(whole.keep, keys))
    if is_weak:
        # Only a row with no moderate score gives its filled ones any weight.
        masking = replace(masking, mask=if_else(_dead(whole.bias, whole), mask, firm))
    if shifts:
        return _without_peaks(masking, whole, peak)
    return _with_shares(masking, whole, peak) if training and recipe.added else masking


def _may_keep_scores(parts: Parts) -> bool:
    """Large scores outlast a mask such as -1e9, so its ties are not those of the mask alone."""
    is_firm = -math.inf < bounds(parts.bias).low <= ABSORBING
    return setting.current().accurate and not is_firm


def _needs_live_queries(parts: Parts, exact_fill: bool, rounds_alike: bool) -> bool:
    """True if the query of a wholly filled row may reach the result, or get a gradient."""
    recipe = parts.recipe
    if setting.current().accurate:
        return recipe.fill > -math.inf or recipe.dead_rows == "zero" or is_training(parts)
    return not exact_fill and (is_training(parts) or not rounds_alike or recipe.fill > ABSORBING)


def _without_peaks(masking: Masking, parts: Parts, peak: Indexed) -> Masking:
    """With its greatest mask taken out, a dead row is an ordinary one to any kernel."""
    assert masking.mask is not None
    mask = _shifted(masking.mask, peak)
    if bounds(parts.bias).low == -math.inf:
        mask = if_else(compare("ne", peak, -math.inf), mask, 0)
    if not parts.recipe.added:
        return replace(masking, mask=mask)
    twin = Axis(2) if parts.k.term.requires_grad else None
    return replace(masking, mask=mask, absorbed=_absorbs(peak, _sum_step(parts), parts), twin=twin)


def _with_shares(masking: Masking, parts: Parts, peak: Indexed) -> Masking:
    """The logsumexp loses all of log n in an absorbed row, and a part of it in a blurred one."""
    assert masking.mask is not None
    step, mask = _kernel_step(parts), masking.mask
    absorbed = _absorbs(peak, step, parts)
    if setting.current().accurate:
        large = compare("gt", pointwise(aten.abs.default, peak), _BLURRED / step)
        if parts.is_filled and parts.recipe.fill > -math.inf:
            # Eager rounds a score that a mask is added to, but its filled ones tie exactly.
            large = disjunction(large, compare("lt", _kept_peak(parts.bias, parts), peak))
        mask = _shifted(mask, if_else(conjunction(large, negation(absorbed)), peak, 0))
    ties = total(cast(compare("eq", parts.bias, peak), torch.float32), parts.keys)
    share = if_else(absorbed, pointwise(aten.reciprocal.default, ties), 1)
    return replace(masking, mask=mask, gradient_share=share)


def _peak(parts: Parts) -> Indexed:
    return reduce("amax", detached(parts.bias), among(parts.bias.axes, parts.keys))


def _shifted(mask: Indexed, shift: Indexed) -> Indexed:
    return pointwise(aten.sub.Tensor, mask, shift)


def _kernel_step(parts: Parts) -> float:
    """The epsilon of the kernel's scores."""
    return torch.finfo(torch.promote_types(parts.q.dtype, torch.float32)).eps


def _sum_step(parts: Parts) -> float:
    """The epsilon at which eager adds the bias. A wide one may follow a mask in half precision."""
    return min(parts.recipe.resolution, _step(parts.bias))


def is_added_in(parts: Parts, dtype: torch.dtype) -> bool:
    """True if eager adds the bias in `dtype`, however it widens the sum afterwards."""
    return parts.recipe.sum_dtype == dtype and not _loses_digits(parts.bias, dtype)


def _loses_digits(x: Indexed, dtype: torch.dtype) -> bool:
    step, eps = _step(x), torch.finfo(dtype).eps
    return step < eps or (dtype == torch.float16 and step == torch.finfo(torch.bfloat16).eps)


def _step(x: Indexed) -> float:
    """The epsilon of the narrowest dtype that `x` was widened from; 1 for just 0 and -inf."""
    x, own = x.resolved(), torch.finfo(x.dtype).eps
    term, value = x.term.definition, number(x)
    if value is not None:
        return 1.0 if value in (0, -math.inf) else own
    if isinstance(term.op, Copy):
        return _step(Indexed(term.operands[0], x.axes))
    if term.op.name in ("cast", "detach", "where") and x.can_open(term):
        floats = [y for y in x.open(term).operands if y.dtype and y.dtype.is_floating_point]
        return max(own, min(map(_step, floats), default=own))
    return own


def stored(bias: Indexed, parts: Parts) -> Indexed:
    """A bias that is no matrix of queries and keys is copied once, for all that read it."""
    bias = bias.resolved()
    matrix = [among(axes, bias.axes) for axes in (without(parts.q.axes, parts.k.axes), parts.keys)]
    if not matrix[1] or is_strided(bias.axes, matrix, [1]):
        return bias
    order = without(among(union(parts.q.axes, bias.axes), bias.axes), union(*matrix))
    return bias.stored([*order, *union(*matrix)])


def _absorbs(mask: Indexed, resolution: float, parts: Parts) -> Indexed:
    """Where adding `mask` leaves nothing of a score. Elsewhere the scores keep all their digits."""
    size = pointwise(aten.abs.default, mask)
    absorbs = compare("gt", size, ABSORBED / resolution)
    if not _may_keep_scores(parts):
        return absorbs
    reach = mul(_greatest_score(parts, mask.axes), 4 / resolution)
    return conjunction(absorbs, negation(compare("gt", reach, cast(size, reach.dtype))))


def _greatest_score(parts: Parts, kept: Axes) -> Indexed:
    """A bound on the size of the scores, by the longest query and key, for each of `kept`."""

    def longest(x: Indexed) -> Indexed:
        x = cast(detached(x), torch.promote_types(x.dtype, torch.float32))
        squares = total(mul(x, x), parts.depth)
        over = without(squares.axes, without(kept, parts.keys))
        return pointwise(aten.sqrt.default, reduce("amax", squares, over) if over else squares)

    return mul(mul(longest(parts.q), longest(parts.k)), abs(parts.recipe.scale))


def _kept_peak(bias: Indexed, parts: Parts) -> Indexed:
    kept = if_else(parts.keep, bias, -math.inf) if parts.is_filled else bias
    return reduce("amax", kept, among(kept.axes, parts.keys))


def _dead(bias: Indexed, parts: Parts) -> Indexed:
    dead = compare("lt", _kept_peak(bias, parts), -MODERATE)
    return (
        disjunction(dead, anywhere(_lifts(bias, parts), parts.keys))
        if parts.may_be_lifted
        else dead
    )


def _dead_up_to_diagonal(past: Parts, row: Axis, key: Axis) -> Indexed:
    def nowhere(flags: Indexed) -> Indexed:
        if flags.varies_along([row]) or row.size != key.size:
            seen = compare("ge", *(positions([axis], past.q.term.device) for axis in (row, key)))
            return negation(anywhere(conjunction(flags, seen), [key]))
        count = rowwise("cumsum", cast(flags, torch.int64), [key])
        return compare("eq", Indexed(count.term, [row if a is key else a for a in count.axes]), 0)

    dead = nowhere(conjunction(past.keep, compare("ge", past.bias, -MODERATE)))
    if not past.may_be_lifted:
        return dead
    return disjunction(dead, negation(nowhere(_lifts(past.bias, past))))


def _lifts(mask: Indexed, parts: Parts) -> Indexed:
    return compare("gt", mask, min(ABSORBED / _sum_step(parts), _BLURRED / _kernel_step(parts)))


def _blurs(mask: float, parts: Parts) -> bool:
    return mask * _kernel_step(parts) > _BLURRED


def anywhere(flags: Indexed, over: Axes) -> Indexed:
    over = among(flags.axes, over)
    return reduce("any", flags, over) if over else flags


def is_training(parts: Parts) -> bool:
    return setting.current().has_backward or any(x.term.requires_grad for x in parts.operands)


def _can_recompute(parts: Parts) -> bool:
    known, recipe = setting.current(), parts.recipe
    is_unusual = recipe.dropout or parts.bias.term.requires_grad or parts.has_gain
    plain = recipe.dead_rows == "nan" and not is_unusual
    # Finding the rows would make the host wait for a GPU, which a CUDA graph cannot record.
    return plain and _on_cpu(parts) and not (known.portable or known.has_backward)


def _keeps_a_score(parts: Parts, rows: Axes) -> bool:
    """True if every row provably keeps a moderate score: its first, or one on a diagonal."""
    keys, rows = parts.keys, leaves(rows)
    regions = [Region(fixed=dict.fromkeys(keys, Linear()))]
    if len(rows) == len(keys) == 1 and at_most(rows[0].size, keys[0].size):
        offsets = {0: None, normal(keys[0].size - rows[0].size): None}
        regions += [Region(fixed={keys[0]: Linear.of(rows[0]) + offset}) for offset in offsets]
    return any(
        r.range(parts.keep).value == 1 and r.range(parts.bias).low > -MODERATE for r in regions
    )


def within(parts: Parts, region: Region) -> Parts:
    keep = _simplified(parts.keep, region)
    keep = constant(True, torch.bool, keep.term.device) if number(keep) == 1 else keep
    return parts.but(bias=_simplified(parts.bias, region), keep=keep)


def _simplified(x: Indexed, region: Region, depth: int = 8) -> Indexed:
    """A value that equals `x` in the region, without the masks that do nothing there."""
    x = x.resolved()
    if (value := region.range(x).value) is not None:
        return constant(value, x.dtype, x.term.device)
    term = x.term.definition
    if not depth or not isinstance(term.op, Pointwise | Slice) or not x.can_open(term):
        return x
    if isinstance(term.op, Slice):
        # Opening `x` may split its axes, so the slice is first tried on axes of its own.
        for is_trial in (True, False):
            f = opened(term) if is_trial else x.open(term)
            whole = _simplified(f.operands[0], Region(), depth - 1)
            if whole.varies_along(f.coupled):
                return x
        return whole
    f = x.open(term)
    if not all(y.dtype for y in f.operands):
        return x
    operands = [_simplified(y, region, depth - 1) if number(y) is None else y for y in f.operands]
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
    return if_else(compare("eq", share, 1), out, damped)
