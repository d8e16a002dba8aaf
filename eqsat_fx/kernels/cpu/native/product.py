"""Our own matmul on a CPU, with an epilogue: the twin of the Triton kernel.

`x` is (m, k) and each weight (k, n), or all have a leading batch, with any strides. The extras
broadcast to the product. With `columns`, the weights come from `eqsat::packed_weight`.
Factors in half precision are widened as they are read. All arithmetic is in float32.
"""

import ctypes
import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from eqsat_fx.kernels.cpu.native import buffers
from eqsat_fx.kernels.cpu.native.build import library
from eqsat_fx.kernels.cpu.native.steps import Program, program_of, require
from eqsat_fx.kernels.epilogues import FLOATS, parse

_NO_WINDOW = (0,) * 15
_CPU = torch.device("cpu")
_KINDS = {4: 0, 2: 1, 1: 2}
"""Of an extra or a result, by the size of an element."""
_NO_MEMORY, _SPOILED = 1, 2


class _Spoiled(Exception):
    """An infinite weight may have met the zeros of padding, which torch's convolution skips."""


@cache
def panel_width() -> int:
    return library("product", torch.float32).panel_width()


Layout = tuple[Sequence[int], Sequence[int], torch.dtype, bool]
"""A tensor's shape, strides and dtype, and whether it is on a CPU."""


class _Plan(NamedTuple):
    """All of a call but its addresses and threads. Python is slow between two large kernels."""

    call: bytes
    program: Program
    shape: tuple[int, ...]


def _layouts(tensors: Sequence[Tensor]) -> tuple[Layout, ...]:
    return tuple([(x.shape, x.stride(), x.dtype, x.is_cpu) for x in tensors])


def _described(x: Layout, shape: Sequence[int], program: Program) -> tuple[int, ...]:
    """Room for its address, and its three strides."""
    own, strides, dtype, is_cpu = x
    require(is_cpu and dtype in FLOATS, "it takes float32 and half precision on a CPU")
    require(dtype == program.dtype, "the factors differ in dtype")
    require(own == shape, f"an operand is {tuple(own)}, where {shape} is expected")
    return (0, 0, *strides)[-4:]


def _weight(w: Layout, shape: Sequence[int], is_packed: bool, program: Program) -> tuple[int, ...]:
    if not is_packed:
        return _described(w, shape, program)
    require(program.dtype == torch.float32, "a packed weight is not float32")
    depth, width = shape[0], panel_width()
    shape, dense = (-(-shape[1] // width), depth, width), (depth * width, width, 1)
    found = _described(w, shape, program)
    is_dense = 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, found[1:], dense))
    require(is_dense, "a packed weight is not contiguous")
    return 0, *dense


def _extra(x: Layout, shape: Sequence[int], block: int, program: Program) -> tuple[int, ...]:
    own, strides, dtype, is_cpu = x
    require(is_cpu and dtype in (torch.bool, torch.float32, program.dtype), "an extra is unusual")
    fits = len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1]))
    require(fits, f"an extra is {tuple(own)}, and must match {shape}")
    steps = [step * (n != 1) for n, step in zip(own, strides, strict=True)]
    return *(0, 0, 0, 0, *steps)[-4:], block, _KINDS[dtype.itemsize]


def _planned(
    factors: Sequence[int],
    extras: Sequence[Layout],
    program: Program,
    shape: tuple[int, ...],
    depth: int,
    is_packed: bool = False,
    winograd: bool = False,
) -> _Plan:
    """`factors` describe the window, the left operand and two right ones."""
    rows, columns = shape[-2:]
    numbers = [*(1, *shape)[-3:], depth, is_packed, winograd, program.products, len(extras)]
    numbers += len(program.stores), program.length, ctypes.addressof(program.steps), *factors
    for block, extra in enumerate(extras, program.products):
        numbers += _extra(extra, shape, block, program)
    for block, dtype in program.stores:
        numbers += 0, rows * columns, columns, 1, block, _KINDS[dtype.itemsize]
    return _Plan(struct.pack(f"{len(numbers)}q", *numbers), program, shape)


def _launch(plan: _Plan, operands: Sequence[Tensor]) -> list[Tensor]:
    """`operands` are the left one, two right ones and the extras."""
    call, program, shape = plan
    results = [buffers.empty(shape, dtype) for _, dtype in program.stores]
    if 0 in shape:
        return results
    addresses = [x.data_ptr() for x in (*operands, *results)]
    outcomes = library("product", program.dtype).product(
        call, struct.pack(f"{len(addresses)}q", *addresses), torch.get_num_threads()
    )
    if outcomes & _NO_MEMORY:
        raise torch.OutOfMemoryError("eqsat::fused_matmul found no memory for its panels")
    if outcomes & _SPOILED:
        raise _Spoiled
    return results


@lru_cache(maxsize=1024)
def _matmul_plan(
    operands: tuple[Layout, ...], products: int, epilogue: str, columns: int | None
) -> _Plan:
    x, first, second, *extras = operands
    program = program_of(epilogue, x[2], products, tuple(e[2] for e in extras))
    require(2 <= len(x[0]) <= 2 + (columns is None), "x is no matrix, nor a batch of them")
    *lead, rows, depth = x[0]
    shape = *lead, rows, first[0][-1] if columns is None else columns
    of_weight, is_packed = (*lead, depth, shape[-1]), columns is not None
    right = [n for w in (first, second) for n in _weight(w, of_weight, is_packed, program)]
    factors = *_NO_WINDOW, *_described(x, x[0], program), *right
    return _planned(factors, extras, program, shape, depth, is_packed)


def _matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    extras: Sequence[Tensor],
    epilogue: str,
    columns: int | None = None,
) -> list[Tensor]:
    require(1 <= len(weights) <= 2, "it takes one weight or two")
    operands = x, weights[0], weights[-1], *extras
    return _launch(_matmul_plan(_layouts(operands), len(weights), epilogue, columns), operands)


def _made(images: Sequence[int], window: Sequence[int]) -> list[int]:
    """The height and the width of the result."""
    return [
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, (taps, stride, padding, dilation) in zip(images[2:], (window[::2], window[1::2]))
    ]


def suits_winograd(window: Sequence[int]) -> bool:
    return (*window[:4], *window[6:]) == (3, 3, 1, 1, 1, 1)


@lru_cache(maxsize=1024)
def _convolved_shape(images: Sequence[int], window: Sequence[int], filters: int) -> tuple[int, ...]:
    require(len(images) == 4 and len(window) == 8, "the convolution has no two dimensions")
    require(min(*window[:4], *window[6:]) > 0 <= min(window), "the window is impossible")
    made = _made(images, window)
    require(min(*made, *images[1:]) > 0, "the window does not fit the image")
    return images[0], math.prod(made), filters


@lru_cache(maxsize=1024)
def _convolution_plan(
    operands: tuple[Layout, ...],
    epilogue: str,
    window: Sequence[int],
    columns: int | None,
    winograd: bool,
) -> _Plan:
    """The kernel takes the pixels of all images as one matrix."""
    images, filters, _, *extras = operands
    program = program_of(epilogue, images[2], 1, tuple(e[2] for e in extras))
    _described(images, images[0], program)
    require(not winograd or suits_winograd(window), "Winograd's method does not fit the window")
    (batch, channels, *sizes), (apart, step, *steps) = images[:2]
    made, taps = _made(images[0], window), window[0] * window[1]
    is_matrix = window[:6] == (1, 1, 1, 1, 0, 0) and sizes[1] == 1
    if is_matrix and (batch == 1 or apart == sizes[0] * steps[0]):
        left = [*_NO_WINDOW, 0, 0, steps[0], step]
    else:
        sides = [n for i in (0, 1) for n in (sizes[i], steps[i], *window[i::2], made[i])]
        left = [channels, *sides, 0, 0, apart, step]
    width, is_packed = filters[0][-1] if columns is None else columns, columns is not None
    right = _weight(filters, (channels * taps, width), is_packed, program)
    whole = 1, batch * math.prod(made), width
    plan = _planned(
        (*left, *right, *right), extras, program, whole, channels * taps, is_packed, winograd
    )
    return plan._replace(shape=(batch, math.prod(made), width))


def _convolution(
    images: Tensor,
    filters: Tensor,
    extras: Sequence[Tensor],
    epilogue: str,
    window: Sequence[int],
    columns: int | None = None,
    winograd: bool = False,
) -> list[Tensor]:
    """The results are (images, pixels, filters), to which the extras broadcast.

    `filters` has a column for each. `window` is their size, the stride, the padding and the
    dilation, as four pairs. With `columns`, they come from `eqsat::packed_filters`.
    """
    window, width = tuple(window), filters.size(-1) if columns is None else columns
    shape = _convolved_shape(images.shape, window, width)
    whole = shape[0] * shape[1], width
    if shape[0] != 1:
        extras = [x.expand(shape).reshape(whole) for x in extras]
    operands = images, filters, filters, *extras
    plan = _convolution_plan(_layouts(operands), epilogue, window, columns, winograd)
    with suppress(_Spoiled):
        return _launch(plan, operands)
    if columns is not None:
        order = _filter_order(images.size(1), window[0] * window[1])
        filters = filters.transpose(0, 1).flatten(1)[order, :columns]
    weight = filters.T.reshape(-1, images.size(1), *window[:2])
    with torch.autocast("cpu", enabled=False):
        geometry = window[2:4], window[4:6], window[6:]
        product = torch.conv2d(images.float(), weight.float(), None, *geometry)
    extras = [product.permute(0, 2, 3, 1).reshape(whole), *extras]
    alone = plan.program._replace(products=0)
    plan = _planned((*_NO_WINDOW, *[0] * 12), _layouts(extras), alone, (1, *whole), 0)
    return _launch(plan._replace(shape=shape), (*operands[:3], *extras))


def _blanks(x: Tensor, shape: Sequence[int], text: str) -> list[Tensor]:
    epilogue = parse(text)
    return [x.new_empty(shape, dtype=epilogue.dtype_of(name, x.dtype)) for name in epilogue.stores]


def _convolved(
    images: Tensor,
    filters: Tensor,
    _: object,
    epilogue: str,
    window: Sequence[int],
    columns: int | None = None,
    winograd: bool = False,
) -> list[Tensor]:
    width = filters.size(1) if columns is None else columns
    shape = images.size(0), math.prod(_made(images.shape, window)), width
    return _blanks(images, shape, epilogue)


def _results(
    x: Tensor, weights: Sequence[Tensor], _: object, epilogue: str, columns: int | None = None
) -> list[Tensor]:
    width = weights[0].size(-1) if columns is None else columns
    return _blanks(x, (*x.shape[:-1], width), epilogue)


def _blank_weight(weight: Tensor, *_: object) -> Tensor:
    depth, columns = weight.shape
    return weight.new_empty((columns + panel_width() - 1) // panel_width(), depth, panel_width())


def _packed_weight(weight: Tensor) -> Tensor:
    """A (k, n) matrix as panels of columns, each contiguous. Their width is this processor's."""
    packed = _blank_weight(weight)
    panels, depth, width = packed.shape
    padded = torch.nn.functional.pad(weight, (0, panels * width - weight.size(1)))
    return packed.copy_(padded.reshape(depth, panels, width).transpose(0, 1))


def _filter_order(channels: int, taps: int) -> Tensor:
    order = torch.empty(channels * taps, dtype=torch.int64, device=_CPU)
    arguments = map(ctypes.c_int64, (channels, taps, order.data_ptr()))
    library("product", torch.float32).filter_order(*arguments)
    return order


def _packed_filters(filters: Tensor, taps: int) -> Tensor:
    require(taps > 0 and len(filters) % taps == 0, "the filters have another number of taps")
    return _packed_weight(filters[_filter_order(len(filters) // taps, taps).argsort()])


for _name, _kernel, _fake in (
    ("eqsat::fused_matmul", _matmul, _results),
    ("eqsat::fused_convolution", _convolution, _convolved),
    ("eqsat::packed_weight", _packed_weight, _blank_weight),
    ("eqsat::packed_filters", _packed_filters, _blank_weight),
):
    _schema = torch.library.infer_schema(_kernel, mutates_args=())
    torch.library.define(_name, _schema, tags=[torch.Tag.flexible_layout])
    torch.library.impl(_name, "cpu", _kernel)
    torch.library.register_fake(_name, _fake)
