"""Runs a call on the device: as one kernel, or as the library's matmul and a loop."""

import importlib.util
import os
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eqsat_fx.kernels.epilogues import FLOATS, Problem
from eqsat_fx.kernels.triton.reference import Call
from eqsat_fx.kernels.triton.source import module

NARROW = 2**31 - 2**16
"""Offsets below this fit 32 bits, with room for the masked part of a tile."""


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


_TILES = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 128, 64, 4, 3),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 128, 4, 3),
)


def tiles(problem: Problem) -> list[Tile]:
    """The tilings worth timing. A gated pair shares the width, and float32 halves the depth."""
    _, m, n, k = (max(16, 1 << (size - 1).bit_length()) for size in problem.sizes)
    products, halves = len(problem.transposed) - 1, problem.dtype.itemsize // 2
    # Without tensor cores a large tile spills its registers.
    scalar = problem.dtype == torch.float32 and precision() == "ieee"
    found = []
    for tile in _TILES[-2:] if scalar else _TILES:
        tile = tile._replace(
            m=min(tile.m, m), n=min(tile.n // products, n), k=min(tile.k // halves, k)
        )
        found.append(tile._replace(warps=4) if tile.m < 128 else tile)
    return list(dict.fromkeys(found))


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def can_run(device: torch.device, dtype: torch.dtype) -> bool:
    if interpreting():
        # The interpreter multiplies the bit patterns of bfloat16 as integers.
        return dtype in (torch.float16, torch.float32) and device.type == "cpu" and _has_triton()
    return dtype in FLOATS and device.type == "cuda" and _has_tensor_cores(device) and _has_triton()


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@cache
def _has_tensor_cores(device: torch.device) -> bool:
    is_nvidia = torch.version.cuda is not None and torch.cuda.is_available()
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def problem_of(call: Call) -> Problem:
    return Problem(
        str(call.epilogue),
        call.x.dtype,
        call.x.device,
        (*(1, *call.shape)[-3:], call.x.size(-1)),
        tuple(x.stride(-1) != 1 for x in (call.x, *call.weights)),
        tuple((extra.dtype, tuple(map(bool, _strides(extra)))) for extra in call.extras),
    )


def _strides(x: Tensor) -> list[int]:
    """Along batch, rows and columns; 0 where it broadcasts."""
    return [0, 0, 0, *(0 if n == 1 else step for n, step in zip(x.shape, x.stride()))][-3:]


def _reach(x: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: list[Any]
    constants: dict[str, Any]

    def __call__(self) -> None:
        device = self.arguments[0].device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            self.kernel[(self.programs,)](*self.arguments, **self.constants)


def _launch(name: str, call: Call, head: list[Any], outputs: list[Tensor], tile: Tile) -> Launch:
    batch, m, n = (1, *call.shape)[-3:]
    extras = [(extra, *_strides(extra)) for extra in call.extras]
    varies = tuple(tuple(map(bool, extra[1:])) for extra in extras)
    kernels = module(str(call.epilogue), call.x.dtype, len(call.weights), varies)
    reach = max(batch * m * n, *map(_reach, (call.x, *call.weights, *call.extras)))
    return Launch(
        getattr(kernels, name),
        batch * -(-m // tile.m) * -(-n // tile.n),
        [*head, *(x for extra in extras for x in extra), *outputs, m, n],
        {"WIDE": reach >= NARROW, "BLOCK_M": tile.m, "BLOCK_N": tile.n}
        | {"num_warps": tile.warps, "num_stages": tile.stages},
    )


def fused_launch(call: Call, outputs: list[Tensor], tile: Tile) -> Launch:
    k = call.x.size(-1)
    head = [x for matrix in (call.x, *call.weights) for x in (matrix, *_strides(matrix))]
    launch = _launch("matmul_epilogue", call, [*head, k], outputs, tile)
    launch.constants.update(BLOCK_K=tile.k, EVEN_K=k % tile.k == 0, PRECISION=precision())
    return launch


def loop_launch(call: Call, products: list[Tensor], outputs: list[Tensor]) -> Launch:
    width = min(256, 1 << (call.shape[-1] - 1).bit_length())
    return _launch("epilogue_loop", call, products, outputs, Tile(2048 // width, width, 0, 4, 1))


def fused(call: Call, tile: Tile) -> list[Tensor]:
    outputs = [call.blank(name) for name in call.epilogue.stores]
    fused_launch(call, outputs, tile)()
    return outputs


def unfused(call: Call) -> list[Tensor]:
    """The library's path: `addmm` where that is all there is to do, else matmuls and one loop."""
    x, epilogue = call.x, call.epilogue
    if epilogue.is_bias and x.dim() == 2 and call.extras[0].dtype == call.dtype_of("t0") == x.dtype:
        (bias,) = call.extras
        return [torch.addmm(bias.squeeze(0), x, call.weights[0]).contiguous()]
    products = {f"p{i}": (x @ w).contiguous() for i, w in enumerate(call.weights)}
    outputs = {name: call.blank(name) for name in epilogue.stores if name not in products}
    loop_launch(call, list(products.values()), list(outputs.values()))()
    return [(products | outputs)[name] for name in epilogue.stores]
