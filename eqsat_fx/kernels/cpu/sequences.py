"""Attention for each sequence of a batch, on its live queries and up to its last live key.

q, k and v are (batch, length, heads, width), or packed: (1, live rows, heads, width). `bias` and
`keep` are those of the whole batch, and the flags (batch, length) say which rows are live.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eqsat_fx import internals
from eqsat_fx.kernels.cpu.ragged import Alike, alike

aten = torch.ops.aten
_TAGS = [torch.Tag.cudagraph_unsafe]
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
_FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Kind(IntEnum):
    """What the mask does within one sequence."""

    PLAIN = 0
    CAUSAL = 1
    MASKED = 2
    EXTREME = 3
    """Some row has no moderate score, so the result hangs on how eager rounds and ties."""


class Style(NamedTuple):
    scale: float
    hidden: float
    """A bias at or below this hides its key."""
    dead_rows: str
    """What a row of -inf gives: "nan", "zero", or "kernel" where the program called the kernel."""
    dropout: float
    packed_queries: bool
    packed_keys: bool


class _Call:
    """Sequences that are alike, as (sequences, heads, length, width)."""

    def __init__(self, tensors: Sequence[Tensor], at: Alike, style: Style) -> None:
        q, k, v, *self.masks = tensors
        self.at, self.style = at, style
        self.q, self.k, self.v = map(_heads, (at.queries.of(q), at.keys.of(k), at.keys.of(v)))
        self.bias = self.keep = None
        if at.kind >= Kind.MASKED:
            self.bias, self.keep = (self._part(x) for x in self.masks[:2])
            # A key that is filled over in every row may hold anything.
            if self.masks[1].numel() > 1:
                self.k = self.k.where(self.keep.any(2).any(1)[:, None, :, None], 0)
        is_usual = at.kind != Kind.EXTREME or style.dead_rows == "kernel"
        self.is_fused = (
            is_usual and not style.dropout and not is_on_cuda(q) and q.size(3) == v.size(3)
        )

    def _part(self, mask: Tensor) -> Tensor:
        items, keys = self.at.items, self.at.keys
        mask = mask[items] if mask.size(0) > 1 else mask
        for dim, is_packed in ((2, self.style.packed_queries), (3, self.style.packed_keys)):
            if is_packed and mask.size(dim) > 1:
                places = self.masks[dim][items].nonzero()[:, 1].view(len(items), 1, 1, -1)
                mask = mask.take_along_dim(places.movedim(3, dim), dim)
        return mask[..., keys.first : keys.stop] if mask.size(3) > 1 else mask

    def _options(self) -> dict[str, Any]:
        mask = self.bias
        if mask is not None:
            if self.at.kind == Kind.MASKED:
                mask = mask.masked_fill(mask <= self.style.hidden, -math.inf)
            dtype = self.q.dtype if mask.dtype == self.q.dtype else _wide(self.q)
            mask = mask.to(dtype).expand(-1, -1, -1, self.k.size(2)).contiguous()
        return {"attn_mask": mask, "scale": self.style.scale}

    def forward(self, generator: torch.Generator | None) -> tuple[Tensor, Tensor | None]:
        if self.is_fused:
            causal = self.at.kind == Kind.CAUSAL
            return _FLASH(self.q, self.k, self.v, 0.0, causal, **self._options())
        return self._spelled_out(generator), None

    @internals.autocast_as({})
    def _spelled_out(self, generator: torch.Generator | None) -> Tensor:
        q, k, v = self._widened()
        weights = self._weights(q, k)
        return (weights.mul_(self._noise(weights, generator)) if generator else weights) @ v

    def backward(
        self, grad: Tensor, out: Tensor, logsumexp: Tensor, generator: torch.Generator | None
    ) -> Sequence[Tensor]:
        # With large scores, the kernel's gradients are far less exact than those of a softmax.
        if self.is_fused and self.style.dead_rows == "kernel":
            tensors = grad, self.q, self.k, self.v, out, logsumexp
            return _FLASH_BACKWARD(*tensors, 0.0, self.at.kind == Kind.CAUSAL, **self._options())
        return self._spelled_out_backward(grad, generator)

    @internals.autocast_as({})
    def _spelled_out_backward(
        self, grad: Tensor, generator: torch.Generator | None
    ) -> Sequence[Tensor]:
        q, k, v = self._widened()
        grad, weights = grad.to(q.dtype), self._weights(q, k)
        dropped = weights * self._noise(weights, generator) if generator else weights
        spread = (grad @ v.mT).mul_(dropped)
        scores = spread.addcmul_(weights, spread.sum(-1, True), value=-1)
        scores = scores if self.keep is None else scores.where(self.keep, 0)
        dq, dk = (scores @ k).mul_(self.style.scale), (scores.mT @ q).mul_(self.style.scale)
        return dq, *(x.unflatten(1, (self.k.size(1), -1)).sum(2) for x in (dk, dropped.mT @ grad))

    def _widened(self) -> list[Tensor]:
        group = self.q.size(1) // self.k.size(1)
        k, v = (x.repeat_interleave(group, 1) if group > 1 else x for x in (self.k, self.v))
        return [x.to(_wide(x)) for x in (self.q, k, v)]

    def _weights(self, q: Tensor, k: Tensor) -> Tensor:
        scores = (q @ k.mT).mul_(self.style.scale)
        if self.at.kind == Kind.CAUSAL:
            scores += scores.new_full(scores.shape[2:], -math.inf).triu(1)
        if self.bias is None or self.keep is None:
            return scores.softmax(-1)
        rounds = self.at.kind == Kind.EXTREME and self.style.dead_rows != "kernel"
        scores = scores.where(self.keep, 0).to(self.bias.dtype if rounds else q.dtype) + self.bias
        softmax = torch.softmax if self.style.dead_rows == "nan" else aten._safe_softmax
        return softmax(scores, -1, q.dtype)

    def _noise(self, like: Tensor, generator: torch.Generator) -> Tensor:
        kept = 1 - self.style.dropout
        return torch.empty_like(like).bernoulli_(kept, generator=generator).div_(kept)


def is_on_cuda(x: Tensor) -> bool:
    return x.is_cuda


def _heads(x: Tensor) -> Tensor:
    """The kernel takes the last stride to be 1."""
    return (x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _generator(seed: Tensor | None) -> torch.Generator | None:
    return None if seed is None else torch.Generator().manual_seed(hash(tuple(seed.tolist())))


def _in_one_launch(tensors: Sequence[Tensor], plan: Tensor, style: Style) -> list[Any] | None:
    """The arguments of CUDA's variable-length kernel, if it serves every sequence."""
    q, k, v = tensors[:3]
    suits = is_on_cuda(q) and q.itemsize == 2 and q.size(3) == v.size(3) and not style.dropout
    if not (suits and style.packed_queries and style.packed_keys and q.size(1)):
        return None
    rows, keys, first, stop, _ = plan[plan[:, 0] > 0].T
    kinds = set(plan[plan[:, 0] > 0, 4].tolist())
    # Its diagonal ends at the last key, where ours starts at the first.
    causal = kinds == {Kind.CAUSAL} and rows.equal(keys)
    if not (causal or kinds == {Kind.PLAIN}) or not (stop - first).equal(keys) or not keys.all():
        return None
    starts = torch.nn.functional.pad(plan[:, :2].T.cumsum(1), [1, 0]).to(q.device, torch.int32)
    return [*starts.contiguous(), *plan[:, :2].amax(0).tolist(), 0.0, causal]


@torch.library.custom_op("eqsat::sequence_attention", mutates_args=(), tags=_TAGS)
def sequence_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: list[Tensor],
    plan: Tensor,
    seed: Tensor | None,
    scale: float,
    hidden: float,
    dead_rows: str,
    dropout: float,
    packed_queries: bool,
    packed_keys: bool,
) -> tuple[Tensor, Tensor]:
    """`masks` holds bias, keep, and the flags of queries and keys. Also gives the logsumexp."""
    style = Style(scale, hidden, dead_rows, dropout, packed_queries, packed_keys)
    (out, logsumexp), generator = _results(q, k, v), _generator(seed)
    if ragged := _in_one_launch((q, k, v), plan, style):
        flat = (x[0].contiguous() for x in (q, k, v))
        found = aten._flash_attention_forward(*flat, *ragged, False, scale=scale)
        return out.copy_(found[0]), logsumexp.copy_(found[1].T)
    for at in alike(plan, q, packed_queries, packed_keys):
        result: Tensor | float = math.nan if dead_rows == "nan" else 0
        rows = None
        if at.keys.first < at.keys.stop:
            found, rows = _Call((q, k, v, *masks), at, style).forward(generator)
            result = found.transpose(1, 2)
        at.queries.fill(out, result)
        at.queries.fill(logsumexp, 0 if rows is None else rows.mT)
    return out, logsumexp


@torch.library.custom_op("eqsat::sequence_attention_backward", mutates_args=(), tags=_TAGS)
def sequence_attention_backward(
    tensors: list[Tensor],
    masks: list[Tensor],
    plan: Tensor,
    seed: Tensor | None,
    wanted: list[int],
    scale: float,
    hidden: float,
    dead_rows: str,
    dropout: float,
    packed_queries: bool,
    packed_keys: bool,
) -> list[Tensor]:
    """`tensors` are q, k, v, both results and the gradient. `wanted` picks among q, k and v."""
    style = Style(scale, hidden, dead_rows, dropout, packed_queries, packed_keys)
    (q, k, v, out, logsumexp, grad), generator = tensors, _generator(seed)
    if ragged := _in_one_launch(tensors, plan, style):
        flat = [x[0].contiguous() for x in (grad, q, k, v, out, logsumexp.mT)]
        states = q.new_zeros(2, dtype=torch.uint64), q.new_zeros((), dtype=torch.uint64)
        found = aten._flash_attention_backward(*flat, *ragged, *states, scale=scale)
        return [found[i][None].contiguous() for i in wanted]
    gradients = [tensors[i].new_zeros(tensors[i].shape) for i in wanted]
    for at in alike(plan, q, packed_queries, packed_keys):
        if at.keys.first < at.keys.stop:
            back, result, rows = map(at.queries.of, (grad, out, logsumexp))
            call = _Call((q, k, v, *masks), at, style)
            found = call.backward(_heads(back), _heads(result), rows.mT, generator)
            for i, gradient in zip(wanted, gradients, strict=True):
                (at.keys if i else at.queries).fill(gradient, found[i].transpose(1, 2))
    return gradients


def _results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.size(3)), q.new_empty(q.shape[:3], dtype=_wide(q))


@sequence_attention_backward.register_fake
def _(tensors: list[Tensor], masks: Any, plan: Any, seed: Any, wanted: list[int], *_: Any) -> Any:
    return [tensors[i].new_empty(tensors[i].shape) for i in wanted]


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, masks, plan, seed, *ctx.style = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(q, k, v, *output, *masks, plan, seed)


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    q, k, v, out, logsumexp, *masks, plan, seed = ctx.saved_tensors
    wanted = [i for i in range(3) if ctx.needs_input_grad[i]]
    tensors = [q, k, v, out, logsumexp, grad]
    found = sequence_attention_backward(tensors, masks, plan, seed, wanted, *ctx.style)
    gradients = map(dict(zip(wanted, found, strict=True)).get, range(3))
    return *gradients, [None] * len(masks), None, None, *[None] * len(ctx.style)


sequence_attention.register_fake(_results)
sequence_attention.register_autograd(_backward, setup_context=_save)
