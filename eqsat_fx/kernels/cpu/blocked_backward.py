"""The backward of attention, a block of scores at a time, for a bias that needs a gradient.

The CPU's fused kernel gives a bias none. So it computes the forward on detached operands, and
`with_attention_gradient` ties its result to them again. No weights are saved, and each block stays
in cache. The weights are recomputed as eager computes them, so wholly masked rows need no repair.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

BLOCK = 1 << 17
"""Scores in a block."""


@torch.library.custom_op("eqsat::with_attention_gradient", mutates_args=())
def with_attention_gradient(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: Tensor, scale: float
) -> Tensor:
    return out.clone()


@torch.library.custom_op("eqsat::blocked_attention_backward", mutates_args=())
def blocked_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (batch, heads, rows, _), keys = q.shape, k.size(2)
    dq, dk, dv, dbias = (x.new_zeros(x.shape) for x in (q, k, v, bias))
    step, filled = max(BLOCK // keys, 16), not keep.all()
    for b, h, start in itertools.product(range(batch), range(heads), range(0, rows, step)):
        place, shared = (b, h, slice(start, start + step)), (b, h * k.size(1) // heads)
        queries, incoming, added = q[place], grad[place], _block(bias, *place)
        if filled:
            kept = _block(keep, *place)
            scores = (queries * scale @ k[shared].T).where(kept, 0).add_(added)
        else:
            scores = torch.addmm(added, queries, k[shared].T, alpha=scale)
        weights = scores.softmax(-1)
        dv[shared].addmm_(weights.T, incoming)
        dscores = torch.ops.aten._softmax_backward_data(
            incoming @ v[shared].T, weights, -1, q.dtype
        )
        _block(dbias, *place).add_(dscores.sum_to_size(added.shape))
        dscores = dscores.where(kept, 0) if filled else dscores
        dq[place].addmm_(dscores, k[shared], alpha=scale)
        dk[shared].addmm_(dscores.T, queries, alpha=scale)
    return dq, dk, dv, dbias


def _block(mask: Tensor, batch: int, head: int, rows: slice) -> Tensor:
    matrix = mask[batch % mask.size(0), head % mask.size(1)]
    return matrix[rows] if matrix.size(0) > 1 else matrix


@with_attention_gradient.register_fake
def _(out: Tensor, *_: Any) -> Tensor:
    return out.clone()


@blocked_attention_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v, bias))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, *operands, ctx.scale = inputs
    ctx.save_for_backward(*operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, *blocked_attention_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


with_attention_gradient.register_autograd(_backward, setup_context=_save)
