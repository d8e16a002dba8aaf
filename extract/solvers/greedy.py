"""Greedy extraction: cheapest first from the leaves up, then single switches that pay."""

import heapq
import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from eqsat_fx.extract.solvers.problem import (
    Choice,
    Option,
    Problem,
    better,
    is_cheaper,
    postorder,
    strong_components,
)

MAX_SWEEPS = 8
MIN_STEPS = 100_000
STEPS_PER_OPTION = 10
"""One switch can walk the whole program, so a `Program` stops after this much work in all."""


def bottom_up(options: Sequence[Sequence[Option]], paid: Collection[int]) -> dict[int, Option]:
    """An acyclic option for every class that has one, by least tree cost (Knuth's algorithm).

    The classes in `paid` cost their users nothing. Of equal options the first wins.
    """
    users: list[list[int]] = [[] for _ in options]
    owners = [eclass for eclass, own in enumerate(options) for _ in own]
    flat = [option for own in options for option in own]
    waiting = [len(children) for _, children in flat]
    costs = [cost for cost, _ in flat]
    for index, (_, children) in enumerate(flat):
        for child in children:
            users[child].append(index)
    # A paid class is chosen only when nothing else can be: by then more of its options are ready.
    ready = [(owners[i] in paid, costs[i], i) for i, count in enumerate(waiting) if not count]
    heapq.heapify(ready)
    chosen: dict[int, Option] = {}
    while ready:
        is_paid, cost, index = heapq.heappop(ready)
        if owners[index] in chosen:
            continue
        chosen[owners[index]] = flat[index]
        for user in users[owners[index]]:
            if not is_paid:
                costs[user] += cost
            waiting[user] -= 1
            if not waiting[user] and owners[user] not in chosen:
                heapq.heappush(ready, (owners[user] in paid, costs[user], user))
    return chosen


def greedy(problem: Problem, incumbent: Choice) -> Choice:
    """The better of the incumbent and a fresh bottom-up choice, each after `descend`."""
    fresh = bottom_up(problem.options, set(problem.roots))
    candidate = descend(problem, [fresh[eclass] for eclass in range(len(incumbent))])
    return better(problem, descend(problem, incumbent), candidate)


def descend(problem: Problem, choice: Choice) -> Choice:
    """Switch one class at a time for as long as that lowers the cost."""
    for _ in range(MAX_SWEEPS):
        used = postorder(choice, problem.roots)
        program = Program(problem, complete(problem, choice, used))
        switched = [
            program.try_switch(eclass, option)
            for eclass in used
            for option in problem.options[eclass]
        ]
        choice = program.choice
        if not any(switched):
            break
    return choice


def complete(problem: Problem, choice: Choice, used: Iterable[int]) -> Choice:
    """Keep `choice` for the used classes, and give the others their cheapest way from those."""
    options = list(problem.options)
    kept = set(used)
    for eclass in kept:
        options[eclass] = [(0.0, ())]
    rest = bottom_up(options, ())
    return [choice[c] if c in kept else rest[c] for c in range(len(choice))]


class Program:
    """A choice with a count of each class's users, to price a switch without a full walk."""

    def __init__(self, problem: Problem, choice: Choice) -> None:
        self.choice = list(choice)
        self._problem = problem
        self._steps_left = MIN_STEPS + STEPS_PER_OPTION * problem.size
        self._users = [0] * len(choice)
        self._count(problem.roots, 1)

    def try_switch(self, eclass: int, option: Option, *, on_tie: bool = False) -> bool:
        """Give a used class another option, if that is cheaper and makes no cycle."""
        old = self.choice[eclass]
        if option == old or not self._users[eclass] or self._steps_left < 0:
            return False
        added = math.fsum([option[0], *self._count(option[1], 1)])
        saved = math.fsum([old[0], *self._count(old[1], -1)])
        pays = not is_cheaper(saved, added) if on_tie else is_cheaper(added, saved)
        if pays and not self._reaches(option[1], eclass):
            self.choice[eclass] = option
            return True
        self._count(old[1], 1)
        self._count(option[1], -1)
        return False

    def _count(self, classes: Iterable[int], step: int) -> list[float]:
        """Add or remove a user of each class. Returns the costs that enter or leave the program."""
        users = self._users
        edge = max(step, 0)
        costs = []
        stack = list(classes)
        while stack:
            eclass = stack.pop()
            users[eclass] += step
            if users[eclass] == edge:
                cost, children = self.choice[eclass]
                costs.append(cost)
                stack.extend(children)
        self._steps_left -= len(costs)
        return costs

    def _reaches(self, classes: Iterable[int], target: int) -> bool:
        component = self._components[target]
        seen = set()
        stack = list(classes)
        while stack and target not in seen:
            eclass = stack.pop()
            if eclass in component and eclass not in seen:
                seen.add(eclass)
                stack.extend(self.choice[eclass][1])
        self._steps_left -= len(seen)
        return target in seen

    @cached_property
    def _components(self) -> dict[int, set[int]]:
        components = map(set, strong_components(self._problem, self.choice))
        return {eclass: component for component in components for eclass in component}
