"""Interleaved timing: every contender runs in every round, so that drift cancels in a ratio."""

import gc
import math
import random
import statistics
import time

import torch

import eqsat_fx.kernels  # noqa: F401


def seconds(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def interleave(calls, rounds, turn_seconds=0.05):
    """Maps each name to its seconds a call in each round. Short calls repeat to fill a turn."""
    repeats = {name: math.ceil(turn_seconds / seconds(call)) for name, call in calls.items()}
    samples = {name: [] for name in calls}
    order = random.Random(0)
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds):
            for name in order.sample(list(calls), len(calls)):
                samples[name].append(seconds(calls[name], repeats[name]))
    finally:
        gc.enable()
    return samples


def speedup(samples, baseline):
    """The median and quartiles, over the rounds, of the baseline's time divided by this one."""
    ratios = [b / s for s, b in zip(samples, baseline, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return {"median": median, "low": low, "high": high}


def matmul_flops_per_second(size=1024):
    a, b, out = (torch.randn(size, size) for _ in range(3))
    kernels = lambda: torch.mm(a, b, out=out), lambda: torch.ops.eqsat.onednn_matmul(a, b, None)
    usable = kernels[: 1 + torch.backends.mkldnn.is_available()]
    return 2 * size**3 / min(seconds(kernel) for kernel in usable for _ in range(10))
