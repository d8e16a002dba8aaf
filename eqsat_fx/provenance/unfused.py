"""Why a softmax between two matmuls did not become fused attention."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import fx

from eqsat_fx.choose.prices import Choice
from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.encode.original import Original
from eqsat_fx.fx.describing import module_path, operator_name, source_line
from eqsat_fx.report.records import Unfused, duration
from eqsat_fx.rewrites.attention.flex import FlexAttention
from eqsat_fx.rewrites.attention.fused import FusedAttention
from eqsat_fx.rewrites.attention.native import NativeAttention
from eqsat_fx.rewrites.attention.partial import Attention, Partial, Scores, Weights
from eqsat_fx.rewrites.conditions import Unprofitable
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.pointwise import Pointwise
from eqsat_fx.rewrites.rules import RULES, attention
from eqsat_fx.rewrites.rules import softmax as softmax_rules
from eqsat_fx.rewrites.terms.indexed import View
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.saturate.saturation import Saturation

MAX_DISTANCE = 24
"""A matmul more nodes away from a softmax than this is not next to it."""

_SOFTMAXES = ("softmax", "safe_softmax", "_softmax", "_safe_softmax")
_MATMULS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear")
_ATTENTION = [rule for rule in RULES if rule.family == attention.family.name]
_KNOWN = {
    tag
    for rule in RULES
    if rule.family in (attention.family.name, softmax_rules.family.name)
    for pattern in rule.patterns
    for part in pattern.walk()
    for tag in part.tags
}
"""The operators that may stand between the two matmuls."""


class _Cause(NamedTuple):
    reason: str
    rule: str | None = None
    costs: tuple[float, float] | None = None


def unfused(encoded: Encoded, saturation: Saturation, choice: Choice) -> list[Unfused]:
    origins = saturation.egraph.origins
    still_computed = {
        origins[term.number]
        for term in saturation.egraph.terms
        if term.eclass in choice.chosen and _is_softmax(term)
    }
    if not still_computed:
        return []
    inquiry, found = _Inquiry(encoded, saturation, choice), []
    for node in (x for x in encoded.graph.nodes if x in still_computed):
        before = inquiry.way_to_matmul(node, lambda x: x.all_input_nodes)
        after = inquiry.way_to_matmul(node, lambda x: x.users)
        if before and after:
            cause = inquiry.cause(before[::-1], node, after)
            found.append(Unfused(node.name, *cause, source_line(node), module_path(node)))
    return found


def _is_softmax(term: Term) -> bool:
    name = operator_name(term.op.node) if isinstance(term.op, Original) else term.op.name
    return name in _SOFTMAXES


class _Inquiry:
    def __init__(self, encoded: Encoded, saturation: Saturation, choice: Choice) -> None:
        self.encoded, self.saturation, self.choice = encoded, saturation, choice
        self.terms = encoded.terms
        self.made_for: dict[fx.Node, list[Term]] = defaultdict(list)
        self.members: dict[Term, list[Term]] = defaultdict(list)
        for term, origin in zip(saturation.egraph.terms, saturation.egraph.origins, strict=True):
            self.made_for[origin].append(term)
            self.members[term.eclass].append(term)

    def way_to_matmul(
        self, softmax: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]
    ) -> list[fx.Node]:
        """The nodes from `softmax`, exclusive, to the nearest matmul, by values of its size."""
        size = self.terms[softmax].numel
        ways: dict[fx.Node, list[fx.Node]] = {softmax: []}
        pending = [softmax]
        for node in pending:
            for other in neighbours(node):
                term = self.terms[other]
                if other in ways or term.facts.backward or len(ways[node]) == MAX_DISTANCE:
                    continue
                ways[other] = [*ways[node], other]
                reads = node in other.all_input_nodes
                if self._is_matmul(other) and (reads or term.numel == size):
                    return ways[other]
                if term.numel == size or (term.dtype is None and other.op.startswith("call")):
                    pending.append(other)
        return []

    def cause(self, before: list[fx.Node], softmax: fx.Node, after: list[fx.Node]) -> _Cause:
        """Follows the steps of recognition along the way, to where they stopped."""
        way, product = [*before, softmax, *after], after[-1]
        if self._has(product, FusedAttention, FlexAttention, NativeAttention):
            return self._costs(way, softmax)
        selected = self.saturation.egraph.rules
        if not any(rule in selected for rule in _ATTENTION):
            return _Cause("the options leave out the attention rules")
        if self._has(product, Attention):
            suspects = [product]
        elif self._has(softmax, Weights):
            suspects = [x for x in after if not self._has(x, Weights)]
        else:
            suspects = [softmax, *(x for x in before if not self._has(x, Scores))]
        for node in suspects:
            if cause := self._obstacle(node) or self._refusal(node):
                return cause
        if self.saturation.stopped_by:
            return _Cause(f"the search was stopped by {self.saturation.stopped_by}")
        if skipped := [x.name for x in _ATTENTION if x.keeps_gradients and x not in selected]:
            return _Cause(f"the options leave out {', '.join(skipped)}")
        for node in suspects if self._has(softmax, Weights) else ():
            if any(isinstance(part.op, Pointwise) for part in self.terms[node].op.parts):
                return _Cause(f"the fused kernel cannot apply {operator_name(node)} to the weights")
        return _Cause("a reshape between the matmuls mixes the axes of queries and keys")

    def _is_matmul(self, node: fx.Node) -> bool:
        parts = self.terms[node].op.parts
        return operator_name(node) in _MATMULS or any(isinstance(x.op, Contract) for x in parts)

    def _has(self, node: fx.Node, *kinds: type) -> bool:
        terms = [*self.made_for[node], *self.members[self.terms[node].eclass]]
        return any(isinstance(term.op, kinds) for term in terms)

    def _refusal(self, node: fx.Node) -> _Cause | None:
        given = self.saturation.refusals.get(node, {}).items()
        refusals = {rule: str(x) for rule, x in given if not isinstance(x, Unprofitable)}
        refused = [rule.name for rule in _ATTENTION if rule.name in refusals]
        if not refused:
            return None
        # The reason of a second kernel adds something only where it is about that kernel.
        reasons = [refusals[x] for x in refused if x == refused[0] or x in refusals[x]]
        return _Cause(", and ".join(reasons), refused[0])

    def _obstacle(self, node: fx.Node) -> _Cause | None:
        """A node that no rule of attention even looks at."""
        name, term = operator_name(node), self.terms[node]
        if node in self.encoded.regions.away:
            return _Cause(f"{name} runs in another grad or autocast mode")
        if node in self.encoded.effects.opaque:
            return _Cause(
                f"{name} touches a tensor that is written in place or whose strides matter"
            )
        parts = [x for x in term.op.parts if x.operands and not isinstance(x.op, View)]
        foreign = any(_KNOWN.isdisjoint((x.op.name, type(x.op).__name__)) for x in parts)
        if foreign or (not term.op.parts and term.definition is term):
            return _Cause(f"the fused kernel cannot apply {name} between the two matmuls")
        return None

    def _costs(self, way: list[fx.Node], softmax: fx.Node) -> _Cause:
        """Prices the best fused form against what it would make unnecessary."""
        chosen, costs = self.choice.chosen, self.choice.costs
        fused = self._cheapest(self.terms[way[-1]].eclass, way, {})
        if fused is None:
            return _Cause("the fused form needs the softmax itself")
        spent = sum(costs[term] for term in fused)
        freed, readers = way, []
        for i, node in enumerate(way[:-1]):
            if others := [x for user in node.users for x in self._outside(user, way)]:
                freed, readers = way[i + 1 :], others
        classes = dict.fromkeys(self.terms[node].eclass for node in freed)
        saved = sum(costs[chosen[c]] for c in classes if c in chosen)
        reason = f"fusing would save {duration(saved)} and cost {duration(spent)}"
        if readers:
            names = " and ".join(dict.fromkeys(map(self._reader, readers)))
            needed = "scores" if softmax in freed else "weights"
            reason = f"the {needed} are needed anyway, by {names}, so {reason}"
        return _Cause(reason, None, (saved, spent))

    def _outside(self, user: fx.Node, way: list[fx.Node], depth: int = 8) -> list[fx.Node]:
        """Where the work of `user` ends up, unless it returns to the way like a row's maximum."""
        if user in way:
            return []
        if user.op == "output" or self.terms[user].facts.backward or not depth:
            return [user]
        return next(filter(None, (self._outside(x, way, depth - 1) for x in user.users)), [])

    def _reader(self, node: fx.Node) -> str:
        if node.op == "output":
            return "an output"
        return "the backward pass" if self.terms[node].facts.backward else "other operators"

    def _cheapest(
        self, eclass: Term, way: list[fx.Node], known: dict[Term, set[Term] | None]
    ) -> set[Term] | None:
        """The terms that compute `eclass` for least with no softmax, from values off the way."""
        on_way = self.saturation.egraph.origins[eclass.number] in way
        if known and eclass in self.choice.chosen and not on_way:
            return set()
        if known and on_way and isinstance(eclass.op, Original) and eclass.op.node is not way[-1]:
            return None
        if eclass not in known:
            known[eclass], costs, options = None, self.choice.costs, []
            for term in self.members[eclass]:
                if term in costs and not isinstance(term.op, Partial) and not _is_softmax(term):
                    needs = [self._cheapest(x, way, known) for x in term.operands]
                    if None not in needs:
                        options.append({term}.union(*filter(None, needs)))
            known[eclass] = min(options, key=lambda x: sum(map(costs.__getitem__, x)), default=None)
        return known[eclass]
