"""Times a few kernels on a device, once for each processor and number of threads."""

import math
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache, partial

import torch

from eqsat_fx.internals import onednn_linear
from eqsat_fx.kernels.cpu.native import build
from eqsat_fx.rewrites.target.description import THIN_ROWS, Rates, Target, reference
from eqsat_fx.rewrites.target.stopwatch import Blank, Kernel, conditions, relative_speeds
from eqsat_fx.timings import Timings, cache_folder

aten = torch.ops.aten
STEP, LEAD_STEP, FINE_STEP = 2, math.sqrt(2), 2 ** (1 / 16)
"""Rates are rounded to the reference's times a power of the first, so that noise seldom moves one.
oneDNN's lead over torch's matmul is rounded to a power of the second. Its lag, and our own lead
over the better of the two, are rounded to a power of the third."""
_LONG_ENOUGH = 1e-3
"""Seconds of a kernel whose launch does not count."""
_SIGMOID = 26
"""In additions, as the cost model has it."""
_LINEAR_LAYERS = (256, 768, 768), (512, 1536, 384)
"""Rows, columns and depth. A lead must hold on both."""
_THIN_LAYER = THIN_ROWS, 3072, 768
_NATIVE = "native", "native_thin"


def rates(target: Target, device: torch.device) -> Rates:
    return _stored(target, device, conditions(device))


@cache
def _stored(target: Target, device: torch.device, under: str) -> Rates:
    """The first rates that any process has stored, so that all choose alike."""
    timings = Timings(cache_folder())
    names = [x for x in asdict(target.rates) if x not in _NATIVE or "native" in target.kernels]
    ours = zlib.crc32(build.source("product", torch.float32).encode())
    keys = {name: f"rate {name} of {target.name}, {under}, matmul {ours}" for name in names}
    known = {name: rate for name, key in keys.items() if (rate := timings.get(key))}
    missing = keys.keys() - known.keys()
    if missing - set(_NATIVE) or (missing and not build.failure("product", torch.float32)):
        found = asdict(calibrate(target, device))
        known = {x: timings.add(key, found[x]) for x, key in keys.items() if found[x]}
    # A kernel that did not build is timed once it does. Until then its rule gets to warn of it.
    return Rates(**dict.fromkeys(keys, known["float32"]) | known)


def calibrate(target: Target, device: torch.device) -> Rates:
    usual, best = reference(device.type).rates, _best(target, device)
    rounded = {x: _rounded(best[x], rate, STEP) for x, rate in asdict(usual).items() if x in best}
    matmul = rounded["float32"]

    def lead(kernel: str, over: tuple[str, ...], layers: tuple[tuple[int, ...], ...]) -> float:
        rivals = [max(best.get(f"{name} {x}", 0) for name in over) for x in layers]
        return min(best[f"{kernel} {x}"] / rival for x, rival in zip(layers, rivals, strict=True))

    has = {name.split()[0] for name in best}
    ahead = lead("onednn", ("torch",), _LINEAR_LAYERS) if "onednn" in has else 1
    rounded["onednn"] = matmul * _rounded(ahead, 1, LEAD_STEP if ahead > 1 else FINE_STEP)
    if "native" in has:
        over = ("torch", "onednn") if rounded["onednn"] > matmul else ("torch",)
        for name, layers in zip(_NATIVE, (_LINEAR_LAYERS, (_THIN_LAYER,)), strict=True):
            ours = _rounded(lead("native", over, layers), 1, FINE_STEP)
            rounded[name] = max(matmul, rounded["onednn"]) * ours
        # On few rows oneDNN keeps less of its own lead, so ours over it says too much.
        direct = matmul * _rounded(lead("native", ("torch",), (_THIN_LAYER,)), 1, FINE_STEP)
        rounded["native_thin"] = min(rounded["native_thin"], max(direct, rounded["onednn"]))
    return Rates(**asdict(usual) | rounded)


def _rounded(rate: float, usual: float, step: float) -> float:
    return float(f"{usual * step ** round(math.log(rate / usual, step)):.4g}")


def _best(target: Target, device: torch.device) -> dict[str, float]:
    """Times a CPU's arithmetic on one thread. On a busy machine several would wait for each other
    a thousand times as long as a kernel takes."""
    threads = torch.get_num_threads()
    # New threads are free of the caller's modes, fake tensors and autocast.
    with ThreadPoolExecutor(1) as alone, ThreadPoolExecutor(1) as team:
        if "native" in target.kernels:
            build.begin_building("product", torch.float32, team)
        if device.type == "cpu" and threads > 1:
            alone.submit(torch.get_num_threads).result()  # or its first kernel would reset that
            alone.submit(torch.set_num_threads, 1).result()
            torch.set_num_threads(threads)  # for threads that start later
        # The best pass counts. The first may share its core with the build, which `_layers` awaits.
        parts = _arithmetic, _layers, _arithmetic
        passes = [alone.submit(part, target, device).result() for part in parts]
        passes = [{name: rate * target.threads for name, rate in x.items()} for x in passes]
        passes += [each.submit(_memory, device).result() for each in (alone, team)]
    return {name: max(x.get(name, 0) for x in passes) for found in passes for name in found}


def _blank(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> Blank:
    return Blank.like(torch.empty(shape, dtype=dtype, device="meta"))._replace(device=device)


def _seconds(operator: Callable[..., object], x: Blank, *args: object) -> float:
    return Kernel(operator, (x, *args)).seconds(x.device, samples=2)


def _arithmetic(target: Target, device: torch.device) -> dict[str, float]:
    def matmul(dtype: torch.dtype) -> float:
        """Without instructions for a dtype, torch takes a hundred times as long."""
        n = 64
        while True:
            square = _blank(device, n, n, dtype=dtype)
            if (taken := _seconds(aten.mm.default, square, square)) >= _LONG_ENOUGH:
                return 2 * n**3 / taken
            n *= 2

    found = {x: matmul(getattr(torch, x)) for x in ("float64", "float32", "float16", "bfloat16")}
    if device.type == "cpu":  # elsewhere these take less time than their launch
        small, lanes = _blank(device, 1 << 17), target.vector_bytes / 4
        found["cache"] = 8 * small.shape[0] / _seconds(aten.relu_.default, small)
        sigmoids = small.shape[0] / lanes / _seconds(aten.sigmoid_.default, small)
        found["vectors"] = _SIGMOID * sigmoids
    return found


def _memory(device: torch.device) -> dict[str, float]:
    large = _blank(device, 1 << (24 if device.type == "cpu" else 26))
    in_memory = _seconds(aten.add_.Tensor, large, 1)
    found = {"memory": 8 * large.shape[0] / in_memory}
    if device.type == "cpu":
        faults = _seconds(aten.add.Tensor, large, 1) - in_memory
        found["fresh_memory"] = 4 * large.shape[0] / max(faults, in_memory / 16)
    return found


def _layers(target: Target, device: torch.device) -> dict[str, float]:
    """For some linear layers, the speed of each kernel beside the others."""
    if device.type != "cpu":
        return {}
    kernels: dict[str, Callable[..., object]] = {"torch": aten.linear.default}
    if torch.backends.mkldnn.is_available():
        kernels["onednn"] = lambda x, w: onednn_linear(x, w, None)
    if "native" in target.kernels and build.failure("product", torch.float32) is None:
        kernels["native"] = lambda x, w: torch.ops.eqsat.fused_matmul(x, [w.T], [], "-> p0")
    found: dict[str, float] = {}
    for m, n, k in (*_LINEAR_LAYERS, _THIN_LAYER):
        operands = _blank(device, m, k).filled(), _blank(device, n, k).filled()
        speeds = relative_speeds({name: partial(f, *operands) for name, f in kernels.items()})
        found |= {f"{name} {m, n, k}": speed for name, speed in speeds.items()}
    return found
