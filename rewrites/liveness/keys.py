"""The keys that an attention reads: those that its mask shows to some live query.

A query whose keys are all masked by a finite number spreads over them all, so its whole sequence
is live.
"""

import math
from collections.abc import Sequence
from functools import reduce as fold

from eqsat_fx.rewrites.analyses.ranges import Region, bounds
from eqsat_fx.rewrites.attention.kernel_calls import free_axes
from eqsat_fx.rewrites.attention.masks import anywhere, detached, within
from eqsat_fx.rewrites.attention.partial import MASKING, MODERATE, Parts
from eqsat_fx.rewrites.liveness import gates
from eqsat_fx.rewrites.liveness.masks import Masks, On, Role
from eqsat_fx.rewrites.operators.pointwise import compare, conjunction, negation
from eqsat_fx.rewrites.operators.reductions import reduce
from eqsat_fx.rewrites.terms.axes import Axis, among, without
from eqsat_fx.rewrites.terms.indexed import Indexed


def plain(parts: Parts) -> Parts:
    """Without the masks that mask nothing."""
    return within(parts, Region())


def hidden(bias: Indexed) -> Indexed:
    return compare("le", detached(bias), MASKING)


def peak(parts: Parts) -> Indexed:
    return reduce("amax", detached(parts.bias), among(parts.bias.axes, parts.keys))


def batch_of(parts: Parts) -> list[Axis]:
    """The first axis that queries and keys share, if the mask has it too."""
    shared, _, _ = free_axes(parts)
    return among(among(parts.k.axes, shared)[:1], parts.bias.axes)


def shown_keys(parts: Parts, masks: Masks, *, by_padding: bool = False) -> On | None:
    """Those that any query sees. None unless the mask looks like padding or an unfilled cache.

    With `by_padding`, also None unless the others are hidden by a mask of the keys alone.
    """
    bias, batch = parts.bias, batch_of(parts)
    shared, queries, _ = free_axes(parts)
    if not (bias.spans(parts.keys) and gates.depends_on_data(bias.term)):
        return None
    has_heads = bias.varies_along(without(shared, batch))
    if not (gates.holds_masking_number(bias.term) or (gates.is_given(bias.term) and not has_heads)):
        return None
    rows = [axis.size for axis in among(bias.axes, queries)]
    if not batch and rows == [axis.size for axis in parts.keys]:
        return None  # one square for the whole batch is a pattern, such as a causal one
    seen = _seen(bias)
    padding = [x for x in _conjuncts(seen) if not x.varies_along(queries)]
    seen = fold(conjunction, padding) if any(x.spans(parts.keys) for x in padding) else seen
    if by_padding and seen.varies_along(queries):
        return None
    seen = anywhere(seen, without(seen.axes, [*batch, *parts.keys]))
    return masks.on(seen, Role.DATA) if seen.spans(parts.keys) else None


def live_keys(parts: Parts, asked: Sequence[On] | None, masks: Masks) -> list[On] | None:
    """For the queries `asked`, or else for all."""
    if (shown := shown_keys(parts, masks)) is None:
        return None
    if is_firm(parts.bias):
        return [shown]
    batch, (_, queries, _) = batch_of(parts), free_axes(parts)
    most = peak(parts)
    spread = conjunction(compare("gt", most, -math.inf), compare("lt", most, -MODERATE))

    def whole(flags: Indexed) -> On:
        return masks.on(anywhere(flags, without(flags.axes, batch)), Role.RARE)

    # A selection reads each sequence, so it matters only if a sequence's queries differ.
    is_selected = any(x.mask.role is Role.SELECTION for x in asked or ())
    if asked is None or (is_selected and not spread.varies_along(queries)):
        return [shown, whole(spread)]
    kept = [x for x in asked if x.mask.role is Role.RARE and not without(x.axes, batch)]
    others = [x.flags for x in asked if x not in kept]
    # In the layer below these keys are queries. Counting them now gives all layers the same rows.
    rows = [a for a in queries if [a.size] == [key.size for key in parts.keys]]
    for row in rows[:1]:
        others.append(
            Indexed(shown.mask.flags, [row if a in parts.keys else a for a in shown.flags.axes])
        )
    return [shown, *kept, *(whole(conjunction(spread, flags)) for flags in others)]


def _choice(bias: Indexed) -> list[Indexed]:
    """The condition and the branches, if it is a `where`."""
    bias = bias.resolved()
    term = bias.term.definition
    return bias.open(term).operands if term.op.name == "where" and bias.can_open(term) else []


def _seen(bias: Indexed) -> Indexed:
    if operands := _choice(bias):
        first, second = map(bounds, operands[1:])
        for shown, other in ((first, second), (second, first)):
            if other.high <= MASKING < shown.low:
                return gates.nonzero(operands[0], shown is first)
    return negation(hidden(bias))


def _conjuncts(flags: Indexed) -> list[Indexed]:
    term = flags.term.definition
    if term.op.name != "and" or not flags.can_open(term):
        return [flags]
    return [y for x in flags.open(term).operands for y in _conjuncts(gates.nonzero(x))]


def is_firm(bias: Indexed) -> bool:
    """True if it masks by -inf alone."""
    low, high, _ = bounds(bias)
    branches = _choice(bias)[1:]
    return low >= -MODERATE or high == -math.inf or bool(branches and all(map(is_firm, branches)))
