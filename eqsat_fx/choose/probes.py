"""Values of the symbols, spread over their ranges, at which a choice is priced again."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

import sympy

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.sizes import Size, evaluated, hint, symbols_in

HIGHEST = 1 << 22
"""Stands for the upper end of a range that has none."""
MOST_ELEMENTS = 1 << 34
"""Nobody calls a program at sizes that give one of its values more."""
MOST_APART = 6
"""Beyond so many symbols, as of a cache for each layer, those equal in the example move as one."""

Values = Mapping[sympy.Symbol, int]


class Probe:
    """Gives each size its value. With no values, it is the example. If `full`, no row is dead."""

    def __init__(self, values: Values, *, full: bool = False) -> None:
        self.values, self.full = values, full
        self._known: dict[Size, int] = {}

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._known:
            self._known[size] = evaluated(size, self.values, full=self.full)
        return self._known[size]


class Probes:
    """For a program whose values have the lengths `written`, and rivals with `others`."""

    def __init__(self, written: Iterable[Size], others: Iterable[Size]) -> None:
        self._written = {size for size in written if type(size) is not int}
        self._sizes = self._written | {size for size in others if type(size) is not int}
        counts = setting.current().counts
        self._example = {s: hint(s) for s in symbols_in(self._sizes) if s not in counts}
        self._most = max([MOST_ELEMENTS, *map(hint, self._written)])
        self._made: dict[tuple[int, ...], Probe] = {}

    @cached_property
    def corners(self) -> list[Probe]:
        """The example, then each symbol at each end, with the others at theirs or as they are."""
        low, high = ({s: _range(s)[end] for s in self._example} for end in (0, 1))
        bases = [self._nearest(base, self._example).values for base in (self._example, low, high)]
        found = [self._nearest(base, base) for base in bases]
        for group in self._groups(self._example):
            for base in bases:
                ends = ({**base, **{s: end[s] for s in group}} for end in (low, high))
                found += [self._nearest(values, base) for values in ends]
        return list(dict.fromkeys(found))

    def ladders(self, symbols: Collection[sympy.Symbol]) -> list[Probe]:
        """The corners, and each of `symbols` halved and doubled from the example to its ends."""
        found = list(self.corners)
        for group in self._groups(symbols):
            for power in range(-22, 22):
                moved = {s: _clamped(s, self._example[s] * 2.0**power) for s in group}
                if self._is_possible(probe := self._probe(self._example | moved)):
                    found.append(probe)
        return list(dict.fromkeys(found))

    def _groups(self, symbols: Collection[sympy.Symbol]) -> Iterator[list[sympy.Symbol]]:
        if len(symbols) <= MOST_APART:
            return ([symbol] for symbol in symbols)
        values = dict.fromkeys(self._example[s] for s in symbols)
        return ([s for s in symbols if self._example[s] == value] for value in values)

    def _nearest(self, values: Values, possible: Values) -> Probe:
        """Backs away from sizes at which a value would be empty, or too large to hold."""
        for share in (1, 0.85, 0.7, 0.55, 0.4, 0.25, 0.1):
            between = {
                s: round(max(n, 1) ** share * max(possible[s], 1) ** (1 - share))
                for s, n in values.items()
            }
            if self._is_possible(probe := self._probe(between)):
                return probe
        return self._probe(possible)

    def _probe(self, values: Values) -> Probe:
        key = tuple(values[s] for s in self._example)
        return self._made.setdefault(key, Probe(values, full=True))

    def _is_possible(self, probe: Probe) -> bool:
        try:
            is_filled = all(probe(size) > 0 or hint(size) <= 0 for size in self._sizes)
        except ZeroDivisionError:
            return False
        return is_filled and all(probe(size) <= self._most for size in self._written)


def _range(symbol: sympy.Symbol) -> tuple[int, int]:
    shape_env = setting.current().shape_env
    assert shape_env is not None
    known, example = shape_env.var_to_range[symbol], hint(symbol)
    return int(min(max(known.lower, 1), example)), int(max(min(known.upper, HIGHEST), example))


def _clamped(symbol: sympy.Symbol, value: float) -> int:
    low, high = _range(symbol)
    return min(max(round(value), low), high)
