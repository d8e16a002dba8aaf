"""Random calls of the C++ attention, against plain PyTorch in float64.

`python -m tests.kernels.native_cases LIBRARY DTYPE` tries a library built with other flags.
"""

import ctypes
import math
import random
import sys
from dataclasses import dataclass
from unittest import mock

import torch

from eqsat_fx.kernels.cpu.native import attention
from tests.soundness.tensors import LAYOUTS, laid_out


@dataclass
class Case:
    """Whole operands, whether or not the kernel gets them packed."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor | None = None
    keep: torch.Tensor | None = None
    queries: torch.Tensor | None = None
    keys: torch.Tensor | None = None
    later_bias: torch.Tensor | None = None
    later_keep: torch.Tensor | None = None
    cap: float = 0.0
    dropout: float = 0.0
    causal: bool = False
    dead_rows: str = "zero"
    scale: float = 0.3

    def __post_init__(self):
        self.seed = torch.rand(3)

    def ours(self, q, k, v, bias=None, keep=None):
        q, k, v = map(packed, (q, k, v), (self.queries, self.keys, self.keys))
        style = self.scale, self.cap, self.dropout, self.causal, self.dead_rows
        bias = self.bias if bias is None else bias
        keep = self.keep if keep is None else keep
        masks = bias, keep, self.queries, self.keys, self.later_bias, self.later_keep
        return torch.ops.eqsat.trained_attention(q, k, v, *masks, self.seed, *style).transpose(1, 2)

    def reference(self, q, k, v, bias=None, keep=None):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        scores = q @ k.mT * self.scale
        scores = scores.tanh() * self.cap if self.cap else scores
        shown = torch.ones_like(scores, dtype=torch.bool)
        if self.later_bias is None:
            scores = masked(scores, bias, self.keep if keep is None else keep)
            shown = shown.tril() if self.causal else shown
        else:
            later = masked(scores, self.later_bias, self.later_keep)
            scores = masked(scores, self.bias, self.keep).where(shown.tril(), later)
        shown = shown if self.keys is None else shown & self.keys[:, None, None]
        weights = torch.ops.aten._safe_softmax(scores.where(shown, -math.inf), -1)
        return packed((weights * self._noise() if self.dropout else weights) @ v, self.queries)

    def _noise(self):
        """The kernel's own, found by giving it equal scores and one-hot values."""
        (batch, heads, rows, _), keys = self.q.shape, self.k.size(2)
        q, k = self.q.new_zeros(batch, heads, rows, 1), self.q.new_zeros(batch, heads, keys, 1)
        probe = Case(q, k, torch.eye(keys).to(q).expand(batch, heads, -1, -1), keys=self.keys)
        probe.dropout, probe.seed = self.dropout, self.seed
        return (probe.ours(q, k, probe.v) > 0).double() / (1 - self.dropout)

    def results(self, function, dtype=None):
        is_trained = self.bias is not None and self.later_bias is None
        given = {"q": self.q, "k": self.k, "v": self.v} | (
            {"bias": self.bias} if is_trained else {}
        )
        if self.keep is not None and self.keep.is_floating_point():
            given["keep"] = self.keep
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in given.values()]
        out = function(**dict(zip(given, leaves)))
        incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
        incoming = incoming.to(self.q.dtype).to(out)
        return out, *torch.autograd.grad(out, leaves, incoming)

    def check(self):
        """Half precision has the error of float32, and one rounding."""
        tolerance = 1e-11 if self.q.dtype == torch.float64 else 3e-5
        got, want = self.results(self.ours), self.results(self.reference, torch.float64)
        for name, ours, exact in zip(("result", "dq", "dk", "dv", "dmask", "dgain"), got, want):
            reach = exact.abs().max().item() if exact.numel() else 0
            atol = tolerance * max(reach, 1)
            rtol = torch.finfo(ours.dtype).eps / 2 * (ours.itemsize == 2)
            torch.testing.assert_close(ours.double(), exact, atol=atol, rtol=rtol, msg=name)


def masked(scores, bias, keep):
    if keep is not None:
        scores = scores * keep if keep.is_floating_point() else scores.where(keep, 0)
    return scores if bias is None else scores + bias


def packed(x, live):
    return x if live is None else x.transpose(1, 2)[live].transpose(0, 1)[None]


def drawn(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def size(*usual):
        return 0 if rng.random() < 0.02 else rng.choice(usual)

    def tensor(*shape):
        return laid_out(torch.randn(shape, dtype=dtype), rng.choice(LAYOUTS))

    batch, key_heads, group = size(1, 2, 3), rng.choice([1, 2]), rng.choice([1, 1, 3])
    rows, keys = size(1, 1, 2, 5, 17, 49, 101), size(1, 3, 16, 33, 70, 150)
    depth, width = size(1, 5, 16, 33, 64, 130), size(1, 7, 16, 48, 128)
    case = Case(
        tensor(batch, key_heads * group, rows, depth),
        *(tensor(batch, key_heads, keys, n) for n in (depth, width)),
        cap=rng.choice([0.0, 0.0, 3.0]),
        dropout=rng.choice([0.0, 0.0, 0.3]),
        causal=rng.random() < 0.3,
    )

    def mask():
        return tensor(*(rng.choice([1, n, n]) for n in (batch, key_heads * group, rows, keys)))

    def live(length):
        ends = torch.randint(length + 1, (2, batch, 1)).sort(0).values
        run = (ends[0] <= torch.arange(length)) & (torch.arange(length) < ends[1])
        return rng.choice([None, None, run, torch.rand(batch, length) < 0.6])

    if rng.random() < 0.7:
        bias = mask()
        offsets = torch.arange(bias.size(3)) - torch.arange(bias.size(2))[:, None]
        hidden = rng.choice([bias > 9, bias > 0.5, (offsets - rng.choice([0, 40])).abs() > 20])
        case.bias = bias.masked_fill(hidden, -math.inf)
        if dtype.itemsize == 2 and rng.random() < 0.4:
            case.bias = case.bias.float() * 1.1
    case.keep = mask() < 1 if rng.random() < 0.4 else None
    if case.bias is not None and case.causal and rng.random() < 0.5:
        case.later_keep = rng.choice([None, mask() < 0])
        case.later_bias = torch.tensor(-1e4, dtype=case.bias.dtype)
        if dtype != torch.float64:  # a kept score would lose digits beside that mask
            case.later_keep = mask() < 0
            case.later_bias = case.later_bias.where(~case.later_keep, -math.inf)
    case.queries, case.keys = live(rows), live(keys)
    if case.later_bias is None and rng.random() < 0.25:
        gain = mask().to(torch.promote_types(dtype, torch.float32))
        case.keep = rng.choice([gain, gain.clamp(0, 1)])
    return case


if __name__ == "__main__":
    with mock.patch.object(attention, "library", lambda *_: ctypes.CDLL(sys.argv[1])):
        for seed in range(150):
            drawn(seed, getattr(torch, sys.argv[2])).check()
