"""Builds the one term that does the work of many alike."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from eqsat_fx.rewrites.analyses.demand import gradient_status
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.slices import concat, joined
from eqsat_fx.rewrites.terms.axes import Axis, fresh, leaves, unified, unify, union
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled, Opened, opened
from eqsat_fx.rewrites.terms.sizes import Size, normal, quotient
from eqsat_fx.rewrites.terms.term import Term


def likeness(term: Term) -> Hashable:
    """Equal for terms that can be `stacked`."""
    operands = tuple(x.facts[:3] for x in term.operands)
    return term.op, operands, gradient_status(term)


def stacked(members: Sequence[Term]) -> tuple[Indexed, Axis, Opened]:
    """One operator over a new axis, that axis, and the axes of one member."""
    require(independent(members), "one of them depends on another")
    f, axis = opened(members[0]), Axis(len(members))
    operands = [
        x if len(set(column)) == 1 else Indexed(concat(column, 1), [axis, *x.axes])
        for x, column in zip(
            f.operands, zip(*(m.operands for m in members), strict=True), strict=True
        )
    ]
    require(all(x.dtype for x in operands if x.varies_along([axis])), "a symbolic number differs")
    return f.on(operands, [axis, *f.result]), axis, f


def _along(term: Term, rows: Size) -> tuple[Opened, Axis | None, list[Axis]]:
    """The opened term, the axis of its result that follows `rows`, and all its other axes."""
    f, (outer, inner) = opened(term), fresh((rows, quotient(term.numel, rows)))
    axis = leaves([inner])[0] if unified([outer, inner], f.result) and inner.size != 1 else None
    others = [a for a in union(f.result, *(x.axes for x in f.operands)) if a is not axis]
    return f, None if axis in leaves(f.coupled) else axis, others


def likeness_but_for_width(term: Term, rows: Size) -> Hashable:
    """Equal for terms that can be `widened`; None for one that cannot."""
    f, axis, others = _along(term, rows)
    if axis is None or not isinstance(term.op, Labelled):
        return None
    numbers = {a: i for i, a in enumerate([axis, *others])}
    lists = [tuple(numbers[a] for a in leaves(axes)) for axes in (f.result, f.coupled)]
    operands = [
        (tuple(numbers[a] for a in x.axes), x.dtype if axis in x.axes else x.term)
        for x in f.operands
    ]
    traits = replace(term.op, signature=UNSIGNED), gradient_status(term)
    return *traits, *lists, *operands, *(a.size for a in others)


def widened(members: Sequence[Term], rows: Size) -> Term:
    """The concat of `members`, as one operator on operands that are joined along the same axis."""
    require(independent(members), "one of them depends on another")
    views = [_along(member, rows) for member in members]
    first, own, shared = views[0]
    for _, _, others in views[1:]:
        unify(shared, others)
    parts = [[axis] for _, axis, _ in views if axis]
    whole = Axis(normal(sum(axis.size for (axis,) in parts)))

    def swapped(axes: Sequence[Axis]) -> list[Axis]:
        return [whole if axis is own else axis for axis in leaves(axes)]

    operands = [
        joined([f.operands[i] for f, _, _ in views], parts, [whole], swapped(x.axes))
        if own in x.axes
        else x
        for i, x in enumerate(first.operands)
    ]
    return first.on(operands, swapped(first.result)).arranged(swapped(first.result))


def independent(members: Sequence[Term]) -> bool:
    """True if none is computed from another. Extraction would drop such a batch as a cycle."""
    classes = {member.eclass for member in members}
    oldest = min(x.number for x in classes)
    least_depth = min(x.facts.depth for x in classes)
    pending = [x for member in members for x in member.operands]
    seen = set(pending)
    while pending:
        x = pending.pop()
        if x in classes:
            return False
        if x.facts.depth >= least_depth and (x.number > oldest or x.definition.number > oldest):
            new = [y for y in x.definition.operands if y not in seen]
            seen.update(new)
            pending += new
    return True
