"""Masks that keep a band around the diagonal, as causal and sliding-window masks do."""

import math
from bisect import bisect_left
from typing import NamedTuple

from eqsat_fx.rewrites.analyses.linear import Linear, Order
from eqsat_fx.rewrites.analyses.ranges import Range, Region
from eqsat_fx.rewrites.terms.axes import Axis
from eqsat_fx.rewrites.terms.indexed import Indexed


class Band(NamedTuple):
    """Row `i` sees the keys from `i + low` to `i + high`."""

    rows: int
    keys: int
    low: int
    high: int

    @property
    def transposed(self) -> "Band":
        return Band(self.keys, self.rows, -self.high, -self.low)

    @property
    def reaches_every_row(self) -> bool:
        return self.low <= self.high and self.high >= 0 and self.rows + self.low <= self.keys

    def visited(self, block: int) -> int:
        """How many scores lie in the square blocks that the band touches."""
        count = 0
        for top in range(0, self.rows, block):
            left = max(top + self.low, 0) // block * block
            right = min((top + self.high + 2 * block - 1) // block * block, self.keys)
            count += min(block, self.rows - top) * max(right - left, 0)
        return count


def band_of(bias: Indexed, i: Axis, j: Axis, ceiling: float = -math.inf) -> Band:
    """The narrowest band outside which `bias` is provably at most `ceiling`."""

    def reach(greater: Axis, lesser: Axis) -> int:
        def is_masked(gap: int) -> bool:
            return Region(Order(greater, lesser, gap)).range(bias).high <= ceiling

        gaps = range(1 - lesser.size, greater.size)
        if not is_masked(gaps[-1]):
            return gaps[-1]
        return gaps[0] + bisect_left(gaps, True, key=is_masked) - 1

    return Band(i.size, j.size, -reach(i, j), reach(j, i))


class Inside(Region):
    """The elements in a band."""

    def __init__(self, band: Band, i: Axis, j: Axis) -> None:
        super().__init__()
        self.edges = Order(j, i, band.low), Order(i, j, -band.high)

    def _exactly(self, form: Linear) -> Range:
        low, high = (max(x.floor(edge) for edge in self.edges) for x in (form, form * -1))
        return Range(low, -high, form)
