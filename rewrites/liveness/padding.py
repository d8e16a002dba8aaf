"""Which rows of other values are the positions that an attention hides as padding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from eqsat_fx.rewrites.attention.partial import Attention, Parts
from eqsat_fx.rewrites.conditions import Refusal
from eqsat_fx.rewrites.liveness import keys
from eqsat_fx.rewrites.liveness.masks import Demand, Masks, demand_on, masks_on, rows_of
from eqsat_fx.rewrites.operators.dropout import Dropout
from eqsat_fx.rewrites.operators.packing import Returned
from eqsat_fx.rewrites.terms.axes import among
from eqsat_fx.rewrites.terms.indexed import Indexed, Structured, opened
from eqsat_fx.rewrites.terms.term import Term

_MOST_MASKS = 4


def unpadded(program: Sequence[Term], masks: Masks) -> dict[Term, Demand]:
    """For each e-class that has such positions, the others.

    They are followed from the keys, up and down, through the terms that keep their rows apart.
    """
    neighbours: dict[Term, list[Term]] = defaultdict(list)
    for term in (term for term in program if term.dtype and term.dtype.is_floating_point):
        for eclass in (term.eclass, *term.operands):
            neighbours[eclass].append(term)
    starts: dict[object, dict[Term, Demand]] = defaultdict(dict)
    for term in (term for term in program if isinstance(term.op, Attention)):
        try:
            parts = keys.plain(Parts.of(opened(term)))
            shown = keys.shown_keys(parts, masks, by_padding=True)
            if shown and parts.k.spans(shown.axes):
                starts[shown.mask][parts.k.term.eclass] = demand_on(parts.k.axes, [shown])
        except Refusal:
            continue
    found: dict[Term, Demand] = defaultdict(frozenset)
    for reached in list(starts.values())[:_MOST_MASKS]:
        pending = list(reached)
        for eclass in pending:
            for term in neighbours[eclass]:
                for other, demand in _across(term, eclass, reached):
                    if other not in reached:
                        reached[other] = demand
                        pending.append(other)
        for eclass, demand in reached.items():
            found[eclass] |= demand
    return dict(found)


def _across(term: Term, start: Term, reached: dict[Term, Demand]) -> Iterator[tuple[Term, Demand]]:
    if all(x in reached for x in (term.eclass, *term.operands[:1])) and len(term.operands) < 2:
        return
    if isinstance(term.op, Dropout | Returned):
        yield from ((x, reached[start]) for x in (term.eclass, *term.operands))
    elif isinstance(term.op, Structured):
        f = opened(term)
        operands = f.operands[:1] if isinstance(term.op, Attention) else f.operands
        values = [Indexed(term.eclass, f.result), *operands]
        for x in [x for x in values if x.term is start][:1]:
            try:
                kept = masks_on(x.axes, reached[start])
            except Refusal:
                return
            rows = rows_of(x.axes, kept)
            for y in values if not among(rows, f.coupled) else ():
                if y.spans(rows) and y.dtype.is_floating_point:
                    yield y.term, demand_on(y.axes, kept)
