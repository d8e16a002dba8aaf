"""Matmuls on oneDNN, for the CPUs on which that is faster than torch's own.

Inductor calls oneDNN's matmul for constant weights only, so this is an operator of our own. It
takes any sizes and strides, and hands to torch's usual kernel what oneDNN would do no faster.
"""

import torch
from torch import Tensor

from eqsat_fx.internals import onednn_linear

aten = torch.ops.aten
LEAST_WORK = 1 << 22
"""Multiplications for each thread that pay for a call."""
LEAST_SIZE = 16
LEAST_REUSE = 192
"""How often each element of an operand must be used, to pay for copying it."""


def matmul_pays(m: int, n: int, k: int, threads: int) -> bool:
    return min(m, n, k) >= LEAST_SIZE and m * n * k >= LEAST_WORK * threads


def _product(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN reads `w` by rows or by columns, but has no fast kernel for one with gaps."""
    weight = w.contiguous().T if w.stride(1) == 1 else w.T.contiguous()
    return onednn_linear(x, weight, bias)


def _matmul(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    shape, n = x.shape, w.shape[-1]
    m, k = shape[-2], shape[-1]
    pays = (
        matmul_pays(m, n, k, torch.get_num_threads())
        and (n >= LEAST_REUSE or x.stride()[-2:] == (k, 1))
        and (m >= LEAST_REUSE or w.stride()[-2:] in ((n, 1), (1, k)))
    )
    if pays and bias is not None:
        bias = bias.contiguous()
    if pays and len(shape) == 2:
        return _product(x, w, bias)
    out = _matmul_result(x, w, bias)
    if pays:
        for item, left, right in zip(out, x, w, strict=True):
            item.copy_(_product(left, right, bias))
        return out
    torch.matmul(x, w, out=out)  # autocast leaves a call with `out` alone
    return out if bias is None else out.add_(bias)


def _matmul_result(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], w.size(-1))


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """No rule emits this, but a stored graph may call it. The kernel needs last strides of 1."""
    mask = None if mask is None else mask.expand(*q.shape[:3], k.size(2))
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    mask = mask if mask is None or mask.stride(-1) == 1 else mask.contiguous()
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    return _attention_result(q).copy_(kernel(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)[0])


def _attention_result(q: Tensor, *_: object) -> Tensor:
    """The heads of a row lie side by side, as the projection that follows reads them."""
    batch, heads, rows, width = q.shape
    return q.new_empty(batch, rows, heads, width).transpose(1, 2)


# `custom_op` would add some 20 microseconds to each call.
for _name, _kernel, _result in (
    ("eqsat::onednn_matmul", _matmul, _matmul_result),
    ("eqsat::onednn_attention", _attention, _attention_result),
):
    _schema = torch.library.infer_schema(_kernel, mutates_args=())
    torch.library.define(_name, _schema, tags=[torch.Tag.flexible_layout])
    torch.library.impl(_name, "cpu", _kernel)
    torch.library.register_fake(_name, _result)
