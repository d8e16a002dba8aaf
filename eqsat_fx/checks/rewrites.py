"""Checks the rewrites of one rebuilt graph."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from torch import Tensor, fx

from eqsat_fx.checks.blame import false_rule
from eqsat_fx.checks.examiner import Examiner, Outcome
from eqsat_fx.checks.listing import listing
from eqsat_fx.checks.sides import Sides, is_number
from eqsat_fx.engine import Engine
from eqsat_fx.fx.describing import source_line
from eqsat_fx.provenance.changes import Change, Comparison
from eqsat_fx.report.records import Checks, Rewrite
from eqsat_fx.walk import reached


@dataclass(frozen=True)
class Fault:
    """A rewrite whose sides differ."""

    rule: str | None
    """None if no rule had a part in it."""
    message: str
    operands: Sequence[Tensor]
    is_certain: bool
    """False if it is too large to run, and differs at reduced sizes."""


def check(engine: Engine, comparison: Comparison, rewrites: Sequence[Rewrite]) -> Checks | Fault:
    changes = [change for change in comparison.changes if change.pairs]
    if not (changes or rewrites):
        return Checks()
    savings = {rewrite.node: abs(rewrite.saving) for rewrite in rewrites}
    # Where one rewrite ends, the next starts from the value that the program has there.
    copies = {new: old for old, new in comparison.copies.items()}
    anchors = {change.pairs[0][1]: change.node for change in reversed(changes)} | copies
    groups = _grouped(changes, anchors)
    groups.sort(key=lambda group: -sum(savings.get(x.node.name, -1e-12) for x in group))
    outcomes: dict[str, Outcome] = {}
    covered: dict[str, Outcome] = {}
    approximates = any(rule.tolerance for rule in engine.egraph.rules)
    with ThreadPoolExecutor(1) as thread:
        examiner = Examiner(engine, thread)
        for group in groups:
            if approximates and any(
                x.tolerance for change in group for x in comparison.rules(change)
            ):
                outcomes |= {
                    change.node.name: Outcome("it is an approximation") for change in group
                }
                continue
            pairs = [pair for change in group for pair in change.pairs]
            heads = {change.node for change in group}
            own = {new for _, new in pairs if anchors.get(new) in heads and new not in copies}
            hidden = {node: anchors.pop(node) for node in own}
            sides, outcome = examiner.outcome(pairs, anchors)
            if sides and outcome.difference:
                return _fault(examiner, comparison, group, sides, outcome)
            anchors |= hidden
            # A rewrite inside a branch has no node to show for itself, but runs with the branch.
            covered |= {node.name: outcome for node in (sides.old if sides else ())}
            outcomes |= {change.node.name: outcome for change in group}
    covered |= outcomes
    found = [covered.get(rewrite.node, Outcome("it gives no tensor")) for rewrite in rewrites]
    checked = [x for x in found if not x.unchecked]
    unchecked = Counter(x.unchecked for x in found if x.unchecked)
    return Checks(len(checked), sum(x.is_shrunk for x in checked), dict(unchecked), examiner.spent)


def _grouped(changes: Sequence[Change], anchors: Mapping[fx.Node, fx.Node]) -> list[list[Change]]:
    """Changes that share new nodes run as one, but not those of two layers that share a mask."""

    def inner(node: fx.Node) -> Iterator[fx.Node]:
        return (x for x in node.all_input_nodes if x not in anchors and not is_number(x))

    groups: list[list[Change]] = []
    holders: dict[tuple[fx.Node, int], list[Change]] = {}
    for change in changes:
        keys = [(x, change.depth) for x in reached(inner(change.pairs[0][1]), inner)]
        group = next((holders[key] for key in keys if key in holders), [])
        groups += [] if group else [group]
        group.append(change)
        holders |= dict.fromkeys(keys, group)
    return groups


def _fault(
    examiner: Examiner,
    comparison: Comparison,
    group: Sequence[Change],
    sides: Sides,
    outcome: Outcome,
) -> Fault:
    difference = outcome.difference
    assert difference is not None
    assert outcome.sizes is not None
    nodes = {node.name for node in (*sides.operands, *sides.old)}
    # A false step further up can have made two operands one.
    above = {x.name for x in reached(sides.old, lambda node: node.all_input_nodes)} - nodes
    blame = partial(false_rule, examiner.engine, examiner.thread, sizes=outcome.sizes)
    if rule := blame(nodes) or blame(above):
        subject = f"the rule {rule}"
    elif rule := next((x.name for change in group for x in comparison.rules(change)), None):
        subject = f"the rule {rule}, or a step that it builds on,"
    else:
        subject = "rebuilding"
    place = source_line(group[0].node) or f"the node {group[0].node.name}"
    message = f"{subject} is wrong at {place}\nThe rewritten form {difference.what}."
    if outcome.is_shrunk:
        message += " That is at reduced sizes: the real ones are too large to confirm it."
    if program := listing(difference):
        message += f" This program shows it:\n\n{program}"
    return Fault(rule, message, difference.operands, not outcome.is_shrunk)
