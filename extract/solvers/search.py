"""The strategy: shrink and split a problem, and give each part the cheapest solver that fits."""

import math
import time
from dataclasses import dataclass, field
from itertools import islice, takewhile

from eqsat_fx.extract.solvers.branch import branch_and_bound
from eqsat_fx.extract.solvers.greedy import greedy
from eqsat_fx.extract.solvers.ilp import IntegerProgram
from eqsat_fx.extract.solvers.landmarks import landmarks
from eqsat_fx.extract.solvers.neighbourhood import Neighbourhoods, pinned, supported
from eqsat_fx.extract.solvers.parts import split
from eqsat_fx.extract.solvers.problem import Choice, Option, Problem, Solution, better
from eqsat_fx.extract.solvers.prune import prune

MAX_SPLITS = 6

# The work spent on one part at an effort of 1.
ITERATIONS = 3000
CUT_ROUNDS = 12
LANDMARK_WORK = 300_000
BRANCH_OPTIONS = 1000
BRANCH_NODES = 50
MAX_DRAWS = 64
MAX_FAILED_DRAWS = 12
DRAW_WORK = 300_000


def search(problem: Problem, choice: Choice, deadline: float, effort: float) -> Solution:
    """Improve on `choice`. An effort of 0 is greedy; an infinite one doubles until the deadline."""
    if effort < math.inf:
        return _Search(deadline, effort).solve(problem, choice)
    attempt = _Search(deadline, 1.0)
    while True:
        choice, optimal = attempt.solve(problem, choice)
        if optimal or time.monotonic() >= deadline:
            return Solution(choice, optimal)
        proved = {key: solution for key, solution in attempt.solved.items() if solution.optimal}
        attempt = _Search(deadline, 2 * attempt.effort, retry=True, solved=proved)


@dataclass
class _Search:
    deadline: float
    effort: float
    nested: bool = False
    """Set while solving a neighbourhood, which gets no neighbourhoods of its own."""
    retry: bool = False
    """Set when an earlier search has already made the choice at least as good as greedy's."""
    solved: dict[tuple[Problem, tuple[Option, ...]], Solution] = field(default_factory=dict)

    def solve(self, problem: Problem, choice: Choice, splits: int = MAX_SPLITS) -> Solution:
        parts, choice = split(*prune(problem, choice))
        optimal = True
        shrunk = 0.9 * problem.size
        # Small parts go first, so that a deadline costs the fewest of them.
        for part in sorted(parts, key=lambda part: len(part.classes)):
            key = part.problem, tuple(part.choice)
            solution = self.solved.get(key)
            if solution is None:
                again = splits - 1 if part.problem.size < shrunk else 0
                solution = self.solved[key] = self._solve_part(part.problem, part.choice, again)
            part.write(solution.choice, choice)
            optimal &= solution.optimal
        return Solution(choice, optimal)

    def _solve_part(self, problem: Problem, choice: Choice, splits: int) -> Solution:
        if self._expired():
            return Solution(choice, False)
        if self.effort:
            choice, optimal = branch_and_bound(problem, choice)
            if optimal:
                return Solution(choice, True)
        if splits:
            # Without the edges that `split` dropped, more options are dominated.
            return self.solve(problem, choice, splits)
        if not self.effort:
            return Solution(greedy(problem, choice), False)
        return self._solve_hard_part(problem, choice)

    def _solve_hard_part(self, problem: Problem, choice: Choice) -> Solution:
        """Try for a proof, with the cheapest tool first."""
        program = IntegerProgram(problem, choice, self.deadline, self._scaled(CUT_ROUNDS))
        iterations = self._scaled(ITERATIONS + problem.size)
        choice, optimal = program.relax(choice, iterations)
        passes = self._scaled(LANDMARK_WORK) // problem.size
        if not optimal and program.weights and passes >= len(problem.roots):
            found = islice(landmarks(problem), min(passes, problem.size))
            program.require(takewhile(lambda _: not self._expired(), found))
            choice, optimal = program.relax(choice, iterations)
        if optimal:
            return Solution(choice, True)
        weights = program.weights
        if not self.retry:
            choice = greedy(problem, choice)
        if problem.size <= self._scaled(BRANCH_OPTIONS) and not self._expired():
            choice, optimal = program.branch(choice, self._scaled(BRANCH_NODES))
        if optimal or self.nested or self._expired():
            return Solution(choice, optimal)
        return Solution(self._improve(problem, choice, weights), False)

    def _improve(self, problem: Problem, choice: Choice, weights: list[list[float]]) -> Choice:
        """Large-neighbourhood search: solve restrictions of the problem around the best choice."""
        inner = _Search(self.deadline, 1.0, nested=True)
        if weights:
            choice = inner.solve(supported(problem, choice, weights), choice).choice
        before = choice
        for restricted in pinned(problem, before, weights):
            if not self._expired():
                choice = better(problem, choice, inner.solve(restricted, before).choice)
        neighbourhoods = Neighbourhoods(problem, choice, seed=self._scaled(1))
        # Each draw walks the whole program, so a large part gets fewer.
        draws = min(MAX_DRAWS, DRAW_WORK // len(problem.options))
        failures = 0
        for _ in range(self._scaled(draws)):
            if failures >= self._scaled(MAX_FAILED_DRAWS) or self._expired():
                break
            found = inner.solve(neighbourhoods.draw(), neighbourhoods.choice).choice
            if better(problem, choice, found) is choice:
                failures += 1
            else:
                choice, failures = found, 0
                neighbourhoods.move_to(choice)
        return choice

    def _scaled(self, budget: int) -> int:
        return math.ceil(self.effort * budget)

    def _expired(self) -> bool:
        return time.monotonic() >= self.deadline
