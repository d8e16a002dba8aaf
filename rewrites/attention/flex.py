"""torch's `flex_attention`, a kernel that Inductor generates: it can cap scores and skip blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import BlockMask

from eqsat_fx.internals import inductor_prims
from eqsat_fx.kernels.cpu.copies import opaque_copy
from eqsat_fx.rewrites.analyses.bands import Band
from eqsat_fx.rewrites.attention import cuda
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import fresh
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.sizes import Shape
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work

aten = torch.ops.aten
BLOCK = 128


class Effort(NamedTuple):
    """How many times a library's time its matmuls take, and the additions that a score is worth."""

    matmuls: int
    softmax: int
    cap: int
    mask: int


ON_CPU = Effort(3, 50, 150, 60)
"""1.4 to 1.8 times what one AVX2 core took. A near tie is not worth the long compile, and by the
clock a cap alone, with no block to skip, is no better than a tie."""
ON_GPU = Effort(1, 16, 24, 4)
"""Not calibrated against a clock."""


@dataclass(frozen=True)
class FlexAttention(Operator):
    """softmax(cap * tanh(scale * q.k) + mask).v within a band. A row of -inf gives 0.

    Operands are as for `FusedAttention`, and all sizes are static.
    """

    kind: ClassVar[str] = "attention"
    library: ClassVar[bool] = True
    shapes: tuple[Shape, ...]
    scale: float
    cap: float | None
    band: Band

    @property
    def name(self) -> str:
        return "flex_attention"

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, 1)._replace(dtype=None)

    def run(self, *tensors: Tensor) -> tuple[Tensor]:
        q, k, v, *masks = map(layout.reshaped, tensors, self.shapes)
        q, k, v = (x if x.stride(-1) == 1 else aten.contiguous.default(x) for x in (q, k, v))
        if cuda.serves(q.device):
            q, k, v = map(cuda.aligned, (q, k, v))
        training = any(x.requires_grad for x in (q, k, v))
        masks = [_in_memory(mask.squeeze()) for mask in masks]
        indices = [q.new_zeros((), dtype=torch.int32) for _ in range(4)]
        score = _traced(self._score, q.new_zeros(()), *indices, *masks)
        by_row = _blocks(self.band, q.device)
        by_key = _blocks(self.band.transposed, q.device) if training else [None] * 4
        tables: list[Any] = [*by_row, *by_key, (BLOCK, BLOCK), _traced(self._in_band, *indices)]
        blocks = BlockMask(self.band[:2], *tables)
        options = {
            "PRESCALE_QK": False,
            "ROWS_GUARANTEED_SAFE": False,
            "BLOCKS_ARE_CONTIGUOUS": False,
            "WRITE_DQ": True,
            "OUTPUT_LOGSUMEXP": training,
            "OUTPUT_MAX": False,
        }
        # The call traces the backward of `score`, which needs the tensors that it saves.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            out, *_ = torch.ops.higher_order.flex_attention(
                q, k, v, score, blocks.as_tuple(), self.scale, options, tuple(masks), ()
            )
        if training:
            return (out.clone(),)  # the backward reads `out`, so a caller must not overwrite it
        # Inductor fuses what follows into its CPU kernel, and then fails to generate that.
        return (opaque_copy(out) if q.device.type == "cpu" else out,)

    def _score(self, score: Tensor, *rest: Tensor) -> Tensor:
        if self.cap is not None:
            score = score.tanh() * self.cap
        for mask in rest[4:]:
            index = [i for i, size in zip(rest, self.shapes[3], strict=False) if size != 1]
            score = score + aten.index.Tensor(mask, index)
        if score.device.type == "cpu":
            # The CPU kernel takes a block with a NaN for masked. Infinity does spoil the row.
            score = score.masked_fill(score != score, math.inf)
        return score

    def _in_band(self, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j >= i + self.band.low) & (j <= i + self.band.high)

    def work(self, term: Term) -> Work:
        (batch, heads, rows, depth), width = self.shapes[0], self.shapes[2][3]
        count, keys = batch * heads, self.band.visited(BLOCK) // rows
        deep, wide = Matmul(count, rows, keys, depth), Matmul(count, rows, width, keys)
        effort = ON_CPU if term.device.type == "cpu" else ON_GPU
        steps = effort.softmax + effort.cap * bool(self.cap) + effort.mask * len(self.shapes[3:])
        work = Work(
            (deep, wide) * effort.matmuls,
            operations=count * rows * keys * steps,
            read=sum(x.nbytes for x in term.operands),
            written=term.operands[0].nbytes // depth * width,
            loops=1,
            calls=1,
        )
        if term.requires_grad:
            # The backward computes the scores twice: for the queries, and for the keys and values.
            work += work + work + Work((deep,))
        for x, shape in zip(term.operands, self.shapes[:3], strict=False):
            dims = fresh(shape)
            work += Indexed(x, dims).relayout([[axis] for axis in dims])
        return work


def _traced(function: Callable[..., Tensor], *examples: Tensor) -> fx.GraphModule:
    return make_fx(lambda *args: function(*args))(*examples)


def _in_memory(mask: Tensor) -> Tensor:
    """Inductor would otherwise compute the mask inside the kernel, where its CPU code cannot."""
    if mask.device.type != "cpu":
        return mask
    mask = mask.contiguous()
    return inductor_prims.force_stride_order(mask, mask.stride())


def _blocks(band: Band, device: torch.device) -> list[Tensor]:
    """For each block of rows, the count and the places of its partly and its wholly kept blocks."""
    height, width = (-(-size // BLOCK) for size in band[:2])
    row = torch.arange(height, device=device).view(1, 1, height, 1)
    n = torch.arange(width, device=device)

    def block_of(offset: int, limit: int = width) -> Tensor:
        """The block of the key `offset` places after the first row of each block."""
        return (row + offset // BLOCK).clamp(0, limit)

    start, stop = block_of(band.low), block_of(band.high + 2 * BLOCK - 1)
    first_whole = block_of(band.low + 2 * BLOCK - 2)
    whole = (block_of(band.high + 1, band.keys // BLOCK) - first_whole).clamp(min=0)
    partial = start + n + (start + n >= first_whole) * whole
    places = [x.clamp(max=width - 1) for x in (partial, first_whole + n)]
    tables = (stop - start - whole).squeeze(3), places[0], whole.squeeze(3), places[1]
    return [aten._to_copy.default(table, dtype=torch.int32) for table in tables]
