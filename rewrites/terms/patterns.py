"""The patterns that rules search the e-graph with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import TypeAlias

Relation = Callable[..., object]
"""An egglog relation on one e-class."""


class Same:
    """A pattern variable: every place where it stands holds the same e-class."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """A term whose operator has one of `tags`: its name, or the name of one of its classes."""

    tags: tuple[str, ...]
    operands: tuple[tuple[int | None, Pattern | Same], ...] = ()
    conditions: tuple[Relation, ...] = ()
    name: str | None = None
    """The rule's parameter of this name gets the matched term."""

    def of(self, /, *operands: Operand, **bound: Pattern | type) -> Pattern:
        """With these operands, in order. `...` stands for any value, and a keyword binds one."""
        placed = [(i, x) for i, x in enumerate(_listed(operands, bound)) if x is not None]
        return replace(self, operands=(*self.operands, *placed))

    def using(self, /, *operands: Operand, **bound: Pattern | type) -> Pattern:
        """The same, with the operands in any position."""
        placed = [(None, x) for x in _listed(operands, bound) if x is not None]
        return replace(self, operands=(*self.operands, *placed))

    def given(self, fact: Relation) -> Pattern:
        """Only in an e-class of which the egglog relation `fact` holds."""
        return replace(self, conditions=(*self.conditions, fact))

    def walk(self) -> Iterator[Pattern]:
        yield self
        for _, child in self.operands:
            if isinstance(child, Pattern):
                yield from child.walk()


Operand: TypeAlias = Pattern | Same | type | EllipsisType


def named(*names: str) -> Pattern:
    """The pattern of an operator with one of these names, such as "add"."""
    return Pattern(names)


def match(**patterns: Pattern | type) -> tuple[Pattern, ...]:
    """What a rule searches for. Its result equals the term that the first keyword binds."""
    return tuple(replace(_pattern(x), name=name) for name, x in patterns.items())


def _pattern(value: Pattern | type) -> Pattern:
    return Pattern((value.__name__,)) if isinstance(value, type) else value


def _listed(
    operands: Sequence[Operand], bound: Mapping[str, Pattern | type]
) -> Iterator[Pattern | Same | None]:
    for x in operands:
        yield None if isinstance(x, EllipsisType) else x if isinstance(x, Same) else _pattern(x)
    yield from match(**bound)
