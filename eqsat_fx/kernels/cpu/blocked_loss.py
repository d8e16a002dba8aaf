"""A loss on `log_softmax(hidden @ weight.T + bias)`, a block of rows at a time, on any device.

The loss of a row is linear in its log-probabilities, so the gradient of a block of logits is known
as soon as the block is. Where all rows are summed, the forward pass therefore forms the operands'
gradients, and the backward only scales them. Otherwise the backward computes the logits again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eqsat_fx.kernels.cpu.native import buffers as kept

CPU_ROWS, GPU_ROWS = 512, 2048
"""In a block. With fewer, reading the weight and adding to its gradient outweigh the matmuls."""
LEAST_BLOCK = 1 << 20
"""Logits that pay for the calls of one block."""
CPU_CLASSES = 2048
"""In a tile of a block, which stays in cache from one step to the next."""
LEAST_LOGITS, LEAST_BLOCKS = 1 << 23, 1.5
"""With fewer there is little memory to save, and Inductor's fused loops are faster."""


def _most_rows(classes: int, device: torch.device) -> int:
    return max(CPU_ROWS if device.type == "cpu" else GPU_ROWS, LEAST_BLOCK // max(classes, 1))


def pays(rows: int, classes: int, device: torch.device) -> bool:
    return rows * classes >= LEAST_LOGITS and rows >= LEAST_BLOCKS * _most_rows(classes, device)


def block_rows(rows: int, classes: int, device: torch.device) -> int:
    return _evenly(rows, _most_rows(classes, device))


def tile_classes(classes: int, device: torch.device) -> int:
    return _evenly(classes, CPU_CLASSES if device.type == "cpu" else max(classes, 1))


def _evenly(count: int, most: int) -> int:
    """The length of the fewest equal pieces that are no longer than `most`."""
    return -(-count // -(-count // most)) if count else 1


def _pieces(count: int, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


def forms_gradients(wanted: Sequence[bool], summed: bool, dtype: torch.dtype) -> bool:
    """True if the forward pass can form the gradients of hidden, weight and bias that are `wanted`.

    A row of hidden's gradient can be scaled afterwards, but the other two mix the rows. float16
    has too little range to go without the factor that the loss is yet to be scaled by.
    """
    return dtype != torch.float16 and (summed or not any(wanted[1:]))


class _Rows(NamedTuple):
    """The operands that have one element for each row, as columns."""

    labels: Any
    picked: Any
    spread: Any
    scale: Any
    cap: Any

    def block(self, rows: slice) -> "_Rows":
        return _Rows(*(x if x is None else x[rows, None] for x in self))


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """This may run where there is no compiler, so it never sets the pool up."""
    if kept.is_in_use():
        return kept.new_empty(like, *shape, dtype=dtype)
    return like.new_empty(shape, dtype=dtype)


class _Pass:
    """One pass over the blocks. Logits and sums of gradients are in the dtype `wide`."""

    def __init__(
        self,
        operands: tuple[Tensor, Tensor, Any],
        wanted: Sequence[bool],
        wide: torch.dtype,
        onednn: bool,
    ) -> None:
        self.hidden, self.weight, self.bias = operands
        self.dhidden, self.dweight, self.dbias = (
            _empty(x, x.shape, wide).zero_() if needed else None
            for x, needed in zip(operands, wanted, strict=True)
        )
        self.wide, self.onednn = wide, onednn and self.hidden.dtype == wide == torch.float32
        classes = len(self.weight)
        self.tiles = list(_pieces(classes, tile_classes(classes, self.hidden.device)))

    def run(self, given: _Rows) -> list[Tensor]:
        """The loss of each row, then the gradients that are wanted."""
        count, classes = len(self.hidden), len(self.weight)
        step = block_rows(count, classes, self.hidden.device)
        gradients = [x for x in (self.dhidden, self.dweight, self.dbias) if x is not None]
        losses = self.hidden.new_zeros(count, 1, dtype=self.wide)
        buffers = _empty(losses, (1 + (given.cap is not None), step, classes), self.wide)
        for rows in _pieces(count, step):
            own, blocks = given.block(rows), buffers[:, : rows.stop - rows.start]
            hidden, logp, squashed = self.hidden[rows].contiguous(), blocks[0], blocks[-1]
            self._fill(logp, squashed, hidden, own)
            # A row without a share in the loss may hold anything.
            if own.picked is not None:
                losses[rows] += (own.picked * logp.gather(1, own.labels)).where(own.picked != 0, 0)
            if own.spread is not None:
                losses[rows] += (own.spread * logp.sum(1, True)).where(own.spread != 0, 0)
            if gradients:
                self._add_gradients(rows, hidden, self._dlogits(logp, squashed, own))
        if self.onednn and self.dweight is not None:
            for tile in self.tiles:
                self.dweight[tile] = self._transposed(self.dweight[tile]).clone().T
        return [losses[:, 0], *gradients]

    def _product(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.onednn:
            return torch.ops.eqsat.onednn_matmul(x, w, bias)
        return x @ w if bias is None else torch.addmm(bias, x, w)

    def _fill(self, logp: Tensor, squashed: Tensor, hidden: Tensor, own: _Rows) -> None:
        """Writes the block's log-probabilities, and the tanh of its logits if they have a cap."""
        for tile in self.tiles:
            weight, bias = self.weight[tile].T, None if self.bias is None else self.bias[tile]
            if hidden.dtype == self.wide and not self.onednn:
                # In place, since the allocator may hand a tile's pages back at each step.
                logits = torch.mm(hidden, weight, out=logp[:, tile])
                logits = logits if bias is None else logits.add_(bias)
            elif bias is None or bias.dtype == hidden.dtype:
                logits = self._product(hidden, weight, bias).to(self.wide)
            else:
                logits = self._product(hidden, weight).to(self.wide).add_(bias)
            if own.scale is not None:
                logits.mul_(own.scale)
            if own.cap is not None:
                squashed[:, tile] = logits.tanh_()
                logits.mul_(own.cap)
            logp[:, tile] = logits
        torch.log_softmax(logp, 1, out=logp)  # type: ignore[call-overload]

    def _dlogits(self, logp: Tensor, squashed: Tensor, own: _Rows) -> Iterator[Tensor]:
        """For each tile, the gradient of the linear layer's result."""
        mass = 0 if own.picked is None else own.picked
        mass = mass if own.spread is None else mass + own.spread * logp.size(1)
        for tile in self.tiles:
            dlogits = logp[:, tile].exp().mul_(-mass)
            if own.spread is not None:
                dlogits.add_(own.spread)
            if own.picked is not None:
                places = own.labels.clamp(tile.start, tile.stop - 1)
                dlogits.scatter_add_(1, places - tile.start, own.picked * (places == own.labels))
            if own.cap is not None:
                dlogits = torch.ops.aten.tanh_backward(dlogits.mul_(own.cap), squashed[:, tile])
            yield dlogits if own.scale is None else dlogits.mul_(own.scale)

    def _add_gradients(self, rows: slice, hidden: Tensor, tiles: Iterator[Tensor]) -> None:
        columns = hidden.T.contiguous() if self.onednn and self.dweight is not None else None
        for tile, dlogits in zip(self.tiles, tiles, strict=True):
            if self.dbias is not None:
                self.dbias[tile] += dlogits.sum(0)
            dlogits = dlogits.to(hidden.dtype)
            if self.dhidden is not None:
                self._add_product(self.dhidden[rows], dlogits, self.weight[tile])
            if self.dweight is not None and columns is not None:
                self._add_product(self._transposed(self.dweight[tile]), columns, dlogits)
            elif self.dweight is not None:
                self._add_product(self.dweight[tile], dlogits.T, hidden)

    def _add_product(self, total: Tensor, x: Tensor, w: Tensor) -> None:
        if self.onednn or total.dtype != x.dtype:
            total.add_(self._product(x, w))
        else:
            total.addmm_(x, w)

    @staticmethod
    def _transposed(tile: Tensor) -> Tensor:
        """oneDNN reads its left factor by rows, so a tile holds its own transpose until the end."""
        return tile.view(tile.size(1), tile.size(0))


@torch.library.custom_op("eqsat::blocked_loss", mutates_args=())
def blocked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    picked: Tensor | None,
    spread: Tensor | None,
    scale: Tensor | None,
    cap: Tensor | None,
    summed: bool,
    wanted: list[bool],
    onednn: bool,
) -> list[Tensor]:
    """`picked * logp[label] + spread * logp.sum()` for each row, or `summed` over the rows.

    The logits are `scale * linear(hidden, weight, bias)`, or with a cap `cap * tanh` of that. The
    result is followed by the gradients of its sum, for those of the first three operands that are
    `wanted`. All have the dtype of `picked` and `spread`.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        blocks = _Pass((hidden, weight, bias), wanted, _wide(picked, spread), onednn)
        losses, *gradients = blocks.run(_Rows(labels, picked, spread, scale, cap))
        return [losses.sum() if summed else losses.clone(), *gradients]


def _wide(picked: Any, spread: Any) -> torch.dtype:
    return (spread if picked is None else picked).dtype


@blocked_loss.register_fake
def _(*inputs: Any) -> list[Tensor]:
    hidden, weight, bias, _, picked, spread, _, _, summed, wanted, _ = inputs
    shapes = [x.shape for x, needed in zip((hidden, weight, bias), wanted, strict=True) if needed]
    shapes.insert(0, () if summed else hidden.shape[:1])
    return [hidden.new_empty(shape, dtype=_wide(picked, spread)) for shape in shapes]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    *tensors, ctx.summed, ctx.formed, ctx.onednn = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.dtypes = [x if x is None else x.dtype for x in tensors[:3]]
    ctx.wanted = [x is not None and x.requires_grad for x in tensors[:3]]
    ctx.save_for_backward(*(output[1:] if ctx.wanted == ctx.formed else tensors))


def _scaled(x: Tensor, grad: Tensor) -> Tensor:
    """The sum in a mean of no rows gets an infinite gradient, and passes none on."""
    return (x * grad).where(x != 0, 0)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """It writes to nothing that it saved, since the graph may be retained."""
    grad = grads[0]
    if ctx.wanted == ctx.formed:
        gradients = [_scaled(x, grad if ctx.summed else grad[:, None]) for x in ctx.saved_tensors]
    else:
        *operands, picked, spread, scale, cap = ctx.saved_tensors
        shares = (x if x is None else _scaled(x, grad) for x in (picked, spread))
        _, *gradients = blocked_loss(*operands, *shares, scale, cap, True, ctx.wanted, ctx.onednn)
    remaining = iter(gradients)
    pairs = zip(ctx.wanted, ctx.dtypes, strict=True)
    return *(next(remaining).to(dtype) if needed else None for needed, dtype in pairs), *[None] * 8


blocked_loss.register_autograd(_backward, setup_context=_save)
