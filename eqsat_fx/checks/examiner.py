"""Decides whether two sides agree, for as little work as will settle it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import chain
from typing import NamedTuple

import sympy
from torch import fx

from eqsat_fx.checks import work
from eqsat_fx.checks.program import NewSideError, Program, traced
from eqsat_fx.checks.shrinking import shrunk
from eqsat_fx.checks.sides import Cutter, Pair, Sides
from eqsat_fx.checks.sizes import Sizes, UncheckableError, assignments
from eqsat_fx.checks.trial import Difference, difference
from eqsat_fx.engine import Engine
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.terms.tensors import SYMBOLIC, tensors_in
from eqsat_fx.rewrites.tracing import TRACING_ERRORS

BUDGET, BUDGET_PER_NODE = 400_000_000, 100_000
"""The steps that the checks of one graph may take."""
USUAL = 10_000_000
"""A program that takes more steps is shrunk."""
SUSPECT, CONFIRMING = 1_000_000_000, 10_000_000_000
"""Once the sides have differed, the steps of a shrunk run and of one at full size."""
MOST_ELEMENTS = 100_000_000
"""What a run at full size may hold."""

_AGREED: dict[bytes, tuple[bool, int]] = {}
"""Sides that agreed in this process: whether they were shrunk, and the steps that it took."""
_MOST_REMEMBERED = 10_000


class Outcome(NamedTuple):
    unchecked: str | None = None
    """Why there is no outcome."""
    is_shrunk: bool = False
    """It was reached at reduced sizes only."""
    difference: Difference | None = None
    sizes: Sizes | None = None
    """At which the sides differ."""


class Examiner:
    def __init__(self, engine: Engine, thread: ThreadPoolExecutor) -> None:
        self.engine = engine
        self.thread = thread
        """All runs happen there, where the caller's modes, hooks and autocast are not in force."""
        graph = engine.encoded.graph
        self.cutter = Cutter(engine.encoded)
        self.sizes = assignments(engine.fake_mode.shape_env, _symbols(graph))
        self.budget, self.spent = BUDGET + BUDGET_PER_NODE * len(graph.nodes), 0
        self.outcomes: dict[bytes, Outcome] = {}
        self.escalated = False
        """The last outcome took more than one run of the sides as first cut."""

    def outcome(
        self, pairs: Sequence[Pair], anchors: Mapping[fx.Node, fx.Node]
    ) -> tuple[Sides | None, Outcome]:
        # Past the budget, there is still time to recognise the layers that were checked.
        if self.spent > 1.25 * self.budget:
            return None, Outcome(_SPENT)
        near = self.cutter.cut(pairs, anchors)
        self.spent += work.CUT * len(near) * len(self.sizes)
        return near, self.thread.submit(
            copy_context().run, self._at_all_sizes, near, anchors
        ).result()

    def differs(
        self, pairs: Sequence[Pair], anchors: Mapping[fx.Node, fx.Node], sizes: Sizes
    ) -> bool:
        """Outside the budget, for blaming a rule."""
        self.spent, near = 0, self.cutter.cut(pairs, anchors)
        outcome = self.thread.submit(
            copy_context().run, self._settled, near, anchors, sizes, False
        ).result()
        return outcome.difference is not None

    def _at_all_sizes(self, near: Sides, anchors: Mapping[fx.Node, fx.Node]) -> Outcome:
        outcomes = []
        for sizes in self.sizes:
            try:
                outcomes.append(self._remembered(near, anchors, sizes))
            except UncheckableError as reason:
                outcomes.append(Outcome(str(reason)))
            if outcomes[-1].difference:
                return outcomes[-1]._replace(sizes=sizes)
        if not outcomes[0].unchecked:
            return next((x for x in outcomes if x.unchecked == _SPENT), outcomes[0])
        return outcomes[0] if all(x.unchecked for x in outcomes) else Outcome(is_shrunk=True)

    def _remembered(self, near: Sides, anchors: Mapping[fx.Node, fx.Node], sizes: Sizes) -> Outcome:
        mode = self.engine.job.has_gradients, self.engine.regions.autocast
        key = near.digest(sizes) + repr(mode).encode()
        if key in self.outcomes:
            return self.outcomes[key]
        if self.spent > self.budget:
            return Outcome(_SPENT)
        if key in _AGREED:
            # It is charged all the same, so that what gets checked does not depend on history.
            is_shrunk, steps = _AGREED[key]
            self.spent += steps
            outcome = Outcome(is_shrunk=is_shrunk)
        else:
            before, self.escalated = self.spent, False
            outcome = self._settled(near, anchors, sizes)
            if not (outcome.unchecked or self.escalated) and len(_AGREED) < _MOST_REMEMBERED:
                _AGREED[key] = outcome.is_shrunk, self.spent - before
        self.outcomes[key] = outcome
        return outcome

    def _settled(
        self, near: Sides, anchors: Mapping[fx.Node, fx.Node], sizes: Sizes, confirm: bool = True
    ) -> Outcome:
        """Any agreement clears the sides. A difference stands once it has no other explanation."""
        program = self._traced(near, sizes)
        first = self._reduced(program)
        if not (first.difference or first.unchecked):
            return first
        self.escalated = True
        whole = self.cutter.cut(near.pairs, anchors, whole=True)
        if first.difference and whole.operands != near.operands:
            # The rule may have used how the operands are related, or what values they can take.
            second = self._reduced(self._traced(whole, sizes))
            if not second.difference:
                return second
        if not (first.difference and first.is_shrunk and confirm):
            return first
        assert isinstance(program, Program)
        meter = work.Meter(program)
        if meter.steps() > CONFIRMING or meter.elements() > MOST_ELEMENTS:
            return first
        last = self._tried(program, is_shrunk=False)
        return first._replace(is_shrunk=False) if last.difference else last

    def _traced(self, sides: Sides, sizes: Sizes) -> Program | Outcome:
        engine = self.engine
        self.spent += work.TRACE * len(sides)
        try:
            return traced(sides, sizes, engine.regions.autocast, engine.job.has_gradients)
        except NewSideError as error:
            return Outcome(difference=Difference(str(error), error.program))
        except UncheckableError as reason:
            return Outcome(str(reason))
        except TRACING_ERRORS:
            return Outcome("it cannot be traced apart from its graph")

    def _reduced(self, program: Program | Outcome) -> Outcome:
        """Runs it as it is if it is small, and otherwise shrunk: boldly, then with caution."""
        if isinstance(program, Outcome):
            return program
        steps = work.Meter(program).steps()
        if steps <= USUAL:
            return self._tried(program, is_shrunk=False)
        outcome, most = Outcome(_LARGE), max((self.budget - self.spent) // 2, USUAL)
        for cautious in (False, True):
            smaller = shrunk(program, USUAL, cautious=cautious)
            if smaller and work.Meter(smaller).steps() <= min(most, steps // 2):
                outcome = self._tried(smaller, is_shrunk=True)
                if not outcome.unchecked and (cautious or not outcome.difference):
                    return outcome
                most = SUSPECT if outcome.difference else most
            self.escalated = True
        return self._tried(program, is_shrunk=False) if steps <= most else Outcome(_LARGE)

    def _tried(self, program: Program, *, is_shrunk: bool) -> Outcome:
        meter = work.Meter(program)
        steps = meter.fixed + meter.steps()

        def charge() -> None:
            self.spent += steps

        try:
            found = difference(program, charge)
        except UncheckableError as reason:
            return Outcome(str(reason))
        if found and is_shrunk and not found.operands:
            return Outcome(_LARGE)  # the new side does not run, which shrinking may have caused
        return Outcome(None, is_shrunk, found)


_SPENT, _LARGE = "the budget of work was spent", "it is too large, and cannot be shrunk"


def _symbols(graph: fx.Graph) -> Iterator[sympy.Symbol]:
    for node in graph.find_nodes(op="placeholder"):
        value = value_of(node)
        sizes: Iterable[object] = chain([value], *(x.shape for x in tensors_in(value)))
        for size in sizes:
            if isinstance(size, SYMBOLIC):
                yield from size.node.expr.free_symbols
