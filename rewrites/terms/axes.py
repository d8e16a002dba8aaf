"""Labelled axes: the notation in which reshapes, permutes and broadcasts stop mattering.

A value is a flat, row-major sequence. An operator reads each operand through a list of axes whose
sizes multiply to its length, as einsum does. Two lists over one value are reconciled by splitting
axes until they coincide.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from eqsat_fx.rewrites.conditions import Refusal
from eqsat_fx.rewrites.terms.sizes import Size, product, quotient


class Axis:
    """An index variable. `unify` may later replace it by finer axes: read it through `leaves`."""

    __slots__ = ("parts", "size")

    def __init__(self, size: Size) -> None:
        self.size = size
        self.parts: Sequence[Axis] | None = () if size == 1 else None

    def __repr__(self) -> str:
        return f"Axis({self.size})"


Axes: TypeAlias = Sequence[Axis]


def fresh(sizes: Iterable[Size]) -> list[Axis]:
    return [Axis(size) for size in sizes]


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    """The finest axes that `axes` stand for, without those of size 1."""
    found = []
    for axis in axes:
        if axis.parts is None:
            found.append(axis)
        else:
            found += leaves(axis.parts)
    return found


def sizes_of(axes: Axes) -> tuple[Size, ...]:
    return tuple(axis.size for axis in axes)


def merged_axis(axes: Axes) -> Axis:
    """One axis that runs through all of `axes`."""
    whole = Axis(extent(axes))
    whole.parts = tuple(axes)
    return whole


def extent(axes: Axes) -> Size:
    return product([axis.size for axis in axes])


def among(axes: Axes, others: Axes) -> list[Axis]:
    chosen = set(leaves(others))
    return [axis for axis in leaves(axes) if axis in chosen]


def without(axes: Axes, others: Axes) -> list[Axis]:
    dropped = set(leaves(others))
    return [axis for axis in leaves(axes) if axis not in dropped]


def union(*lists: Axes) -> list[Axis]:
    return list(dict.fromkeys(axis for axes in lists for axis in leaves(axes)))


def interleaved(*lists: Axes) -> list[Axis]:
    """Their union, in which a later list's own axes come before those that follow them there.

    So an outer sum of rows keeps the axis of the rows innermost.
    """
    found: list[Axis] = []
    for axes in lists:
        place = len(found)
        for axis in reversed(leaves(axes)):
            if axis in found:
                place = min(place, found.index(axis))
            else:
                found.insert(place, axis)
    return found


def same_set(a: Axes, b: Axes) -> bool:
    return set(leaves(a)) == set(leaves(b))


def are_distinct(axes: Axes) -> bool:
    """False once `unify` has made two of the axes one."""
    found = leaves(axes)
    return len(set(found)) == len(found)


def around(axes: Axes, run: Axes) -> tuple[list[Axis], list[Axis]]:
    """The axes before and after `run`, which must stand together in `axes`."""
    axes, run = leaves(axes), leaves(run)
    start = axes.index(run[0]) if run and run[0] in axes else -1
    if start < 0 or axes[start : start + len(run)] != run:
        raise Refusal("the axes are not adjacent")
    return axes[:start], axes[start + len(run) :]


def compatible(a: Axes, b: Axes) -> bool:
    """True if splitting axes can make the two lists coincide; (2, 3) and (3, 2) cannot."""
    left, right = ([axis.size for axis in reversed(leaves(axes))] for axes in (a, b))
    while left and right:
        x, y = left.pop(), right.pop()
        if x == y:
            continue
        if (rest := quotient(x, y)) is not None:
            left.append(rest)
        elif (rest := quotient(y, x)) is not None:
            right.append(rest)
        else:
            return False
    return not left and not right


def unify(a: Axes, b: Axes) -> None:
    """Declares that `a` and `b` index the same value, so that they get the same leaves."""
    if not compatible(a, b):
        raise Refusal("a reshape cuts across the axes")
    left, right = leaves(a)[::-1], leaves(b)[::-1]
    while left and right:
        x, y = left.pop(), right.pop()
        if x.parts is not None or y.parts is not None:
            left += leaves([x])[::-1]
            right += leaves([y])[::-1]
        elif x is y:
            continue
        elif x.size == y.size:
            y.parts = (x,)
        elif (rest := quotient(x.size, y.size)) is not None:
            x.parts = (y, Axis(rest))
            left.append(x.parts[1])
        elif (rest := quotient(y.size, x.size)) is not None:
            y.parts = (x, Axis(rest))
            right.append(y.parts[1])
        else:
            raise Refusal("a reshape cuts across the axes")


def unified(a: Axes, b: Axes) -> bool:
    """Unifies the lists if that is possible."""
    if possible := compatible(a, b):
        unify(a, b)
    return possible


class Signature(NamedTuple):
    """The axes of an operator in canonical form: numbered in order, and merged where possible.

    `coupled` lists the axes along which the operator mixes or moves elements. It treats every other
    axis independently, which is all that the laws of slicing and batching need to know.
    """

    sizes: tuple[Size, ...]
    operands: tuple[tuple[int, ...], ...]
    result: tuple[int, ...]
    coupled: tuple[int, ...]

    @staticmethod
    def of(operands: Iterable[Axes], result: Axes, coupled: Axes = ()) -> "Signature":
        lists = [leaves(axes) for axes in (*operands, result, coupled)]
        before: dict[Axis, Axis | None] = {}
        after: dict[Axis, Axis | None] = {}
        for axes in lists:
            for previous, axis, following in zip(
                [None, *axes], axes, [*axes[1:], None], strict=False
            ):
                before[axis] = previous if before.get(axis, previous) is previous else None
                after[axis] = following if after.get(axis, following) is following else None
        sizes: list[Size] = []
        numbers: dict[Axis, int] = {}
        for axis, previous in before.items():
            if previous is not None and after[previous] is axis:
                sizes[-1] = product((sizes[-1], axis.size))
            else:
                numbers[axis] = len(sizes)
                sizes.append(axis.size)
        labels = [tuple([numbers[axis] for axis in axes if axis in numbers]) for axes in lists]
        return Signature(tuple(sizes), tuple(labels[:-2]), labels[-2], labels[-1])

    @property
    def numel(self) -> Size:
        return product([self.sizes[label] for label in self.result])

    def open(self) -> tuple[list[list[Axis]], list[Axis], list[Axis]]:
        """Fresh axes for the operands, the result and the coupled list."""
        axes = fresh(self.sizes)
        *operands, result, coupled = (
            [axes[label] for label in labels]
            for labels in (*self.operands, self.result, self.coupled)
        )
        return operands, result, coupled

    def __str__(self) -> str:
        def spell(labels: Iterable[int]) -> str:
            return "".join(chr(ord("a") + label % 26) for label in labels)

        sizes = " ".join(f"{spell([label])}={size}" for label, size in enumerate(self.sizes))
        return f"{','.join(map(spell, self.operands))}->{spell(self.result)} {sizes}".strip()
