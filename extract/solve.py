"""Choose the cheapest acyclic program in an e-graph, counting shared work once."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import count

from eqsat_fx.extract.graph import CostGraph, NoAcyclicChoiceError, Selection
from eqsat_fx.extract.solvers.greedy import Program, bottom_up
from eqsat_fx.extract.solvers.problem import (
    Choice,
    Option,
    Problem,
    better,
    is_acyclic,
    postorder,
    total_cost,
)
from eqsat_fx.extract.solvers.search import search

_UNCHOSEN: Option = (math.inf, ())


def extract(
    graph: CostGraph,
    *,
    start: Mapping[int, int] | None = None,
    time_limit: float,
    exact: bool = True,
    effort: float = 1.0,
) -> Selection:
    """Select a node for each e-class that the roots need.

    Args:
        graph: The e-graph and its costs.
        start: An acyclic choice, from e-class to index in `graph.nodes`. The result is never
            costlier, and departs from it only to gain.
        time_limit: Seconds after which the best choice so far is returned.
        exact: If false, choose greedily and never call HiGHS.
        effort: Scales the work spent on parts that are hard to solve. A finite effort gives the
            same result in every run that the time limit does not cut short. `math.inf` searches
            until the result is proved optimal or the time is up.

    Raises:
        ValueError: A cost, a budget or `start` is invalid.
        NoAcyclicChoiceError: A root cannot be computed.
        SolverError: HiGHS failed.
    """
    if not time_limit >= 0:
        raise ValueError(f"time_limit must be at least 0 seconds, not {time_limit}")
    if not effort > 0:
        raise ValueError(f"effort must be positive, not {effort}")
    deadline = time.monotonic() + time_limit
    eclasses, nodes, roots = _number(graph, start or {})
    problem, seed, started = _seed(eclasses, nodes, roots, start)

    choice, optimal = search(problem, seed, deadline, effort if exact else 0)
    if started:
        choice = better(problem, seed, _restore_ties(problem, choice, seed, started))
    choices = {eclasses[c]: nodes[c][choice[c]] for c in postorder(choice, roots)}
    return Selection(choices, total_cost(choice, roots), optimal)


def _number(
    graph: CostGraph, start: Mapping[int, int]
) -> tuple[list[int], list[dict[Option, int]], list[int]]:
    """The e-class behind each number, the node behind each of its options, and the roots."""
    number: dict[int, int] = defaultdict(count().__next__)
    roots = [number[root] for root in dict.fromkeys(graph.roots)]
    nodes: dict[int, dict[Option, int]] = defaultdict(dict)
    for index, (eclass, children, cost, label) in enumerate(graph.nodes):
        if not 0 <= cost < math.inf:
            raise ValueError(
                f"node {index} ({label!r}) costs {cost}; a cost must be finite and at least 0"
            )
        own = nodes[number[eclass]]
        option = (float(cost), tuple(sorted({number[child] for child in children})))
        if option not in own or start.get(eclass) == index:
            own[option] = index
    return list(number), [nodes[eclass] for eclass in range(len(number))], roots


def _seed(
    eclasses: list[int],
    nodes: list[dict[Option, int]],
    roots: list[int],
    start: Mapping[int, int] | None,
) -> tuple[Problem, Choice, list[int]]:
    """The options that can be computed, a first choice, and the classes that `start` uses."""
    options = [list(own) for own in nodes]
    seed = [_UNCHOSEN] * len(nodes)
    started = []
    if start is not None:
        for eclass, own in enumerate(nodes):
            for option, index in own.items():
                if index == start.get(eclasses[eclass]):
                    seed[eclass] = option
        started = postorder(seed, roots)
        for eclass in started:
            if seed[eclass] is _UNCHOSEN:
                raise ValueError(f"start needs e-class {eclasses[eclass]} but names no node of it")
            options[eclass] = [(0.0, ())]
        if not is_acyclic(seed, roots):
            raise ValueError("start has a cycle")
    chosen = bottom_up(options, ())
    chosen.update((eclass, seed[eclass]) for eclass in started)
    for root in roots:
        if root not in chosen:
            raise NoAcyclicChoiceError(eclasses[root])
    dead = set(range(len(nodes))).difference(chosen)
    options = [[option for option in own if dead.isdisjoint(option[1])] for own in nodes]
    return Problem(options, roots), [chosen.get(c, _UNCHOSEN) for c in range(len(nodes))], started


def _restore_ties(problem: Problem, choice: Choice, seed: Choice, started: list[int]) -> Choice:
    """Undo each departure from the start that gains nothing."""
    used = set(postorder(choice, problem.roots))
    program = Program(problem, [choice[c] if c in used else seed[c] for c in range(len(seed))])
    for eclass in started:
        program.try_switch(eclass, seed[eclass], on_tie=True)
    return program.choice
