"""Neighbourhoods of a choice: the same problem with few enough options left to solve exactly."""

import heapq
import random
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from eqsat_fx.extract.solvers.greedy import complete
from eqsat_fx.extract.solvers.problem import Choice, Option, Problem, postorder

HUB_PARENTS = 8
DRAW_OPTIONS = 100, 600
WINDOW_CLASSES = 2, 20


def supported(problem: Problem, choice: Choice, weights: Sequence[Sequence[float]]) -> Problem:
    """Keep the chosen options, and those that the linear relaxation gives any weight."""
    options = [
        [o for o, weight in zip(own, shares, strict=True) if weight > 1e-6 or o == chosen]
        for own, shares, chosen in zip(problem.options, weights, choice, strict=True)
    ]
    return Problem(options, problem.roots)


def pinned(
    problem: Problem, choice: Choice, weights: Sequence[Sequence[float]]
) -> Iterator[Problem]:
    """Problems in which each widely shared class, or hub, is either paid for or ruled out.

    One optional class, such as a view of a mask, can tie all the layers of a model together.
    With it pinned they fall apart again. The first problem pays for the hubs now in use; the
    second also for those that the linear relaxation leans towards.
    """
    parents = Counter(
        child
        for options in problem.options
        for child in {child for _, children in options for child in children}
    )
    hubs = {eclass for eclass, count in parents.items() if count >= HUB_PARENTS}
    hubs.difference_update(problem.roots)
    if not hubs:
        return
    used = hubs.intersection(postorder(choice, problem.roots))
    yield _pin(problem, choice, used, hubs - used)
    wanted = {hub for hub in hubs if weights and sum(weights[hub]) >= 0.5 - 1e-6}
    if not wanted <= used:
        paid = hubs.intersection(postorder(choice, sorted(used | wanted)))
        yield _pin(problem, choice, paid, hubs - paid)


def _pin(problem: Problem, choice: Choice, paid: set[int], ruled_out: set[int]) -> Problem:
    for eclass in postorder(choice, range(len(choice))):
        if not ruled_out.isdisjoint(choice[eclass][1]):
            ruled_out.add(eclass)
    options = [
        [option for option in own if option == chosen or ruled_out.isdisjoint(option[1])]
        for own, chosen in zip(problem.options, choice, strict=True)
    ]
    return Problem(options, [*problem.roots, *sorted(paid)])


class Neighbourhoods:
    """Draws windows of used classes, each with the cheapest alternatives below it."""

    def __init__(self, problem: Problem, choice: Choice, seed: int) -> None:
        self._problem = problem
        self._random = random.Random(seed)
        self._adjacent: list[list[int]] = [[] for _ in problem.options]
        for eclass, options in enumerate(problem.options):
            for child in sorted({child for _, children in options for child in children}):
                self._adjacent[eclass].append(child)
                self._adjacent[child].append(eclass)
        self._centres: list[int] = []
        self.move_to(choice)

    def move_to(self, choice: Choice) -> None:
        """Centre later draws on `choice`."""
        self._used = set(postorder(choice, self._problem.roots))
        self.choice = complete(self._problem, choice, self._used)
        self._extra = [0.0] * len(choice)
        for eclass in postorder(self.choice, range(len(choice))):
            if eclass not in self._used:
                self._extra[eclass] = self._price(self.choice[eclass])

    def draw(self) -> Problem:
        """A problem with `self.choice` and a few hundred more options."""
        size = self._random.randint(*DRAW_OPTIONS)
        window = self._window(self._random.randint(*WINDOW_CLASSES))
        options = [[option] for option in self.choice]
        opened: set[int] = set()
        queue: list[tuple[float, float, int, Option]] = []

        def open_class(eclass: int, above: float) -> None:
            opened.add(eclass)
            for option in self._problem.options[eclass]:
                price = above + self._price(option)
                heapq.heappush(queue, (price * self._random.uniform(1, 1.5), price, eclass, option))

        for eclass in window:
            open_class(eclass, 0.0)
        while queue and size > 0:
            _, price, eclass, option = heapq.heappop(queue)
            if option != self.choice[eclass]:
                options[eclass].append(option)
            size -= 1
            for child in option[1]:
                if child not in opened and child not in self._used:
                    open_class(child, price - self._extra[child])
        return Problem(options, self._problem.roots)

    def _price(self, option: Option) -> float:
        """What an option adds to the present program, counting unused children as a tree."""
        return min(option[0] + sum([self._extra[child] for child in option[1]]), 1e300)

    def _window(self, count: int) -> list[int]:
        """Up to `count` used classes that have alternatives, near one that is due for a turn."""
        if not self._centres:
            self._centres = [c for c in sorted(self._used) if len(self._problem.options[c]) > 1]
            self._random.shuffle(self._centres)
        queue = deque(self._centres[-1:])
        del self._centres[-1:]
        seen = set(queue)
        window: list[int] = []
        while queue and len(window) < count:
            eclass = queue.popleft()
            if eclass in self._used and len(self._problem.options[eclass]) > 1:
                window.append(eclass)
            new = [other for other in self._adjacent[eclass] if other not in seen]
            self._random.shuffle(new)
            seen.update(new)
            queue.extend(new)
        return window
