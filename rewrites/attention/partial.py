"""Partial attentions: the steps by which one is recognised. A kernel takes the last one's place.

    scores    = where(keep, scale * q.k, 0) + bias      (with a cap: cap * tanh(scale * q.k))
    weights   = softmax(scores) along the keys
    attention = weights.v

Any sequence of scales, added masks and filled masks has this form: a fill lands in `bias`.
A `keep` of floats is a gain, which multiplies each score. A filled score has a gain of 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from eqsat_fx.rewrites.analyses.ranges import bounds
from eqsat_fx.rewrites.attention.cuda import Kernel
from eqsat_fx.rewrites.attention.fused import FusedAttention
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.operators.constants import constant, number, positions
from eqsat_fx.rewrites.operators.pointwise import compare, if_else
from eqsat_fx.rewrites.terms.axes import Axes, Axis, among, fresh, union, without
from eqsat_fx.rewrites.terms.indexed import UNSIGNED, Indexed, Labelled, Opened
from eqsat_fx.rewrites.terms.sizes import quotient
from eqsat_fx.rewrites.terms.term import Facts, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
MODERATE = 1e3
"""A bias above minus this leaves a score its digits."""
MASKING = -9e3
"""A score at or below this gets weight 0 beside a moderate one."""
ABSORBED = 16
"""A score is lost in a sum whose rounding step is above this."""


class Recipe(NamedTuple):
    scale: float = 1.0
    cap: float | None = None
    fill: float = -math.inf
    """No filled score is greater."""
    added: bool = False
    """A kept score may have had a mask added to it, as opposed to a moderate bias."""
    resolution: float = 0.0
    """The coarsest epsilon at which the program combined scores with a mask."""
    sum_dtype: torch.dtype | None = None
    """What the program last rounded the sum of a score and its whole bias to."""
    dead_rows: Literal["nan", "zero", "kernel"] = "nan"
    """What a row of -inf gives. With "kernel", the program called the fused kernel itself."""
    in_doubles: bool = False
    """The softmax is taken in float64."""
    dropout: float = 0.0
    draw: object = None
    """The identity of the dropout."""
    by_depth: bool = False
    """The scale is SDPA's default for a symbolic head size, which only the kernel can know."""

    @property
    def kernel_scale(self) -> float | None:
        return None if self.by_depth else float(self.scale)


@dataclass(frozen=True)
class Parts:
    """A partial attention, opened. Until the softmax tells them apart, q and k may be swapped."""

    recipe: Recipe
    coupled: Axes
    q: Indexed
    k: Indexed
    bias: Indexed
    keep: Indexed
    rest: Sequence[Indexed] = ()
    """The values, then the gradient of the result."""

    @staticmethod
    def of(opened: Opened) -> "Parts":
        assert isinstance(opened.op, Partial)
        q, k, bias, keep, *rest = opened.operands
        return Parts(opened.op.recipe, opened.coupled, q, k, bias, keep, rest)

    @staticmethod
    def plain(q: Indexed, k: Indexed, coupled: Axes) -> "Parts":
        device = q.term.device
        zero, true = constant(0, q.dtype, device), constant(True, torch.bool, device)
        return Parts(Recipe(), coupled, q, k, zero, true)

    @property
    def operands(self) -> list[Indexed]:
        return [self.q, self.k, self.bias, self.keep, *self.rest]

    @property
    def v(self) -> Indexed:
        return self.rest[0]

    @property
    def depth(self) -> list[Axis]:
        return among(self.coupled, self.q.axes)

    @property
    def keys(self) -> list[Axis]:
        return without(self.coupled, self.q.axes)

    @property
    def is_biased(self) -> bool:
        return number(self.bias) != 0

    @property
    def is_filled(self) -> bool:
        return number(self.keep) is not True

    @property
    def has_gain(self) -> bool:
        return self.keep.dtype != torch.bool

    @property
    def may_be_lifted(self) -> bool:
        """True unless the bias is provably too low to absorb a score from above."""
        return bounds(self.bias).high * self.recipe.resolution > ABSORBED

    def but(self, **changes: Any) -> "Parts":
        """With some operands, or fields of the recipe, changed."""
        recipe = {name: changes.pop(name) for name in Recipe._fields if name in changes}
        return replace(self, recipe=self.recipe._replace(**recipe), **changes)

    def as_term(
        self, kind: type["Partial"], result: Axes, dtype: torch.dtype, **fields: Any
    ) -> Indexed:
        return kind(UNSIGNED, self.recipe, dtype, **fields).built(
            self.operands, result, self.coupled
        )


@dataclass(frozen=True)
class Partial(Labelled):
    kind: ClassVar[str] = "attention"
    runnable: ClassVar[bool] = False
    recipe: Recipe
    dtype: torch.dtype

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel, self.dtype)

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        raise Refusal("only a whole attention can be moved")


class Scores(Partial):
    pass


class Weights(Partial):
    pass


@dataclass(frozen=True)
class ScoresGradient(Partial):
    """`factor` times the gradient of the scores, zeroed by the `unmasked` conjuncts of `keep`."""

    factor: float = 1.0
    unmasked: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Attention(Partial):
    library: ClassVar[bool] = True
    as_written: FusedAttention | None = None
    """The kernel call that this was translated from."""

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        require(not self.recipe.dropout, "a second kernel would draw another dropout mask")
        q, k, bias, keep, v = operands
        q, k, v = (x.resolved(keeping=coupled) for x in (q, k, v))
        parts = Parts(self.recipe, coupled, q, k, bias.resolved(), keep.resolved(), [v])
        result = among(result, union(*(x.axes for x in parts.operands)))
        return parts.as_term(Attention, result, self.dtype)

    def work(self, term: Term) -> Work:
        assert self.as_written is not None
        q, k, bias, _, v = term.operands
        return self.as_written.work_on([q, k, v, bias], term.requires_grad)


def _kernel_call(
    call: Call,
    tensors: Sequence[Shaped],
    mask: Shaped | None,
    dropout: float | Shaped,
    causal: bool,
    scale: Any,
) -> Sequence[Term | None]:
    q, k, v = tensors
    require(dropout == 0 and all(len(x.shape) == 4 for x in tensors), "the call is random")
    require(isinstance(scale, float | None), "the scale is symbolic")
    by_depth = scale is None and type(q.shape[3]) is not int
    scale = 1.0 if by_depth else q.shape[3] ** -0.5 if scale is None else scale
    group_size = quotient(q.shape[1], k.shape[1])
    require(group_size and q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3], "sizes differ")
    require(q.shape[3] == k.shape[3] and scale > 0 and k.shape[2] != 1, "the call is degenerate")
    batch, heads, keys, depth = fresh(k.shape)
    group, rows, values = fresh((group_size, q.shape[2], v.shape[3]))
    parts = Parts.plain(
        Indexed(q.term, [batch, heads, group, rows, depth]),
        Indexed(k.term, [batch, heads, keys, depth]),
        [keys, depth],
    ).but(rest=[Indexed(v.term, [batch, heads, keys, values])])
    parts = parts.but(scale=scale, by_depth=by_depth, dead_rows="kernel")
    if mask:
        require(mask.term.dtype.is_floating_point, "the mask is not added")
        all_heads = Axis(q.shape[1])
        all_heads.parts = (heads, group)
        parts = parts.but(bias=mask.aligned([batch, all_heads, rows, keys]), added=True)
    if causal:
        past = compare("ge", positions([rows], call.device), positions([keys], call.device))
        parts = parts.but(bias=if_else(past, parts.bias, -math.inf), keep=past)
    shapes = (
        q.shape,
        k.shape,
        v.shape,
        *([(1,) * (4 - len(mask.shape)) + mask.shape] if mask else []),
    )
    is_efficient = call.target is aten._scaled_dot_product_efficient_attention.default
    kernel: Kernel | None = "efficient" if is_efficient else None
    written = FusedAttention(shapes, parts.recipe.kernel_scale, causal, kernel=kernel)
    result = [batch, heads, group, rows, values]
    return [
        parts.as_term(Attention, result, call.dtype, as_written=written).term,
        *[None] * (call.results - 1),
    ]


@translates(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash_on_cpu(
    call: Call, *args: Any, attn_mask: Shaped | None, scale: float | Shaped | None
) -> Sequence[Term | None]:
    *tensors, dropout, causal = args
    return _kernel_call(call, tensors, attn_mask, dropout, causal, scale)


@translates(aten._scaled_dot_product_flash_attention.default)
def _flash(call: Call, *args: Any, scale: float | Shaped | None) -> Sequence[Term | None]:
    q, k, v, dropout, causal, _ = args
    require(not causal or q.shape[2] == k.shape[2], "this kernel aligns its mask with the last key")
    return _kernel_call(call, (q, k, v), None, dropout, causal, scale)


@translates(
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
def _efficient(call: Call, *args: Any, scale: float | Shaped | None) -> Sequence[Term | None]:
    q, k, v, mask, _, dropout, causal = args[:7]
    return _kernel_call(call, (q, k, v), mask, dropout, causal, scale)
