"""What the optimizer did to one graph, as text, as JSON and as a page."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from eqsat_fx.report.records import (
    NEGLIGIBLE,
    Findings,
    duration,
    saving,
    shared_source,
    split_source,
)

MAX_LINES = 12
"""The most kinds of rewrite that `str(report)` lists."""


@dataclass(frozen=True, repr=False)
class Report(Findings):
    def to_dict(self) -> dict[str, Any]:
        """All but the graphs, as data that `json.dumps` takes."""
        return {name: value for name, value in vars(self).items() if name != "graphs"} | {
            "rewrites": [{"rule": x.rule, **asdict(x)} for x in self.rewrites],
            "before": asdict(self.before),
            "after": asdict(self.after),
            "unfused": [asdict(x) for x in self.unfused],
            "iterations": [x._asdict() for x in self.iterations],
            "checks": self.checks and asdict(self.checks),
            "blocked": self.blocked and asdict(self.blocked),
            "target": self.target and asdict(self.target),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file, which needs no network and runs no script."""
        from eqsat_fx.report.html import page

        Path(path).write_text(page(self), encoding="utf-8")

    def _repr_html_(self) -> str:
        from eqsat_fx.report.html import fragment

        return fragment(self)

    def __repr__(self) -> str:
        if self.cached:
            return "served from Inductor's cache: the optimizer did not run"
        if self.declined:
            return f"{self.stage} graph left unchanged: {self.declined}"
        before, after, groups = self.before, self.after, self.alike()
        lines = [
            f"{self.stage} graph: {before.nodes} -> {after.nodes} nodes, predicted "
            f"{duration(before.seconds)} -> {duration(after.seconds)}, {self.saturation}"
        ]
        for group in groups[:MAX_LINES]:
            saved = f", saves {duration(saving(group))}" if saving(group) >= NEGLIGIBLE else ""
            if tolerance := max(x.tolerance for x in group):
                saved += f", approximate to {tolerance:g}"
            lines.append(f"  {len(group)} x {group[0].rule}{saved}{_at(shared_source(group))}")
        if rest := sum(map(len, groups[MAX_LINES:])):
            lines.append(f"  and {rest} more")
        for first, *others in self.unfused_alike():
            lines.append(f"  {1 + len(others)} x not fused: {first.reason}{_at(first.source)}")
        if self.blocked:
            output, *rest_of_them = self.blocked.outputs
            more = f" and {len(rest_of_them)} more" if rest_of_them else ""
            lines.append(
                f"  blocked: the output {output.node}, {output.type}{_at(output.source)}{more}, "
                f'holds padded rows; padding="zero" would save {duration(self.blocked.saving)}'
            )
        if self.checks and (self.rewrites or self.checks.left_out):
            lines.append(f"  {self.checks}")
        if self.target:
            lines.append(f"  for {self.target}")
        return "\n".join(lines)


def _at(source: str) -> str:
    return f" ({split_source(source)[0]})" if source else ""
