"""Compute only what is read: a selection moves up through what leaves its axis alone."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F

from eqsat_fx.rewrites.analyses.fields import FIELD, through_window, within
from eqsat_fx.rewrites.conditions import Refusal, bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family, Match
from eqsat_fx.rewrites.operators.gather import Diagonal, Gather
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.operators.spatial import Spatial
from eqsat_fx.rewrites.terms.axes import among, without
from eqsat_fx.rewrites.terms.indexed import Structured, opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Term

# Later phases only dress what narrowing has left, so a report names it first.
family = Family("narrow", phase="narrow", prominence=1)
MAX_SELECTIONS = 8
WHOLE = "read whole by an operator that a selection has passed"
WITHIN = "read from a wider slice, which moves up in its place"


def _mark_whole(term: Term) -> None:
    """The keys of an attention need the whole layer below, so the selection stops there."""
    pending = [term.eclass]
    while pending:
        if WHOLE not in (x := pending.pop()).marks:
            x.marks += (WHOLE,)
            if not isinstance(x.definition.op, Slice | Gather | Diagonal):
                pending += x.definition.operands


def _commuted(selection: Term, producer: Term) -> Term:
    select = opened(selection)
    x, *indices = select.operands
    f = x.open(producer)
    along = among(select.coupled, x.axes)
    where(not among(along, f.coupled), f"{producer.op.name} mixes the selected axis")
    operands = []
    for y in f.operands:
        if y.varies_along(along):
            where(
                y.spans(along) or isinstance(selection.op, Diagonal | Gather),
                "an operand has part of the axis",
            )
            y = select.on(
                [y if isinstance(selection.op, Diagonal) else y.broadcast(along), *indices]
            )
            y.term.marks += (FIELD,) * (FIELD in selection.eclass.marks and y.term.number < 0)
        else:
            _mark_whole(y.term)
        operands.append(y)
    value = f.on(operands, select.result)
    where(
        not isinstance(selection.op, Gather) or not without(select.result, value.axes),
        "it checks bounds",
    )
    return value.arranged(select.result)


@family.rule(
    match(selection=named("Slice", "Gather", "Diagonal").of(producer=Structured)),
    law="f(x, y)[i] = f(x[i], y[i]), if f treats that axis independently",
    example=Example(lambda x, w: F.linear(x, w).tanh()[:, -1] * 2, (2, 9, 4), (3, 4)),
    together=lambda producer: producer.number,
    loses=Loss.GRADIENT_SUM,
    defines_new=True,  # so that a narrowed chain is priced as the one loop that it is
)
def select_earlier(matches: Sequence[Match]) -> Equalities:
    return _moved(matches, _commuted)


@family.rule(
    match(selection=Slice.of(producer=Spatial)),
    law="conv(x)[a:b:n] = conv(x[what those pixels read]), and so for a pool or a pad",
    example=Example(
        lambda x, w: F.conv1d(F.pad(x, (4, 0)), w, dilation=2)[..., -1].sin(), (2, 3, 9), (4, 3, 3)
    ),
    together=lambda producer: producer.number,
    loses=Loss.NONE,
    defines_new=True,
)
def select_through_window(matches: Sequence[Match]) -> Equalities:
    return _moved(matches, through_window)


def _moved(matches: Sequence[Match], move: Callable[[Term, Term], Term]) -> Equalities:
    selections = list({x.selection.eclass: x.selection for x in matches}.values())
    producer = matches[0].producer
    bounded(not producer.is_batched, "it would undo a batch")
    worth(WHOLE not in producer.eclass.marks, "all of it is read")
    selections = [x for x in selections if WITHIN not in x.marks]
    # Or the fields of a residual network would double in number with every layer.
    fields = [x for x in selections if FIELD in x.eclass.marks]
    for selection in list(selections):
        if part := next(filter(None, (within(selection, x) for x in fields)), None):
            part.marks += (WITHIN,)
            selections.remove(selection)
            yield selection, part
    bounded(len(selections) <= MAX_SELECTIONS, "it is read in many pieces")
    # A batch's selection only joins others, which are counted already.
    read = sum(hint(x.numel) for x in selections if not x.eclass.is_batched)
    worth(read < hint(producer.numel), "all of it is read")
    for selection in selections:
        try:
            yield selection, move(selection, producer)
        except Refusal:
            continue
