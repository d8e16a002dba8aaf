"""The walk over nodes, terms and rule steps alike."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reached(start: Iterable[T], following: Callable[[T], Iterable[T]]) -> list[T]:
    """`start`, then all that it leads to, nearest first."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for item in found:
        for other in following(item):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found
