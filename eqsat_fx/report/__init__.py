"""What the optimizer did to one graph, as text, as JSON and as a page."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from eqsat_fx.report.records import Findings
from eqsat_fx.report.text import text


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
            "verdict": self.verdict and {"speedup": self.verdict.speedup, **asdict(self.verdict)},
            "shared": [asdict(x) for x in self.shared],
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
        return text(self)
