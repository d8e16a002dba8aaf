"""Numbers among the arguments of a rule's functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from eqsat_fx.rewrites.terms.term import Operator


@dataclass(frozen=True)
class Given:
    """A function of tensors and numbers, as a function of the tensors alone."""

    function: Callable[..., Any]
    places: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()

    def __call__(self, *tensors: object) -> Any:
        arguments = list(tensors)
        for place, value in zip(self.places, self.numbers, strict=True):
            arguments.insert(place, value)
        return self.function(*arguments)

    def at(self, numbers: Sequence[float]) -> Self:
        return replace(self, numbers=tuple(numbers))


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def numbers_in(op: Operator) -> list[Any]:
    """Those that the program handed to the operator, in an order that is fixed for its kind."""
    keywords = [value for _, value in getattr(op, "keywords", ())]
    given = *getattr(op, "arguments", ()), *getattr(op, "parameters", ()), *keywords
    return list(filter(is_number, given))
