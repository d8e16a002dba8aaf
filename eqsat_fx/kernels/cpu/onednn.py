"""Matmuls and attention on oneDNN, for the CPUs on which that is faster than torch's own.

Inductor calls oneDNN's matmul for constant weights only, so these are operators of our own. They
take any sizes and strides, and hand to torch's usual kernel what oneDNN would do no faster.
"""

import itertools
import math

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


def block_rows(rows: int, keys: int, causal: bool) -> int:
    """The scores of a block stay in cache. Shorter blocks skip more of a causal mask."""
    return min(rows, 256 if causal else 512, max((1 << 20) // max(keys, 1), 64))


def attention_pays(rows: int, keys: int, width: int, causal: bool, threads: int) -> bool:
    """torch's kernel gives each thread its own heads, so more threads soon favour it."""
    step = block_rows(rows, keys, causal)
    keys = min(keys, rows) if causal else keys
    return matmul_pays(step // threads, keys, width, threads)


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
    """What the CPU's fused kernel gives."""
    (batch, heads, rows, width), keys = q.shape, k.size(2)
    out = _attention_result(q)
    mask = None if mask is None else mask.expand(batch, heads, rows, keys)
    if not attention_pays(rows, keys, width, causal, torch.get_num_threads()):
        return out.copy_(_fused_kernel(q, k, v, mask, causal, scale))
    step = block_rows(rows, keys, causal)
    future = q.new_full((step, step), -math.inf).triu(1) if causal else None
    places = [
        ((b, h), (b, h * k.size(1) // heads))
        for b, h in itertools.product(range(batch), range(heads))
    ]
    for own, shared in places:
        head = q[own] * scale, k[shared].contiguous(), v[shared].contiguous()
        _attend(out[own], *head, None if mask is None else mask[own], future, step)
    # The kernel decides what a wholly masked row gives, and how far a NaN spreads.
    spoilt = ~out.sum(-1).isfinite()
    for own, shared in places if spoilt.any() else ():
        if end := int(spoilt[own].flip(0).cumsum(0).count_nonzero()):
            q1, k1, v1 = (x[None, None] for x in (q[own][:end], k[shared], v[shared]))
            mask1 = None if mask is None else mask[own][None, None, :end]
            out[own][:end] = _fused_kernel(q1, k1, v1, mask1, causal, scale)[0, 0]
    return out


def _attend(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    future: Tensor | None,
    step: int,
) -> None:
    """One head, `step` rows at a time. `future` masks a block on the diagonal, if it is causal."""
    for start in range(0, len(q), step):
        rows = slice(start, min(start + step, len(q)))
        seen = slice(None if future is None else rows.stop)
        scores = _product(q[rows], k[seen].T)
        if mask is not None:
            scores.add_(mask[rows, seen])
        if future is not None:
            diagonal = scores[:, start:]
            diagonal.add_(future[: diagonal.size(0), : diagonal.size(1)])
        out[rows] = _product(torch.softmax(scores, -1, out=scores), v[seen])


def _fused_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """It takes the last stride of each operand to be 1."""
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    mask = mask if mask is None or mask.stride(-1) == 1 else mask.contiguous()
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)[0]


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
