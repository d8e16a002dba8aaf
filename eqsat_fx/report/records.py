"""What the optimizer did to one graph, as plain data that holds on to no graph or tensor."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from eqsat_fx.report.verdict import Verdict
from eqsat_fx.rewrites.target import Target

NEGLIGIBLE = 1e-7
"""Seconds."""


class Iteration(NamedTuple):
    phase: str
    matches: int
    enodes: int


@dataclass(frozen=True, slots=True)
class Totals:
    """What the cost model predicts for one run of a graph, once Inductor has fused it."""

    nodes: int = 0
    kernels: int = 0
    flops: int = 0
    bytes: int = 0
    """Read and written."""
    seconds: float = 0


@dataclass(frozen=True, slots=True)
class Rewrite:
    """One value of the program that is now computed another way."""

    node: str
    rules: tuple[str, ...]
    """The rules that led to it, the decisive one first."""
    saving: float
    """Predicted, in seconds. Work that rewrites share is split evenly among them."""
    removed: tuple[str, ...]
    added: tuple[str, ...]
    """Nodes of the new graph, as `removed` are of the old. A shared one is listed once."""
    source: str
    """The user's line, as `file:line: code`, where the graph records it."""
    module: str
    """Such as `encoder.layer.3.attention`, where the graph records it."""
    tolerance: float = 0
    """The greatest of those of its rules. Only a user's deliberate approximation has one."""

    @property
    def rule(self) -> str:
        return self.rules[0]


@dataclass(frozen=True, slots=True)
class Unfused:
    """A softmax between two matmuls that did not become fused attention."""

    node: str
    reason: str
    rule: str | None
    """The rule whose condition failed, if one did."""
    costs: tuple[float, float] | None
    """If cost decided: the predicted seconds that fusing would save, and that it would spend."""
    source: str
    module: str


@dataclass(frozen=True, slots=True)
class Output:
    node: str
    type: str
    source: str
    module: str


@dataclass(frozen=True, slots=True)
class Blocked:
    """Outputs that hold padded rows, which must therefore be computed."""

    outputs: tuple[Output, ...]
    saving: float
    """The seconds that `padding="zero"` is predicted to save."""


@dataclass(frozen=True, slots=True)
class Checks:
    """How many of the rewrites were run on random operands, and agreed with the program."""

    checked: int = 0
    shrunk: int = 0
    """Those of `checked` that were run at other sizes than the example's only."""
    unchecked: Mapping[str, int] = field(default_factory=dict)
    """The others, by the reason."""
    steps: int = 0
    """The work that it took."""
    left_out: tuple[str, ...] = ()
    """Rules that raised, or gave a wrong result. The graph was optimized again without them."""

    def __str__(self) -> str:
        total = self.checked + sum(self.unchecked.values())
        parts = [f"checked {self.checked} of {total} rewrites"]
        parts[0] += f" ({self.shrunk} at reduced sizes)" if self.shrunk else ""
        parts += [f"{count} not, as {reason}" for reason, count in self.unchecked.items()]
        return "; ".join([*parts, *(f"left out {name}, which is wrong" for name in self.left_out)])


@dataclass(frozen=True, slots=True)
class Shared:
    """A layer that was traced, optimized and compiled once for all its copies."""

    module: str
    """Such as `model.layers.*`, where the graph records it."""
    copies: int
    nodes: int

    def __str__(self) -> str:
        return f"{self.copies} copies of {self.module or 'a layer'} ({self.nodes} nodes each)"


class Line(NamedTuple):
    """One node of a graph."""

    name: str
    operator: str
    inputs: tuple[str, ...]
    type: str
    changed: bool


def saving(rewrites: Sequence[Rewrite]) -> float:
    return sum(rewrite.saving for rewrite in rewrites)


def shared_source(rewrites: Sequence[Rewrite]) -> str:
    first, *others = dict.fromkeys(rewrite.source for rewrite in rewrites)
    return "" if others else first


def duration(seconds: float) -> str:
    for unit, name in ((1, "s"), (1e-3, "ms"), (1e-6, "us")):
        if abs(seconds) >= unit * 0.9995:
            return f"{seconds / unit:.3g} {name}"
    return f"{round(seconds * 1e6, 1) + 0:g} us"


def split_source(source: str) -> tuple[str, str]:
    """`file:line` without the folders, and the code."""
    place, _, code = source.partition(": ")
    return os.path.basename(place), code


@dataclass(frozen=True, repr=False)
class Findings:
    """The fields of a `Report`."""

    stage: str
    rewrites: Sequence[Rewrite] = ()
    """Empty exactly when the new graph does the same work as the old."""
    before: Totals = Totals()
    after: Totals = Totals()
    unfused: Sequence[Unfused] = ()
    enodes: int = 0
    iterations: Sequence[Iteration] = ()
    applied: Mapping[str, int] = field(default_factory=dict)
    """How often each rule added to the e-graph, whether or not extraction chose the result."""
    laws: Mapping[str, str] = field(default_factory=dict)
    """The law of each rule that is decisive in a rewrite."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    stopped_by: str | None = None
    """The option whose budget ended saturation early."""
    declined: str | None = None
    """Why the graph was left as it was."""
    failed: bool = False
    cached: bool = False
    """Inductor's cache served the compile, and the other fields are of the one that filled it."""
    graphs: tuple[Sequence[Line], Sequence[Line]] | None = None
    """Before and after. The backend's reports, of which many are kept, go without."""
    checks: Checks | None = None
    """None with `check=False`, and where the optimizer gave no graph."""
    target: Target | None = None
    """The machine that the costs are for."""
    blocked: Blocked | None = None
    verdict: Verdict | None = None
    """A joint stage's counts the forward stage too. That of `explain` is the backend's."""
    shared: Sequence[Shared] = ()
    """The other fields count every copy, except those that describe the search."""
    unshared: str | None = None
    """Why layers that repeat were compiled one by one."""

    def alike(self) -> list[list[Rewrite]]:
        """The rewrites by rule and source line, the greatest saving first.

        Those that only tidy up, and save nothing to speak of, are grouped by rule alone.
        """
        groups = defaultdict(list)
        for rewrite in self.rewrites:
            tidies = abs(rewrite.saving) < NEGLIGIBLE
            groups[rewrite.rule, None if tidies else rewrite.source].append(rewrite)
        return sorted(groups.values(), key=lambda group: -round(saving(group), 8))

    def unfused_alike(self) -> list[list[Unfused]]:
        groups = defaultdict(list)
        for softmax in self.unfused:
            groups[softmax.reason, softmax.source].append(softmax)
        return list(groups.values())

    @property
    def saturation(self) -> str:
        """How the search ended."""
        if self.stopped_by:
            return f"stopped by {self.stopped_by}: raise that option to search further"
        return "saturated"
