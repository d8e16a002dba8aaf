"""For each value of the program, the rows that its readers ask for.

This only steers the rules to the one set of rows that serves all readers. Each equality that they
state is true whatever is found here.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.attention.partial import Attention, Parts
from eqsat_fx.rewrites.conditions import Refusal
from eqsat_fx.rewrites.liveness import gates, keys, padding, readers
from eqsat_fx.rewrites.liveness.masks import Demand, Masks, On, Role, demand_on, masks_on, rows_of
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.dropout import Drawn, Dropout
from eqsat_fx.rewrites.operators.packing import Returned
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, Structured, opened
from eqsat_fx.rewrites.terms.sizes import Size, counts_in
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.walk import reached

_NEAR_INPUTS = 1
"""The depth of labels that an unknown operator has shifted."""


class Demands(NamedTuple):
    """Of the e-classes that are not needed whole."""

    asked: dict[Term, Demand]
    paying: set[Term]
    """On fewer rows of these, some library kernel would do less."""
    discarding: set[Term]
    """These ask their own rows of an operand, whatever is asked of them."""


class Liveness:
    def __init__(self, root: Term, terms: Sequence[Term], retired: Collection[Term]) -> None:
        """`terms` and `retired` are the e-graph's own, and are first read when a rule asks."""
        self.root, self._terms, self._retired = root, terms, retired
        self.masks = Masks()
        self.outer_lengths: Collection[Size] = ()
        """The `mask_lengths` of the graph around a shared layer."""

    @staticmethod
    def current() -> "Liveness":
        return setting.current().analyses[Liveness]

    @cached_property
    def _attentions(self) -> dict[Term, Term]:
        found = (x for x in self._terms if isinstance(x.op, Attention) and x not in self._retired)
        return {term.eclass: term for term in found}

    def way(self, value: Term) -> Term:
        """The member of its e-class that demand passes through."""
        return self._attentions.get(value.eclass) or value.definition

    @cached_property
    def order(self) -> list[Term]:
        """The ways that the outputs need, operands first."""
        found: list[Term] = []
        seen, pending = {self.root.eclass}, [(self.root, iter(self.root.operands))]
        while pending:
            if (x := next(pending[-1][1], None)) is None:
                found.append(pending.pop()[0])
            elif x not in seen:
                seen.add(x)
                pending.append((self.way(x), iter(self.way(x).operands)))
        return found

    @cached_property
    def known(self) -> set[Term]:
        return {term.eclass for term in self.order}

    @cached_property
    def demands(self) -> Demands:
        return self.supposing({}) if self.has_masks else Demands({}, set(), set())

    @cached_property
    def has_masks(self) -> bool:
        known = setting.current()
        if known.has_backward or not known.may_wait or known.shape_env is None:
            return False
        return any(map(self._masks_by_data, self.order))

    @cached_property
    def mask_lengths(self) -> set[Size]:
        """Of the flags that the forward pass takes from its inputs.

        The backward makes some of its own, as when it tests the range of an embedding's indices.
        """
        results = (x for x in self.root.operands if not x.facts.backward)
        forward = map(self.way, reached(results, lambda x: self.way(x).operands))
        flags = (x for x in forward if x.dtype == torch.bool and x.facts.depth <= _NEAR_INPUTS)
        found = {x.numel for x in flags if gates.depends_on_data(x)}
        return {size for size in (*found, *self.outer_lengths) if not counts_in([size])}

    def _masks_by_data(self, term: Term) -> bool:
        try:
            if isinstance(term.op, Attention):
                return bool(keys.shown_keys(keys.plain(Parts.of(opened(term))), self.masks))
            is_gated = term.op.name in ("mul", "where") or isinstance(term.op, Contract)
            return is_gated and bool(readers.discard(opened(term), self.masks))
        except Refusal:
            return False

    @cached_property
    def unpadded(self) -> Mapping[Term, Demand]:
        return padding.unpadded(self.order, self.masks)

    def supposing(self, read: Mapping[tuple[Term, Term], Demand]) -> Demands:
        """With `read` as what some readers ask of some of their operands."""
        asked: dict[Term, Demand | None] = {}
        found = Demands({}, set(), set())
        passed: dict[Term, list[Term]] = {}
        for term in reversed(self.order):
            if demand := asked.setdefault(term.eclass, None):
                found.asked[term.eclass] = demand
            try:
                wanted = self._reads(term, demand, found.discarding)
                if demand and term.eclass not in found.discarding:
                    passed[term] = [x for x, part in zip(term.operands, wanted) if part]
            except Refusal:
                wanted = [None] * len(term.operands)
            for x, part in zip(term.operands, wanted, strict=True):
                part, before = read.get((term, x), part), asked.get(x, frozenset())
                asked[x] = None if part is None or before is None else before | part
        for term, operands in reversed(passed.items()):
            by_data = any(mask.role is Role.DATA for mask, _ in found.asked[term.eclass])
            if (by_data and term.op.library) or not found.paying.isdisjoint(operands):
                found.paying.add(term.eclass)
        return found

    def _reads(
        self, term: Term, demand: Demand | None, discarding: set[Term]
    ) -> Sequence[Demand | None]:
        if isinstance(term.op, Drawn):
            return [frozenset(), None][: len(term.operands)]
        if isinstance(term.op, Dropout):
            return [demand]
        if isinstance(term.op, Returned):
            return [self.unpadded.get(term.eclass)]
        is_reader = term.op.name in readers.READERS or isinstance(term.op, Attention)
        if not isinstance(term.op, Structured) or not (demand or is_reader):
            raise Refusal("it reads all of its operands")
        f = opened(term)
        masks = masks_on(f.result, demand) if demand else None
        if isinstance(term.op, Attention):
            parts = keys.plain(Parts.of(f))
            shown = keys.live_keys(parts, masks, self.masks)
            q, k, v = parts.q, parts.k, parts.v
            return [_asked(q, masks), _asked(k, shown), None, None, _asked(v, shown)]
        own = None if masks and not _may_yield(f) else readers.discard(f, self.masks)
        if own and not (masks and f.operands[own.place].axes[-1] in own.kept.flags.axes):
            discarding.add(term.eclass)
            return [_asked(x, [own.kept] * (i == own.place)) for i, x in enumerate(f.operands)]
        if not masks:
            raise Refusal("it reads all of its operands")
        rows = rows_of(f.result, masks)
        if readers.cuts_rows(f, rows):
            return [_asked(f.operands[0], readers.before_cut(f, masks, self.masks))]
        pairs = zip(f.operands, readers.followed(f, rows), strict=True)
        return [_asked(x, masks) if is_followed else None for x, is_followed in pairs]

    def asked_of(self, x: Indexed) -> list[On]:
        """By all its readers. Empty if it is needed whole."""
        return masks_on(x.axes, self.demands.asked.get(x.term.eclass, frozenset()))

    def pays(self, x: Indexed | Term) -> bool:
        return (x if isinstance(x, Term) else x.term).eclass in self.demands.paying


def _may_yield(f: Opened) -> bool:
    """A gate's own rows are likely to be fewer than those that are asked of its product."""
    return f.op.name in ("mul", "where")


def _asked(x: Indexed, masks: Iterable[On] | None) -> Demand | None:
    masks = list(masks or ())
    return demand_on(x.axes, masks) if masks and all(x.spans(on.axes) for on in masks) else None
