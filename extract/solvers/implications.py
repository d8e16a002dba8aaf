"""Which options of a class imply which other classes: the rows that make the relaxation tight.

With a row for each child alone, a class can take half of `f(view(x))` and half of `f(x)`, and pay
for only half of `x`; along a chain the bound then halves at every step. So options are grouped by
what they need at any nearby depth.
"""

from collections import defaultdict

from eqsat_fx.extract.solvers.problem import Problem, postorder

HORIZON = 12
"""How many needed classes each class remembers, nearest first."""


def implications(problem: Problem) -> list[list[tuple[tuple[int, ...], int]]]:
    """For each class, pairs of some places in its options and a class that they all need.

    Roots are left out, since they are used in any case, and so is a pair that another implies.
    """
    roots = set(problem.roots)
    children = [
        [[child for child in option[1] if child not in roots] for option in options]
        for options in problem.options
    ]
    merged = [(0.0, tuple([child for own in lists for child in own])) for lists in children]
    order = postorder(merged, range(len(merged)))
    position = {eclass: place for place, eclass in enumerate(order)}
    needs = [{eclass} for eclass in range(len(order))]
    result: list[list[tuple[tuple[int, ...], int]]] = [[] for _ in order]
    for eclass in order:
        users = defaultdict(list)
        for place, own in enumerate(children[eclass]):
            for needed in set().union(*[needs[child] for child in own]):
                users[needed].append(place)
        implied: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for needed in sorted(users, key=position.__getitem__, reverse=True):
            group = tuple(users[needed])
            if needed not in implied[group]:
                implied[group] |= needs[needed]
                result[eclass].append((group, needed))
            if len(group) == len(children[eclass]) and len(needs[eclass]) < HORIZON:
                needs[eclass].add(needed)
    return result
