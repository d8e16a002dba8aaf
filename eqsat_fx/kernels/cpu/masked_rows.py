"""Attention as eager computes it, for the few rows in which every key is masked.

In such a row the result depends on how the masks round and tie, which a fused kernel cannot always
reproduce. The operators here find the flagged rows at run time, and do next to nothing if there
are none. Other rows of their results are zero.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_ROWS_AT_ONCE = 256


def _flagged(q: Tensor, flags: Tensor) -> Iterator[tuple[int, Tensor]]:
    if flags.any():
        for batch, rows in enumerate(flags.any(1)[..., 0].expand(q.size(0), q.size(2))):
            yield from ((batch, part) for part in rows.nonzero()[:, 0].split(_ROWS_AT_ONCE))


def _weights(q: Tensor, k: Tensor, bias: Tensor, keep: Tensor, scale: float) -> Tensor:
    scores = torch.where(keep, q @ k.mT * scale, 0).to(bias.dtype) + bias
    return scores.softmax(-1, torch.promote_types(bias.dtype, torch.float32))


def _part(tensors: Sequence[Tensor], batch: int, rows: Tensor) -> list[Tensor]:
    """q, k, v, bias and keep for some rows of one batch item, with a key head for each head."""
    q, k, v, *masks = (x[batch if x.size(0) > 1 else 0] for x in tensors)
    k, v = (x.repeat_interleave(q.size(0) // x.size(0), 0) for x in (k, v))
    bias, keep, later_bias, later_keep = (x[:, rows] if x.size(1) > 1 else x for x in masks)
    past = rows[:, None] >= torch.arange(k.size(1), device=k.device)
    return [q[:, rows], k, v, bias.where(past, later_bias), keep.where(past, later_keep)]


_TAGS = [torch.Tag.cudagraph_unsafe]


@torch.library.custom_op("eqsat::masked_rows", mutates_args=(), tags=_TAGS)
def masked_rows(q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], scale: float) -> Tensor:
    """`masks` holds bias and keep up to the diagonal, the same past it, and the flags."""
    out = q.new_zeros(*q.shape[:3], v.size(3))
    for batch, rows in _flagged(q, masks[-1]):
        queries, keys, values, bias, keep = _part((q, k, v, *masks[:-1]), batch, rows)
        out[batch, :, rows] = _weights(queries, keys, bias, keep, scale).to(v.dtype) @ values
    return out


@torch.library.custom_op("eqsat::masked_rows_backward", mutates_args=(), tags=_TAGS)
def masked_rows_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for batch, rows in _flagged(q, masks[-1]):
        queries, keys, values, bias, keep = _part((q, k, v, *masks[:-1]), batch, rows)
        weights, incoming = _weights(queries, keys, bias, keep, scale), grad[batch, :, rows]
        spread = weights * (incoming @ values.mT)
        scores = (torch.where(keep, spread - weights * spread.sum(-1, True), 0) * scale).to(q.dtype)
        dq[batch, :, rows] = scores @ keys
        dk[batch] += (scores.mT @ queries).unflatten(0, (k.size(1), -1)).sum(1)
        dv[batch] += (weights.to(v.dtype).mT @ incoming).unflatten(0, (k.size(1), -1)).sum(1)
    return dq, dk, dv


@masked_rows.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], v.size(3))


@masked_rows_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    q, k, v, masks, ctx.scale = inputs
    ctx.save_for_backward(q, k, v, *masks)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    q, k, v, *masks = ctx.saved_tensors
    return *masked_rows_backward(grad, q, k, v, masks, ctx.scale), [None] * len(masks), None


masked_rows.register_autograd(_backward, setup_context=_save)
