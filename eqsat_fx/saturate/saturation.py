"""Runs the rules until none has anything to add, or a budget is spent."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import cycle

from torch import fx

from eqsat_fx.report.records import Iteration
from eqsat_fx.rewrites.conditions import Miss, Refusal
from eqsat_fx.rewrites.laws.accuracy import Accuracy
from eqsat_fx.rewrites.laws.rule import Rule
from eqsat_fx.rewrites.operators.slices import Concat
from eqsat_fx.rewrites.rules import AFTER, NORMAL_FORMS, PRELIMINARY, SCHEDULE
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.saturate.egraph import EGraph, Step

MATCHES_PER_NODE = 16
"""So many remembered matches take about the memory of one e-node."""


class RuleError(RuntimeError):
    """A rule, or a term that it made, raised."""

    def __init__(self, rule: str, error: Exception) -> None:
        super().__init__(f"the rule {rule} raised {type(error).__name__}: {error}")
        self.rule = rule


def _progress(refusal: Refusal) -> float:
    return refusal.progress if isinstance(refusal, Miss) else math.inf


class Saturation:
    """Iterate over it to run one iteration at a time."""

    def __init__(
        self,
        egraph: EGraph,
        node_limit: int,
        iteration_limit: int,
        deadline: float,
        *,
        is_preliminary: bool = False,
    ) -> None:
        self.egraph = egraph
        self.schedule = PRELIMINARY if is_preliminary else SCHEDULE
        self.node_limit, self.iteration_limit = node_limit, iteration_limit
        self.deadline = deadline
        self.iterations: list[Iteration] = []
        self.applied: Counter[str] = Counter()
        self.refusals: dict[fx.Node, dict[str, Refusal]] = defaultdict(dict)
        """For each node of the program, the last reason that each rule gave for declining it, or
        its nearest miss."""
        self.stopped_by: str | None = None
        self._accuracy = Accuracy()
        self._seen: set[tuple[Rule, tuple[Term, ...]]] = set()
        self._groups: dict[Hashable, list[tuple[Term, ...]]] = defaultdict(list)

    def __iter__(self) -> Iterator[Iteration]:
        """Goes round the phases, each to its own fixpoint, until none has anything to add."""
        quiet: set[str] = set()
        waiting = dict(AFTER)
        for phase in cycle(self.schedule):
            if phase in waiting:
                continue
            waiting = {later: first for later, first in waiting.items() if first != phase}
            while phase not in quiet:
                if self._out_of_budget():
                    return
                searches = [*NORMAL_FORMS[: self.schedule.index(phase)], phase]
                quiet = set() if self._iterate(phase, searches) else quiet.union(searches)
                yield self.iterations[-1]
            if quiet.issuperset(self.schedule):
                return

    def _out_of_budget(self) -> bool:
        if self.egraph.size + len(self._seen) // MATCHES_PER_NODE >= self.node_limit:
            self.stopped_by = "node_limit"
        elif len(self.iterations) >= self.iteration_limit:
            self.stopped_by = "iteration_limit"
        elif time.monotonic() >= self.deadline:
            self.stopped_by = "time_limit"
        return self.stopped_by is not None

    def _iterate(self, phase: str, searches: Sequence[str]) -> bool:
        """egglog reports only the matches that involve something new since a rule last ran."""
        matches = [m for m in self.egraph.search(searches) if m not in self._seen]
        self._seen.update(matches)
        changed, grown = False, {}
        for rule, terms in matches:
            if rule.together:
                key = (rule, rule.together(*terms))
                self._groups[key].append(terms)
                grown[key] = rule
            elif terms[0] not in self.egraph.retired:
                changed |= self._apply(Step(rule, terms), terms)
        for key, rule in grown.items():
            if group := [m for m in self._groups[key] if self.egraph.retired.isdisjoint(m)]:
                changed |= self._apply(Step(rule, group[0]), [group])
        self.iterations.append(Iteration(phase, len(matches), len(self.egraph.terms)))
        return changed

    def _apply(self, step: Step, arguments: Sequence[object]) -> bool:
        if self._out_of_budget():
            return False
        try:
            return self._applied(step, arguments)
        except Exception as error:
            raise RuleError(step.rule.name, error) from error

    def _applied(self, step: Step, arguments: Sequence[object]) -> bool:
        egraph, rule, root = self.egraph, step.rule, step.matched[0]
        try:
            result = rule.apply(*arguments)
            if isinstance(result, Indexed):
                raise TypeError(
                    f"{rule.name} must return a term: call .arranged(axes) on its value"
                )
            equalities = [(root, result)] if isinstance(result, Term) else list(result)
            equalities = self._accuracy.admitted(rule, step.matched, equalities)
        except Refusal as refusal:
            known = self.refusals[egraph.origins[root.number]]
            if _progress(refusal) >= _progress(known.get(rule.name, refusal)):
                known[rule.name] = refusal.with_traceback(None)
            return False
        before, changed = len(egraph.terms), False
        built: dict[Term, Term] = {}
        for old, new in equalities:
            origin = egraph.origins[(old if old.number >= 0 else root).number]
            old, new = (egraph.add(term, origin, step, built) for term in (old, new))
            changed |= self._record(rule, old, new)
            if new.number < before and old is not new:
                egraph.identities.append((old, step))
        changed |= len(egraph.terms) > before
        self.applied[rule.name] += changed
        return changed

    def _record(self, rule: Rule, old: Term, new: Term) -> bool:
        if (
            rule.replaces
            and old is not new
            and not (new in self.egraph.retired and old.equals(new))
        ):
            self.egraph.replace(old, new)
            return True
        is_new = self.egraph.steps[old.eclass.number] is not None
        merged = self.egraph.union(old, new)
        # Batching makes a concat in the hope of removing it, so its readers are priced that way.
        defines = rule.defines or (old.is_batched and isinstance(old.op, Concat))
        defines |= rule.defines_new and is_new
        if merged and defines and old.definition is old:
            self.egraph.define(old, new)
        return merged
