"""The terms that run attention a sequence at a time, on live rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from eqsat_fx.kernels.cpu.sequences import Kind, Style, sequence_attention
from eqsat_fx.rewrites.attention.partial import MODERATE
from eqsat_fx.rewrites.operators.constants import CPU
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.sizes import Shape, hint, product, shape_of
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work

_CALLS = 5
"""What the loop spends on a sequence, in library calls."""


@dataclass(frozen=True)
class SequencePlan(Operator):
    """For each sequence, which of its live keys are read and how they are masked.

    Layers share one, as they share their mask. It is made of bias, keep, the two sets of flags,
    and what the flags of the keys come from: where the bias hides a key, and each row's greatest.
    """

    shapes: tuple[Shape, ...]

    def facts(self, operands: Sequence[Term]) -> Facts:
        numel = product((self.shapes[2][0], 5))
        return self.derived(operands, numel, torch.int64)._replace(device=CPU, frozen=False)

    def run(self, *tensors: Tensor) -> Tensor:
        bias, keep, queries, keys, hidden, peak = map(layout.reshaped, tensors, self.shapes)
        has_rows = shape_of(bias)[2] != 1 or shape_of(keep)[2] != 1
        asked = (queries if has_rows else queries.any(1, True))[:, None, :, None]
        tame = (peak.abs() <= MODERATE) & (hidden | keep).all(3, True)
        extreme = (~tame & asked).any((1, 2, 3))
        hidden, plain = hidden.all(1, True), (bias == 0).all(1, True)  # in every head
        shown = keys & ((~hidden & asked).any((1, 2)) | extreme[:, None])

        places = keys.cumsum(1) - 1
        stop = torch.where(shown, places + 1, 0).amax(1, True)
        first = torch.where(shown, places, stop).amin(1, True)
        unread = ~(asked & (keys & (first <= places) & (places < stop))[:, None, None])

        def holds(flags: Tensor) -> Tensor:
            return (flags | unread).all((1, 2, 3))

        kind = torch.where(holds(plain), int(Kind.PLAIN), int(Kind.MASKED))
        if has_rows:
            past = queries.cumsum(1)[:, None, :, None] > (places - first)[:, None, None]
            kind = torch.where(holds(torch.where(past, plain, hidden)), int(Kind.CAUSAL), kind)
        kind = torch.where(extreme, int(Kind.EXTREME), kind)[:, None]
        return torch.cat([queries.sum(1, True), keys.sum(1, True), first, stop, kind], 1).to(CPU)

    def work(self, term: Term) -> Work:
        size = hint(self.shapes[2][0]) * math.prod(map(hint, self.shapes[0][1:]))
        return Work(operations=40 * size, loops=8, calls=2, waits=1)


@dataclass(frozen=True)
class SequenceAttention(Operator):
    """Of q, k, v, the first four operands of a plan, the plan itself, and with dropout a seed."""

    kind: ClassVar[str] = "attention"
    library: ClassVar[bool] = True
    shapes: tuple[Shape, ...]
    style: Style
    share: float
    """The part of keys that are not packed which costs take to be read."""
    causal: bool
    """Costs take half of the scores to be skipped."""
    is_preferred: bool = False
    draw: object = None

    @property
    def name(self) -> str:
        return "fused_attention"

    @property
    def skips_by_data(self) -> bool:
        return True

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product((*self.shapes[0][:3], self.shapes[2][3])))

    def run(self, *tensors: Tensor) -> Tensor:
        q, k, v, *masks, plan = map(layout.reshaped, tensors, self.shapes)
        seed = tensors[-1] if self.style.dropout else None
        return sequence_attention(q, k, v, masks, plan, seed, *self.style)[0]

    def work(self, term: Term) -> Work:
        q, k, v = term.operands[:3]
        batch, heads, width = map(hint, (self.shapes[-1][0], *self.shapes[0][2:]))
        rows, keys = (-(-math.prod(map(hint, shape[:2])) // batch) for shape in self.shapes[:2])
        share = 1 if self.style.packed_keys else self.share
        keys = math.ceil(keys * share)
        if self.causal:
            keys = min(keys, rows * 3 // 4 + 1, rows // 2 + 256)
        count, read = batch * heads, q.nbytes + share * (k.nbytes + v.nbytes)
        calls = 1 if term.device.type == "cuda" and self.style.packed_keys else batch
        calls = min(calls, max(rows, keys))  # sequences of one length share a call

        def passes(deep: int, wide: int, written: float) -> Work:
            matmuls = (Matmul(count, rows, keys, width),) * deep
            matmuls += (Matmul(count, rows, width, keys),) * wide
            steps = rows * keys * (15 * wide + 60 * bool(self.style.dropout)) + 8000 * wide**2
            traffic = read * wide + written, 2 * written
            return Work(matmuls, count * steps, *traffic, calls=4 + _CALLS * calls)

        work = passes(1, 1, term.nbytes)
        gradients = sum(x.nbytes for x in (q, k, v) if x.requires_grad)
        return work + passes(3, 2, gradients) if term.requires_grad else work
