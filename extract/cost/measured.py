"""`cost="measured"`: library kernels by the clock, and the rest by the analytic model."""

import math
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import reduce

import torch

from eqsat_fx.extract.cost.analytic import CostModel, estimate
from eqsat_fx.extract.cost.kernels import Making
from eqsat_fx.rewrites.attention.flex import FlexAttention
from eqsat_fx.rewrites.target.local import device_name
from eqsat_fx.rewrites.target.stopwatch import Kernel, conditions
from eqsat_fx.rewrites.terms.indexed import source
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.timings import Timings, cache_folder

MAX_SECONDS = 2.0
MAX_BYTES = 2**30
"""A term that is estimated to take longer, or to move more, is not run."""


def measured(settled: Collection[Term] = (), deadline: float = math.inf) -> CostModel:
    """Times nothing in the e-classes `settled`, and nothing new once `deadline` has passed."""
    clock = _Clock(deadline)

    def cost(term: Term) -> float:
        expected = estimate(term)
        if not (expected and term.op.library) or isinstance(term.op, FlexAttention):
            return expected
        if term.op.skips_by_data:  # random operands would not show what it skips
            return expected
        _require_present(term.device)
        work = term.op.work(term)
        decided = term.eclass in settled and source(term).eclass in settled
        if decided or expected > MAX_SECONDS or work.read + work.written > MAX_BYTES:
            return expected
        return clock.term_seconds(term) or expected

    return cost


def settled(terms: Iterable[Term], retired: Collection[Term], root: Term) -> set[Term]:
    """The e-classes of kernels that every program needs, and that have only one candidate."""
    members: dict[Term, list[Term]] = defaultdict(list)
    bits: dict[Term, int] = {}
    for term in terms:
        if term.op.library:
            bits.setdefault(term.eclass, 1 << len(bits))
        if term not in retired and (term.op.runnable or term.op.library):
            members[term.eclass].append(term)
    for candidates in members.values():
        # A node as written is the same candidate as the terms that it was translated to.
        candidates[:] = [x for x in candidates if x.op.name != "original"] or candidates
    needs, changed = dict.fromkeys(members, -1), True
    while changed:
        changed = False
        for eclass, candidates in members.items():
            each = (
                reduce(operator.or_, (needs.get(x, 0) for x in t.operands), 0) for t in candidates
            )
            found = reduce(operator.and_, each) | bits.get(eclass, 0)
            changed |= found != needs[eclass]
            needs[eclass] = found
    return {c for c, bit in bits.items() if needs[root.eclass] & bit and len(members[c]) == 1}


class _Clock:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.timings = Timings(cache_folder())
        self._kernels: dict[Making, Counter[Kernel]] = {}

    def term_seconds(self, term: Term) -> float | None:
        making, total = Making.of(term), 0.0
        if making not in self._kernels:
            self._kernels[making] = making.kernels(term.device)
        for kernel, count in self._kernels[making].items():
            known = self.timings.get(_key(kernel, term.device))
            if known is None and time.monotonic() >= self.deadline:
                return None
            total += count * (known or self._seconds(kernel, term.device))
        return total

    def _seconds(self, kernel: Kernel, device: torch.device) -> float:
        key = _key(kernel, device)
        return self.timings.get(key) or self.timings.add(key, kernel.seconds(device))


def _require_present(device: torch.device) -> None:
    present = torch.accelerator.current_accelerator(check_available=True)
    if device.type != "cpu" and (present is None or present.type != device.type):
        raise ValueError(f'cost="measured" runs kernels on {device}, which this machine lacks')


def _key(kernel: Kernel, device: torch.device) -> str:
    return repr((device_name(device), conditions(device), kernel))
