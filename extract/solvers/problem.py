"""The form of an extraction problem that the solvers share, and walks over it.

Classes are numbered from 0. A `Choice` names an option for every class, used or not, and is
acyclic as a whole, so any class can be brought into use without a further search.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Option = tuple[float, tuple[int, ...]]
"""A cost, and the distinct child classes in increasing order."""

Choice = list[Option]

ROUNDING = 1e-15
"""Sums that differ by less than this fraction are a tie."""


class Problem(NamedTuple):
    """Each class's options, and the classes that must be computed."""

    options: Sequence[Sequence[Option]]
    roots: Sequence[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.options))


class Solution(NamedTuple):
    choice: Choice
    optimal: bool


def postorder(choice: Sequence[Option], roots: Iterable[int]) -> list[int]:
    """The classes that `roots` use, children first wherever there is no cycle."""
    order = []
    seen = set()
    stack = list(roots)[::-1]
    while stack:
        eclass = stack.pop()
        if eclass < 0:
            order.append(~eclass)
        elif eclass not in seen:
            seen.add(eclass)
            stack.append(~eclass)
            stack.extend(choice[eclass][1])
    return order


def is_acyclic(choice: Sequence[Option], roots: Iterable[int]) -> bool:
    done: set[int] = set()
    for eclass in postorder(choice, roots):
        if not done.issuperset(choice[eclass][1]):
            return False
        done.add(eclass)
    return True


def total_cost(choice: Sequence[Option], roots: Iterable[int]) -> float:
    return math.fsum([choice[eclass][0] for eclass in postorder(choice, roots)])


def is_cheaper(cost: float, than: float) -> bool:
    return cost < than * (1 - ROUNDING)


def better(problem: Problem, incumbent: Choice, candidate: Choice) -> Choice:
    """The cheaper choice; on a tie, the incumbent."""
    costs = total_cost(candidate, problem.roots), total_cost(incumbent, problem.roots)
    return candidate if is_cheaper(*costs) else incumbent


def strong_components(problem: Problem, choice: Choice) -> list[list[int]]:
    """The strongly connected components that the roots reach through any option, children first.

    Inside a component the classes are in an order that `choice` can be computed in. This is
    Tarjan's algorithm, written out because callers depend on the order of the components, which
    networkx does not promise.
    """
    options = problem.options
    finished = len(options) + 1
    low = [0] * len(options)
    pending: list[int] = []
    components = []
    path = [(-1, 0, iter(problem.roots))]
    while path:
        eclass, height, children = path[-1]
        for child in children:
            if not low[child]:
                pending.append(child)
                low[child] = len(pending)
                below = [other for _, others in options[child] for other in others]
                path.append((child, len(pending), iter(below)))
                break
            if eclass >= 0 and low[child] < low[eclass]:
                low[eclass] = low[child]
        else:
            path.pop()
            if eclass < 0:
                break
            if low[eclass] == height:
                components.append(pending[height - 1 :])
                del pending[height - 1 :]
                for member in components[-1]:
                    low[member] = finished
            else:
                parent = path[-1][0]
                low[parent] = min(low[parent], low[eclass])
    cyclic = [component for component in components if len(component) > 1]
    if cyclic:
        rank = {eclass: i for i, eclass in enumerate(postorder(choice, range(len(options))))}
        for component in cyclic:
            component.sort(key=rank.__getitem__)
    return components
