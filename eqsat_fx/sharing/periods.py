"""Where a sequence repeats itself back to back."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

SHORTEST, LONGEST = 4, 2000


class Stretch(NamedTuple):
    """From `start` to `stop`, each item equals the one that is `period` before it."""

    start: int
    stop: int
    period: int

    @property
    def repeated(self) -> int:
        return self.stop - self.start - self.period


def stretches(items: Sequence[Hashable], least: int) -> list[Stretch]:
    """Those of `least` periods or more, the one that repeats most first. They may overlap."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(x, len(numbers)) for x in items], dtype=np.int32)
    found: dict[tuple[int, int], Stretch] = {}
    for period in range(SHORTEST, min(LONGEST, len(codes) // least) + 1):
        same = codes[period:] == codes[:-period]
        if np.count_nonzero(same) >= (least - 1) * period:
            edges = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2)
            for start, end in edges[edges[:, 1] - edges[:, 0] >= (least - 1) * period].tolist():
                found.setdefault((start, end + period), Stretch(start, end + period, period))
    return sorted(found.values(), key=lambda x: -x.repeated)
