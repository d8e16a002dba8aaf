"""Our own float32 matmul on a CPU, with an epilogue: the twin of the Triton kernel.

`x` is (m, k) and each weight (k, n), or all have a leading batch, with any strides. The extras
broadcast to the product. With `columns`, the weights come from `eqsat::packed_weight`.
"""

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from eqsat_fx.kernels.cpu.native.build import library
from eqsat_fx.kernels.epilogues import parse

FUNCTIONS = """cast neg reciprocal exp erf tanh sigmoid relu silu gelu gelu_tanh square cube
    positive add sub mul div clamp_min clamp_max leaky_relu hardtanh where""".split()
_STEP = struct.Struct("2q" + 3 * "qd")
_NO_WINDOW = (0,) * 15
_CPU = torch.device("cpu")
_NO_MEMORY, _SPOILED = 1, 2


class _Spoiled(Exception):
    """An infinite weight may have met the zeros of padding, which torch's convolution skips."""


class _Program(NamedTuple):
    """An epilogue as epilogue.h reads it. Each value has a block: products, extras, then steps."""

    steps: ctypes.Array[ctypes.c_char]
    length: int
    products: int
    stores: tuple[int, ...]


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"eqsat::fused_matmul: {fault}")


@lru_cache(maxsize=1024)
def _program(text: str, products: int, extras: int) -> _Program:
    epilogue = parse(text)
    given = [*(f"p{i}" for i in range(products)), *(f"e{i}" for i in range(extras))]
    _require(epilogue.operands == set(given), f"the epilogue reads {sorted(epilogue.operands)}")
    blocks = {name: i for i, name in enumerate([*given, *epilogue.steps])}
    code = b""
    for name, (function, dtype, arguments) in epilogue.steps.items():
        _require(
            dtype == (torch.bool if function == "positive" else torch.float32), f"a step is {dtype}"
        )
        places = [(blocks[x], 0) if isinstance(x, str) else (-1, x) for x in (*arguments, 0, 0)]
        code += _STEP.pack(FUNCTIONS.index(function), blocks[name], *sum(places[:3], ()))
    stores = tuple(blocks[name] for name in epilogue.stores)
    return _Program(ctypes.create_string_buffer(code), len(epilogue.steps), products, stores)


@cache
def panel_width() -> int:
    return library("product", torch.float32).panel_width()


def _described(x: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Its address, and its three strides."""
    if not x.is_cpu or x.dtype != torch.float32 or x.shape != shape:
        _require(x.is_cpu and x.dtype == torch.float32, "it takes float32 on a CPU")
        _require(False, f"an operand is {tuple(x.shape)}, where {shape} is expected")
    return (x.data_ptr(), *x.stride()) if len(shape) == 3 else (x.data_ptr(), 0, *x.stride())


def _launch(
    factors: Sequence[int],
    extras: Sequence[Tensor],
    program: _Program,
    shape: tuple[int, ...],
    depth: int,
    is_packed: bool = False,
) -> list[Tensor]:
    """`factors` describe the window, the left operand and two right ones."""
    numbers: list[int] = []
    rows, columns = shape[-2:]
    for block, extra in enumerate(extras, program.products):
        is_bool = extra.dtype == torch.bool
        _require(extra.is_cpu and (is_bool or extra.dtype == torch.float32), "an extra is unusual")
        numbers += extra.data_ptr(), *(0, *extra.expand(shape).stride())[-3:], block, is_bool
    results = [torch.empty(shape, dtype=torch.float32, device=_CPU) for _ in program.stores]
    for block, result in zip(program.stores, results, strict=True):
        numbers += result.data_ptr(), rows * columns, columns, 1, block, False
    if 0 in shape:
        return results
    call = struct.pack(
        f"{11 + len(factors) + len(numbers)}q",
        *((1, *shape)[-3:]),
        *(depth, torch.get_num_threads(), is_packed, program.products, len(extras), len(results)),
        *(program.length, ctypes.addressof(program.steps), *factors, *numbers),
    )
    outcomes = library("product", torch.float32).product(call)
    if outcomes & _NO_MEMORY:
        raise torch.OutOfMemoryError("eqsat::fused_matmul found no memory for its panels")
    if outcomes & _SPOILED:
        raise _Spoiled
    return results


def _matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    extras: Sequence[Tensor],
    epilogue: str,
    columns: int | None = None,
) -> list[Tensor]:
    program = _program(epilogue, len(weights), len(extras))
    _require(2 <= x.dim() <= 2 + (columns is None), "x is no matrix, nor a batch of them")
    *lead, rows, depth = x.shape
    if columns is None:
        shape = *lead, rows, weights[0].size(-1)
        of_weight = *lead, depth, shape[-1]
    else:
        shape, of_weight = (rows, columns), (-(-columns // panel_width()), depth, panel_width())
        _require(all(w.is_contiguous() for w in weights), "a packed weight is not contiguous")
    first = _described(weights[0], of_weight)
    second = _described(weights[1], of_weight) if len(weights) > 1 else first
    factors = *_NO_WINDOW, *_described(x, x.shape), *first, *second
    return _launch(factors, extras, program, shape, depth, columns is not None)


def _made(images: Tensor, window: Sequence[int]) -> list[int]:
    """The height and the width of the result."""
    return [
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, (taps, stride, padding, dilation) in zip(
            images.shape[2:], (window[::2], window[1::2])
        )
    ]


def _convolution(
    images: Tensor, filters: Tensor, extras: Sequence[Tensor], epilogue: str, window: Sequence[int]
) -> list[Tensor]:
    """The results are (images, pixels, filters), to which the extras broadcast.

    `filters` has a column for each. `window` is their size, the stride, the padding and the
    dilation, as four pairs.
    """
    _require(images.dim() == 4 and len(window) == 8, "the convolution has no two dimensions")
    _require(min(*window[:4], *window[6:]) > 0 <= min(window), "the window is impossible")
    (batch, channels, *sizes), (apart, step, *steps) = images.shape, images.stride()
    made, depth = _made(images, window), channels * window[0] * window[1]
    _require(min(*made, *sizes) > 0, "the window does not fit the image")
    shape = batch, made[0] * made[1], filters.size(-1)
    address, *_ = _described(images, images.shape)
    is_matrix = window[:6] == [1, 1, 1, 1, 0, 0] and sizes[1] == 1
    if is_matrix and (batch == 1 or apart == sizes[0] * steps[0]):
        left = [*_NO_WINDOW, address, 0, steps[0], step]
    else:
        sides = [n for i in (0, 1) for n in (sizes[i], steps[i], *window[i::2], made[i])]
        left = [channels, *sides, address, 0, apart, step]
    right, whole = _described(filters, (depth, shape[2])), (batch * shape[1], shape[2])
    extras = [x.expand(shape).reshape(whole) if batch != 1 else x for x in extras]
    program = _program(epilogue, 1, len(extras))
    factors = *left, *right, *right
    try:
        results = _launch(factors, extras, program, (1, *whole), depth)
    except _Spoiled:
        weight = filters.T.reshape(-1, channels, *window[:2])
        product = torch.conv2d(images, weight, None, window[2:4], window[4:6], window[6:])
        extras = [product.permute(0, 2, 3, 1).reshape(whole), *extras]
        factors = *_NO_WINDOW, *factors[len(_NO_WINDOW) :]
        results = _launch(factors, extras, program._replace(products=0), (1, *whole), 0)
    return [x.view(shape) for x in results]


def _convolved(
    images: Tensor, filters: Tensor, _: object, epilogue: str, window: Sequence[int]
) -> list[Tensor]:
    shape = images.size(0), math.prod(_made(images, window)), filters.size(1)
    return [images.new_empty(shape) for _ in parse(epilogue).stores]


def _results(
    x: Tensor, weights: Sequence[Tensor], _: object, epilogue: str, columns: int | None = None
) -> list[Tensor]:
    width = weights[0].size(-1) if columns is None else columns
    return [x.new_empty(*x.shape[:-1], width) for _ in parse(epilogue).stores]


def _blank_weight(weight: Tensor) -> Tensor:
    depth, columns = weight.shape
    return weight.new_empty((columns + panel_width() - 1) // panel_width(), depth, panel_width())


def _packed_weight(weight: Tensor) -> Tensor:
    """A (k, n) matrix as panels of columns, each contiguous. Their width is this processor's."""
    packed = _blank_weight(weight)
    panels, depth, width = packed.shape
    padded = torch.nn.functional.pad(weight, (0, panels * width - weight.size(1)))
    return packed.copy_(padded.reshape(depth, panels, width).transpose(0, 1))


for _name, _kernel, _fake in (
    ("eqsat::fused_matmul", _matmul, _results),
    ("eqsat::fused_convolution", _convolution, _convolved),
    ("eqsat::packed_weight", _packed_weight, _blank_weight),
):
    _schema = torch.library.infer_schema(_kernel, mutates_args=())
    torch.library.define(_name, _schema, tags=[torch.Tag.flexible_layout])
    torch.library.impl(_name, "cpu", _kernel)
    torch.library.register_fake(_name, _fake)
