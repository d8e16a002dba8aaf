"""What a check runs in place of operators that need a GPU, random numbers or exact strides.

Dropout keeps every element, and still scales it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, adjusted: Callable[[Tensor], Tensor]
) -> Tensor:
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = adjusted(q @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale))
    return aten._safe_softmax(scores, -1).to(v.dtype) @ v


def _masked(bias: Tensor | None, diagonal: int | None) -> Callable[[Tensor], Tensor]:
    def adjusted(scores: Tensor) -> Tensor:
        scores = scores if bias is None else scores + bias
        if diagonal is None:
            return scores
        return scores.where(torch.ones_like(scores, dtype=torch.bool).tril(diagonal), -math.inf)

    return adjusted


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    *_: object,
    scale: float | None = None,
) -> Tensor:
    """CUDA's kernel, whose causal mask ends in the bottom right corner."""
    diagonal = k.size(2) - q.size(2) if causal else None
    return _attention(q, k, v, scale, _masked(None, diagonal)) / (1 - dropout)


def efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    with_logsumexp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *_: object,
    scale: float | None = None,
) -> Tensor:
    return _attention(q, k, v, scale, _masked(bias, 0 if causal else None)) / (1 - dropout)


def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score: Callable[..., Tensor],
    blocks: Any,
    scale: float,
    options: object,
    score_operands: Sequence[Tensor],
    mask_operands: Sequence[Tensor],
) -> Tensor:
    """All the scores at once. The tables of blocks to skip are not consulted."""

    def adjusted(scores: Tensor) -> Tensor:
        places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        keep = blocks[-1](*places, *mask_operands)
        return score(scores, *places, *score_operands).where(keep, -math.inf)

    return _attention(q, k, v, scale, adjusted)


def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return x if train is False else x / (1 - p), torch.ones_like(x, dtype=torch.bool)


def bernoulli(x: Tensor, p: float, **_: object) -> Tensor:
    return torch.ones_like(x)


def rand(size: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


def sequence_attention(*arguments: Any) -> Tensor:
    q, k, v, masks, plan, _, scale, hidden, dead_rows, dropout, *packed = arguments
    given = q, k, v, masks, plan, None, scale, hidden, dead_rows, 0.0, *packed
    return torch.ops.eqsat.sequence_attention(*given)[0] / (1 - dropout)


def native_attention(*arguments: Any) -> Tensor:
    *operands, _, scale, cap, dropout, causal, dead_rows = arguments
    style = scale, cap, 0.0, causal, dead_rows
    return torch.ops.eqsat.trained_attention(*operands, None, *style) / (1 - dropout)


def dropout_mask(seed: Tensor, count: int, p: float) -> Tensor:
    return torch.ones(count, dtype=torch.bool)


def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return (x.float() if half_to_float and x.itemsize < 4 else x).softmax(dim)


def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return (x.float() if half_to_float and x.itemsize < 4 else x).log_softmax(dim)


def stored(x: Tensor, strides: Sequence[int]) -> Tensor:
    return x


def empty(size: Sequence[int], strides: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


STAND_INS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_cudnn_attention": efficient_attention,
    "flex_attention": flex_attention,
    "native_dropout": dropout,
    "bernoulli_": bernoulli,
    "rand": rand,
    "sequence_attention": sequence_attention,
    "trained_attention": native_attention,
    "dropout_mask": dropout_mask,
    "_softmax": softmax,
    "_log_softmax": log_softmax,
    "inductor_force_stride_order": stored,
    "empty_strided": empty,
}
"""By the operator's name. One may give only the first of its results."""
