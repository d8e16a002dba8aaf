"""Where a factor or a condition keeps its operand: flags that coincide however they are spelled."""

from functools import reduce as fold

import torch

from eqsat_fx.rewrites.attention.masks import anywhere, detached
from eqsat_fx.rewrites.attention.partial import MASKING
from eqsat_fx.rewrites.operators import scatter
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.pointwise import arguments, compare, disjunction, negation
from eqsat_fx.rewrites.operators.scatter import Scatter
from eqsat_fx.rewrites.terms.axes import Axis
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, Structured, source
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.walk import reached

_DEPTH, _NEAR = 12, 32


def _inside(x: Indexed) -> Opened | None:
    term = x.term.definition
    return x.open(term) if isinstance(term.op, Structured) and x.can_open(term) else None


def nonzero(x: Indexed, wanted: bool = True) -> Indexed:
    """Flags for `x != 0`, or else for `x == 0`, behind any casts and inversions."""
    x = x.resolved()
    name = x.term.definition.op.name
    if name in ("cast", "not", "ne", "eq") and (f := _inside(x)):
        y, *others = arguments(f)
        if name == "cast" and x.dtype.is_floating_point and not y.dtype.is_floating_point:
            return nonzero(y, wanted)
        if x.dtype == torch.bool and all(number(other) == 0 for other in others):
            return nonzero(y, wanted == (name in ("cast", "ne")))
    if x.dtype == torch.bool:
        return x if wanted else negation(x)
    return compare("ne" if wanted else "eq", detached(x), 0)


def _ancestors(term: Term, *, floats_only: bool = False) -> list[Term]:
    def operands(x: Term) -> list[Term]:
        found = [] if x.op.library or x.op.name == "original" else x.operands
        kept = (y for y in found if y.dtype and (y.dtype.is_floating_point or not floats_only))
        return [y.definition for y in kept]

    return reached([term.definition], operands)


def depends_on_data(term: Term) -> bool:
    sources = (x for x in _ancestors(term) if x.op.library or x.op.name == "original")
    return any(not x.facts.frozen for x in sources)


def chosen_share(flags: Term) -> float:
    """If they mark places that were picked among scores, as by `topk`, their share. Else 0."""

    def operands(x: Term) -> list[Term]:
        return [] if x.op.library else [y.definition for y in x.operands]

    for x in reached([flags.definition], operands)[:_NEAR]:
        if x.op.name == "original" and x.dtype == torch.int64 and x.operands:
            picker = x if x.operands[0].dtype else x.operands[0]
            scores = picker.operands[0]
            if (
                scores.dtype
                and scores.dtype.is_floating_point
                and hint(scores.numel) > hint(x.numel)
            ):
                return hint(x.numel) / hint(scores.numel)
    return 0


def holds_masking_number(term: Term) -> bool:
    """True if a number that masks a score goes into it."""
    for x in _ancestors(term, floats_only=True):
        numbers = [getattr(x.op, "value", None), *getattr(x.op, "arguments", ())]
        if any(isinstance(n, int | float) and abs(n) >= -MASKING for n in numbers):
            return True
    return False


def is_given(term: Term) -> bool:
    """True for an input of the graph that is no weight, and so may be a mask."""
    x = source(term)
    is_weight = x.requires_grad or x.facts.frozen or getattr(x.op, "is_parameter", False)
    return x.op.name == "original" and not (x.operands or is_weight)


def support(gate: Indexed, *, may_be_given: bool) -> Indexed | None:
    """Outside these flags the gate is 0 and passes on no gradient. None if it seems to be dense."""
    if may_be_given and is_given(gate.term):
        return nonzero(gate)
    if (kept := _kept(gate, _DEPTH)) is None:
        return None
    return disjunction(kept, nonzero(gate)) if gate.term.requires_grad else nonzero(gate)


def _kept(x: Indexed, depth: int) -> Indexed | None:
    """The same, but for a NaN that arises on the way."""
    x = x.resolved()
    term = x.term.definition
    name = term.op.name
    if x.dtype is None or not x.axes or not depth:
        return None
    if not x.dtype.is_floating_point or name == "relu":
        return nonzero(x)
    if name == "softmax":  # a weight of 0 passes on no gradient
        return nonzero(x) if holds_masking_number(term.operands[0]) else None
    if isinstance(term.op, Scatter):
        base = term.operands[0]
        is_blank = number(Indexed(base, [Axis(base.numel)])) == 0
        return Indexed(scatter.reached(term.having(Scatter)), x.axes) if is_blank else None
    if name not in ("where", "cast", "detach", "mul", "div", "add", "sum", "slice"):
        return None
    if (f := _inside(x)) is None:
        return None
    if name == "where":
        zeros = [number(y) == 0 for y in f.operands[1:]]
        return nonzero(f.operands[0], zeros[1]) if any(zeros) else None
    values = arguments(f) if name in ("mul", "div", "add") else f.operands
    found = [_kept(y, depth - 1) if isinstance(y, Indexed) else None for y in values]
    known = [flags for flags in found[: 1 if name == "div" else None] if flags]
    if not known or (name == "add" and len(known) < len(found)):
        return None
    if name == "sum":
        return anywhere(known[0], f.coupled)
    if name == "slice":
        return f.on([known[0].broadcast(f.operands[0].axes)])
    return fold(disjunction, known) if name == "add" else known[0]
