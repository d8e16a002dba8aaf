"""The patterns that rules search the e-graph with."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

Relation = Callable[..., object]
"""An egglog relation on one e-class."""


class Same:
    """A pattern variable: every place where it stands holds the same e-class."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """A term whose operator has one of `tags`: its name, or the name of one of its classes."""

    tags: tuple[str, ...]
    operands: tuple[tuple[int | None, Any], ...] = ()
    conditions: tuple[Relation, ...] = ()

    def of(self, *operands: Any) -> Pattern:
        """With these operands, in order; `...` stands for any value."""
        placed = [(i, as_pattern(x)) for i, x in enumerate(operands) if x is not ...]
        return replace(self, operands=(*self.operands, *placed))

    def using(self, *operands: Any) -> Pattern:
        """With these operands, in any position."""
        return replace(self, operands=(*self.operands, *((None, as_pattern(x)) for x in operands)))

    def given(self, fact: Relation) -> Pattern:
        """Only in an e-class of which the egglog relation `fact` holds."""
        return replace(self, conditions=(*self.conditions, fact))

    def walk(self) -> Iterator[Pattern]:
        yield self
        for _, child in self.operands:
            if isinstance(child, Pattern):
                yield from child.walk()


def named(*names: str) -> Pattern:
    """The pattern of an operator with one of these names, such as "add"."""
    return Pattern(names)


def as_pattern(value: Any) -> Any:
    return Pattern((value.__name__,)) if isinstance(value, type) else value
