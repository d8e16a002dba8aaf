"""The ways to run one attention on the fused kernel: which axes are its rows, heads and batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.attention import cuda
from eqsat_fx.rewrites.attention.blocked_backward import WithAttentionGradient
from eqsat_fx.rewrites.attention.cuda import GRID, Demand, Kernel
from eqsat_fx.rewrites.attention.fused import FusedAttention, FusedAttentionBackward
from eqsat_fx.rewrites.attention.masked_rows import MaskedRows
from eqsat_fx.rewrites.attention.masks import (
    Masking,
    is_training,
    mask_dtype,
    maskings,
    with_share,
    zeroed,
)
from eqsat_fx.rewrites.attention.partial import Parts
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.operators.constants import Pick
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.pointwise import add, cast, detach, if_else, mul, pointwise
from eqsat_fx.rewrites.operators.reductions import reduce
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms.axes import (
    Axes,
    Axis,
    among,
    extent,
    fresh,
    leaves,
    unify,
    union,
    without,
)
from eqsat_fx.rewrites.terms.indexed import Copy, Indexed, source
from eqsat_fx.rewrites.terms.layout import is_strided
from eqsat_fx.rewrites.terms.sizes import Shape, at_most, hint
from eqsat_fx.rewrites.terms.term import Term

aten = torch.ops.aten
Placed = tuple[Indexed, Sequence[Axes]]
"""An operand of a kernel, and the axes of each of its dimensions."""


@dataclass(frozen=True)
class Dimensions:
    """The axes of each dimension of the kernel. Its query heads are `heads` times `group`."""

    batch: Axes
    heads: Axes
    group: Axes
    rows: Axes
    keys: Axes
    depth: Axes
    values: Axes

    def of_queries(self, last: Axes) -> list[Axes]:
        return [self.batch, [*self.heads, *self.group], self.rows, last]

    def of_result(self) -> list[Axis]:
        return _flat(self.of_queries(self.values))

    def of_keys(self, last: Axes) -> list[Axes]:
        return [self.batch, self.heads, self.keys, last]

    def of_mask(self, mask: Indexed, last: Axes) -> list[Axes]:
        """A mask stays of size 1 in each dimension along which it does not vary."""
        return [
            *(axes if mask.varies_along(axes) else [] for axes in self.of_queries([])[:3]),
            last,
        ]

    def of_operands(self) -> list[list[Axes]]:
        return [self.of_queries(self.depth), self.of_keys(self.depth), self.of_keys(self.values)]

    def of_gradients(self, parts: Parts) -> list[list[Axis]]:
        """Of q, k and v. A kernel's backward sums over no axis but those of a group."""
        layouts = [_flat(layout) for layout in self.of_operands()]
        pairs = zip((parts.q, parts.k, parts.v), layouts, strict=True)
        require(all(x.spans(axes) for x, axes in pairs), "an operand is broadcast")
        return layouts


def _flat(dims: Sequence[Axes]) -> list[Axis]:
    return leaves([axis for axes in dims for axis in axes])


def placed(pairs: Sequence[Placed]) -> tuple[tuple[Shape, ...], list[Term]]:
    shapes = tuple(tuple(map(extent, dims)) for _, dims in pairs)
    return shapes, [x.arranged(_flat(dims)) for x, dims in pairs]


def picked(results: Term, layouts: Sequence[Axes], dtype: torch.dtype) -> list[Indexed]:
    return [Indexed(Term(Pick(i, extent(x), dtype), [results]), x) for i, x in enumerate(layouts)]


def _centred_keys(parts: Parts) -> Indexed:
    """Without an offset that all keys share, which a softmax does not see.

    In the kernel's backward a row of score gradients sums to a rounding error, not to 0, and the
    offset would multiply that. No key grows: the offset is at most twice the key nearest to 0.
    """
    known, recipe, k = setting.current(), parts.recipe, parts.k
    # A cap sees the offset, and so does a fill that a score can reach.
    unseen = recipe.cap is None and recipe.fill <= -1e8 and recipe.dead_rows != "kernel"
    if not (known.accurate and unseen and (known.has_backward or parts.q.term.requires_grad)):
        return k
    fixed = detach(k) if k.term.requires_grad else k
    least, most = (reduce(name, fixed, parts.keys) for name in ("amin", "amax"))
    nearest = pointwise(aten.minimum.default, pointwise(aten.clamp_min.default, least, 0), most)
    reach = mul(pointwise(aten.abs.default, nearest), 2)
    middle = add(mul(least, 0.5), mul(most, 0.5))
    offset = pointwise(aten.maximum.default, middle, mul(reach, -1))
    offset = pointwise(aten.minimum.default, offset, reach)
    return pointwise(aten.sub.Tensor, k, pointwise(aten.nan_to_num.default, offset, 0.0, 0.0, 0.0))


def _has_own_layout(x: Term) -> bool:
    """True for a view of a product or a copy, whose strides no input decides."""
    x = source(x)
    if isinstance(x.op, Slice) or x.op.name in ("add", "mul", "cast"):
        varying = [y for y in x.operands if source(y).numel == x.numel or isinstance(x.op, Slice)]
        return len(varying) == 1 and varying[0] is x.operands[0] and _has_own_layout(varying[0])
    return isinstance(x.op, Contract | Copy)


@dataclass(frozen=True)
class KernelCall:
    parts: Parts
    dims: Dimensions
    masking: Masking
    kernel: Kernel | None

    @property
    def needs_exact_backward(self) -> bool:
        """The CPU's kernel is to give gradients that the program takes from a softmax."""
        is_ours = self.parts.recipe.dead_rows != "kernel" and not self.kernel
        return is_ours and setting.current().accurate and is_training(self.parts)

    @property
    def dtype(self) -> torch.dtype:
        """Of the kernel's operands.

        The backward takes a row's mean gradient from the rounded result, where the program takes
        it in the dtype of the softmax. A mask must still absorb scores as it does in float32.
        """
        own = self.parts.q.dtype
        if not self.needs_exact_backward:
            return own
        in_doubles = self.parts.recipe.in_doubles and self.masking.mask is None
        return torch.float32 if own.itemsize < 4 else torch.float64 if in_doubles else own

    def mask_dtype(self, mask: Indexed) -> torch.dtype:
        return torch.promote_types(mask_dtype(self.parts, mask), self.dtype)

    @property
    def key_scale(self) -> float:
        """The part of the scale that the keys carry, so that the kernel's is a power of two.

        The CPU's backward applies the scale at another step than its forward. Large scores then
        round differently in the two, and the exponential of the difference has no bound.
        """
        fraction = abs(math.frexp(self.parts.recipe.scale)[0])
        return fraction if self.needs_exact_backward and fraction != 0.5 else 1

    def _scaled(self, x: Indexed) -> Indexed:
        return x if self.key_scale == 1 else mul(x, self.key_scale)

    def operands(self) -> list[Placed]:
        parts, masking = self.parts, self.masking
        dims = replace(self.dims, depth=masking.depth(self.dims.depth))
        q, k, v = (cast(x, self.dtype) for x in (parts.q, parts.k, parts.v))
        k = self._scaled(_centred_keys(parts.but(k=k)))
        tensors = *masking.queries_and_keys(parts.but(q=q, k=k)), v
        pairs: list[Placed] = list(zip(tensors, dims.of_operands(), strict=True))
        if (mask := masking.mask) is not None:
            mask = cast(mask, self.mask_dtype(mask))
            pairs.append((mask, dims.of_mask(mask, dims.keys)))
        return pairs

    def forward(self) -> Term:
        (shapes, terms), recipe = placed(self.operands()), self.parts.recipe
        op = FusedAttention(
            shapes,
            None if recipe.by_depth else recipe.scale / self.key_scale,
            self.masking.causal,
            recipe.dropout,
            recipe.draw,
            is_preferred=recipe.dead_rows != "kernel",
            keeps_nan=recipe.dead_rows != "kernel" or recipe.added,
            kernel=self.kernel,
        )
        if not setting.current().for_inductor:
            # The kernels trust the examples' strides, and only Inductor holds callers to those.
            terms = [x if _has_own_layout(x) else Term(Copy(), [x]) for x in terms]
        return Term(op, terms)

    def result(self) -> Indexed:
        masking, axes = self.masking, self.dims.of_result()
        (out,) = picked(self.forward(), [axes], self.dtype)
        if masking.gradient_share and out.term.requires_grad:
            out = with_share(out, cast(masking.gradient_share, self.dtype))
        out = cast(out, self.parts.q.dtype)
        if masking.recomputed:
            out = if_else(
                masking.recomputed, Indexed(self._masked_rows(masking.recomputed), axes), out
            )
        out = zeroed(out, masking.live_rows)
        return add(out, masking.poison) if masking.poison else out

    def _masked_rows(self, flags: Indexed) -> Term:
        parts, dims = self.parts, self.dims
        pairs = list(zip((parts.q, parts.k, parts.v), dims.of_operands(), strict=True))
        masks = [
            x for half in self.masking.halves or (parts, parts) for x in (half.bias, half.keep)
        ]
        pairs += [(x, dims.of_mask(x, dims.keys if x.axes else [])) for x in masks]
        shapes, terms = placed([*pairs, (flags, dims.of_mask(flags, []))])
        return Term(MaskedRows(shapes, parts.recipe.scale), terms)

    def gradients(self, incoming: Indexed) -> list[Indexed]:
        """Those of q, k and v, by the kernel's own backward."""
        parts, dims, masking = self.parts, self.dims, self.masking
        require(not self.kernel, "only the CPU kernel's backward is called directly")
        require(not masking.absorbed, "a row whose scores are lost in its mask has a gradient")
        layouts = dims.of_gradients(parts)
        incoming, share = cast(incoming, self.dtype), masking.gradient_share
        incoming = mul(incoming, cast(share, self.dtype)) if share else incoming
        forward = self.forward()
        operands = [incoming.arranged(dims.of_result()), forward, *forward.operands]
        backward = Term(FusedAttentionBackward(forward.having(FusedAttention).op), operands)
        dq, dk, dv = picked(backward, layouts, self.dtype)
        found = zeroed(dq, masking.live_queries), zeroed(self._scaled(dk), masking.live_keys), dv
        return [cast(x, parts.q.dtype) for x in found]


def with_blocked_backward(result: Indexed, parts: Parts, dims: Dimensions) -> Indexed:
    """The result of an attention on detached operands, with the gradients of `parts`."""
    pairs = [(result, dims.of_queries(dims.values))]
    pairs += zip((parts.q, parts.k, parts.v), dims.of_operands(), strict=True)
    pairs += [(x, dims.of_mask(x, dims.keys if x.axes else [])) for x in (parts.bias, parts.keep)]
    shapes, terms = placed(pairs)
    op = WithAttentionGradient(shapes, parts.recipe.scale)
    return Indexed(Term(op, terms), dims.of_result())


def free_axes(parts: Parts) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """The axes that the queries share with K or V, those of the queries alone, and of V alone."""
    scores = without(union(*(x.axes for x in parts.operands[:4])), parts.coupled)
    shared = among(scores, [*parts.k.axes, *parts.v.axes])
    return shared, without(scores, shared), without(parts.v.axes, [*scores, *parts.keys])


def row_choices(parts: Parts) -> list[Dimensions]:
    """The rows are all the axes of the queries alone, or one of the longest. None has a batch."""
    shared, queries, values = free_axes(parts)
    longest = sorted(queries, key=lambda axis: -hint(axis.size))[:2] if len(queries) > 1 else []
    return [
        Dimensions([], shared, without(queries, rows), rows, parts.keys, parts.depth, values)
        for rows in (queries, *([axis] for axis in longest))
    ]


def kernel_calls(parts: Parts) -> list[KernelCall]:
    """Every call that is correct and worth pricing. Refuses if there is none."""
    _require_kernel(parts, free_axes(parts)[2])
    calls, refusal = [], None
    for dims in row_choices(parts):
        try:
            for masking in maskings(parts, dims.rows):
                on_cuda = cuda.serves(parts.q.term.device)
                calls.append((_cuda_call if on_cuda else _cpu_call)(parts, dims, masking))
        except Refusal as reason:
            refusal = reason
    if refusal and not calls:
        raise refusal
    return calls


def _cut(dims: Dimensions, place: int) -> Dimensions:
    """With the first few of its heads' axes as the batch."""
    heads = leaves(dims.heads)
    return replace(dims, batch=heads[:place], heads=heads[place:])


def least_copying(parts: Parts, masking: Masking, dims: Dimensions) -> Dimensions:
    cuts = [_cut(dims, i) for i in _boundaries(leaves(dims.heads), parts)]
    return min(cuts, key=lambda x: _copied(parts, masking, x))


def _cpu_call(parts: Parts, dims: Dimensions, masking: Masking) -> KernelCall:
    return KernelCall(parts, least_copying(parts, masking, dims), masking, None)


def _cuda_call(parts: Parts, dims: Dimensions, masking: Masking) -> KernelCall:
    """The cut between batch and heads must leave both inside the launch grid."""

    def demand(dims: Dimensions) -> Demand:
        sizes = map(extent, [*dims.of_queries(dims.keys), masking.depth(dims.depth), dims.values])
        batch, heads, rows, keys, depth, width = sizes
        return Demand(
            *(parts.q.term.device, parts.q.dtype, batch, heads, rows, keys, depth, width),
            masked=masking.mask is not None,
            causal=masking.causal,
            dropout=bool(parts.recipe.dropout),
            training=any(x.term.requires_grad for x in parts.operands),
        )

    def rank(dims: Dimensions) -> tuple[bool | float, ...]:
        asked = demand(dims)
        fits = at_most(asked.heads, GRID), asked.suits_flash, at_most(asked.batch, GRID)
        return *(not x for x in fits), *_copied(parts, masking, dims)

    for axis in leaves([*dims.heads, *dims.group]):
        if type(axis.size) is int and axis.size > GRID:
            inner = next(n for n in range(GRID, 0, -1) if axis.size % n == 0)
            unify([axis], fresh((axis.size // inner, inner)))
    repeated = replace(dims, heads=[*dims.heads, *dims.group], group=[])
    shared = [_cut(dims, i) for i in range(len(leaves(dims.heads)) + 1)]
    cuts = [cut for cut in shared if cut.group and demand(cut).suits_flash]
    dims = min(
        cuts or [_cut(repeated, i) for i in range(len(leaves(repeated.heads)) + 1)], key=rank
    )
    kernel = demand(dims).kernel()
    # The kernels differ in a wholly masked row, so a program's own call keeps the one that it had.
    may_differ = masking.mask is not None and parts.q.dtype.itemsize == 2 and kernel != "any"
    require(parts.recipe.dead_rows != "kernel" or not may_differ, "the kernel might be another")
    return KernelCall(parts, dims, masking, kernel)


def _boundaries(axes: list[Axis], parts: Parts) -> list[int]:
    """Where `axes` may be cut. Forward and backward must agree, however finely each sees them."""
    lists = [x.axes for x in (*parts.operands[:4], parts.v)]
    cuts = [
        i
        for i in range(1, len(axes))
        if not all(is_strided(x, [axes[i - 1 : i + 1], []], [1]) for x in lists)
    ]
    return [0, *cuts, len(axes)]


def _require_kernel(parts: Parts, values: Axes) -> None:
    recipe, device, dtype = parts.recipe, parts.q.term.device.type, parts.q.dtype
    depth, width = extent(parts.depth), extent(values)
    require(recipe.cap is None, "the fused kernel cannot cap scores")
    require(device in ("cpu", "cuda"), f"there is no fused kernel for {device}")
    if not cuda.serves(parts.q.term.device):
        require(not recipe.dropout, "the CPU kernel has no dropout")
        require(not parts.bias.term.requires_grad, "the CPU kernel gives a bias no gradient")
        is_wider = at_most(depth, width) and not recipe.by_depth  # which padding would change
        require(is_wider or at_most(width, depth), "the head sizes cannot be compared")
        return
    require(dtype != torch.float64, "no CUDA kernel takes float64")
    aligned = all(type(size) is int and size * dtype.itemsize % 16 == 0 for size in (depth, width))
    require(aligned, "the head size is not a multiple of 16 bytes")
    require(not setting.current().has_backward or not recipe.dropout, "the backward needs the mask")


def _interleaves_heads(v: Indexed, dims: Dimensions) -> bool:
    """As a projection does, which has all the heads of one key side by side."""
    stored = among(v.resolved().axes, [*dims.batch, *dims.heads, *dims.keys])
    return not among(stored[-1:], dims.keys)


def _copied(parts: Parts, masking: Masking, dims: Dimensions) -> tuple[float, int]:
    pairs = list(zip((parts.q, parts.k, parts.v), dims.of_operands(), strict=True))
    if masking.mask is not None:
        pairs.append((masking.mask, dims.of_mask(masking.mask, dims.keys)))
    copied = sum(x.relayout(groups).written for x, groups in pairs)
    if parts.q.term.device.type == "cpu" and is_training(parts):
        # The kernels interleave the heads of each gradient, which suits only operands that do.
        return copied, bool(dims.heads) != _interleaves_heads(parts.v, dims)
    return copied, -(bool(dims.batch) + 2 * bool(dims.heads))
