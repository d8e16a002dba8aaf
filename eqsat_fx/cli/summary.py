"""The few lines that say what changed, what it saves, and how well it agrees."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eqsat_fx.checks.verify import Check
from eqsat_fx.report import Report

_MOST_RULES = 10


def changes(reports: Sequence[Report]) -> RenderableType:
    """The rules behind the rewrites, those that save most first."""
    counts: Counter[str] = Counter()
    savings: dict[str, float] = {}
    for rewrite in (rewrite for report in reports for rewrite in report.rewrites):
        counts[rewrite.rule] += 1
        savings[rewrite.rule] = savings.get(rewrite.rule, 0) + rewrite.saving
    notes = [f"A graph was left as it is: {r.declined}." for r in reports if r.declined]
    for budget in dict.fromkeys(r.stopped_by for r in reports if r.stopped_by):
        flag = budget.replace("_", "-")
        notes.append(f"The search stopped early, at its {budget}. Raise it with --{flag}.")
    if not counts:
        return Text("\n".join(["Nothing was rewritten.", *notes]))
    laws = {name: law for report in reports for name, law in report.laws.items()}
    table = Table(box=None, show_header=False)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(style="dim")
    ranked = sorted(counts, key=lambda name: -savings[name])
    for name in ranked[:_MOST_RULES]:
        table.add_row(f"{counts[name]} x", Text(name), Text(laws.get(name, "")))
    if others := ranked[_MOST_RULES:]:
        table.add_row(f"{sum(counts[name] for name in others)} x", f"{len(others)} other rules")
    return Group(Text("Rewrites:"), table, *map(Text, notes))


def totals(report: Report) -> RenderableType:
    table = Table("predicted", box=None, pad_edge=False)
    table.add_column("before", justify="right")
    table.add_column("after", justify="right")
    sides = (report.before, report.after)
    table.add_row("kernels", *(f"{side.kernels:,}" for side in sides))
    table.add_row("FLOPs", *(_scaled(side.flops) for side in sides))
    table.add_row("bytes moved", *(_scaled(side.bytes) for side in sides))
    return table


def checked(check: Check, against: str) -> str:
    if check.mismatch:
        return f"Differs from {against}: {check.mismatch}."
    text = f"Matches {against}: largest error {check.error:.2g}"
    if check.gradient_error is not None:
        text += f", in gradients {check.gradient_error:.2g}"
    if check.random:
        text += f". Not compared, as random numbers decide them: {', '.join(check.random[:3])}"
        text += f" and {len(check.random) - 3} more" * (len(check.random) > 3)
    return f"{text}."


def check_fields(check: Check | None) -> dict[str, object] | None:
    """For JSON, which has no infinity."""
    if check is None:
        return None
    return {name: None if x == math.inf else x for name, x in asdict(check).items()}


def _scaled(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**power:.4g} {' kMGTP'[power]}".strip()
