"""`cost="measured"`: library kernels by the clock, and the rest by the analytic model, rescaled."""

import math
import operator
import platform
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cache, reduce
from pathlib import Path

import torch

from eqsat_fx.extract.cost import CostModel, analytic, machine
from eqsat_fx.extract.stopwatch import Blank, Kernel, Making
from eqsat_fx.extract.timings import Timings, cache_folder
from eqsat_fx.rewrites.indexed import source
from eqsat_fx.rewrites.operators.flex import FlexAttention
from eqsat_fx.rewrites.term import Matmul, Term, Work

aten = torch.ops.aten
MAX_SECONDS = 2.0
MAX_BYTES = 2**30
"""A term that is estimated to take longer, or to move more, is not run."""


def measured(settled: Collection[Term] = (), deadline: float = math.inf) -> CostModel:
    """Times nothing in the e-classes `settled`, and nothing new once `deadline` has passed."""
    clock = _Clock(deadline)

    def cost(term: Term) -> float:
        estimate = analytic(term)
        if not estimate:
            return 0.0
        work = term.op.work(term)
        estimate = clock.rescaled(term, work, estimate)
        if not term.op.library or isinstance(term.op, FlexAttention):
            return estimate
        decided = term.eclass in settled and source(term).eclass in settled
        if decided or estimate > MAX_SECONDS or work.read + work.written > MAX_BYTES:
            return estimate
        return clock.term_seconds(term) or estimate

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
        # A node as written is the same candidate as the terms that it was lifted to.
        candidates[:] = [x for x in candidates if x.op.name != "verbatim"] or candidates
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
        self._ratios: dict[tuple[torch.device, torch.dtype | None], float] = {}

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

    def rescaled(self, term: Term, work: Work, estimate: float) -> float:
        """The estimate at this device's speed, as one matmul or one addition shows it."""
        device, dtype = term.device, term.operands[0].dtype if work.matmuls else None
        if (device, dtype) not in self._ratios:
            kernel, probed = _probe(device, dtype)
            expected = machine(device).seconds(probed, dtype or torch.float32)
            self._ratios[device, dtype] = self._seconds(kernel, device) / expected
        launches = machine(device).seconds(Work(loops=work.loops, calls=work.calls), torch.float32)
        return launches + max(estimate - launches, 0) * self._ratios[device, dtype]

    def _seconds(self, kernel: Kernel, device: torch.device) -> float:
        key = _key(kernel, device)
        return self.timings.get(key) or self.timings.add(key, kernel.seconds(device))


def _probe(device: torch.device, dtype: torch.dtype | None) -> tuple[Kernel, Work]:
    """A matmul in `dtype`, or with none, an addition."""
    n = 512 if device.type == "cpu" else 4096
    x = Blank((n, n), (n, 1), dtype or torch.float32, device)
    size = n * n * x.dtype.itemsize
    if dtype is None:
        return Kernel(aten.add_.Tensor, (x, x)), Work((), n * n, read=2 * size, written=size)
    return Kernel(aten.mm.default, (x, x)), Work((Matmul(1, n, n, n),), 0, 2 * size, size)


def _key(kernel: Kernel, device: torch.device) -> str:
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    precision = backend.matmul.fp32_precision  # type: ignore[attr-defined]
    return repr((_name(device), torch.__version__, torch.get_num_threads(), precision, kernel))


@cache
def _name(device: torch.device) -> str:
    if device.type == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        model = next((x for x in lines if x.startswith("model name")), platform.processor())
        return f"{model} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type:
        raise ValueError(f'cost="measured" runs kernels on {device}, which this machine lacks')
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
