"""Find the classes that every solution needs, and drop options that no best solution needs.

Both follow from one analysis. A class *needs* itself and whatever all of its options need; an
option needs whatever any of its children needs. The sets are bits of Python integers.
"""

from collections import deque
from collections.abc import Sequence

from eqsat_fx.extract.solvers.problem import Choice, Option, Problem, strong_components

MAX_RIVALS = 32
"""An option is compared with this many of the cheapest in its class, to keep the time linear."""


def prune(problem: Problem, choice: Choice) -> tuple[Problem, Choice]:
    """An equivalent problem whose roots are all the needed classes, and a choice no costlier."""
    options = list(problem.options)
    choice = list(choice)
    components = strong_components(problem, choice)
    order = [eclass for component in components for eclass in component]
    position = [0] * len(options)
    last_use = [0] * len(options)
    for step, eclass in enumerate(order):
        position[eclass] = last_use[eclass] = step
    for step, eclass in enumerate(order):
        for _, children in options[eclass]:
            for child in children:
                last_use[child] = step
    expiring: list[list[int]] = [[] for _ in order]
    for eclass in order:
        expiring[max(last_use[eclass], position[eclass])].append(eclass)

    roots = set(problem.roots)
    needs = [-1] * len(options)
    needed = 0
    for component in components:
        if len(component) > 1:
            _solve_needs(component, options, position, needs)
        for eclass in component:
            options[eclass], choice[eclass], common = _prune_class(
                options[eclass], choice[eclass], position[eclass], position, needs
            )
            needs[eclass] = common | 1 << position[eclass]
            if eclass in roots:
                needed |= needs[eclass]
        # Holding every set to the end would take memory quadratic in the depth.
        for eclass in component:
            for expired in expiring[position[eclass]]:
                needs[expired] = 0
    bits = reversed(f"{needed:b}")
    return Problem(options, [c for c, bit in zip(order, bits, strict=False) if bit == "1"]), choice


def _solve_needs(
    component: list[int], options: Sequence[Sequence[Option]], position: list[int], needs: list[int]
) -> None:
    """Shrink the sets of one cyclic component from "everything" to their fixed point."""
    parents: dict[int, list[int]] = {eclass: [] for eclass in component}
    for eclass in component:
        for child in {child for _, children in options[eclass] for child in children}:
            if child in parents:
                parents[child].append(eclass)
    queue = deque(component)
    queued = set(component)
    while queue:
        eclass = queue.popleft()
        queued.remove(eclass)
        common = -1
        for _, children in options[eclass]:
            below = 0
            for child in children:
                below |= needs[child]
            common &= below
        common |= 1 << position[eclass]
        if common != needs[eclass]:
            needs[eclass] = common
            stale = [parent for parent in parents[eclass] if parent not in queued]
            queue.extend(stale)
            queued.update(stale)


def _prune_class(
    options: Sequence[Option], chosen: Option, own_bit: int, position: list[int], needs: list[int]
) -> tuple[list[Option], Option, int]:
    """The options worth keeping, the chosen one among them, and what they all need.

    An option that needs its own class is a cycle. An option is dominated by one that costs no
    more and has only children that it needs anyway. The chosen option wins ties.
    """
    if len(options) > 1:
        options = sorted(options, key=lambda o: (o[0], o != chosen, len(o[1])))
    kept: list[Option] = []
    common = -1
    for option in options:
        below = 0
        for child in option[1]:
            below = below | needs[child] if below else needs[child]
        if below >> own_bit & 1:
            continue
        for rival in kept[:MAX_RIVALS]:
            if all(c in option[1] or below >> position[c] & 1 for c in rival[1]):
                if option == chosen:
                    chosen = rival
                break
        else:
            common = common & below if kept else below
            kept.append(option)
    return kept, chosen, common
