"""What rebuilt graphs call at run time. Importing this registers our operators with torch."""

from eqsat_fx.kernels.cpu import (  # noqa: F401
    blocked_backward,
    blocked_loss,
    copies,
    grouped,
    masked_rows,
    onednn,
    sequences,
    top_places,
    zero_rows,
)
from eqsat_fx.kernels.cpu.native import attention, dropout, product, wide  # noqa: F401
from eqsat_fx.kernels.triton import ops  # noqa: F401
from eqsat_fx.warning import KernelWarning

__all__ = ["KernelWarning"]
