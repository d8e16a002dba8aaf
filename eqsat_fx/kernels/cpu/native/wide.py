"""`a @ b.double()` for a few rows of float64 and a matrix of float32, with no copy of the matrix.

Both are (batch, rows, columns), with any strides. The gradient of `b` is summed in float64 too.
"""

import ctypes
import struct
from typing import Any

import torch
from torch import Tensor

from eqsat_fx.kernels.cpu.native.buffers import empty
from eqsat_fx.kernels.cpu.native.build import library

_CALL = struct.Struct("18q")
_OTHER = {torch.float32: torch.float64, torch.float64: torch.float32}


def _result(a: Tensor, b: Tensor) -> Tensor:
    """With `b` in float64 it is in float32, as the gradient of a matrix is."""
    return a.new_empty(a.size(0), a.size(1), b.size(2), dtype=_OTHER[b.dtype])


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != torch.float64 or b.dtype not in _OTHER or not (a.is_cpu and b.is_cpu):
        raise ValueError("eqsat::wide_matmul takes float64 and float32, on a CPU")
    (batch, rows, depth), (items, steps, columns) = a.shape, b.shape
    if batch != items or depth != steps:
        raise ValueError(f"eqsat::wide_matmul cannot multiply {a.shape} by {b.shape}")
    out, strides = empty((batch, rows, columns), _OTHER[b.dtype]), b.stride()
    if not (batch and rows and columns and depth):
        return out.zero_()
    if strides[2] != 1:
        a, b = a.contiguous(), b if strides[1] == 1 else b.mT.contiguous().mT
    call = _CALL.pack(
        *(a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride()),
        *(out.data_ptr(), rows * columns, columns, 1, b.dtype == torch.float32),
        *(batch, rows, columns, depth, torch.get_num_threads()),
    )
    library("wide", torch.float64).wide_matmul(ctypes.c_char_p(call))
    return out


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), multiply = ctx.saved_tensors, torch.ops.eqsat.wide_matmul
    da = multiply(grad, b.mT) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return da, None
    is_transposed = type(b.stride(1)) is int and b.stride(1) == 1
    return da, multiply(grad.mT, a).mT if is_transposed else multiply(a.mT, grad)


# A formula for autograd costs each call some microseconds, so inference has a name of its own.
for _name in ("eqsat::wide_matmul", "eqsat::trained_wide_matmul"):
    torch.library.define(_name, "(Tensor a, Tensor b) -> Tensor", tags=[torch.Tag.flexible_layout])
    torch.library.impl(_name, "cpu", _product)
    torch.library.register_fake(_name, _result)
torch.library.register_autograd("eqsat::trained_wide_matmul", _differentiate, setup_context=_save)
