"""Our own fused attention on a CPU, and its backward.

    scores = where(keep, cap * tanh(scale * q @ k.mT), 0) + bias
    result = dropout(softmax(scores)) @ v

q, k and v are (batch, heads, length, width), with any strides. There may be fewer heads of keys.
The result is (batch, length, heads, width). With `cap=0` there is no tanh, and with no `scale` it
is SDPA's default. `bias` and `keep` broadcast, and may be absent. A `keep` of floats is a gain: it
multiplies the scores, and where it is 0 so are they. It is in the dtype of the arithmetic.

With `causal`, the keys past the diagonal are hidden, or else have the masks `later_bias` and
`later_keep`. That spares a causal and padded program its square mask. `later_bias` must be -9,000
or less, since it is read only in a row that has no bias above -1,000 up to the diagonal.

In half precision the arithmetic is in float32, and the bias may be too. A large bias in half
precision rounds its sum with a score to that dtype, as in eager, unless `dead_rows` is "kernel".

`queries` and `keys` are flags of (batch, length). Where one is given, only those rows exist: they
are packed into a batch of one, and the masks keep their full size.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eqsat_fx.kernels.cpu.native.buffers import new_empty
from eqsat_fx.kernels.cpu.native.build import TYPES, library

DEAD_ROWS = ("nan", "zero", "kernel")
"""What a row of -inf gives. With "kernel", all is as in torch's kernel, which gives 0."""
_CALL = struct.Struct("103q3d")
_ABSENT = (0,) * 5
_INPUTS = """Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? keep, Tensor? queries,
    Tensor? keys, Tensor? later_bias, Tensor? later_keep, Tensor? seed, float? scale, float cap,
    float dropout, bool causal, str dead_rows"""
_TENSORS = _INPUTS.count("Tensor")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"eqsat::attention: {fault}")


def _real(x: Tensor) -> torch.dtype:
    """What the kernel computes in."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _described(x: Tensor | None, dtype: torch.dtype, shape: Sequence[int]) -> Sequence[int]:
    """Its address, and its strides as a tensor of `shape`."""
    if x is None:
        return _ABSENT
    _require(x.dtype == dtype and x.is_cpu, "an operand has another dtype or device")
    return x.data_ptr(), *(x if x.shape == shape else x.expand(shape)).stride()


def _launch(name: str, inputs: Sequence[Any], results: Sequence[Tensor | None]) -> None:
    """`results` are the result or its gradient, then the gradients of q, k, v, bias and gain."""
    q, k, v, bias, keep, queries, keys, later_bias, later_keep, seed = inputs[:_TENSORS]
    scale, cap, dropout, causal, dead_rows = inputs[_TENSORS:]
    (items, heads, given_rows, depth), (key_items, key_heads, given_keys, width) = q.shape, v.shape
    batch, rows = (items, given_rows) if queries is None else queries.shape
    key_batch, length = (key_items, given_keys) if keys is None else keys.shape
    is_packed = (queries is None or items == 1) and (keys is None or key_items == 1)
    _require(q.dtype in TYPES, "it takes floats of 16, 32 or 64 bits")
    _require(batch == key_batch and is_packed, "the batches differ")
    _require(heads % max(key_heads, 1) == 0, "the heads of keys do not divide those of queries")
    _require(0 <= dropout < 1 and (seed is not None or not dropout), "dropout needs a seed")
    keep, gain = (None, keep) if keep is not None and keep.is_floating_point() else (keep, None)
    _require(gain is None or later_bias is None, "a gain goes with no later masks")
    if later_bias is not None:
        is_half = causal and bias is not None and bias.dtype == later_bias.dtype
        _require(is_half and results[4] is None, "a later bias follows a fixed one of its dtype")
    if not (batch and heads and key_heads):
        return
    scale = max(depth, 1) ** -0.5 if scale is None else scale
    of_queries, of_scores = (items, heads, given_rows), (batch, heads, rows, length)
    shapes = (*of_queries, depth), (key_items, key_heads, given_keys, depth), v.shape
    seed = None if seed is None else seed.reshape(3).to("cpu", torch.float32).contiguous()
    numbers = [n for x, shape in zip((q, k, v), shapes) for n in _described(x, q.dtype, shape)]
    real = _real(q)
    is_narrow = bias is not None and bias.dtype != real
    for added, kept in ((bias, keep), (later_bias, later_keep)):
        found = _described(added, q.dtype if is_narrow else real, of_scores)
        numbers += (*found, *_ABSENT) if is_narrow else (*_ABSENT, *found)
        numbers += _described(kept, torch.bool, of_scores)
    numbers += _described(gain, real, of_scores)
    for x in (queries, keys):
        numbers += (
            _ABSENT if x is None else _described(x[:, None, None], torch.bool, (batch, 1, 1, -1))
        )
    for x, shape in zip(results[:4], ((*of_queries, width), *shapes), strict=True):
        numbers += _described(x, q.dtype, shape)
    numbers += [n for x in results[4:] for n in _described(x, real, of_scores)]
    call = _CALL.pack(
        *(*numbers, 0 if seed is None else seed.data_ptr()),
        *(batch, heads, key_heads, rows, length, given_rows, given_keys, depth, width),
        *(causal, DEAD_ROWS.index(dead_rows), torch.get_num_threads(), scale, cap, dropout),
    )
    status = getattr(library("attention", q.dtype), name)(ctypes.c_char_p(call))
    _require(status != 1, "the flags do not count the packed rows")
    if status:
        raise torch.OutOfMemoryError("eqsat::attention found no memory for a block of scores")


def _result(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return new_empty(q, q.size(0), q.size(2), q.size(1), v.size(3))


def _forward(*inputs: Any) -> Tensor:
    out = _result(*inputs)
    _launch("attention_forward", inputs, [out.transpose(1, 2), *[None] * 5])
    return out


def _gradients(grad: Tensor, wanted: Sequence[int], *inputs: Any) -> list[Tensor]:
    """Those of q, k and v have the heads of a row side by side, as a projection makes them."""

    def blank(x: Tensor) -> Tensor:
        return new_empty(x, x.size(0), x.size(2), x.size(1), x.size(3)).transpose(1, 2)

    return [blank(inputs[i]) if i < 3 else inputs[i].new_empty(inputs[i].shape) for i in wanted]


def _backward(grad: Tensor, wanted: Sequence[int], *inputs: Any) -> list[Tensor]:
    found = dict(zip(wanted, _gradients(grad, wanted, *inputs), strict=True))
    if not inputs[0].size(1):
        return [x.zero_() for x in found.values()]
    sums = {i: _sums(x, inputs[0]) for i, x in found.items() if i >= 3}
    results = map((found | sums).get, range(5))
    _launch("attention_backward", inputs, [grad.transpose(1, 2), *results])
    for i, x in sums.items():
        if x is not found[i]:
            found[i].copy_(x.sum_to_size(found[i].shape))
    return list(found.values())


def _sums(gradient: Tensor, q: Tensor) -> Tensor:
    """Zeros for a mask's gradient, in which no two threads add to one place or round a sum."""
    shape = len(gradient), q.size(1), *gradient.shape[2:]
    fits = gradient.shape == shape and gradient.dtype == _real(q)
    return gradient.zero_() if fits else gradient.new_zeros(shape, dtype=_real(q))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.style = inputs[_TENSORS:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [i for i in range(5) if ctx.needs_input_grad[i]]
    found = torch.ops.eqsat.attention_backward(grad, wanted, *ctx.saved_tensors, *ctx.style)
    return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(ctx.needs_input_grad))))


# A formula for autograd costs each call some microseconds, so inference has a name of its own.
for _name, _schema, _kernel, _fake in (
    ("eqsat::attention", f"({_INPUTS}) -> Tensor", _forward, _result),
    ("eqsat::trained_attention", f"({_INPUTS}) -> Tensor", _forward, _result),
    (
        "eqsat::attention_backward",
        f"(Tensor grad, int[] wanted, {_INPUTS}) -> Tensor[]",
        _backward,
        _gradients,
    ),
):
    torch.library.define(_name, " ".join(_schema.split()), tags=[torch.Tag.flexible_layout])
    torch.library.impl(_name, "cpu", _kernel)
    torch.library.register_fake(_name, _fake)
torch.library.register_autograd("eqsat::trained_attention", _differentiate, setup_context=_save)
