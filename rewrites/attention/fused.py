"""torch's fused attention kernels, on (batch, heads, length, width) operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.attention import cuda
from eqsat_fx.rewrites.operators.native import has_native
from eqsat_fx.rewrites.operators.onednn import has_faster_onednn
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import fresh
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.sizes import Shape, Size, at_most, hint, normal, runtime
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work

aten = torch.ops.aten
_VECTOR = 16
"""The most floats in a register of a CPU."""
_EFFICIENT = 0.7
"""The efficient kernel's speed in half precision, beside flash's. It is not calibrated."""


@dataclass(frozen=True)
class FusedAttention(Operator):
    """Gives the result and, on a CPU, the logsumexp of each row. There may be fewer key heads."""

    kind: ClassVar[str] = "attention"
    library: ClassVar[bool] = True
    shapes: tuple[Shape, ...]
    """Of q, k, v and, if there is one, the added mask."""
    scale: float | None
    """None for SDPA's default."""
    causal: bool
    dropout: float = 0.0
    draw: object = None
    is_preferred: bool = False
    keeps_nan: bool = False
    """A row of NaN scores must give NaN. With no mask and few keys, the CPU's kernel gives 0."""
    kernel: cuda.Kernel | None = None
    """None on a CPU."""

    @property
    def name(self) -> str:
        return "fused_attention"

    @property
    def width(self) -> Size:
        """The CPU kernel takes one head size, so the narrower operands are padded with zeros."""
        depth, values = self.shapes[0][3], self.shapes[2][3]
        return depth if at_most(values, depth) else values

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, 1)._replace(dtype=None)

    def run(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.kernel:
            shaped = list(map(layout.reshaped, tensors, self.shapes))
            options = self.dropout, self.causal, self.scale
            return (cuda.attend(self.kernel, shaped, *options),)
        q, k, v, mask = self.prepared(tensors)
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        out, logsumexp = kernel(q, k, v, 0.0, self.causal, attn_mask=mask, scale=self.scale)
        return _cropped(out, self.shapes[2][3]), logsumexp

    def prepared(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        q, k, v, *given = map(layout.reshaped, tensors, self.shapes)
        mask = _unit_stride(given[0]) if given else None
        if mask is None and self.keeps_nan and not at_most(_VECTOR, self.shapes[1][2]):
            mask = aten.full.default([1, 1, 1, k.size(2)], 0, dtype=k.dtype, device=k.device)
        return [*(_padded(x, self.width) for x in (q, k, v)), mask]

    def work(self, term: Term) -> Work:
        return self.work_on(term.operands, term.requires_grad)

    def work_on(self, operands: Sequence[Term], with_backward: bool) -> Work:
        work = self.passes(operands, 1, 1)
        for x, shape in zip(operands, self.shapes, strict=False):
            dims = fresh(shape)
            work += Indexed(x, dims).relayout([[axis] for axis in dims])
        if self.shapes[0][3] != self.shapes[2][3]:
            work += Work(read=operands[2].nbytes, written=operands[2].nbytes, loops=1)
        return work + self.passes(operands, 3, 2) if with_backward else work

    def passes(self, operands: Sequence[Term], deep: int, wide: int) -> Work:
        """So many products of each orientation, with the scores kept in cache."""
        batch, heads, rows, _ = map(hint, self.shapes[0])
        keys, width = hint(self.shapes[1][2]), hint(self.width)
        if self.causal:
            keys = min(keys, rows * 3 // 4 + 1, rows // 2 + 256)
        count = batch * heads
        rate = _EFFICIENT if self.kernel == "efficient" and operands[0].dtype.itemsize == 2 else 1
        rate /= _lag(operands[0])
        matmuls = (Matmul(count, rows, keys, width, rate),) * deep + (
            Matmul(count, rows, width, keys, rate),
        ) * wide
        steps = rows * keys * (15 * wide + 6 * (len(self.shapes) > 3)) + 8000 * wide**2
        # A short row is all overhead to this kernel, which shows once there are many.
        overhead = 1500 * max(count * rows - 2048, 0) * (hint(self.shapes[1][2]) <= 32)
        size = sum(x.nbytes for x in operands[: len(self.shapes)])
        written = sum(x.nbytes for x in operands[: 1 if wide == 1 else 3])
        return Work(matmuls, count * steps + overhead, size * wide, written, calls=1)


@dataclass(frozen=True)
class FusedAttentionBackward(Operator):
    """The gradients of q, k and v, from that of the result, the forward and its operands."""

    kind: ClassVar[str] = "attention"
    library: ClassVar[bool] = True
    forward: FusedAttention

    @property
    def name(self) -> str:
        return "fused_attention_backward"

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, 1)._replace(dtype=None)

    def run(
        self, gradient: torch.Tensor, results: Sequence[torch.Tensor], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        op, (out, logsumexp) = self.forward, results
        q, k, v, mask = op.prepared(tensors)
        gradient = _padded(
            layout.reshaped(gradient, (*op.shapes[0][:3], op.shapes[2][3])), op.width
        )
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(gradient, q, k, v, _padded(out, op.width), logsumexp, 0.0, op.causal),
            attn_mask=mask,
            scale=op.scale,
        )
        return tuple(_cropped(x, shape[3]) for x, shape in zip(gradients, op.shapes, strict=False))

    def work(self, term: Term) -> Work:
        """Recomputing the weights is not charged: it stands for the memory of saving them."""
        operands = term.operands[2:]
        return self.forward.passes(operands, 2, 1) + Work(
            self.forward.passes(operands, 0, 1).matmuls
        )


def _lag(q: Term) -> float:
    """How much slower than its rivals the kernel multiplies, beyond what their prices show.

    Before autograd every matmul is priced at torch's own rate. Where oneDNN is faster, ours and
    those of unfused attention then run at its rate, and this kernel's do not.
    """
    known = setting.current()
    if known.differentiable and has_faster_onednn(q) and has_native("attention", q):
        return known.target.rates.onednn / known.target.rates.float32
    return 1


def _unit_stride(x: torch.Tensor) -> torch.Tensor:
    """The raw CPU kernel reads the last dimension with stride 1, whatever its stride is."""
    return x if normal(x.stride(-1)) == 1 else x.clone(memory_format=torch.contiguous_format)


def _padded(x: torch.Tensor, width: Size) -> torch.Tensor:
    missing = normal(width - normal(x.size(-1)))
    return _unit_stride(x if missing == 0 else cuda.padded(x, runtime(missing)))


def _cropped(x: torch.Tensor, width: Size) -> torch.Tensor:
    return x if normal(x.size(-1)) == width else aten.slice.Tensor(x, -1, 0, runtime(width))
