"""Works out which rules led to the chosen program, and what each change saves."""

import re
from collections.abc import Iterable, Mapping

from torch import fx

from eqsat_fx.choose import Choice
from eqsat_fx.egraph import EGraph
from eqsat_fx.encode import Verbatim
from eqsat_fx.report import Rewrite
from eqsat_fx.rewrites.rules import SCHEDULE
from eqsat_fx.rewrites.sizes import shape_of
from eqsat_fx.rewrites.term import Term
from eqsat_fx.values import is_plain, value_of

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n\s*(.*)')
_RANK = {phase.name: i for i, phase in enumerate(SCHEDULE)}


def rewrites(egraph: EGraph, choice: Choice, rebuilt: fx.Graph) -> list[Rewrite]:
    heads = [c for c, term in choice.written.items() if choice.chosen.get(c, term) is not term]
    heads = [
        c
        for c in sorted(heads, key=lambda c: c.number)
        if not isinstance(choice.chosen[c].op, Verbatim)
    ]
    added = {c: term for c, term in choice.chosen.items() if c not in choice.written}
    removed = {c: term for c, term in choice.written.items() if c not in choice.chosen}
    found = []
    for eclass in heads:
        new, old = _take(choice.chosen[eclass], added), _take(choice.written[eclass], removed)
        saving = sum(choice.costs[x] for x in old) - sum(choice.costs[x] for x in new)
        node, names = old[0].op.node, tuple(x.op.node.name for x in old)
        found.append(Rewrite(node.name, _rules(egraph, new), saving, names, source_line(node)))
    return found + _eliminated(egraph, choice, rebuilt, {name for r in found for name in r.removed})


def _take(term: Term, pool: dict[Term, Term]) -> list[Term]:
    """`term`, and the terms of `pool` that it needs, which leave the pool."""
    taken = [term]
    for reader in taken:
        taken += [pool.pop(x) for x in dict.fromkeys(reader.operands) if x in pool]
    return taken


def _rules(egraph: EGraph, terms: Iterable[Term]) -> tuple[str, ...]:
    steps = list(dict.fromkeys(filter(None, (egraph.steps[x.number] for x in terms))))
    seen = set(steps)
    for step in steps:
        earlier = [egraph.steps[x.number] for x in step.matched]
        steps += [s for s in dict.fromkeys(earlier) if s and s not in seen]
        seen.update(filter(None, earlier))
    rules = sorted(dict.fromkeys(s.rule for s in steps), key=lambda rule: -_RANK.get(rule.phase, 0))
    return tuple(rule.name for rule in rules) or ("congruence",)


def _eliminated(egraph: EGraph, choice: Choice, rebuilt: fx.Graph, told: set[str]) -> list[Rewrite]:
    """Nodes that turned out to equal a value which the program has anyway."""
    kept = {node.name for node in rebuilt.nodes} | told
    # A reshape that a kept node needs comes back as a new node.
    shapes = {_reshape_key(node) for node in rebuilt.nodes if "original_aten" in node.meta}
    found: Mapping[str, Rewrite] = {
        node.name: Rewrite(node.name, (step.rule.name,), 0, (node.name,), source_line(node))
        for term, step in egraph.identities
        if (node := egraph.origins[term.number]).name not in kept
        and term.eclass in choice.chosen
        and egraph.steps[term.number] is None
        and _stands_for(node, term, choice)
        and not (_changes_shape(node) and _reshape_key(node) in shapes)
    }
    return list(found.values())


def _stands_for(node: fx.Node, term: Term, choice: Choice) -> bool:
    value = value_of(node)
    return is_plain(value) and getattr(choice.chosen[term.eclass].op, "node", None) is not node


def _reshape_key(node: fx.Node) -> object:
    return shape_of(value_of(node)) if is_plain(value_of(node)) else None


def _changes_shape(node: fx.Node) -> bool:
    return bool(node.all_input_nodes) and _reshape_key(node) != _reshape_key(
        node.all_input_nodes[0]
    )


def source_line(node: fx.Node) -> str:
    """The innermost line of the node's stack that is not torch's own."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])] or frames
    return "{}:{}: {}".format(*own[-1]) if own else ""
