"""What the optimizer did to one graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from eqsat_fx.saturate import Iteration


@dataclass(frozen=True)
class Rewrite:
    """One value of the program that is now computed another way."""

    node: str
    rules: tuple[str, ...]
    """The rules that led to it, the decisive one first."""
    saving: float
    """Predicted, in seconds. Work that rewrites share is charged to the first of them."""
    removed: tuple[str, ...]
    source: str
    """The user's line, as `file:line: code`, where the graph records it."""

    @property
    def rule(self) -> str:
        return self.rules[0]


@dataclass(frozen=True)
class Report:
    stage: str
    rewrites: Sequence[Rewrite] = ()
    nodes_before: int = 0
    nodes_after: int = 0
    cost_before: float = 0
    cost_after: float = 0
    enodes: int = 0
    iterations: Sequence[Iteration] = ()
    applied: Mapping[str, int] = field(default_factory=dict)
    """How often each rule added to the e-graph, whether or not extraction chose the result."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    stopped_by: str | None = None
    """The budget that ended saturation early."""
    declined: str | None = None
    """Why the graph was left as it was."""
    failed: bool = False
    cached: bool = False
    """Inductor's cache served the compile, so the optimizer did not run."""

    def __str__(self) -> str:
        if self.cached:
            return "served from Inductor's cache: the optimizer did not run"
        if self.declined:
            return f"{self.stage} graph left unchanged: {self.declined}"
        lines = [
            f"{self.stage} graph: {self.nodes_before} -> {self.nodes_after} nodes, predicted "
            f"{self.cost_before * 1e3:.3g} -> {self.cost_after * 1e3:.3g} ms"
            + (f", stopped by {self.stopped_by}" if self.stopped_by else "")
        ]
        counts = Counter(rewrite.rule for rewrite in self.rewrites)
        return "\n".join([*lines, *(f"  {n} x {rule}" for rule, n in counts.most_common())])
