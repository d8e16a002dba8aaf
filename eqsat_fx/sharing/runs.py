"""Calls that follow each other, and the kinds among them."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import fx

from eqsat_fx.sharing.calls import Call, calls_in


@dataclass(frozen=True, eq=False)
class Kind:
    """Calls of one body that read the same common values, and so can be rewritten alike."""

    calls: Sequence[Call]
    own: Sequence[int]
    """The places of the operands that each has for itself."""
    escaping: Sequence[int]
    """The places of the results that more than the next call reads."""


@dataclass(frozen=True, eq=False)
class Run:
    calls: Sequence[Call]
    carried: dict[int, int]
    """For each operand that a call gets from the one before it: the place of that result."""
    weights: Collection[fx.Node]

    @cached_property
    def kinds(self) -> list[Kind]:
        bodies = defaultdict(list)
        for call in self.calls:
            bodies[call.name].append(call)
        following = dict(zip(self.calls, self.calls[1:], strict=False))
        kinds = []
        for calls in bodies.values():
            columns = dict(enumerate(zip(*(x.operands for x in calls), strict=True)))
            others = {i: column for i, column in columns.items() if i not in self.carried}
            own = [i for i, column in others.items() if self._is_own(column)]
            alike: dict[Hashable, list[Call]] = defaultdict(list)
            for call in calls:
                alike[*(call.operands[i] for i in others if i not in own)].append(call)
            for same in alike.values():
                escaping = {i for x in same for i in self._escaping(x, following.get(x))}
                kinds.append(Kind(same, own, sorted(escaping)))
        return kinds

    def _is_own(self, column: Sequence[fx.Node]) -> bool:
        """Of two masks that layers take in turn, each has facts that its layers must see."""
        distinct, made = set(column), {x.node for x in self.calls}
        if any(not made.isdisjoint(x.all_input_nodes) for x in distinct):
            return True
        is_weight = all(x in self.weights for x in distinct)
        return len(distinct) > 1 and (len(distinct) == len(column) or is_weight)

    def _escaping(self, call: Call, following: Call | None) -> list[int]:
        handed = set(self.carried.values())
        if following is None:
            return [i for i in call.results if i not in handed]
        read = [x for i, x in enumerate(following.operands) if i not in self.carried]
        return [
            i for i, x in call.results.items() if i not in handed or len(x.users) > 1 or x in read
        ]


def runs_in(
    graph: fx.Graph, weights: Collection[fx.Node], is_pure: Callable[[fx.Node], bool]
) -> list[Run]:
    """Only pure nodes that read none of their results lie between the calls of a run."""
    calls = {x.node: x for x in calls_in(graph)}
    found: list[tuple[list[Call], dict[int, int]]] = []
    made: set[fx.Node] = set()
    for node in graph.nodes:
        if call := calls.get(node):
            carried = _carried(found[-1][0][-1], call) if made else {}
            if carried and (len(found[-1][0]) == 1 or carried == found[-1][1]):
                found[-1] = [*found[-1][0], call], carried
            else:
                found.append(([call], {}))
                made.clear()
            made.add(node)
        elif node.target is operator.getitem and node.args[0] in made:
            made.add(node)
        elif made and not (made.isdisjoint(node.all_input_nodes) and is_pure(node)):
            made.clear()
    return [Run(calls, carried, weights) for calls, carried in found]


def _carried(earlier: Call, later: Call) -> dict[int, int]:
    places = {node: i for i, node in earlier.results.items()}
    return {i: places[x] for i, x in enumerate(later.operands) if x in places}
