"""Attention on `flex_attention`, for what the fused kernel cannot do: cap scores, skip a window."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.bands import Band, Inside, band_of
from eqsat_fx.rewrites.analyses.linear import Order
from eqsat_fx.rewrites.analyses.ranges import Region
from eqsat_fx.rewrites.attention.flex import BLOCK, FlexAttention
from eqsat_fx.rewrites.attention.fused import FusedAttention
from eqsat_fx.rewrites.attention.kernel_calls import Dimensions, KernelCall, free_axes
from eqsat_fx.rewrites.attention.masks import Masking, maskings
from eqsat_fx.rewrites.attention.partial import MASKING, MODERATE, Attention, Parts
from eqsat_fx.rewrites.conditions import where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family
from eqsat_fx.rewrites.terms.axes import Axis, extent, without
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.patterns import match
from eqsat_fx.rewrites.terms.term import Term

family = Family("attention", phase="kernels", loses=Loss.NONE)


@dataclass(frozen=True)
class FlexCall(KernelCall):
    band: Band

    @property
    def needs_exact_backward(self) -> bool:
        """Those repairs are for the CPU's fused kernel."""
        return False

    def mask_dtype(self, mask: Indexed) -> torch.dtype:
        return mask.dtype if mask.dtype == self.parts.q.dtype else torch.float32

    def forward(self) -> Term:
        fused, recipe = super().forward(), self.parts.recipe
        op = FlexAttention(
            fused.having(FusedAttention).op.shapes, recipe.scale, recipe.cap, self.band
        )
        return Term(op, fused.operands)


@family.rule(
    match(attention=Attention),
    law="attention(q, k, v, cap, band) = flex_attention(q, k, v, score_mod, block_mask)",
    example=Example(
        lambda q, k, v: ((q @ k.mT / 30).tanh() * 30).softmax(-1) @ v,
        *[(2, 128, 16)] * 3,
        device="cuda",
    ),
)
def flex_attention(attention: Term) -> Equalities:
    f = opened(attention)
    parts = Parts.of(f)
    worth(parts.recipe.cap is not None or parts.is_biased, "there is no cap and no mask")
    _require_kernel(parts)
    dims = _dimensions(parts)
    (i,), (j,) = dims.rows, dims.keys
    if parts.recipe.cap is None:
        oldest = Region(Order(i, j, i.size - 1))
        worth(oldest.range(parts.bias).high <= MASKING, "the mask is not provably a window")
    calls = [
        FlexCall(parts, dims, masking, None, band)
        for band, masking in _maskings(parts, i, j)
        if parts.recipe.cap is None or not (masking.recomputed or masking.twin)
        if extent(masking.depth(dims.depth)) <= 256
    ]
    where(calls, "flex_attention cannot reproduce eager in a wholly masked row")
    return [(attention, call.result().arranged(f.result)) for call in calls]


def _require_kernel(parts: Parts) -> None:
    known, device = setting.current(), parts.q.term.device
    where(known.for_inductor, "flex_attention is a kernel only under Inductor")
    where(not known.has_backward, "flex_attention must be chosen before autograd")
    where(not parts.recipe.dropout, "flex_attention has no dropout")
    where(not parts.bias.term.requires_grad, "the bias needs a gradient")
    where(parts.q.dtype != torch.float64, "flex_attention takes no float64")
    static = all(type(axis.size) is int for x in parts.operands for axis in x.axes)
    where(static, "flex_attention would guard on a symbolic size")
    _require_device(device, parts.q.dtype)


def _require_device(device: torch.device, dtype: torch.dtype) -> None:
    target = setting.current().target.on(device)
    where(target.has("flex_attention", dtype), "the target has no flex_attention")
    if device.type == "cpu":
        where(not setting.current().differentiable, "flex_attention has no backward on a CPU")
        where(not setting.current().portable, "the result may call only torch's operators")


def _dimensions(parts: Parts) -> Dimensions:
    """The rows are the longest axis of the queries alone, and the others share key heads."""
    shared, queries, values = free_axes(parts)
    where(queries and len(parts.keys) == 1, "the rows or the keys are not one axis")
    rows = [max(queries, key=lambda axis: axis.size)]
    long = min(extent(rows), extent(parts.keys)) >= BLOCK
    where(long, "the sequence is shorter than a block")
    widths = extent(parts.depth), extent(values)
    where(all(n in (16, 32, 64, 128, 256) for n in widths), "the head size is unusual")
    # One shared axis is the heads, unless the mask would then be copied for each of the group.
    group = without(queries, rows)
    split = int(len(shared) > 1 or (bool(group) and parts.bias.varies_along(shared)))
    batch, heads = shared[:split], shared[split:]
    where(max(extent(batch), extent([*heads, *group])) < 2**16, "the grid is too large")
    return Dimensions(batch, heads, group, rows, parts.keys, parts.depth, values)


def _maskings(parts: Parts, i: Axis, j: Axis) -> Iterator[tuple[Band, Masking]]:
    """A finite mask hides its block only from rows that keep a moderate score. -inf always does."""
    band = band_of(parts.bias, i, j, MASKING)
    inside = Inside(band, i, j)
    bias = inside.range(parts.bias)
    moderate = bias.low > -MODERATE and not parts.may_be_lifted
    moderate &= parts.bias.dtype != torch.float64 or bias.high < MODERATE
    if band.reaches_every_row and inside.range(parts.keep).value == 1 and moderate:
        yield band, Masking(None if bias.value == 0 else parts.bias)
        return
    band = band_of(parts.bias, i, j, -math.inf)
    for masking in maskings(parts, [i]):
        seen = band._replace(high=min(band.high, 0)) if masking.causal else band
        if seen.reaches_every_row:
            yield seen, masking
