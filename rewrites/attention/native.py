"""Attention on our own CPU kernel, which masks as eager does and so needs no corrections."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.ranges import Region
from eqsat_fx.rewrites.attention import cuda
from eqsat_fx.rewrites.attention.kernel_calls import (
    Dimensions,
    KernelCall,
    kernel_calls,
    least_copying,
    picked,
    placed,
    row_choices,
)
from eqsat_fx.rewrites.attention.masks import (
    Masking,
    at_the_diagonal,
    is_added_in,
    is_hidden_above_diagonal,
    is_training,
    stored,
    up_to_diagonal,
    within,
)
from eqsat_fx.rewrites.attention.partial import Parts, Recipe
from eqsat_fx.rewrites.conditions import Refusal
from eqsat_fx.rewrites.operators.dropout import Seed
from eqsat_fx.rewrites.operators.native import has_native
from eqsat_fx.rewrites.operators.pointwise import cast
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axes, fresh
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.sizes import Shape, hint, product
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work

T = TypeVar("T")
_OPERANDS = ("q", "k", "v", "bias", "keep", "queries", "keys", "later_bias", "later_keep", "seed")
_IN_CACHE = 1.15
"""The lead of its products over those of our matmul, whose operands come from memory."""
_CALLS = 5
"""What the operator's Python costs, in library calls."""


@dataclass(frozen=True)
class NativeAttention(Operator):
    """Gives (batch, length, heads, width)."""

    kind: ClassVar[str] = "attention"
    library: ClassVar[bool] = True
    names: tuple[str, ...]
    """Of the operands, among those of `eqsat::attention`."""
    shapes: tuple[Shape, ...]
    recipe: Recipe
    causal: bool
    """The kernel itself hides the keys past the diagonal, or gives them the later masks."""
    is_triangular: bool
    """It or the mask does, so that costs leave those out."""
    share: float = 1
    """The part of keys that are not packed which costs take to be read."""

    @property
    def name(self) -> str:
        return "fused_attention"

    @property
    def is_preferred(self) -> bool:
        return self.recipe.dead_rows != "kernel"

    @property
    def skips_by_data(self) -> bool:
        return self.share < 1 or "queries" in self.names or "keys" in self.names

    @property
    def draw(self) -> object:
        return self.recipe.draw

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, product((*self.shapes[0][:3], self.shapes[2][3])))

    def run(self, *tensors: Tensor) -> Tensor:
        ops = torch.ops.eqsat
        kernel = ops.trained_attention if any(x.requires_grad for x in tensors) else ops.attention
        return kernel(*self.arguments(tensors))

    def arguments(self, tensors: Sequence[Tensor]) -> list[object]:
        given = dict(zip(self.names, map(layout.reshaped, tensors, self.shapes), strict=True))
        recipe = self.recipe
        style = recipe.kernel_scale, float(recipe.cap or 0), float(recipe.dropout), self.causal
        return [*map(given.get, _OPERANDS), *style, recipe.dead_rows]

    def work(self, term: Term) -> Work:
        return self.work_on(term, is_backward=False)

    def work_on(self, term: Term, *, is_backward: bool) -> Work:
        """Of the forward `term` and of what autograd will add to it, or of its backward alone."""
        operands = dict(zip(self.names, term.operands, strict=True))
        flags = [x for name, x in zip(self.names, self.shapes) if name in ("queries", "keys")]
        (items, heads, rows, depth), _, (key_items, key_heads, keys, width), *_ = (
            list(map(hint, shape)) for shape in self.shapes
        )
        batch = hint(flags[0][0]) if flags else items
        rows, keys = -(-items * rows // batch), math.ceil(key_items * keys * self.share / batch)
        copied = batch * key_heads * keys * (depth + width) * (rows * heads > 4 * key_heads)
        keys = min(keys, rows // 2 + 24) if self.is_triangular else keys
        count, rows = batch * key_heads, rows * heads // key_heads
        read = sum(x.nbytes * (self.share if name in "kv" else 1) for name, x in operands.items())
        each = 15 + 4 * len({"bias", "keep", "seed"} & operands.keys())
        each += 100 * (term.dtype == torch.float64)
        # A short example of a length that varies is no reason to keep the scores of long ones.
        calls = 1 if self.is_preferred and type(self.shapes[1][2]) is not int else _CALLS

        def passes(across: Sequence[int], along: Sequence[int], written: float) -> Work:
            matmuls = [Matmul(count, rows, keys, size) for size in across]
            matmuls += [Matmul(count, rows, size, keys) for size in along]
            steps = len(across) * (count * (rows * (keys * each + 150) + 3000) + 2 * copied)
            steps += 35 * count * rows * keys * bool(self.recipe.cap)
            return Work(tuple(matmuls), steps, read * len(across), written, calls=calls)

        work = passes([depth], [width], term.nbytes)
        if is_backward:
            # Recomputing the weights is not charged: it stands for the memory of saving them.
            written = sum(x.nbytes for x in term.operands[:3])
            work = passes([width], [depth, depth, width], written)
        for x, shape in zip(term.operands, self.shapes, strict=True):
            dims = fresh(shape)
            work += Indexed(x, dims).relayout([[axis] for axis in dims])
        if term.requires_grad:
            written = sum(x.nbytes for x in term.operands if x.requires_grad)
            work += passes([depth, width], [depth, depth, width], written)
        rate = _lead(term)
        return replace(work, matmuls=tuple(x._replace(rate=rate) for x in work.matmuls))


def _lead(x: Term) -> float:
    """The speed of the kernel's products, over that of torch's matmul in the dtype of `x`."""
    known = setting.current()
    rates = known.target.on(x.device).rates
    # It uses the processor's widest vectors, as oneDNN does. Autograd's float32 matmuls will too.
    if x.dtype == torch.float64 or (x.dtype == torch.float32 and known.differentiable):
        return 1
    own = _IN_CACHE * (rates.native or 0)
    return max(rates.float32, rates.onednn, own) / rates.matmul(x.dtype)


@dataclass(frozen=True)
class NativeAttentionBackward(Operator):
    """The gradients of q, k and v, from that of the result and the forward's operands."""

    kind: ClassVar[str] = "attention"
    library: ClassVar[bool] = True
    forward: NativeAttention

    @property
    def name(self) -> str:
        return "fused_attention_backward"

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, 1)._replace(dtype=None)

    def run(self, gradient: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        (batch, heads, rows, _), _, (*_, width), *_ = self.forward.shapes
        gradient = layout.reshaped(gradient, (batch, rows, heads, width))
        arguments = self.forward.arguments(tensors)
        return tuple(torch.ops.eqsat.attention_backward(gradient, [0, 1, 2], *arguments))

    def work(self, term: Term) -> Work:
        return self.forward.work_on(Term(self.forward, term.operands[1:]), is_backward=True)


@dataclass(frozen=True)
class Packed:
    """The live ones among some rows of a batch: their operands, their axes and their flags."""

    operands: Sequence[Indexed]
    index: Axes
    flags: Indexed


def serves(parts: Parts) -> bool:
    dtype, step = parts.q.dtype, torch.finfo(parts.q.dtype).eps
    masks = [parts.keep, *[parts.bias] * parts.is_biased]
    fits = all(x.dtype.itemsize <= max(dtype.itemsize, 4) for x in masks)
    is_apt = fits and parts.recipe.resolution <= step and not cuda.serves(parts.q.term.device)
    return is_apt and has_native("attention", parts.q.term)


def suffices(parts: Parts) -> bool:
    """It serves, and torch has no instructions for half precision with which to outrun it."""
    return serves(parts) and _lead(parts.q.term) >= 1


def _bias_dtype(parts: Parts) -> torch.dtype:
    """The kernel rounds the sum of a score and a large bias to this."""
    dtype = parts.q.dtype
    is_narrow = parts.bias.dtype == dtype or is_added_in(parts, dtype)
    return dtype if is_narrow else torch.promote_types(dtype, torch.float32)


def on_offer(parts: Parts, ours: list[T], made_by: Callable[[KernelCall], T]) -> list[T]:
    """What our kernel makes, and what torch's do. Refuses if there is nothing."""
    # torch's backward takes its weights from a rounded logsumexp, which large scores show.
    is_exacter = setting.current().accurate and is_training(parts)
    if ours and is_exacter and parts.recipe.dead_rows != "kernel":
        return ours
    is_enough = bool(ours) and suffices(parts)
    try:
        calls = [x for x in kernel_calls(parts) if not (is_enough and x.masking.recomputed)]
        return [*ours, *map(made_by, calls)]
    except Refusal:
        if not ours:
            raise
        return ours


def _layouts(parts: Parts) -> list[Dimensions]:
    """Those that are worth pricing."""
    masking = Masking(parts.bias if parts.is_biased else None)
    return [least_copying(parts, masking, x) for x in row_choices(parts)] if serves(parts) else []


def native_results(parts: Parts) -> list[Indexed]:
    return [native_result(parts, dims) for dims in _layouts(parts)]


def native_gradients(parts: Parts, incoming: Indexed) -> Iterator[list[Indexed]]:
    """Those of q, k and v in a joint graph, for each layout."""
    is_plain = parts.recipe.cap is None and not parts.recipe.dropout
    for dims in _layouts(parts) if is_plain else ():
        out, layouts = native_result(parts, dims), dims.of_gradients(parts)
        op = NativeAttentionBackward(out.term.having(NativeAttention).op)
        backward = Term(op, [incoming.arranged(out.axes), *out.term.operands])
        yield picked(backward, layouts, parts.q.dtype)


def _halves(parts: Parts, rows: Axes) -> tuple[Parts | None, Parts | None]:
    """The masks up to the diagonal and past it, if those are smaller. The second may not matter."""
    if (past := up_to_diagonal(parts, rows)) or not is_hidden_above_diagonal(parts, rows):
        return past, None
    halves = at_the_diagonal(parts, rows)
    masks = [x for half in halves for x in (half.bias, half.keep)]
    is_square = any(x.varies_along(rows) and x.varies_along(parts.keys) for x in masks)
    fits = halves[0].is_biased and not (parts.bias.term.requires_grad or parts.has_gain)
    return halves if fits and not is_square else (None, None)


def _masks(parts: Parts, dtype: torch.dtype) -> dict[str, Indexed]:
    masks = {"bias": cast(stored(parts.bias, parts), dtype)} if parts.is_biased else {}
    return masks | ({"keep": stored(parts.keep, parts)} if parts.is_filled else {})


def native_result(
    parts: Parts,
    dims: Dimensions,
    queries: Packed | None = None,
    keys: Packed | None = None,
    share: float = 1,
) -> Indexed:
    whole = within(parts, Region())
    past, later = _halves(whole, dims.rows)
    parts = past or whole
    asked = replace(dims, batch=[], rows=queries.index) if queries else dims
    known = replace(dims, batch=[], keys=keys.index) if keys else dims
    (q,) = queries.operands if queries else [parts.q]
    k, v = keys.operands if keys else [parts.k, parts.v]
    given = {
        "q": (q, asked.of_queries(dims.depth)),
        "k": (k, known.of_keys(dims.depth)),
        "v": (v, known.of_keys(dims.values)),
    }
    masks = _masks(parts, dtype := _bias_dtype(whole))
    if later:
        masks |= {f"later_{name}": x for name, x in _masks(later, dtype).items()}
    for name, x in masks.items():
        given[name] = x, dims.of_mask(x, dims.keys if x.varies_along(dims.keys) else [])
    if queries:
        given["queries"] = queries.flags, [dims.batch, dims.rows]
    if keys:
        given["keys"] = keys.flags, [dims.batch, dims.keys]
    if parts.recipe.dropout:
        seed = Term(Seed(parts.recipe.draw))
        given["seed"] = Indexed(seed, axes := fresh([seed.numel])), [axes]
    shapes, terms = placed(list(given.values()))
    is_triangular = bool(past) or is_hidden_above_diagonal(whole, dims.rows)
    op = NativeAttention(tuple(given), shapes, parts.recipe, bool(past), is_triangular, share)
    axes = [*asked.batch, *asked.rows, *dims.heads, *dims.group, *dims.values]
    return Indexed(Term(op, terms), axes)
