"""Sets of live rows, as unions of masks, and the terms that pack a value to one."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple, TypeAlias

import torch

from eqsat_fx import internals
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.operators.packing import Live, pack, unpack
from eqsat_fx.rewrites.operators.pointwise import disjunction
from eqsat_fx.rewrites.terms.axes import Axes, Axis, Signature, among, extent, leaves, unify, union
from eqsat_fx.rewrites.terms.evaluation import evaluated
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.sizes import Size, normal
from eqsat_fx.rewrites.terms.term import Term


class Role(Enum):
    DATA = auto()
    """The program's data decide which rows it keeps. Only these are a reason to pack."""
    SELECTION = auto()
    """It keeps the rows that a slice or a gather reads."""
    RARE = auto()
    """It keeps a whole sequence, if a row of its attention is wholly masked."""


@dataclass(frozen=True, eq=False)
class Mask:
    flags: Term
    role: Role
    share: float
    """Of the rows, that it keeps. 0 if the program does not tell."""
    number: int


class On(NamedTuple):
    """A mask, along some axes."""

    mask: Mask
    axes: Axes

    @property
    def flags(self) -> Indexed:
        return Indexed(self.mask.flags, self.axes)


Demand: TypeAlias = frozenset[tuple[Mask, Signature]]
"""The rows of one value that any of the masks keeps. A signature lays its mask on the value."""


def demand_on(axes: Axes, masks: Iterable[On]) -> Demand:
    return frozenset((x.mask, Signature.of([axes], x.axes)) for x in masks)


def masks_on(axes: Axes, demand: Demand) -> list[On]:
    """Refuses if a reshape cuts across the rows."""
    found = []
    for mask, signature in sorted(demand, key=lambda pair: (pair[0].number, str(pair[1]))):
        (whole,), own, _ = signature.open()
        unify(axes, whole)
        found.append(On(mask, own))
    return found


def rows_of(axes: Axes, masks: Iterable[On]) -> list[Axis]:
    return among(axes, union(*(x.axes for x in masks)))


@dataclass(frozen=True)
class Rows:
    """The live ones among the rows `axes`, at the places `index`."""

    masks: Sequence[On]
    axes: Axes
    index: Indexed

    @property
    def flags(self) -> Indexed:
        return Indexed(self.index.term.operands[0], self.axes)

    def pack(self, x: Indexed) -> Indexed:
        return pack(x, self.axes, self.index)

    def unpack(self, x: Indexed) -> Indexed:
        return unpack(x, self.axes, self.index)

    def only(self, x: Indexed) -> Indexed:
        """`x` in the live rows, and 0 in the others."""
        return self.unpack(self.pack(x))


class Masks:
    """Those of one graph. Equal ones are one object, and equal unions share their count."""

    def __init__(self) -> None:
        self._masks: dict[Hashable, Mask] = {}
        self._keys: dict[Term, Hashable] = {}
        self._live: dict[Hashable, Term] = {}
        self._counted: dict[Size, Demand] = {}
        self.examples: dict[Term, torch.Tensor] = {}
        """The real values of inputs, where a prediction is for one call."""

    @property
    def dead(self) -> float:
        """The share of rows that costs take a mask to discard: the first one's, in an example."""
        unknown = (x for x in self._masks.values() if x.role is Role.DATA and not x.share)
        if self.examples and (first := next(unknown, None)):
            with suppress(Refusal):
                live = evaluated(first.flags, self.examples).double().mean().item()
                return 1 - live if live > 0 else setting.current().dead
        return setting.current().dead

    def on(self, flags: Indexed, role: Role, share: float = 0) -> On:
        key = self._key(flags.term)
        mask = self._masks.setdefault(key, Mask(flags.term, role, share, len(self._masks)))
        return On(mask, flags.axes)

    def _key(self, term: Term) -> Hashable:
        """It stays as it was first found, whatever is proved of the term later."""
        if term not in self._keys:
            is_new = term.number < 0
            self._keys[term] = (term.op, *map(self._key, term.operands)) if is_new else term.eclass
        return self._keys[term]

    def rows(self, masks: Sequence[On], axes: Axes) -> Rows:
        require(leaves(axes), "there is one row")
        demand = demand_on(axes, masks)
        if demand not in self._live:
            known = setting.current()
            assert known.shape_env is not None
            count = normal(internals.new_count(known.shape_env))
            known.counts[count] = setting.Count(extent(axes), *_shares(demand, self.dead))
            flags = reduce(disjunction, [x.flags for x in masks_on(axes, demand)]).arranged(axes)
            self._live[demand] = Term(Live(count, len(known.counts)), [flags])
            self._counted[count] = demand
        live = self._live[demand]
        return Rows(masks, axes, Indexed(live, [Axis(live.numel)]))

    def behind(self, index: Indexed, axes: Axes) -> Rows:
        """The rows at `index`, which `rows` has given."""
        return Rows(masks_on(axes, self._counted[index.term.numel]), axes, index)


def _shares(demand: Demand, dead: float) -> tuple[float, float]:
    """Of the rows that are live: as a rule, and at worst."""
    if unknown := sum(mask.role is Role.DATA and not mask.share for mask, _ in demand):
        return 1 - dead / unknown, 1
    known = min(sum(mask.share for mask, _ in demand), 1)
    return known, known
