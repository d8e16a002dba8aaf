"""Compares the rebuilt graph with the program: what changed, by which rules, and what it saves."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, fx

from eqsat_fx.choose.prices import Choice, running
from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.encode.original import Original
from eqsat_fx.fx.describing import lines, module_path, source_line
from eqsat_fx.fx.emit import Emitted
from eqsat_fx.fx.values import value_of
from eqsat_fx.report.records import Line, Rewrite, Totals
from eqsat_fx.rewrites.laws.rule import Rule
from eqsat_fx.rewrites.operators.boundary import BOUNDARY
from eqsat_fx.rewrites.rules import RULES, SCHEDULE
from eqsat_fx.rewrites.terms.indexed import View
from eqsat_fx.rewrites.terms.tensors import storages, tensors_in
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.saturate.egraph import EGraph, Step
from eqsat_fx.walk import reached

SHARED = "common_subexpression"
"""Stands for the rule where the e-graph by itself found that a value is computed twice."""

_RANK = {phase: i for i, phase in enumerate(SCHEDULE)}
_BUILT_IN = frozenset(RULES)


@dataclass
class Change:
    """An e-class that the rebuilt graph gets another way, and all that only served to get it."""

    node: fx.Node
    old: list[fx.Node]
    new: list[Term]
    depth: int
    emitted: list[fx.Node] = field(default_factory=list)
    pairs: list[tuple[fx.Node, fx.Node]] = field(default_factory=list)
    """Tensors of the program, each with the node that holds it now. The first is `node`."""


class Comparison:
    def __init__(
        self,
        egraph: EGraph,
        encoded: Encoded,
        choice: Choice,
        values: Mapping[Term, Emitted],
        rebuilt: fx.Graph,
    ) -> None:
        self.egraph, self.encoded, self.choice = egraph, encoded, choice
        self.values, self.rebuilt = values, rebuilt
        self.copies: dict[fx.Node, fx.Node] = {
            term.op.node: values[eclass].node
            for eclass, term in choice.chosen.items()
            if isinstance(term.op, Original)
        }
        """For each node that stays, its copy in the rebuilt graph."""
        live = reached([encoded.graph.output_node(), *self.copies], lambda x: x.all_input_nodes)
        self.live = set(live)
        self.gone = {x for x in live if x not in self.copies and x.op.startswith("call")}
        copied = set(self.copies.values())
        self.fresh = {x for x in rebuilt.nodes if x not in copied and x.op.startswith("call")}

    def rewrites(self) -> list[Rewrite]:
        changes, costs, terms = self.changes, self.choice.costs, self.encoded.terms
        sharing = Counter[object](x for change in changes for x in (*change.old, *change.new))
        found, told = [], set[fx.Node]()
        for change in changes:
            removed, added = (
                [x for x in nodes if x not in told] for nodes in (change.old, change.emitted)
            )
            told.update(removed, added)
            if self._only_respells(removed, added):
                continue
            saving = sum(costs[terms[x]] / sharing[x] for x in change.old)
            saving -= sum(costs[x] / sharing[x] for x in change.new)
            names = (tuple(x.name for x in nodes) for nodes in (removed, added))
            node = change.node
            causes = self.rules(change)
            rules = tuple(dict.fromkeys(rule.name for rule in causes)) or (SHARED,)
            tolerance = max((rule.tolerance for rule in causes), default=0)
            saving /= self.copies_of(node)
            rewrite = Rewrite(
                node.name, rules, saving, next(names), next(names), *_place(node), tolerance
            )
            found += [rewrite] * self.copies_of(node)
        return found

    def copies_of(self, node: fx.Node) -> int:
        """How many nodes of the program it stands for."""
        return 1 if node.target is BOUNDARY else self.encoded.zones.copies(self.encoded.terms[node])

    @property
    def sides(self) -> tuple[Sequence[Term], Sequence[Term]]:
        """The terms of the program, and of the rebuilt graph."""
        before = [term for node, term in self.encoded.terms.items() if node in self.live]
        return before, list(self.choice.chosen.values())

    def totals(self, *, freezing: bool) -> tuple[Totals, Totals]:
        (before, after), copies = self.sides, self.encoded.zones.copies
        amounts = {x: _amounts(x, freezing) for x in dict.fromkeys([*before, *after])}

        def total(graph: fx.Graph, terms: Sequence[Term]) -> Totals:
            kernels, flops, size = (
                round(sum(copies(x) * amounts[x][i] for x in terms)) for i in range(3)
            )
            seconds = sum(self.choice.costs[x] for x in terms)
            return Totals(len(graph.nodes), kernels, flops, size, seconds)

        return total(self.encoded.graph, before), total(self.rebuilt, after)

    def graphs(self, rewrites: Sequence[Rewrite]) -> tuple[list[Line], list[Line]]:
        removed = {name for rewrite in rewrites for name in rewrite.removed}
        added = {name for rewrite in rewrites for name in rewrite.added}
        return (
            lines(self.encoded.graph, lambda node: node.name in removed),
            lines(self.rebuilt, lambda node: node.name in added),
        )

    @cached_property
    def changes(self) -> list[Change]:
        chosen, terms = self.choice.chosen, self.encoded.terms
        members: dict[Term, list[fx.Node]] = defaultdict(list)
        for node in self.encoded.graph.nodes:
            if node in self.gone and terms[node].eclass in chosen:
                members[terms[node].eclass].append(node)
        heads = {c: nodes for c, nodes in members.items() if self._stands_alone(c, nodes)}
        inner = self.gone.difference(*heads.values())
        ends = {c for c, term in chosen.items() if c in heads or isinstance(term.op, Original)}
        changes = []
        for eclass, nodes in heads.items():
            old = reached(nodes, lambda x: [y for y in x.all_input_nodes if y in inner])
            new = reached(
                [] if isinstance(chosen[eclass].op, Original) else [chosen[eclass]],
                lambda x: [chosen[y] for y in x.operands if y not in ends],
            )
            changes.append(Change(nodes[0], old, new, eclass.facts.depth))
        self._attribute(changes, heads)
        return changes

    def _stands_alone(self, eclass: Term, nodes: list[fx.Node]) -> bool:
        """False for what only feeds another change: a view, or a value that was at hand anyway."""
        if any(user in self.copies for node in nodes for user in node.users):
            return True
        term = self.choice.chosen[eclass]
        if isinstance(term.op, View):
            return term.operands[0] not in self.choice.written
        return not isinstance(term.op, Original) and not all(map(self._is_view, nodes))

    def _attribute(self, changes: list[Change], heads: Mapping[Term, list[fx.Node]]) -> None:
        """Gives each new node to the first change that needs it."""
        left, present = set(self.fresh), set(self.rebuilt.nodes)
        for change, (eclass, nodes) in zip(changes, heads.items(), strict=True):
            held = [(change.node, self.values[eclass].node)]
            for node in nodes:
                for user in (x for x in node.users if self.copies.get(x) in present):
                    pairs = zip(_arguments(user), _arguments(self.copies[user]), strict=True)
                    held += [(old, new) for old, new in pairs if old is node]
            results = [new for _, new in held]
            if isinstance(value_of(change.node), Tensor):
                change.pairs = [x for x in dict.fromkeys(held) if x[1] in present]
            change.emitted = reached(
                [x for x in results if isinstance(x, fx.Node) and x in left],
                lambda x: [y for y in x.all_input_nodes if y in left],
            )
            left.difference_update(change.emitted)

    def _is_view(self, node: fx.Node) -> bool:
        term = self.encoded.terms[node]
        parts = term.op.parts or [term.definition]
        return all(isinstance(part.op, View) for part in parts)

    def _only_respells(self, removed: list[fx.Node], added: list[fx.Node]) -> bool:
        """True if views or sizes merely came back as other nodes, no fewer and no cheaper."""
        old, new = ([x for x in nodes if tensors_in(value_of(x))] for nodes in (removed, added))
        if not all(map(self._is_view, old)):
            return False
        return len(new) >= len(old) and sum(map(_allocates, new)) >= sum(map(_allocates, old))

    @cached_property
    def _proofs(self) -> dict[fx.Node, list[Step]]:
        proofs = defaultdict(list)
        for term, step in self.egraph.identities:
            proofs[self.egraph.origins[term.number]].append(step)
        return proofs

    def rules(self, change: Change) -> list[Rule]:
        """The rules that led to it, the decisive one first."""
        made_by = self.egraph.steps
        last = list(filter(None, (made_by[x.number] for x in change.new)))
        # A proof about a node that went is the cause only if no new term is.
        last = last or [step for x in change.old for step in self._proofs[x]]
        steps = reached(last, lambda step: filter(None, (made_by[x.number] for x in step.matched)))
        return sorted(dict.fromkeys(step.rule for step in steps), key=_weight)


def _weight(rule: Rule) -> tuple[bool, int, int]:
    """Least for the decisive rule."""
    return rule in _BUILT_IN, -rule.prominence, -_RANK.get(rule.phase, 0)


def _place(node: fx.Node) -> tuple[str, str]:
    return source_line(node), module_path(node)


def _arguments(node: fx.Node) -> list[Any]:
    """Numbers too, since a copy has a number for a size that is known."""
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def _allocates(node: fx.Node) -> bool:
    inputs = storages([value_of(x) for x in node.all_input_nodes])
    return set(storages(value_of(node))).isdisjoint(inputs)


def _amounts(term: Term, freezing: bool) -> tuple[float, float, float]:
    """Kernels, FLOPs and bytes."""
    works = [x.op.work(x) for x in running(term, freezing=freezing)]
    return (
        sum(work.loops + work.calls for work in works),
        sum(work.flops for work in works),
        sum(work.read + work.written for work in works),
    )
