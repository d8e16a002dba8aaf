"""The analytic cost model: the seconds that a term takes once Inductor has compiled it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from eqsat_fx.rewrites.indexed import View, source
from eqsat_fx.rewrites.term import Matmul, Term, Work

CostModel = Callable[[Term], float]
SUMMED_AWAY = "larger than its operands, and read by reductions alone"


@dataclass(frozen=True)
class Machine:
    """Rates of one kind of device. Only their ratios matter to extraction."""

    flops: dict[torch.dtype, float]
    """Of a large matmul."""
    half_rate_at: tuple[int, int]
    """The outer and the summed size at which a matmul runs at half that rate."""
    operations: float
    cache_bandwidth: float
    memory_bandwidth: float
    cache_bytes: float
    page_faults: tuple[tuple[float, float], ...]
    """From what size on a new buffer comes from the operating system, and the seconds a byte."""
    loop: float
    call: float
    batch_item: float
    """Seconds to launch a generated kernel, a library kernel, and one matmul of a batch."""
    overlaps: bool
    """Arithmetic hides memory traffic, rather than adding to it."""

    def matmul_seconds(self, shape: Matmul, dtype: torch.dtype) -> float:
        outer, summed = self.half_rate_at
        padded = shape.m * shape.n * shape.k
        padded += outer * shape.k * (shape.m + shape.n) // 2 + summed * shape.m * shape.n
        rate = self.flops.get(dtype, self.flops[torch.float32]) * shape.rate
        return shape.batch * (2 * padded / rate + self.batch_item)

    def traffic_seconds(self, size: float) -> float:
        cached = min(size, self.cache_bytes)
        return cached / self.cache_bandwidth + (size - cached) / self.memory_bandwidth

    def seconds(self, work: Work, dtype: torch.dtype) -> float:
        compute = work.operations / self.operations
        compute += sum(self.matmul_seconds(shape, dtype) for shape in work.matmuls)
        traffic = self.traffic_seconds(work.read) + self.traffic_seconds(work.written)
        largest = max(work.scratch, work.written - work.scratch)
        traffic += sum(work.written * rate for size, rate in self.page_faults if largest >= size)
        busy = max(compute, traffic) if self.overlaps else compute + traffic
        return busy + work.loops * self.loop + work.calls * self.call


def cpu_flops(capabilities: Mapping[str, Any]) -> dict[torch.dtype, float]:
    """The rates of matmuls on a core with these instructions, named as `torch.cpu` names them."""

    def first(**shares: float) -> float:
        # With none of them torch multiplies in a plain loop, at 1% to 7% of float32's rate.
        return next((share for name, share in shares.items() if capabilities.get(name)), 0.03)

    shares = {
        torch.float64: 0.5,
        torch.float32: 1,
        torch.float16: first(amx_fp16=4, avx512_fp16=1, fp16_arith=1, avx_ne_convert=0.5),
        # AVX-512 alone has oneDNN widen each element as it goes.
        torch.bfloat16: first(amx_bf16=4, avx512_bf16=1, bf16=1, avx_ne_convert=0.5, avx512_bw=0.2),
    }
    return {dtype: 8.4e10 * share for dtype, share in shares.items()}


CPU = Machine(
    flops=cpu_flops(torch.cpu.get_capabilities()),
    half_rate_at=(12, 6),
    operations=2.5e10,
    cache_bandwidth=5e10,
    memory_bandwidth=1.4e10,
    cache_bytes=4e6,
    page_faults=((6e6, 1.5e-10), (2**25, 5e-10)),
    loop=1e-6,
    call=6e-6,
    batch_item=1.5e-7,
    overlaps=False,
)
"""One AVX2 core, with this processor's instructions for half precision."""

GPU = Machine(
    flops={torch.float16: 6e14, torch.bfloat16: 6e14, torch.float32: 5e13, torch.float64: 4e13},
    half_rate_at=(64, 32),
    operations=2e13,
    cache_bandwidth=5e12,
    memory_bandwidth=2.6e12,
    cache_bytes=2e7,
    page_faults=(),
    loop=4e-6,
    call=6e-6,
    batch_item=2e-9,
    overlaps=True,
)
"""A data-centre GPU, from published peak rates. Not calibrated against a clock."""


def machine(device: torch.device) -> Machine:
    return CPU if device.type == "cpu" else GPU


def analytic(term: Term) -> float:
    dtype = (term.operands[0] if term.op.library else term).dtype or torch.float32
    work = term.op.work(term)
    if term.op.fusible and SUMMED_AWAY in term.eclass.marks:
        work = replace(work, written=0)
    return machine(term.device).seconds(work, dtype)


def mark_summed_away(readers_first: Iterable[Term]) -> None:
    """Finds the outer products that Inductor never writes, for no term knows its own readers."""
    stored: set[Term] = set()
    for term in readers_first:
        is_inlined = term.op.fusible or isinstance(term.op, View)
        if not (term.op.reduces or (is_inlined and term.eclass not in stored)):
            stored.update(term.operands)
        elif term.op.fusible and len(term.operands) > 1:
            is_outer = all(source(x).numel != term.numel for x in term.operands)
            term.eclass.marks += (SUMMED_AWAY,) * is_outer


@dataclass(frozen=True)
class Operation:
    """What a user's cost model is asked to price."""

    name: str
    """Such as "contract", "fused_attention", "softmax", "concat", "view" or "tanh"."""
    dtype: torch.dtype | None
    device: torch.device
    flops: float
    bytes: float
    kernels: float
    seconds: float
    """The built-in estimate."""


def describe(term: Term) -> Operation:
    work = term.op.work(term)
    traffic, kernels = work.read + work.written, work.loops + work.calls
    return Operation(
        term.op.name, term.dtype, term.device, work.flops, traffic, kernels, analytic(term)
    )


def custom(price: Callable[[Operation], float]) -> CostModel:
    def cost(term: Term) -> float:
        operation = describe(term)
        seconds = price(operation)
        if not isinstance(seconds, int | float) or not 0 <= seconds < float("inf"):
            raise ValueError(
                f"the cost model gave {seconds!r} for {operation.name}: "
                "a cost must be a finite number of at least 0"
            )
        return seconds

    return cost
