"""Lets a CPU take the place of a GPU under the attention rules.

torch cannot differentiate even fake CUDA tensors without CUDA. So the kernels that the rules
name get a CPU implementation, with the limits and the arithmetic that their CUDA source has.
"""

import math
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from unittest import mock

import torch

from eqsat_fx.kernels.cpu import sequences
from eqsat_fx.rewrites.attention import cuda

GRID = 65535


def _scores(q, k, bias, causal, scale, diagonal):
    for x in (q, k) if bias is None else (q, k, bias):
        assert x.dtype == q.dtype, "invalid dtype for bias"
        _check_alignment(x)
    assert q.size(1) <= GRID, "invalid configuration argument"
    scores = q.float() @ _repeated(k, q).mT * scale + (0 if bias is None else bias.float())
    seen = torch.ones(scores.shape[2:], dtype=torch.bool).tril(diagonal)
    return scores.masked_fill(~seen, -math.inf) if causal else scores


def _check_alignment(x):
    steps = *x.stride()[:-1], x.storage_offset()
    assert x.stride(-1) == 1 and all(n * x.itemsize % 16 == 0 for n in steps), "misaligned address"


def _repeated(x, q):
    return x.float().repeat_interleave(q.size(1) // x.size(1), 1)


def _forward(scores, q, v):
    """The kernels work in base 2, where the lowest float overflows."""
    _check_alignment(v)
    scores = scores * math.log2(math.e) / math.log2(math.e)
    out = scores.softmax(-1).to(v.dtype).float() @ _repeated(v, q)
    return out.to(v.dtype), scores.logsumexp(-1)


def _backward(scores, grad, q, k, v, out, logsumexp, scale):
    grad, weights = grad.float(), (scores - logsumexp[..., : q.size(2), None]).exp()
    dscores = weights * (grad @ _repeated(v, q).mT - (grad * out).sum(-1, True))
    dk, dv = (
        x.unflatten(1, (k.size(1), -1)).sum(2)
        for x in (dscores.mT @ q.float() * scale, weights.mT @ grad)
    )
    return [x.to(q.dtype) for x in (dscores @ _repeated(k, q) * scale, dk, dv, dscores)]


def _by_row(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _efficient(q, k, v, bias, keeps_logsumexp, dropout=0.0, causal=False, *, scale):
    assert q.shape[:2] == k.shape[:2], "the heads differ"
    out, logsumexp = _forward(_scores(q, k, bias, causal, scale, 0), q, v)
    logsumexp = torch.nn.functional.pad(logsumexp, (0, -q.size(2) % 32))
    seed = torch.zeros((), dtype=torch.long)
    return _by_row(out), logsumexp if keeps_logsumexp else logsumexp[..., :0], seed, seed.clone()


def _efficient_backward(grad, q, k, v, bias, out, logsumexp, *rest, scale):
    assert logsumexp.numel(), "illegal memory access"
    _seed, _offset, _dropout, wanted, causal = (*rest, False)[:5]
    scores = _scores(q, k, bias, causal, scale, 0)
    *gradients, dbias = _backward(scores, grad, q, k, v, out, logsumexp, scale)
    return *map(_by_row, gradients), dbias if wanted[3] else None


def _flash_scores(q, k, causal, scale):
    assert q.size(0) <= GRID and q.itemsize == 2, "invalid configuration argument"
    return _scores(q, k, None, causal, scale, k.size(2) - q.size(2))


def _flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale):
    out, logsumexp = _forward(_flash_scores(q, k, causal, scale), q, v)
    state = [torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ())]
    out = torch.empty_like(q).copy_(out)
    return out, logsumexp, None, None, q.size(2), k.size(2), *state, q.new_empty(0)


def _flash_backward(grad, q, k, v, out, logsumexp, *rest, scale):
    found = _backward(_flash_scores(q, k, rest[5], scale), grad, q, k, v, out, logsumexp, scale)
    return tuple(torch.empty_like(x).copy_(dx) for x, dx in zip((q, k, v), found, strict=False))


def _ragged(starts, key_starts, longest, most_keys):
    """Each sequence's rows and keys, as views of (1, heads, length, width)."""
    for bounds, most in ((starts, longest), (key_starts, most_keys)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous(), "cu_seqlens must be int32"
        assert bounds.diff().max() <= most, "a sequence is cut short"
    for rows, keys in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        yield [lambda x, span=span: x[slice(*span)].transpose(0, 1)[None] for span in (rows, keys)]


def _varlen(launches, q, k, v, *rest, scale):
    launches.append(rest)
    out, logsumexp = torch.empty_like(q), torch.empty(q.size(1), len(q))
    for rows, keys in _ragged(*rest[:4]):
        if rows(q).size(2):
            scores = _flash_scores(rows(q), keys(k), rest[5], scale)
            rows(out)[:], rows(logsumexp.T)[:] = _forward(scores, rows(q), keys(v))
    return out, logsumexp, *(torch.zeros(n, dtype=torch.uint64) for n in (2, ())), q.new_empty(0)


def _varlen_backward(grad, q, k, v, out, logsumexp, *rest, scale):
    assert logsumexp.shape == (q.size(1), len(q)) and logsumexp.is_contiguous()
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for rows, keys in _ragged(*rest[:4]):
        if rows(q).size(2):
            given = rows(grad), rows(q), keys(k), keys(v), rows(out), rows(logsumexp.T)
            scores = _flash_scores(rows(q), keys(k), rest[5], scale)
            rows(dq)[:], keys(dk)[:], keys(dv)[:], _ = _backward(scores, *given, scale)
    return dq, dk, dv


@contextmanager
def standing_in():
    """Gives a list that grows at each launch of the variable-length kernel."""
    launches = []
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(cuda, "serves", lambda device: True),
        mock.patch.object(sequences, "is_on_cuda", lambda x: True),
        mock.patch.object(cuda, "device_has", lambda *_: True),
    ):
        for name, kernel in {
            "efficient_attention": _efficient,
            "efficient_attention_backward": _efficient_backward,
            "flash_attention": _flash,
            "flash_attention_backward": _flash_backward,
        }.items():
            library.impl(f"_scaled_dot_product_{name}", kernel, "CPU")
        library.impl("_flash_attention_forward", partial(_varlen, launches), "CPU")
        library.impl("_flash_attention_backward", _varlen_backward, "CPU")
        yield launches
