"""Finds the parts that are worth emitting in two forms, and the sizes at which each form runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import sympy

from eqsat_fx.choose.forecast import Difference, Forecast, Terms
from eqsat_fx.choose.lifetimes import Buffer, is_loop, is_view
from eqsat_fx.choose.limits import SPARE_SECONDS, TOLERANCE, in_excess
from eqsat_fx.choose.prices import Choice, Switch
from eqsat_fx.choose.probes import Probe
from eqsat_fx.encode.original import Original
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.demand import gradient_status
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.dropout import draws
from eqsat_fx.rewrites.operators.wide import WideMatmul
from eqsat_fx.rewrites.terms.indexed import Copy, source
from eqsat_fx.rewrites.terms.sizes import Size, counts_in, normal, product, symbols_in
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.walk import reached

SPEEDUP, SHARE = 1.5, 0.2
"""At some sizes each fast form must be this much faster, and together they must save this share."""
READ, WRITE = 12, 40
"""The cost of moving an element, in multiplications."""


def switched(best: Choice, safe: Choice, forecast: Forecast) -> Choice:
    """`safe`, with the parts of `best` that it gave up, for the sizes at which they pay."""
    planner = _Planner(best.chosen, safe.chosen, forecast)
    root = forecast.encoded.terms[forecast.encoded.graph.output_node()].eclass
    reads = {eclass: term.operands for eclass, term in safe.chosen.items()}
    switches, gains = [], dict.fromkeys(forecast.probes.corners, 0.0)
    for difference in forecast.differences(best.chosen, safe.chosen):
        try:
            switch, gained = planner.plan(difference)
            rerouted = reads | dict.fromkeys(switch.results, switch.inputs)
            _ordered([root], rerouted)
        except Refusal:
            continue
        reads = rerouted
        switches.append(switch)
        gains = {probe: gain + gained.get(probe, 0) for probe, gain in gains.items()}
    if not any(gain > SHARE * forecast.written_seconds(probe) for probe, gain in gains.items()):
        return safe
    results = {result: switch for switch in switches for result in switch.results}
    chosen: dict[Term, Term] = {}
    outside = _ordered([root], reads)
    for eclass in outside:
        chosen |= results[eclass].fast if eclass in results and eclass not in chosen else {}
        chosen.setdefault(eclass, safe.chosen[eclass])
    chosen |= {eclass: safe.chosen[eclass] for eclass in outside if eclass not in results}
    costs = {term: forecast.seconds([term], Probe({})) for term in chosen.values()} | safe.costs
    return replace(safe, chosen=chosen, costs=costs, switches=tuple(switches))


def _ordered(results: Iterable[Term], reads: Mapping[Term, Sequence[Term]]) -> list[Term]:
    """What `results` need, operands first."""
    needed = reached(results, lambda eclass: reads.get(eclass, ()))
    try:
        return list(TopologicalSorter({x: reads.get(x, ()) for x in needed}).static_order())
    except CycleError:
        raise Refusal("an input depends on a result") from None


class _Planner:
    def __init__(self, fast: Terms, safe: Terms, forecast: Forecast) -> None:
        self.fast, self.safe, self.forecast = fast, safe, forecast
        self._crowding: dict[Probe, set[Term]] = {}

    def plan(self, difference: Difference) -> tuple[Switch, dict[Probe, float]]:
        """Also gives the seconds that it saves at each probe."""
        results, forecast = difference.results, self.forecast
        require(all(x.dtype for x in results), "a result is no tensor")
        statuses = {gradient_status(x) for x in results if x.requires_grad}
        require(len(statuses) <= 1, "a result that no gradient reaches would get one of 0")
        fast, safe = (self._branch(results, chosen) for chosen in (self.fast, self.safe))
        read = (x for way in (fast, safe) for t in way.values() for x in t.operands if x not in way)
        inputs = list(dict.fromkeys(read))
        require(inputs and all(x.dtype and x in self.safe for x in inputs), "an input is no tensor")
        require(len({x.device for x in (*inputs, *results)}) == 1, "it spans devices")
        # Outside a compile, torch traces the backward of a branch anew at every call.
        require(setting.current().for_inductor or not statuses, "it needs a gradient")
        symbols = symbols_in(x.numel for x in (*inputs, *fast, *safe))
        require(symbols, "its sizes are fixed")
        require(not any(map(draws, difference.new)), "it draws random numbers")
        require(not counts_in(symbols), "a size depends on data")
        require(
            all(s in forecast.encoded.symbols.sources for s in symbols), "a size is not at hand"
        )

        fast_stores, safe_stores = (_stores(way, inputs, results) for way in (fast, safe))
        gains, bad = {}, []
        for probe in forecast.probes.ladders(symbols):
            new = forecast.seconds([*fast.values(), *fast_stores], probe)
            old = forecast.seconds(safe.values(), probe)
            spare = (TOLERANCE - 1) * forecast.written_seconds(probe) + SPARE_SECONDS
            if new > TOLERANCE * old + SPARE_SECONDS / 2 or self._crowds(difference, probe):
                require(forecast.seconds(safe_stores, probe) <= spare, "it would undo a fusion")
                bad.append(probe)
            elif new < old:
                gains[probe] = old - new if SPEEDUP * new + SPARE_SECONDS < old else 0

        more, less = _effort(safe), _effort(fast)
        ratio = {p: Fraction(p(more), max(p(less), 1)) for p in (*gains, *bad)}
        require(bad, "the fast form is never worse")
        worst = max(ratio[probe] for probe in bad)
        gains = {probe: gain for probe, gain in gains.items() if ratio[probe] > worst}
        require(any(gains.values()), "the gain is small")
        least = min(ratio[probe] for probe in gains)
        more, less = _sides(more, less, _simple_fraction((worst + 3 * least) / 4, least))
        require(all(map(forecast.encoded.symbols.can_compute, (more, less))), "a size is unknown")
        return Switch(inputs, results, fast, safe, more, less), gains

    def _branch(self, results: list[Term], chosen: Terms) -> dict[Term, Term]:
        """It takes in the views of its inputs, which may overlap or be far larger than they."""
        way: dict[Term, Term] = {}

        def operands(eclass: Term) -> list[Term]:
            term = chosen.get(eclass)
            if term is None or isinstance(term.op, Original):
                term = self._translated.get(eclass)
            is_shared = eclass in self.fast and eclass in self.safe and eclass not in results
            if term is None:
                require(is_shared or not eclass.operands, "an operator is unknown")
                return []
            views_tensor = is_view(term) and term.operands[0].dtype
            if is_shared and term.operands and not views_tensor:
                return []
            folds = self.forecast.freezing and term.facts.frozen and term.operands
            require(not folds or views_tensor, "nothing is folded inside a branch")
            way[eclass] = term
            return term.operands

        reached(results, operands)
        order = _ordered(results, {eclass: term.operands for eclass, term in way.items()})
        return {eclass: way[eclass] for eclass in order if eclass in way}

    def _crowds(self, difference: Difference, probe: Probe) -> bool:
        """True if the fast form has a part in needing too much memory."""
        if probe not in self._crowding:
            crowded = in_excess(self._buffers, probe, self.forecast)
            self._crowding[probe] = {buffer.term for buffer in crowded}
        return not self._crowding[probe].isdisjoint(difference.new)

    @cached_property
    def _buffers(self) -> list[Buffer]:
        return self.forecast.buffers(self.fast)

    @cached_property
    def _translated(self) -> dict[Term, Term]:
        """The term that stands for a node as written, whose own arguments a branch lacks."""
        egraph, found = self.forecast.egraph, dict[Term, Term]()
        for term, step in zip(egraph.terms, egraph.steps, strict=True):
            if not step and not isinstance(term.op, Original) and term.eclass not in term.operands:
                found.setdefault(term.eclass, term)
        given = (term for node, term in self.forecast.encoded.terms.items() if not term.op.parts)
        unknown = {x.eclass for x in given if x.eclass is x and x.definition is x}
        return {c: term for c, term in found.items() if term.op.runnable and c not in unknown}


def _stores(way: Terms, inputs: list[Term], results: list[Term]) -> list[Term]:
    """The copies that the edge of a branch costs, where Inductor would have fused across it."""
    kernels = [term for term in way.values() if not is_loop(term)]
    stored = {source(x).eclass for term in kernels for x in term.operands}
    inlined = [x for x in inputs if x.definition.op.fusible and x not in stored]
    spread = [x for x in results if is_view(way[x]) and way[x].operands[0].numel != x.numel]
    return [Term(Copy(), [x]) for x in (*inlined, *spread)]


def _effort(way: Terms) -> Size:
    """A polynomial that grows as the cost does. The cost model itself is no closed form."""
    total = 0
    for term in way.values():
        if term.op.library:
            total += READ * sum(x.numel for x in term.operands)
        if isinstance(term.op, Contract | WideMatmul):
            total += product(term.op.signature.sizes)
        if term.operands and not is_view(term):
            total += WRITE * term.numel
    return normal(total)


def _simple_fraction(low: Fraction, high: Fraction) -> Fraction:
    """One between the two, with small terms, so that 64 bits hold the test."""
    scale = 1
    while Fraction(int(high * scale), scale) < low:
        scale *= 2
    return Fraction(int(high * scale), scale)


def _sides(more: Size, less: Size, ratio: Fraction) -> tuple[Size, Size]:
    """`more >= ratio * less`, with what both sides share taken out."""
    addends = sympy.Add.make_args(sympy.expand(ratio.denominator * more - ratio.numerator * less))
    common = sympy.gcd_list(addends)
    parts = [sympy.cancel(x / common) for x in addends]
    negative = [x for x in parts if x.could_extract_minus_sign()]
    return normal(sympy.Add(*parts) - sympy.Add(*negative)), normal(-sympy.Add(*negative))
