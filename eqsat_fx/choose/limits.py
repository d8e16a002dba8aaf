"""Turns down what pays in the example, yet needs far more memory, or far more time elsewhere."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

from eqsat_fx.choose.forecast import Difference, Forecast
from eqsat_fx.choose.lifetimes import Buffer
from eqsat_fx.choose.prices import Choice, Priced
from eqsat_fx.choose.probes import Probe
from eqsat_fx.extract.cost.analytic import paging
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.operators.packing import Live
from eqsat_fx.rewrites.operators.slices import Concat
from eqsat_fx.rewrites.terms.sizes import counts_in
from eqsat_fx.rewrites.terms.term import Term

TOLERANCE = 1.15
"""A result may take this many times the seconds and the bytes of the program as written,"""
SPARE_SECONDS, SPARE_BYTES = 25e-6, 32e6
"""and these on top."""
FULL_TOLERANCE = 1.05
"""The same for a packed result at the example's sizes, when no row turns out to be dead."""
PRECISE_ROUNDS, ROUNDS = 3, 6
"""Extraction is repeated without the worst terms, and later without all that came with them."""


def never_much_worse(
    choice: Choice, priced: Priced, forecast: Forecast, cheapest: Callable[[Priced], Choice]
) -> Choice:
    """`choice` itself if it keeps to the limits at every probe, or else the best that does."""
    for attempt in range(ROUNDS):
        differences = forecast.differences(choice.chosen, choice.written)
        worst = {*_too_slow(differences, forecast), *_too_large(choice, differences, forecast)}
        worst |= _too_slow_when_full(choice, priced, forecast)
        if not worst:
            return choice
        if attempt >= PRECISE_ROUNDS:
            worst.update(*(x.new for x in differences if not worst.isdisjoint(x.new)))
        # A value that the program does not have is as costly by any other term.
        made_up = {x.eclass for x in worst if forecast.egraph.steps[x.eclass.number]}
        fewer = priced.without(worst.union(x for x in priced.terms if x.eclass in made_up))
        if len(fewer.terms) == len(priced.terms):
            break
        priced = fewer
        choice = replace(cheapest(priced), costs=choice.costs, optimal=False)
    return replace(choice, chosen=choice.written, optimal=False)


def _too_slow_when_full(choice: Choice, priced: Priced, forecast: Forecast) -> set[Term]:
    if not any(isinstance(term.op, Live) for term in choice.chosen.values()):
        return set()
    full = forecast.probes.corners[0]
    limit = FULL_TOLERANCE * forecast.written_seconds(full)
    packed = forecast.seconds(choice.chosen.values(), full)
    if packed + _lost_reuse(choice, full, forecast) <= limit:
        return set()
    return {term for term in priced.terms if isinstance(term.op, Live)}


def _lost_reuse(choice: Choice, full: Probe, forecast: Forecast) -> float:
    """Inductor reuses a freed buffer of the same size, but never for another count of rows.

    So the chunks of a loop share one buffer as written, and each takes new pages once packed.
    """
    known, lost = setting.current(), 0.0
    if not known.for_inductor or len(known.counts) < 2:
        return lost
    alike: dict[float, list[Buffer]] = defaultdict(list)
    for buffer in sorted(forecast.buffers(choice.chosen), key=lambda x: x.first):
        if buffer.term.dtype and counts_in([buffer.term.numel]):
            size = forecast.nbytes(buffer, full)
            if seconds := paging(size, size, known.target.on(buffer.term.device)):
                freed = {x.term.numel for x in alike[size] if x.last < buffer.first}
                lost += seconds * bool(freed and buffer.term.numel not in freed)
                alike[size].append(buffer)
    return lost


def _too_slow(differences: list[Difference], forecast: Forecast) -> Iterator[Term]:
    if not differences:
        return
    example, *others = forecast.probes.corners
    for probe in others:
        times = {x: compared(x, probe, forecast) for x in differences}
        # What one change gains is not set against what another loses.
        lost = sum(max(new - old, 0) for new, old in times.values()) - SPARE_SECONDS
        if lost <= 0 or lost <= (TOLERANCE - 1) * forecast.written_seconds(probe):
            continue
        for difference, (new, old) in times.items():
            if new > TOLERANCE * old:
                scale = old / max(forecast.seconds(difference.old, example), 1e-12)
                growth = {
                    x: forecast.seconds([x], probe) - scale * forecast.seconds([x], example)
                    for x in difference.new
                    if forecast.egraph.steps[x.number] and x not in difference.excused
                }
                yield from _greatest(growth) or difference.new


def compared(difference: Difference, probe: Probe, forecast: Forecast) -> tuple[float, float]:
    """The seconds of the new terms and of the old."""
    new = (term for term in difference.new if term not in difference.excused)
    return forecast.seconds(new, probe), forecast.seconds(difference.old, probe)


def _too_large(choice: Choice, differences: list[Difference], forecast: Forecast) -> Iterator[Term]:
    new = {term for difference in differences for term in difference.new}
    if not new:
        return
    buffers, fused = None, {term for difference in differences for term in difference.fused}
    # A batch waits for all its members, however small, and meanwhile any other value may be held.
    affected = choice.chosen.values() if any(isinstance(x.op, Concat) for x in new) else new
    copies = forecast.encoded.zones.copies
    touched = {x for term in affected for x in (term.eclass, *term.operands) if x.dtype}
    for probe in forecast.probes.corners:
        if sum(copies(x) * probe(x.numel) * x.dtype.itemsize for x in touched) <= SPARE_BYTES:
            continue
        buffers = buffers or forecast.buffers(choice.chosen)
        is_example = probe is forecast.probes.corners[0]
        counted = [x for x in buffers if is_example or x.term not in fused]
        if crowded := in_excess(counted, probe, forecast):
            sizes = {x.term: forecast.nbytes(x, probe) for x in crowded if x.term in new}
            # With no new buffer to blame, a new term keeps one of the program's own for longer.
            held = {x.term.eclass for x in crowded}
            readers = [term for term in new if not held.isdisjoint(term.operands)]
            yield from _greatest(sizes) or readers or new


def in_excess(buffers: list[Buffer], probe: Probe, forecast: Forecast) -> list[Buffer]:
    """Those that are in use while the limit is passed, the smallest first."""
    usage = forecast.usage(buffers, probe)
    if max(usage) <= SPARE_BYTES:
        return []
    limit = TOLERANCE * forecast.written_peak(probe) + SPARE_BYTES
    passed = list(accumulate((used > limit for used in usage), initial=0))
    crowded = [x for x in buffers if passed[x.last + 1] > passed[x.first]]
    return sorted(crowded, key=lambda x: forecast.nbytes(x, probe))


def _greatest(amounts: dict[Term, float]) -> list[Term]:
    most = max(amounts.values(), default=0)
    return [term for term, amount in amounts.items() if 2 * amount >= most > 0]
