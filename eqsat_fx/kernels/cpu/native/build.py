"""Builds a kernel's library from its sources."""

import warnings
from concurrent.futures import Executor
from contextlib import suppress
from ctypes import CDLL
from functools import cache
from importlib.resources import files

import torch

from eqsat_fx import internals
from eqsat_fx.kernels.cpu.native import shelf
from eqsat_fx.warning import KernelWarning

TYPES = {
    torch.float32: ("float", "float"),
    torch.float64: ("double", "double"),
    torch.bfloat16: ("float", "Narrow<BFloat16>"),
    torch.float16: ("float", "Narrow<Float16>"),
}
"""What a kernel computes in, and what its tensors hold."""
_PARTS = {
    "attention": ("vectors.h", "random.h", "tiles.h", "matmul.h", "attention.cpp"),
    "product": (
        *("vectors.h", "tiles.h", "panels.h", "window.h", "epilogue.h", "call.h", "weights.h"),
        *("thin.h", "direct.h", "winograd.h", "product.cpp"),
    ),
    "dropout": ("vectors.h", "random.h", "dropout.cpp"),
    "wide": ("vectors.h", "tiles.h", "wide.cpp"),
    "buffers": ("buffers.cpp",),
}


def source(name: str, dtype: torch.dtype) -> str:
    texts = (files(__package__).joinpath(part).read_text("utf-8") for part in _PARTS[name])
    real, stored = TYPES[dtype]
    return "\n".join([f"#define REAL {real}", f"#define STORED {stored}", *texts])


@cache
def library(name: str, dtype: torch.dtype) -> CDLL:
    text = source(name, dtype)
    if kept := shelf.place(text, ".so"):
        with suppress(OSError):
            return CDLL(str(kept))
    built = internals.compiled_library(text)()
    shelf.keep(kept, internals.library_file(built).read_bytes())
    return built


def begin_building(name: str, dtype: torch.dtype, builder: Executor) -> None:
    with suppress(Exception):  # `builds` meets it again, if the kernel is wanted
        kept = shelf.place(text := source(name, dtype), ".so")
        if not (kept and kept.exists()):
            internals.compiled_library(text, builder)


def failure(name: str, dtype: torch.dtype) -> str | None:
    """Why it does not build."""
    try:
        library(name, dtype)
    except Exception as error:
        return next((x for x in str(error).splitlines() if "error" in x and ":" in x), repr(error))
    return None


@cache
def builds(name: str, dtype: torch.dtype) -> bool:
    """Warns, once, if it does not."""
    if cause := failure(name, dtype):
        message = f"eqsat_fx goes without its CPU kernel for {name}, which did not build: {cause}"
        warnings.warn(message, KernelWarning, stacklevel=2)
    return not cause
