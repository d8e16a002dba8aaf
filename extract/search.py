"""The strategy: shrink and split a problem, and give each part the cheapest solver that fits."""

import time
from dataclasses import dataclass, field

from eqsat_fx.extract.branch import branch_and_bound
from eqsat_fx.extract.greedy import greedy
from eqsat_fx.extract.ilp import IntegerProgram
from eqsat_fx.extract.parts import split
from eqsat_fx.extract.problem import Choice, Option, Problem, Solution
from eqsat_fx.extract.prune import prune

MAX_SPLITS = 6


@dataclass
class Search:
    deadline: float
    exact: bool
    effort: float
    _solved: dict[tuple[Problem, tuple[Option, ...]], Solution] = field(default_factory=dict)

    def solve(self, problem: Problem, choice: Choice, splits: int = MAX_SPLITS) -> Solution:
        parts, choice = split(*prune(problem, choice))
        optimal = True
        shrunk = 0.9 * problem.size
        for part in sorted(parts, key=lambda part: len(part.classes)):
            key = part.problem, tuple(part.choice)
            if key not in self._solved:
                again = splits - 1 if part.problem.size < shrunk else 0
                self._solved[key] = self._solve_part(part.problem, part.choice, again)
            part.write(self._solved[key].choice, choice)
            optimal &= self._solved[key].optimal
        return Solution(choice, optimal)

    def _solve_part(self, problem: Problem, choice: Choice, splits: int) -> Solution:
        if time.monotonic() > self.deadline:
            return Solution(choice, False)
        if self.exact:
            choice, optimal = branch_and_bound(problem, choice)
            if optimal:
                return Solution(choice, True)
        if splits:
            return self.solve(problem, choice, splits)
        choice = greedy(problem, choice)
        if not self.exact:
            return Solution(choice, False)
        program = IntegerProgram(problem, choice, self.deadline)
        solution = program.relax(5 * problem.size + 1000)
        return solution if solution.optimal else program.branch(100)
