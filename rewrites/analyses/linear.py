"""Indices that are linear in some axes, each of which runs from 0 to its size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eqsat_fx.rewrites.terms.axes import Axis
from eqsat_fx.rewrites.terms.sizes import Size, at_most, normal, quotient


class Order(NamedTuple):
    """The constraint `greater >= lesser + gap`."""

    greater: Axis
    lesser: Axis
    gap: int


@dataclass(frozen=True)
class Linear:
    terms: frozenset[tuple[Axis, Size]] = frozenset()
    offset: Size = 0

    @staticmethod
    def of(axis: Axis) -> Linear:
        return Linear(frozenset([(axis, 1)] if axis.size != 1 else []))

    @staticmethod
    def flat(digits: Sequence[Linear], sizes: Sequence[Size]) -> Linear:
        index = Linear()
        for digit, size in zip(digits, sizes, strict=True):
            index = index * size + digit
        return index

    def __add__(self, other: Linear | Size) -> Linear:
        if not isinstance(other, Linear):
            return Linear(self.terms, normal(self.offset + other))
        factors = dict(self.terms)
        for axis, factor in other.terms:
            factors[axis] = normal(factors.get(axis, 0) + factor)
        terms = frozenset(item for item in factors.items() if item[1] != 0)
        return Linear(terms, normal(self.offset + other.offset))

    def __sub__(self, other: Linear | Size) -> Linear:
        return self + other * -1

    def __mul__(self, scale: Size) -> Linear:
        terms = [(axis, normal(factor * scale)) for axis, factor in self.terms if scale != 0]
        return Linear(frozenset(terms), normal(self.offset * scale))

    def substituted(self, axis: Axis, value: Linear) -> Linear:
        return self + (value - Linear.of(axis)) * dict(self.terms).get(axis, 0)

    def where(self, index: Linear, value: Size) -> Linear:
        """This form at the elements where `index == value`, if that fixes one axis."""
        if [factor for _, factor in index.terms] != [1]:
            return self
        ((axis, _),) = index.terms
        return self.substituted(axis, Linear() + value - index.offset)

    def least(self) -> Size:
        """A lower bound, symbolic if the sizes are."""
        low = self.offset
        for axis, factor in self.terms:
            if not at_most(0, factor):
                low += factor * (axis.size - 1) if at_most(factor, 0) else -(2**62)
        return normal(low)

    def most(self) -> Size:
        return normal(-(self * -1).least())

    def floor(self, order: Order | None) -> float:
        """A number that this form is never below, given `order`."""
        forms, factors = [self], dict(self.terms)
        if order and at_most(0, factors.get(order.greater, 0)):
            forms.append(self.substituted(order.greater, Linear.of(order.lesser) + order.gap))
        return max(_numeric(form.least()) for form in forms)

    def digits(self, sizes: Sequence[Size]) -> list[Linear]:
        """The index along each of the dimensions `sizes`. One that is not linear is unknown."""
        found: list[Linear] = []
        rest = self
        for i in range(len(sizes) - 1, 0, -1):
            if (parts := rest._divided(sizes[i])) is None:
                return [Linear.of(Axis(size)) for size in sizes[: i + 1]] + found
            rest, digit = parts
            found.insert(0, digit)
        return [rest, *found] if sizes else []

    def _divided(self, size: Size) -> tuple[Linear, Linear] | None:
        shares = [(axis, quotient(factor, size)) for axis, factor in self.terms]
        static = type(size) is type(self.offset) is int
        offset = self.offset // size if static else quotient(self.offset, size) or 0
        whole = Linear(frozenset(share for share in shares if share[1] is not None), offset)
        rest = self - whole * size
        return (
            (whole, rest) if at_most(0, rest.least()) and at_most(rest.most() + 1, size) else None
        )


def _numeric(bound: Size) -> float:
    if type(bound) is int:
        return bound if bound > -(2**61) else -math.inf
    return next((low for low in (1, 0) if at_most(low, bound)), -math.inf)
