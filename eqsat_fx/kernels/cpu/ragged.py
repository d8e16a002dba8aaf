"""Groups the sequences of a ragged batch, so that one call of a kernel serves those alike."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_SMALL = 1 << 14
"""Sequences with no more elements than this are cheaper to gather than to call one by one."""
_SCORES = 1 << 20
"""A call with more scores than this gains nothing from a further sequence."""


class Rows(NamedTuple):
    """Rows `first` to `stop` of some sequences, in tensors that lead with (batch, length)."""

    starts: list[int]
    """The item of each sequence, or if they are packed into one item, its first row there."""
    packed: int | None
    """The length of each, if they are packed."""
    first: int
    stop: int

    def _view(self, x: Tensor) -> Tensor | None:
        start, count = self.starts[0], len(self.starts)
        if self.starts[-1] - start != (count - 1) * (self.packed or 1):
            return None
        if self.packed is None:
            return x[start : start + count, self.first : self.stop]
        if count == 1:
            return x[:, start + self.first : start + self.stop]
        rows = x[0, start : start + count * self.packed].unflatten(0, (count, self.packed))
        return rows[:, self.first : self.stop]

    def _index(self) -> tuple[Tensor | int, Tensor]:
        starts, rows = torch.tensor(self.starts)[:, None], torch.arange(self.first, self.stop)
        return (starts, rows) if self.packed is None else (0, starts + rows)

    def of(self, x: Tensor) -> Tensor:
        return x[self._index()] if (view := self._view(x)) is None else view

    def fill(self, x: Tensor, value: Tensor | float) -> None:
        if (view := self._view(x)) is not None:
            view[:] = value
        else:
            x[self._index()] = value.to(x.dtype) if isinstance(value, Tensor) else value


class Alike(NamedTuple):
    items: list[int]
    queries: Rows
    keys: Rows
    kind: int


def alike(plan: Tensor, q: Tensor, packed_queries: bool, packed_keys: bool) -> Iterator[Alike]:
    """Each row of `plan` is: live queries, live keys, the ends of those that are read, a kind."""
    groups: dict[tuple[int, ...], list[list[tuple[int, int, int]]]] = defaultdict(list)
    heads, width = q.shape[2:]
    asked = known = 0
    for item, own in enumerate(map(tuple, plan.tolist())):
        rows, keys, first, stop, _ = own
        if rows:
            calls, is_small = groups[own], max(rows, stop - first) * heads * width <= _SMALL
            has_room = calls and len(calls[-1]) * heads * rows * (stop - first) < _SCORES
            if not (has_room and (is_small or calls[-1][-1][0] == item - 1)):
                calls.append([])
            calls[-1].append((item, asked, known))
        asked, known = asked + rows, known + keys
    for (rows, keys, first, stop, kind), calls in groups.items():
        for items, asking, knowing in (map(list, zip(*call, strict=True)) for call in calls):
            queries = Rows(asking, rows, 0, rows) if packed_queries else Rows(items, None, 0, rows)
            read = (
                Rows(knowing, keys, first, stop) if packed_keys else Rows(items, None, first, stop)
            )
            yield Alike(items, queries, read, kind)
