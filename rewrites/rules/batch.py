"""Batching: the same operator on many pieces is one operator on the whole."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F

from eqsat_fx.rewrites.analyses.batching import likeness, likeness_but_for_width, stacked, widened
from eqsat_fx.rewrites.analyses.demand import gradient_status
from eqsat_fx.rewrites.conditions import Refusal, bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family, Match
from eqsat_fx.rewrites.operators.contraction import Contract, contract, flops
from eqsat_fx.rewrites.operators.packing import Pack
from eqsat_fx.rewrites.operators.slices import Concat, Slice, columns, concat, sliced
from eqsat_fx.rewrites.terms.axes import Axis, among, around, extent, fresh, leaves, unify, without
from eqsat_fx.rewrites.terms.indexed import Indexed, Structured, View, opened
from eqsat_fx.rewrites.terms.patterns import match
from eqsat_fx.rewrites.terms.sizes import Size, counts_in, hint, normal, quotient
from eqsat_fx.rewrites.terms.term import Term

family = Family("batch", phase="siblings", loses=Loss.NONE, batches=True)
CONCATENATED = "batched with many neighbours in a concat"
MANY = 8
SMALL = 1 << 24
"""Above this many FLOPs on a CPU, a contraction has no launch cost worth sharing."""


@family.rule(
    match(whole=Concat.using(member=Structured)),
    law="cat(f(x1), ..., f(xn)) = f(cat(x1, ..., xn)), for any run of neighbours",
    example=Example(lambda x: torch.cat([t.tanh() for t in x.split([2, 3, 1], 1)], 1), (4, 6)),
    together=lambda whole: whole.number,
    phase="batch",
)
def batch_concatenated(matches: Sequence[Match]) -> Equalities:
    whole = matches[0].whole
    pieces, rows = whole.operands, whole.op.rows
    found: list[tuple[int, int]] = []
    ways: list[tuple[Callable[[Term], Hashable], Callable[[list[Term], Size], Equalities]]]
    ways = [(likeness, _stacked_at)]
    if len({x.numel for x in pieces}) > 1:
        ways.append((lambda term: likeness_but_for_width(term, rows), _widened_at))
    for key, build in ways:
        for start, run in _runs(pieces, [x.member for x in matches], key):
            try:
                yield from build(run, rows)
            except Refusal:
                continue
            found.append((start, start + len(run)))
            for member in run if len(run) > MANY else ():
                member.marks += (CONCATENATED,)
    regrouped, done = [], 0
    for start, stop in sorted(found, key=lambda span: (span[0], -span[1])):
        if start >= done:
            regrouped += [*pieces[done:start], concat(pieces[start:stop], rows)]
            done = stop
    yield whole, concat(regrouped + pieces[done:], rows)


def _as_written(terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if not term.is_batched]


def _one_of_each(terms: Iterable[Term]) -> list[Term]:
    """Those that no long concat has batched already: a second way only burdens extraction."""
    return list({t.eclass: t for t in _as_written(terms) if CONCATENATED not in t.marks}.values())


def _runs(
    pieces: Sequence[Term], members: Sequence[Term], key: Callable[[Term], Hashable]
) -> Iterator[tuple[int, list[Term]]]:
    """Each longest stretch of pieces that have members with one key, and where it starts."""
    keyed: dict[Term, dict[Hashable, Term]] = defaultdict(dict)
    for member in _as_written(members):
        keyed[member.eclass].setdefault(key(member), member)
    growing: dict[Hashable, list[Term]] = {}
    for i, here in enumerate([*(keyed[piece] for piece in pieces), {}]):
        for ended in [k for k in growing if k not in here]:
            if len(run := growing.pop(ended)) > 1 and ended is not None:
                yield i - len(run), run
        for k, member in here.items():
            growing.setdefault(k, []).append(member)


def _stacked_at(members: Sequence[Term], rows: Size) -> Equalities:
    value, axis, f = stacked(members)
    outer, inner = fresh((rows, quotient(members[0].numel, rows)))
    unify([outer, inner], f.result)
    equalities = [(concat(members, rows), value.arranged([outer, axis, inner]))]
    if value.spans([axis, *f.result]) and without(value.axes, [axis]) == leaves(f.result):
        # Readers absorb the view above, so the plain concat must be on offer below it too.
        equalities.append((value.term, concat(members, extent(around(value.axes, [axis])[0]))))
    return equalities


def _widened_at(members: Sequence[Term], rows: Size) -> Equalities:
    return [(concat(members, rows), widened(members, rows))]


def _unstacked(members: Sequence[Term]) -> Equalities:
    value, axis, f = stacked(members)
    whole = value.arranged([axis, *f.result])
    for i, member in enumerate(members):
        yield member, columns(whole, 1, i * member.numel, (i + 1) * member.numel)


@family.rule(
    match(term=Structured.using(part=Slice)),
    law="f(x[i]) = f(x)[i], for all the pieces i of a split at once",
    example=Example(lambda x: sum(F.layer_norm(t, (2,)) for t in x.split(2, 1)), (4, 6)),
    together=lambda term, part: (part.operands[0], part.op.rows, likeness(term), term.facts.depth),
)
def batch_split(matches: Sequence[Match]) -> Equalities:
    bounded(not isinstance(matches[0].term.op, Slice | Concat | View | Pack), "it only moves data")
    in_order = sorted(matches, key=lambda x: hint(x.part.op.start))
    members = _one_of_each(x.term for x in in_order)
    bounded(len(members) > 1 and len({x.part.op for x in matches}) > 1, "it has no sibling")
    return _unstacked(members)


def _sharing(term: Term[Contract], position: int) -> Hashable:
    sizes, operands, _, summed = term.op.signature
    layout = tuple((sizes[i], i in summed) for i in operands[position])
    return (
        term.operands[position],
        layout,
        gradient_status(term),
        term.facts.depth,
        *counts_in([term.numel]),  # or a product would be merged with its own live rows
    )


def _merged(members: Sequence[Term], shared: Term) -> Equalities:
    products = [opened(member) for member in members]
    x, over = products[0].operands[products[0].position(shared)], products[0].coupled
    others, owns, results = [], [], []
    for f in products:
        i = f.position(shared)
        unify(x.axes, f.operands[i].axes)
        others.append(f.operands[1 - i])
        owns.append(without(others[-1].axes, f.coupled))
        results.append(f.result)
    where(not any(x.varies_along(own) for own in owns), "they are batched products")
    starts = [normal(start) for start in accumulate(map(extent, owns), initial=0)]
    whole, over = Axis(starts[-1]), among(others[0].axes, over)
    weights = concat([w.arranged([*own, *over]) for w, own in zip(others, owns, strict=True)], 1)
    product = contract(x, Indexed(weights, [whole, *over]), over)
    for member, start, own, result in zip(members, starts, owns, results, strict=False):
        yield member, sliced(product, leaves([whole]), start, own).arranged(result)


@family.rule(
    match(product=Contract),
    law="x @ w1, ..., x @ wn are slices of x @ cat(w1, ..., wn)",
    example=Example(lambda x, a, b: (x @ a).sin().sum() * (x @ b).cos(), (3, 4), (4, 5), (4, 2)),
    together=lambda product: (product.facts.depth, product.facts.backward),
)
def merge_siblings(matches: Sequence[Match]) -> Equalities:
    families: dict[Hashable, dict[Term, Term]] = defaultdict(dict)
    for term in _one_of_each(x.product for x in matches):
        for position in (0, 1):
            families[_sharing(term.having(Contract), position)].setdefault(term.eclass, term)
    for key, siblings in families.items():
        if len(siblings) > 1:
            try:
                yield from list(_merged(list(siblings.values()), key[0]))  # type: ignore[index]
            except Refusal:
                continue


@family.rule(
    match(product=Contract),
    law="x1 @ w1, ..., xn @ wn are slices of stack(x1, ..., xn) @ stack(w1, ..., wn)",
    example=Example(lambda x, y, a, b: (x @ a) * (y @ b), (3, 4), (3, 4), (4, 5), (4, 5)),
    together=lambda product: (likeness(product), product.facts.depth),
)
def batch_contractions(matches: Sequence[Match]) -> Equalities:
    members = _one_of_each(x.product for x in matches)
    bounded(len(members) > 1, "no other contraction has its shape")
    limit = SMALL if members[0].device.type == "cpu" else SMALL << 8
    worth(flops(*opened(members[0]).operands) <= limit, "each fills the device by itself")
    worth(all(len({m.operands[i] for m in members}) > 1 for i in (0, 1)), "they share an operand")
    return _unstacked(members)
