"""Split a problem into parts that can be solved apart.

A root is paid for whoever uses it, so an edge into a root ties two classes together only if it
can lie on a cycle. Once `prune` has made every needed class a root, a deep model falls into
small parts, and its repeated layers into equal ones.
"""

from collections import defaultdict
from typing import NamedTuple

from eqsat_fx.extract.solvers.problem import Choice, Option, Problem, strong_components

Edges = dict[Option, Option]
"""A class's options with only the edges that still matter, each mapped to the whole option."""


class Part(NamedTuple):
    """A problem of its own, which is hashable, with the way back to the one that it came from."""

    problem: Problem
    choice: Choice
    classes: list[int]
    origins: list[Edges]

    def write(self, choice: Choice, into: Choice) -> None:
        for eclass, origins, option in zip(self.classes, self.origins, choice, strict=True):
            into[eclass] = origins[option]


def split(problem: Problem, choice: Choice) -> tuple[list[Part], Choice]:
    """The parts, and a choice that is already best for every class outside them."""
    choice = list(choice)
    roots = set(problem.roots)
    free: set[int] = set()
    unsettled: dict[int, Edges] = {}
    for component in strong_components(problem, choice):
        for eclass in component:
            options = problem.options[eclass]
            edges: Edges = {}
            for option in (choice[eclass], *options):
                kept = tuple([child for child in option[1] if child not in free])
                edges.setdefault((option[0], kept), option)
            floor = min(options)[0] if eclass in roots else 0.0
            if (floor, ()) in edges:
                choice[eclass] = edges[floor, ()]
                free.add(eclass)
            else:
                unsettled[eclass] = edges
        free.update(roots.intersection(component))
    groups = _connected(unsettled, roots)
    return [_renumber(group, unsettled, roots) for group in groups], choice


def _connected(unsettled: dict[int, Edges], roots: set[int]) -> list[list[int]]:
    """The connected groups of unsettled classes that hold a root, each in the given order."""
    neighbours = defaultdict(list)
    for eclass, edges in unsettled.items():
        for _, children in edges:
            for child in children:
                if child in unsettled:
                    neighbours[eclass].append(child)
                    neighbours[child].append(eclass)
    leader: dict[int, int] = {}
    for root in roots.intersection(unsettled):
        stack = [root]
        while stack:
            eclass = stack.pop()
            if eclass not in leader:
                leader[eclass] = root
                stack.extend(neighbours[eclass])
    groups = defaultdict(list)
    for eclass in unsettled:
        if eclass in leader:
            groups[leader[eclass]].append(eclass)
    return list(groups.values())


def _renumber(group: list[int], unsettled: dict[int, Edges], roots: set[int]) -> Part:
    """Number classes and order options by cost, so that equal parts tend to be written alike."""
    classes = sorted(group, key=lambda c: sorted([cost for cost, _ in unsettled[c]]))
    number = {eclass: i for i, eclass in enumerate(classes)}
    origins = []
    for eclass in classes:
        edges: Edges = {}
        for (cost, children), option in unsettled[eclass].items():
            inside = tuple(sorted([number[child] for child in children if child in number]))
            edges.setdefault((cost, inside), option)
        origins.append(edges)
    problem = Problem(
        tuple([tuple(sorted(edges)) for edges in origins]),
        tuple([number[eclass] for eclass in classes if eclass in roots]),
    )
    # `split` lists the chosen option of each class first.
    return Part(problem, [next(iter(edges)) for edges in origins], classes, origins)
