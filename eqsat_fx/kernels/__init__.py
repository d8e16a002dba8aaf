"""What rebuilt graphs call at run time. Importing this registers our operators with torch."""

from eqsat_fx.kernels.cpu import blocked_backward, blocked_loss, copies, masked_rows, onednn  # noqa: F401
from eqsat_fx.kernels.triton import ops  # noqa: F401
from eqsat_fx.kernels.triton.autotune import KernelWarning

__all__ = ["KernelWarning"]
