"""Holds every rule to the contract's accuracy, by the losses that the rule declares.

A result is admitted as it is, computed in a dtype that makes the loss harmless, or refused. A wider
result is priced as any other, so it is chosen only if it still pays.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import REFUSED, Refusal, require
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Rule
from eqsat_fx.rewrites.laws.widening import Widening
from eqsat_fx.rewrites.operators.gather import Gather
from eqsat_fx.rewrites.operators.pointwise import Bias, converted
from eqsat_fx.rewrites.terms.evaluation import each_copy, evaluated
from eqsat_fx.rewrites.terms.indexed import View
from eqsat_fx.rewrites.terms.term import Term

Equality = tuple[Term, Term]

_HALF, _BRAIN, _SINGLE, _DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64

_WIDER: Mapping[Loss, Mapping[torch.dtype, torch.dtype | None]] = {
    Loss.CANCELLATION: {_HALF: _SINGLE, _BRAIN: _SINGLE, _SINGLE: _DOUBLE, _DOUBLE: None},
    Loss.RANGE: {_HALF: _SINGLE, _BRAIN: _DOUBLE, _SINGLE: _DOUBLE, _DOUBLE: None},
    Loss.HALF_RANGE: {_HALF: _SINGLE},
    Loss.ACCUMULATION: {_HALF: _SINGLE, _BRAIN: _SINGLE},
}
"""For each loss, the dtypes that suffer it, and the dtype in which it does them no harm."""


class Accuracy:
    """One graph's record of the terms that are wider than the program asks."""

    def __init__(self) -> None:
        self._asked: dict[Term, torch.dtype] = {}

    def admitted(
        self, rule: Rule, matched: Sequence[Term], equalities: list[Equality]
    ) -> list[Equality]:
        """Those of a rule's equalities that are accurate, or are made so. Refuses if none is."""
        if not setting.current().accurate:
            return equalities
        losses = Loss.NONE if rule.is_harmless and rule.is_harmless(*matched) else rule.loses
        kept, refusal = [], None
        for old, new in equalities:
            try:
                kept += self._admit(losses, matched, old, new)
            except Refusal as reason:
                refusal = reason
        if refusal and not kept:
            raise refusal
        return kept

    def _admit(self, losses: Loss, matched: Sequence[Term], old: Term, new: Term) -> list[Equality]:
        asked = self._asked.get(old)
        if not (losses or asked) or not (old.dtype and old.dtype.is_floating_point):
            return [(old, new)]
        dtype, made = asked or old.dtype, _new_terms(new)
        if sum(map(_computes, made)) < 2:  # nothing is rounded on the way
            losses &= ~Loss.ACCUMULATION
        if Loss.GRADIENT_SUM in losses and (sums := _early_sums(made, [old, *matched], dtype)):
            losses |= Loss.ACCUMULATION
            if old.dtype == dtype == _SINGLE:
                require(_has_doubles(old.device), REFUSED)
                new = _summing_in_doubles(new, sums)
        if Loss.GRADIENT_SUM in losses and _sums_halves_late(made):
            losses |= Loss.HALF_RANGE
        if Loss.HALF_RANGE in losses and old.dtype != _HALF:
            require(all(x.dtype != _HALF for x in made), REFUSED)
        if Loss.RANGE in losses and Loss.CANCELLATION not in losses and _folds_well(made):
            losses &= ~Loss.RANGE
        wide, alternatives = _harmless(losses, dtype, old.device), []
        if wide.itemsize <= old.dtype.itemsize:
            wide, made = old.dtype, made if asked else []
        else:
            under_bias = any(isinstance(x.op, Bias) for x in matched)
            widening = Widening(old.dtype, wide, under_bias=under_bias)
            new, alternatives = converted(widening(new), old.dtype), widening.alternatives
            made = _new_terms(new, *(x for pair in alternatives for x in pair))
        self._asked.update((x, dtype) for x in made if x.dtype == wide)
        return [(old, new), *alternatives]


def _harmless(losses: Loss, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The narrowest dtype in which a value that is wanted in `dtype` can afford the losses."""
    found = [_WIDER[loss].get(dtype, dtype) for loss in losses if loss in _WIDER]
    require(None not in found, REFUSED)
    wide = max([dtype, *filter(None, found)], key=lambda x: x.itemsize)
    require(wide == dtype or wide != _DOUBLE or _has_doubles(device), REFUSED)
    return wide


def _has_doubles(device: torch.device) -> bool:
    """Where matmuls are much slower in float64 so are loops, which the costs do not foresee."""
    rates = setting.current().target.on(device).rates
    return device.type == "cpu" or 16 * rates.float64 >= rates.float32


def _new_terms(*roots: Term) -> list[Term]:
    """Those that are not yet in the e-graph, operands first."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term.number < 0 and term not in found:
            for x in term.operands:
                visit(x)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


def _early_sums(made: Iterable[Term], matched: Iterable[Term], dtype: torch.dtype) -> list[Term]:
    """The gathers that now add up gradients before an operator that the program applies first.

    Refuses a sum that has moved to a narrower dtype, and an early one that float16 may not hold.
    """
    read = [x for term in matched for x in (term, *term.operands) if x.requires_grad]
    early = []
    for term in (term for term in made if term.requires_grad):
        broadcasts = isinstance(term.op, View) and term.numel != term.operands[0].numel
        if broadcasts or isinstance(term.op, Gather):
            require(all(x.dtype.itemsize <= term.dtype.itemsize for x in read), REFUSED)
            is_early = term.operands[0].number < 0 and _computes(term.operands[0])
            require(not (is_early and broadcasts and term.dtype == _HALF), REFUSED)
            early += [term] * (is_early and not broadcasts and term.dtype == dtype)
    return early


def _sums_halves_late(made: Sequence[Term]) -> bool:
    """True if a gather now adds up float16 gradients that an operator has made one by one.

    Each may underflow, where the program applies that operator to their sum.
    """
    gathered: set[Term] = set()
    for term in (term for term in made if term.requires_grad):
        reads_gathered = not gathered.isdisjoint(term.operands)
        if reads_gathered and _computes(term) and term.dtype == _HALF:
            return True
        if reads_gathered or isinstance(term.op, Gather):
            gathered.add(term)
    return False


def _computes(term: Term) -> bool:
    moves = term.op.name in ("view", "slice", "concat", "gather", "diagonal", "copy", "cast")
    return bool(term.operands) and not moves


def _summing_in_doubles(term: Term, gathers: Sequence[Term]) -> Term:
    """A gather's backward adds one gradient at a time, where a matmul adds them in blocks."""
    if term.number >= 0:
        return term
    op = replace(term.having(Gather).op, sums_in=_DOUBLE) if term in gathers else term.op
    return Term(op, [_summing_in_doubles(x, gathers) for x in term.operands])


def _folds_well(made: Iterable[Term]) -> bool:
    """True if the new work includes work on frozen weights, all of which stays in range."""
    folded = [x for x in made if x.facts.frozen and _computes(x)]
    try:
        return bool(folded) and all(
            _is_in_range(x, known) for known in each_copy(folded) for x in folded
        )
    except Refusal:
        return False


def _is_in_range(term: Term, known: dict[Term, torch.Tensor]) -> bool:
    if not term.dtype.is_floating_point:
        return True
    least, greatest = (abs(x.item()) for x in evaluated(term, known).aminmax())
    limits = torch.finfo(term.dtype)
    if not (least <= limits.max and greatest <= limits.max):
        return False
    if max(least, greatest) >= limits.tiny / limits.eps:
        return True
    # It may be zero by rights, and not by underflow.
    return not all(evaluated(x, known).any() for x in term.operands)
