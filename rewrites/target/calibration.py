"""Times a few kernels on a device, once for each processor and number of threads."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, fields
from functools import cache

import torch

from eqsat_fx.internals import onednn_linear
from eqsat_fx.rewrites.target.description import Rates, Target, reference
from eqsat_fx.rewrites.target.stopwatch import Blank, Kernel, conditions
from eqsat_fx.timings import Timings, cache_folder

aten = torch.ops.aten
STEP, LEAD_STEP = 2, math.sqrt(2)
"""Rates are rounded to the reference's times a power of the first, so that noise seldom moves one.
oneDNN's lead over torch's matmul is rounded to a power of the second."""
PASSES = 2
"""The best counts. They lie apart in time, so a short burst of other work spoils only one."""
_LONG_ENOUGH = 1e-3
"""Seconds of a kernel whose launch does not count."""
_SIGMOID = 26
"""In additions, as the cost model has it."""
_LINEAR_LAYERS = (256, 768, 768), (512, 1536, 384)
"""Rows, columns and depth. oneDNN must win on both."""


def rates(target: Target, device: torch.device) -> Rates:
    return _stored(target, device, conditions(device))


@cache
def _stored(target: Target, device: torch.device, under: str) -> Rates:
    """The first rates that any process has stored, so that all choose alike."""
    timings = Timings(cache_folder())
    keys = {x.name: f"{x.name} of {target.name}, {under}" for x in fields(Rates)}
    known = {name: rate for name, key in keys.items() if (rate := timings.get(key))}
    if len(known) < len(keys):
        # A new thread is free of the caller's modes, fake tensors and autocast.
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(calibrate, target, device).result()
        known = {name: timings.add(keys[name], rate) for name, rate in asdict(found).items()}
    return Rates(**known)


def calibrate(target: Target, device: torch.device) -> Rates:
    usual, passes = reference(device.type).rates, [_measured(target, device) for _ in range(PASSES)]
    best = {name: max(found[name] for found in passes) for name in passes[0]}
    leads = [best.pop(f"onednn {x}", 1) / best.pop(f"torch {x}", 1) for x in _LINEAR_LAYERS]
    rounded = {name: _rounded(rate, getattr(usual, name), STEP) for name, rate in best.items()}
    rounded["onednn"] = rounded["float32"] * _rounded(min(leads), 1, LEAD_STEP)
    return Rates(**asdict(usual) | rounded)


def _rounded(rate: float, usual: float, step: float) -> float:
    return float(f"{usual * step ** round(math.log(rate / usual, step)):.4g}")


def _measured(target: Target, device: torch.device) -> dict[str, float]:
    def blank(*shape: int, dtype: torch.dtype = torch.float32) -> Blank:
        return Blank.like(torch.empty(shape, dtype=dtype, device="meta"))._replace(device=device)

    def seconds(operator: Callable[..., object], *args: object) -> float:
        return Kernel(operator, args).seconds(device, samples=2)

    def matmul(dtype: torch.dtype) -> float:
        """Without instructions for a dtype, torch takes a hundred times as long."""
        n = 64
        while (taken := seconds(aten.mm.default, *[blank(n, n, dtype=dtype)] * 2)) < _LONG_ENOUGH:
            n *= 2
        return 2 * n**3 / taken

    found = {name: matmul(getattr(torch, name)) for name in ("float64", "float32")}
    found |= {name: matmul(getattr(torch, name)) for name in ("float16", "bfloat16")}
    small = blank(target.threads << 17 if device.type == "cpu" else 1 << 22)
    large = blank(1 << (24 if device.type == "cpu" else 26))
    in_memory = seconds(aten.add_.Tensor, large, 1)
    found["memory"] = 8 * large.shape[0] / in_memory
    if device.type != "cpu":  # its smaller kernels take less time than their launch
        return found
    found["cache"] = 8 * small.shape[0] / seconds(aten.relu_.default, small)
    lanes = target.vector_bytes / 4
    found["vectors"] = _SIGMOID * small.shape[0] / lanes / seconds(aten.sigmoid_.default, small)
    faults = seconds(aten.add.Tensor, large, 1) - in_memory
    found["fresh_memory"] = 4 * large.shape[0] / max(faults, in_memory / 16)
    for m, n, k in _LINEAR_LAYERS if torch.backends.mkldnn.is_available() else ():
        x, w = blank(m * target.threads, k), blank(n, k)
        found[f"torch {m, n, k}"] = 1 / seconds(aten.linear.default, x, w)
        found[f"onednn {m, n, k}"] = 1 / seconds(onednn_linear, x, w, None)
    return found
