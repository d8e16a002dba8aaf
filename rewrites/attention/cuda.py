"""Which of CUDA's attention kernels may take a call, and how its operands must lie in memory.

`scaled_dot_product_attention` picks a kernel from the example's sizes, and the engine keeps none of
the guards that would make that safe. So it picks only among static sizes. Otherwise the kernel is
named here, from what holds for every size.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from eqsat_fx.internals import enable_python_dispatcher
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms.sizes import Size, at_most, hint, normal, quotient, runtime

aten = torch.ops.aten
Kernel: TypeAlias = Literal["any", "flash", "efficient"]
GRID = 2**16 - 1
"""Batch and heads are each a dimension of the launch grid, which ends here."""
_ALIGNMENT = 16
"""Bytes."""


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def device_has(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    return setting.current().target.on(device).has(kernel, dtype)


class Demand(NamedTuple):
    """All that decides which kernels are right for a call."""

    device: torch.device
    dtype: torch.dtype
    batch: Size
    heads: Size
    rows: Size
    keys: Size
    depth: int
    width: int
    masked: bool
    causal: bool
    dropout: bool
    training: bool

    @property
    def suits_flash(self) -> bool:
        """Only the flash kernel is sure to let several query heads share a key head."""
        # Its backward indexes a padded copy of the queries with 32 bits.
        rows = hint(self.batch * self.heads) * _ceiling(hint(self.rows), 128)
        return (
            self._suits_half_kernels
            and not self.masked
            and self.depth == self.width <= 256
            and (rows * _ceiling(self.depth, 32) <= 2**31 or not self.training)
            and self._device_has("flash_attention")
            and (self.depth <= 192 or not self.training or self._device_has("wide_flash_backward"))
        )

    def kernel(self) -> Kernel:
        """Refuses if there is none."""
        static = all(type(n) is int for n in (self.batch, self.heads, self.rows, self.keys))
        if self.suits_flash:
            return "any" if static else "flash"
        require(self._device_has("efficient_attention"), "the device has no such kernel")
        require(at_most(self.heads, GRID), "the heads may not fit the launch grid")
        # The efficient kernel takes a larger batch in several launches.
        require(
            at_most(self.batch, GRID) or not self.dropout,
            "with dropout the batch must be known to be under 65,536",
        )
        # cuDNN's backward gives NaN under a mask where a row's scores are all below about -88, and
        # torch keeps no logsumexp for a mask that alone needs a gradient.
        return "any" if static and self._suits_half_kernels and not self.training else "efficient"

    @property
    def _suits_half_kernels(self) -> bool:
        fits = at_most(self.batch, GRID) and at_most(self.heads, GRID)
        # The flash kernel's diagonal ends at the last key, where ours starts at the first.
        return self.dtype.itemsize == 2 and fits and (self.rows == self.keys or not self.causal)

    def _device_has(self, kernel: str) -> bool:
        return device_has(kernel, self.device, self.dtype)


def attend(
    kernel: Kernel, tensors: Sequence[Tensor], dropout: float, causal: bool, scale: float | None
) -> Tensor:
    """`tensors` are q, k, v and, if there is one, the added mask."""
    q, k, v, *masks = map(aligned, tensors)
    mask = masks[0].expand(*q.shape[:3], k.size(2)) if masks else None
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)[0]
    if kernel == "efficient":
        logsumexp = setting.current().differentiable
        return aten._scaled_dot_product_efficient_attention(
            q, k, v, mask, logsumexp, dropout, causal, scale=scale
        )[0]
    grouped = normal(q.size(1)) != normal(k.size(1))
    return F.scaled_dot_product_attention(
        q, k, v, masks[0] if masks else None, dropout, causal, scale=scale, enable_gqa=grouped
    )


def aligned(x: Tensor) -> Tensor:
    """`x`, with dense rows that each begin at a multiple of 16 bytes."""
    unit, length = _ALIGNMENT // x.element_size(), normal(x.size(-1))
    *steps, last = map(normal, x.stride())
    whole = all(quotient(n, unit) is not None for n in (*steps, normal(x.storage_offset())))
    # The efficient kernel takes a shortcut for broadcast key heads, which is at times wrong.
    broadcast = any(step == 0 and normal(n) != 1 for step, n in zip(steps, x.shape, strict=False))
    if whole and last == 1 and not broadcast:
        return x
    # Inductor would drop a bare copy, since it takes no notice of an offset.
    spare = (x.size(-1) // 8 + 1) * 8 - x.size(-1)
    wide = padded(x.clone(memory_format=torch.contiguous_format), spare)
    return aten.slice.Tensor(wide, -1, 0, runtime(length))


def padded(x: Tensor, zeros: int | torch.SymInt) -> Tensor:
    """With more columns. Only torch's Python can work out the result for a symbolic size."""
    with enable_python_dispatcher():
        return aten.constant_pad_nd.default(x, [0, zeros])


def _ceiling(size: int, unit: int) -> int:
    return -(-size // unit) * unit
