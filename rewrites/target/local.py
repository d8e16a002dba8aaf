"""Describes the devices of this machine."""

import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch.backends import cuda

from eqsat_fx.kernels.epilogues import FLOATS
from eqsat_fx.kernels.triton.launch import can_run as _triton_runs
from eqsat_fx.rewrites.target import calibration
from eqsat_fx.rewrites.target.description import Target, dtype_name, reference

_VECTOR_BYTES = {"AVX512": 64, "AVX2": 32, "SVE256": 32}
"""By the instructions that torch uses. All others have 16."""


def local_target(device: str | torch.device = "cpu") -> Target:
    """This machine's device, at the present number of threads. The first call calibrates it.

    A device that is absent gets a fixed description. So do the rates under
    `torch.use_deterministic_algorithms`, where no clock may have a say.
    """
    device = torch.device(device)
    target = reference(device.type)
    if not _is_present(device):
        return replace(target, kernels=(*target.kernels, *_triton_kernels(device)))
    target = replace(target, name=device_name(device), kernels=tuple(kernels_of(device)))
    if device.type == "cpu":
        width = _VECTOR_BYTES.get(torch.backends.cpu.get_cpu_capability(), 16)
        target = replace(target, vector_bytes=width)
    if torch.are_deterministic_algorithms_enabled():
        return target
    target = replace(target, threads=torch.get_num_threads() if device.type == "cpu" else 1)
    return replace(target, rates=calibration.rates(target, device))


def target_for(device: torch.device, given: Target | None, *, runs_here: bool) -> Target:
    """The one `given`, less the kernels that are missing where the graph runs, or else our own."""
    if given is None:
        return local_target(device)
    target = given.on(device)
    if not (runs_here and _is_present(device)):
        return target
    present = set(kernels_of(device))
    return replace(target, kernels=tuple(present.intersection(target.kernels)))


@cache
def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
        facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
        name = facts.get("model name") or platform.processor() or platform.machine()
        # A virtual machine may give processors of many generations one name.
        kind = "-".join(facts[key] for key in ("cpu family", "model", "CPU part") if key in facts)
        return f"{name} ({f'{kind} {torch.backends.cpu.get_cpu_capability()}'.strip()})"
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type


def _is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available())


def kernels_of(device: torch.device) -> Iterator[str]:
    """Those that the device, this build of torch and the user's settings allow."""
    yield from _triton_kernels(device)
    if device.type == "cpu":
        if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
            yield "onednn"
        if sys.platform != "win32":  # they use the vector types of GCC and Clang
            yield "native"
        # Inductor has a template for these alone.
        vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        recent = torch.__version__ >= "2.13"
        if vectors and recent and sys.platform == "linux" and not torch.xpu.is_available():
            yield "flex_attention"
        return
    yield "flex_attention"
    for dtype in FLOATS:
        if cuda.can_use_flash_attention(_attention(device, dtype, 64)):
            yield f"flash_attention:{dtype_name(dtype)}"
        if cuda.can_use_flash_attention(_attention(device, dtype, 224)):
            yield f"wide_flash_backward:{dtype_name(dtype)}"
        if cuda.can_use_efficient_attention(_attention(device, dtype, 64)):
            yield f"efficient_attention:{dtype_name(dtype)}"


def _triton_kernels(device: torch.device) -> Iterator[str]:
    if not torch.are_deterministic_algorithms_enabled():  # a clock chooses their tilings
        yield from (f"triton:{dtype_name(x)}" for x in FLOATS if _triton_runs(device, x))


def _attention(device: torch.device, dtype: torch.dtype, width: int) -> cuda.SDPAParams:
    x = torch.empty(1, 1, 2, width, dtype=dtype, device=device, requires_grad=True)
    return cuda.SDPAParams(x, x, x, None, 0.1, False, False)
