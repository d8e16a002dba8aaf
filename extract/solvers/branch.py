"""Branch and bound for parts so small that starting HiGHS would take longer."""

from eqsat_fx.extract.solvers.problem import (
    Choice,
    Option,
    Problem,
    Solution,
    is_acyclic,
    is_cheaper,
    total_cost,
)

MAX_OPTIONS = 24
MAX_STEPS = 200


def branch_and_bound(problem: Problem, incumbent: Choice) -> Solution:
    """The best choice, or the best one seen if the problem is not small after all."""
    if problem.size > MAX_OPTIONS:
        return Solution(incumbent, False)
    floors = [min(options)[0] for options in problem.options]
    best, best_cost = incumbent, total_cost(incumbent, problem.roots)
    stack: list[tuple[float, dict[int, Option], tuple[int, ...]]] = [(0.0, {}, (*problem.roots,))]
    for _ in range(MAX_STEPS):
        if not stack:
            break
        spent, chosen, pending = stack.pop()
        if not is_cheaper(spent + sum([floors[eclass] for eclass in pending]), best_cost):
            continue
        if pending:
            eclass = pending[-1]
            for option in reversed(problem.options[eclass]):
                new = [child for child in option[1] if child not in chosen and child not in pending]
                stack.append((spent + option[0], {**chosen, eclass: option}, (*pending[:-1], *new)))
        else:
            choice = [chosen.get(eclass, option) for eclass, option in enumerate(incumbent)]
            if is_acyclic(choice, problem.roots):
                best, best_cost = choice, spent
    return Solution(best, not stack)
