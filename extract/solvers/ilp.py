"""Extraction as an integer program for HiGHS, with cycles cut as they appear.

There is a variable for each option and one for each class, which is the sum of its options'.
A root's is 1. The options of one class that need another class sum to at most that one's.
"""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import accumulate

import highspy
import networkx as nx
import numpy as np

from eqsat_fx.extract.graph import SolverError
from eqsat_fx.extract.solvers.greedy import bottom_up, descend
from eqsat_fx.extract.solvers.implications import implications
from eqsat_fx.extract.solvers.problem import (
    Choice,
    Problem,
    Solution,
    better,
    is_acyclic,
    postorder,
    total_cost,
)

LARGEST_COST = 1e7
"""Costs are scaled up to this, since HiGHS's tolerances are absolute, at about 1e-7."""

TOLERANCE = 1e-6

PATIENCE = 0.5
"""Seconds that Ctrl-C waits for HiGHS to stop."""

_DEVEX = 1
Status = highspy.HighsModelStatus
_OUT_OF_BUDGET = (Status.kTimeLimit, Status.kIterationLimit, Status.kSolutionLimit)

Row = tuple[list[int], int, float]
"""The sum of some options' variables, less a class's variable, lies between 0 and a bound."""


class IntegerProgram:
    """One problem's model. Each solve adds up to `rounds` rounds of cuts, which then stay."""

    def __init__(self, problem: Problem, incumbent: Choice, deadline: float, rounds: int) -> None:
        self._best = incumbent
        self.weights: list[list[float]] = []
        """The last solution's value for each option of each class."""
        self._bound = 0.0
        self._problem = problem
        self._deadline = deadline
        self._rounds = rounds
        self._first = [0, *accumulate(map(len, problem.options))]
        self._highs = highspy.Highs()
        self._set(output_flag=False, threads=1, mip_rel_gap=0.0)
        # Steepest-edge weights take longer to set up again after a cut than the solve itself.
        self._set(simplex_dual_edge_weight_strategy=_DEVEX)

        # An option dearer than the whole incumbent is useless, and must not set the scale.
        ceiling = total_cost(incumbent, problem.roots)
        costs = np.array([cost for options in problem.options for cost, _ in options])
        count = len(costs) + len(problem.options)
        lower, upper = np.zeros(count), np.ones(count)
        upper[: len(costs)] = costs <= ceiling
        lower[len(costs) + np.array(problem.roots)] = 1
        costs[costs > ceiling] = 0
        self._unit = float(costs.max()) or 1.0
        _check(self._highs.addVars(count, lower, upper))
        columns = np.arange(len(costs), dtype=np.int32)
        _check(self._highs.changeColsCost(len(costs), columns, costs / self._unit * LARGEST_COST))
        self._add(list(self._structure()))

    def relax(self, incumbent: Choice, iterations: int) -> Solution:
        """Solve the linear relaxation and round it. That is often a proof already."""
        self._best = incumbent
        return self._solve_with_cuts(iterations, integral=False)

    def require(self, landmarks: Iterable[list[int]]) -> None:
        """Add the fact that each of these sets of options has a member in use."""
        root = self._problem.roots[0]  # Its variable is the constant 1.
        self._add([(columns, root, math.inf) for columns in landmarks])

    def branch(self, incumbent: Choice, nodes: int) -> Solution:
        """Solve the integer program, starting from `incumbent`."""
        self._best = incumbent
        count = self._first[-1]
        kinds = np.full(count, highspy.HighsVarType.kInteger.value, dtype=np.uint8)
        _check(self._highs.changeColsIntegrality(count, np.arange(count, dtype=np.int32), kinds))
        self._set(simplex_iteration_limit=highspy.kHighsIInf)
        return self._solve_with_cuts(nodes, integral=True)

    def _solve_with_cuts(self, budget: int, *, integral: bool) -> Solution:
        problem = self._problem
        for _ in range(self._rounds):
            if integral:
                self._warm_start()
            finished = self._run(budget, integral=integral)
            info = self._highs.getInfo()
            budget -= info.mip_node_count if integral else info.simplex_iteration_count
            solution = self._highs.getSolution()
            if not solution.value_valid or not (finished or integral):
                break
            values = solution.col_value
            self.weights = [values[a:b] for a, b in zip(self._first, self._first[1:], strict=False)]
            heaviest = [
                options[weights.index(max(weights))]
                for options, weights in zip(problem.options, self.weights, strict=True)
            ]
            used = postorder(heaviest, problem.roots)
            if is_acyclic(heaviest, problem.roots):
                candidate = list(self._best)
                for eclass in used:
                    candidate[eclass] = heaviest[eclass]
                self._best = better(problem, self._best, candidate)
                cuts = []
            else:
                cuts = list(self._cycle_cuts(heaviest, used, values))
            if finished:
                self._bound = self._highs.getObjectiveValue()
            if self._meets_bound():
                return Solution(self._best, True)
            if not cuts or not finished or budget <= 0:
                break
            self._add(cuts)
        if self.weights and time.monotonic() < self._deadline:
            self._best = better(problem, self._best, self._round())
        return Solution(self._best, self._meets_bound())

    def _meets_bound(self) -> bool:
        cost = total_cost(self._best, self._problem.roots) / self._unit * LARGEST_COST
        return cost <= self._bound + TOLERANCE + 1e-13 * cost

    def _round(self) -> Choice:
        """An acyclic choice that follows the weights where it can."""
        options = self._problem.options
        doubts = [
            {(1 - weight, option[1]): option for option, weight in zip(own, weights, strict=True)}
            for own, weights in zip(options, self.weights, strict=True)
        ]
        chosen = bottom_up([list(own) for own in doubts], set(self._problem.roots))
        return descend(self._problem, [own[chosen[eclass]] for eclass, own in enumerate(doubts)])

    def _structure(self) -> Iterator[Row]:
        for eclass, groups in enumerate(implications(self._problem)):
            first = self._first[eclass]
            yield list(range(first, self._first[eclass + 1])), eclass, 0.0
            for group, needed in groups:
                yield [first + place for place in group], needed, -math.inf

    def _cycle_cuts(self, choice: Choice, used: list[int], values: list[float]) -> Iterator[Row]:
        """If a class of a cycle is used, some class of it takes an option that leaves the cycle."""
        graph = nx.DiGraph((eclass, child) for eclass in used for child in choice[eclass][1])
        for component in nx.strongly_connected_components(graph):
            for cycle in _cycles(choice, component):
                exits = [
                    column
                    for eclass in sorted(cycle)
                    for column, (_, children) in enumerate(
                        self._problem.options[eclass], self._first[eclass]
                    )
                    if cycle.isdisjoint(children)
                ]
                busiest = max(sorted(cycle), key=lambda c: values[self._first[-1] + c])
                if sum(values[i] for i in exits) < values[self._first[-1] + busiest] - TOLERANCE:
                    yield exits, busiest, math.inf

    def _add(self, rows: Sequence[Row]) -> None:
        starts = np.array([0, *accumulate(len(columns) + 1 for columns, _, _ in rows)], np.int32)
        indices = [i for columns, eclass, _ in rows for i in (*columns, self._first[-1] + eclass)]
        factors = np.ones(len(indices))
        factors[starts[1:] - 1] = -1
        bounds = np.array([bound for _, _, bound in rows])
        lower, upper = np.minimum(bounds, 0), np.maximum(bounds, 0)
        matrix = starts[:-1], np.array(indices, np.int32), factors
        _check(self._highs.addRows(len(rows), lower, upper, len(indices), *matrix))

    def _warm_start(self) -> None:
        values = [0.0] * (self._first[-1] + len(self._best))
        for eclass in postorder(self._best, self._problem.roots):
            values[
                self._first[eclass] + self._problem.options[eclass].index(self._best[eclass])
            ] = 1
            values[self._first[-1] + eclass] = 1
        solution = highspy.HighsSolution()
        solution.col_value = values
        _check(self._highs.setSolution(solution))

    def _run(self, budget: int, *, integral: bool) -> bool:
        """Run HiGHS, and say whether it finished within its budget."""
        # The simplex solver's clock runs on from earlier runs; the MIP solver's starts afresh.
        spent = 0.0 if integral else self._highs.getRunTime()
        limit = "mip_max_nodes" if integral else "simplex_iteration_limit"
        self._set(time_limit=spent + max(self._deadline - time.monotonic(), 0.0))
        self._set(**{limit: min(budget, highspy.kHighsIInf)})
        outcome = _run_interruptibly(self._highs)
        status = self._highs.getModelStatus()
        if outcome == highspy.HighsStatus.kError or status not in (
            Status.kOptimal,
            *_OUT_OF_BUDGET,
        ):
            raise SolverError(
                f"HiGHS failed with status {self._highs.modelStatusToString(status)!r} "
                f"on an extraction problem of {self._first[-1]} e-nodes"
            )
        return bool(status == Status.kOptimal)

    def _set(self, **options: float) -> None:
        for name, value in options.items():
            _check(self._highs.setOptionValue(name, value))


def _run_interruptibly(highs: highspy.Highs) -> highspy.HighsStatus:
    """Runs HiGHS on a thread of its own.

    HiGHS keeps a scheduler for each calling thread, and refuses to run with another number of
    workers than that was made with. A new thread leaves the caller's scheduler alone, and leaves
    nothing behind for a fork to inherit.
    """
    outcome: Future[highspy.HighsStatus] = Future()

    def run() -> None:
        try:
            outcome.set_result(highs.run())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            highs.HandleUserInterrupt = False  # it holds a cycle of references

    highs.HandleUserInterrupt = True
    # A daemon that came back from HiGHS while Python shuts down would abort the process.
    thread = threading.Thread(target=run, name="eqsat-solver", daemon=False)
    try:
        thread.start()
        wait([outcome])
    except BaseException:
        # Some steps of HiGHS do not look for a cancellation for a minute. Those end unattended.
        highs.cancelSolve()
        wait([outcome], PATIENCE)
        raise
    thread.join()
    return outcome.result()


def _cycles(choice: Choice, component: set[int]) -> Iterator[set[int]]:
    """Cycles of a strongly connected component that share no class."""
    seen: set[int] = set()
    for eclass in sorted(component):
        path: dict[int, None] = {}
        while eclass not in seen:
            seen.add(eclass)
            path[eclass] = None
            inside = [child for child in choice[eclass][1] if child in component]
            if not inside:
                return
            eclass = min(inside, key=lambda child: (child not in path, child in seen))
        if eclass in path:
            walk = list(path)
            yield set(walk[walk.index(eclass) :])


def _check(status: highspy.HighsStatus) -> None:
    if status == highspy.HighsStatus.kError:
        raise SolverError("HiGHS rejected the extraction model or one of its options")
