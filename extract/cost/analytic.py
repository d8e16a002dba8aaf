"""The analytic cost model: the seconds that a term takes once Inductor has compiled it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.demand import SUMMED_AWAY
from eqsat_fx.rewrites.target import Target
from eqsat_fx.rewrites.terms.term import Matmul, Term, Work

CostModel = Callable[[Term], float]


class Overheads(NamedTuple):
    """What a kind of device spends besides the work, and what no calibration measures."""

    half_rate_at: tuple[int, int]
    """The outer and the summed size at which a matmul runs at half its rate."""
    cache_bytes: float
    loop: float
    call: float
    batch_item: float
    fork: float
    """Seconds to launch a generated kernel, a library kernel, a batch's item, and the threads."""
    wait: float
    """Seconds that the device idles while the host learns a number from it, and catches up."""


_CPU = Overheads((12, 6), 4e6, loop=1e-6, call=6e-6, batch_item=1.5e-7, fork=4e-6, wait=2e-6)
_GPU = Overheads((64, 32), 2e7, loop=4e-6, call=6e-6, batch_item=2e-9, fork=0, wait=2e-4)
_FRESH_SHARES = (6e6, 0.23), (2**25, 0.77)
"""From these sizes on, so much more of a new buffer comes from the operating system."""


def paging(written: float, largest: float, target: Target) -> float:
    """The seconds of the page faults in new buffers, by their bytes and those of the largest."""
    fresh = written * sum(share for size, share in _FRESH_SHARES if largest >= size)
    return fresh / target.rates.fresh_memory


def seconds(work: Work, dtype: torch.dtype, target: Target) -> float:
    rates, is_cpu = target.rates, target.device == "cpu"
    fixed = _CPU if is_cpu else _GPU

    def multiplying(shape: Matmul) -> float:
        outer, summed = fixed.half_rate_at
        padded = shape.m * shape.n * shape.k
        padded += outer * shape.k * (shape.m + shape.n) // 2 + summed * shape.m * shape.n
        rate = rates.matmul(dtype) * shape.rate
        return shape.batch * (2 * padded / rate + fixed.batch_item / target.threads)

    def moving(size: float) -> float:
        cached = min(size, fixed.cache_bytes)
        return cached / rates.cache + (size - cached) / rates.memory

    lanes = target.vector_bytes / (8 if dtype == torch.float64 else 4)
    compute = work.operations / lanes / rates.vectors + sum(map(multiplying, work.matmuls))
    largest = max(work.scratch, work.written - work.scratch)
    traffic = moving(work.read) + moving(work.written) + paging(work.written, largest, target)
    # On a GPU arithmetic hides memory traffic. A short kernel runs on one thread.
    busy = compute + traffic if is_cpu else max(compute, traffic)
    busy = min(busy * target.threads, busy + fixed.fork * (work.loops + work.calls))
    return busy + work.loops * fixed.loop + work.calls * fixed.call + work.waits * fixed.wait


def estimate(term: Term) -> float:
    dtype = (term.operands[0] if term.op.library else term).dtype or torch.float32
    work = term.op.work(term)
    if term.op.fusible and SUMMED_AWAY in term.eclass.marks:
        work = replace(work, written=0)
    return seconds(work, dtype, setting.current().target.on(term.device))
