"""Landmarks: sets of options of which every acyclic choice uses at least one.

Without them the relaxation computes `x` from `concat(x, y)` and that from `x`, for nothing, and
cutting such cycles one by one is slow. They come from the LM-cut procedure of Helmert and
Domshlak: extraction is planning without deletions, with an option as an action.
"""

import heapq
from collections.abc import Iterator

from eqsat_fx.extract.solvers.problem import Problem

_LEAF = -1


def landmarks(problem: Problem) -> Iterator[list[int]]:
    """Landmarks, as places in the list of all classes' options. Each takes one pass to find."""
    owners = [eclass for eclass, options in enumerate(problem.options) for _ in options]
    costs = [cost for options in problem.options for cost, _ in options]
    children = [below for options in problem.options for _, below in options]
    users: list[list[int]] = [[] for _ in problem.options]
    members: list[list[int]] = [[] for _ in problem.options]
    for index, below in enumerate(children):
        members[owners[index]].append(index)
        for child in below:
            users[child].append(index)
    while True:
        depth, critical = _critical_paths(owners, costs, children, users)
        root = max(problem.roots, key=depth.__getitem__)
        if not depth[root]:
            return
        # Something must enter the zone from which the dearest root follows at no further cost.
        zone = {root}
        stack = [root]
        while stack:
            for index in members[stack.pop()]:
                if not costs[index] and critical[index] not in zone:
                    zone.add(critical[index])
                    stack.append(critical[index])
        cut = [
            i for eclass in sorted(zone) for i in members[eclass] if zone.isdisjoint(children[i])
        ]
        yield cut
        least = min(costs[index] for index in cut)
        for index in cut:
            costs[index] -= least


def _critical_paths(
    owners: list[int], costs: list[float], children: list[tuple[int, ...]], users: list[list[int]]
) -> tuple[dict[int, float], list[int]]:
    """Each class's least cost along its dearest path, and each option's child on that path."""
    waiting = [len(below) for below in children]
    critical = [_LEAF] * len(owners)
    ready = [(costs[i], owners[i]) for i, count in enumerate(waiting) if not count]
    heapq.heapify(ready)
    depth: dict[int, float] = {}
    while ready:
        cost, eclass = heapq.heappop(ready)
        if eclass in depth:
            continue
        depth[eclass] = cost
        for index in users[eclass]:
            waiting[index] -= 1
            if not waiting[index]:
                critical[index] = eclass
                if owners[index] not in depth:
                    heapq.heappush(ready, (cost + costs[index], owners[index]))
    return depth, critical
