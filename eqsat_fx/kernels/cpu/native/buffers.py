"""Large buffers on a CPU, from memory that is kept between calls. They are ordinary tensors."""

import ctypes
import math
import os
from collections.abc import Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from eqsat_fx.internals import empty_strided_cpu as plain
from eqsat_fx.kernels.cpu.native.build import builds, library

LEAST = 1 << 19
"""Bytes. The C library keeps smaller blocks itself, and is a few microseconds faster."""
_LIMIT, _USUAL_LIMIT = "EQSAT_FX_KEEP_MB", "2048"


def limit() -> int:
    given = os.environ.get(_LIMIT, _USUAL_LIMIT)
    if not given.isdecimal():
        raise ValueError(f"{_LIMIT} must be a whole number of megabytes, not {given!r}")
    return int(given) << 20


@cache
def _allocator() -> int | None:
    if not (limit() and builds("buffers", torch.float32)):
        return None
    arena = library("buffers", torch.float32).arena
    arena.restype = ctypes.c_void_p
    return arena(ctypes.c_size_t(limit()))


def empty_strided_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stands in for the function of this name in Inductor's code."""
    if math.prod(shape) * dtype.itemsize < LEAST or not (allocator := _allocator()):
        return plain(shape, strides, dtype)
    storage = torch.UntypedStorage(allocator=allocator)
    return plain((0,), (1,), dtype).set_(storage, 0, shape, strides)  # which makes it grow


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return empty_strided_cpu(tuple(shape), _dense(tuple(shape)), dtype)


def new_empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """As the method, for fake tensors and other devices too."""
    is_real = type(like) in (Tensor, torch.nn.Parameter) and like.is_cpu
    return empty(shape, dtype or like.dtype) if is_real else like.new_empty(shape, dtype=dtype)


@lru_cache(maxsize=1024)
def _dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    return tuple(strides[::-1])[: len(shape)]


def is_in_use() -> bool:
    return bool(_allocator.cache_info().currsize and _allocator())


def release_memory() -> None:
    """Hands the system the memory that compiled graphs keep between calls and do not use now."""
    if is_in_use():
        library("buffers", torch.float32).release()
