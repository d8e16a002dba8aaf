"""What a user asks of a report first: how much faster, where the time goes, and what to try."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

NOTABLE = 0.01
"""The share of a call's time, or of all that is saved, that earns a line of its own."""
MOST_ROWS = 6


@dataclass(frozen=True, slots=True)
class Spent:
    """The predicted seconds of one kind of work, or of one module."""

    name: str
    before: float
    after: float


@dataclass(frozen=True, slots=True)
class Gain:
    """All the rewrites that one rule decided."""

    rule: str
    count: int
    saving: float
    source: str
    """The line at which it saves most."""
    tolerance: float


@dataclass(frozen=True, slots=True)
class Unlock:
    """A change of the user's, under which the optimizer was run again."""

    name: str
    """One of "freezing", "padding", "numerics", "output", "graph break" and "budget"."""
    gain: float
    """The predicted speed with it, over that without."""
    change: str
    """The line to write."""
    proviso: str


@dataclass(frozen=True, slots=True)
class Verdict:
    stage: str
    before: float
    after: float
    """The predicted seconds of a call under Inductor alone, and after the optimizer."""
    floor: float
    """The seconds that the remaining matmuls would take at the machine's best rate."""
    kinds: Sequence[Spent]
    modules: Sequence[Spent]
    gains: Sequence[Gain]
    """Each of the three has its greatest first."""
    padded: float | None = None
    """The share of rows that masks are taken to discard. None where nothing depends on it."""
    unlocks: Sequence[Unlock] | None = None
    """None where they were not sought."""
    failure: str | None = None
    """Why they could not be. The figures are then those of the report's own graph."""

    @property
    def speedup(self) -> float:
        return self.before / self.after if self.after else 1.0

    def following(self, earlier: "Verdict") -> "Verdict":
        """Of both stages, where this one's program is the result of `earlier`."""
        kinds = _chained(earlier.kinds, self.kinds)
        return replace(
            self,
            before=sum(x.before for x in kinds),
            after=sum(x.after for x in kinds),
            floor=max(self.floor, earlier.floor) if self.stage == "joint" else self.floor,
            kinds=kinds,
            modules=_chained(earlier.modules, self.modules),
            gains=by_rule([*earlier.gains, *self.gains]),
            padded=earlier.padded if self.padded is None else self.padded,
        )

    def rows(self, spent: Sequence[Spent]) -> list[Spent]:
        """The notable ones of `kinds` or `modules`, and the rest as one."""
        least = NOTABLE * self.before
        shown = [x for x in spent if x.name and max(x.before, x.after) >= least][:MOST_ROWS]
        rest = totals(replace(x, name="the rest") for x in spent if x not in shown)
        return shown + [x for x in rest if shown and max(x.before, x.after) >= least]

    @property
    def notable(self) -> list[Gain]:
        """The gains that matter. An approximation always does."""
        least = max(NOTABLE * (self.before - self.after), 0)
        large = [x for x in self.gains[: 2 * MOST_ROWS] if x.saving > least]
        return [x for x in self.gains if x in large or x.tolerance]


def totals(rows: Iterable[Spent]) -> list[Spent]:
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for row in rows:
        sums[row.name][0] += row.before
        sums[row.name][1] += row.after
    return sorted((Spent(name, *both) for name, both in sums.items()), key=_least_last)


def _chained(first: Sequence[Spent], second: Sequence[Spent]) -> list[Spent]:
    """Both stages price the graph between them, and each is blind to some of it.

    The forward stage guesses the backward, and the joint stage cannot see into a fused kernel. So
    the greater price counts, and each stage adds what it saves.
    """
    between: dict[str, float] = defaultdict(float, {x.name: x.after for x in first})
    for x in second:
        between[x.name] = max(between[x.name], x.before)
    return totals(
        [
            *(Spent(name, seconds, seconds) for name, seconds in between.items()),
            *(Spent(x.name, x.before - x.after, 0) for x in first),
            *(Spent(x.name, 0, x.after - x.before) for x in second),
        ]
    )


def _least_last(row: Spent) -> float:
    return -max(row.before, row.after)


def by_rule(gains: Iterable[Gain]) -> list[Gain]:
    groups = defaultdict(list)
    for gain in sorted(gains, key=lambda x: -x.saving):
        groups[gain.rule].append(gain)
    merged = (
        replace(
            group[0],
            count=sum(x.count for x in group),
            saving=sum(x.saving for x in group),
            tolerance=max(x.tolerance for x in group),
        )
        for group in groups.values()
    )
    return sorted(merged, key=lambda x: -x.saving)
