"""Triton kernels as extraction targets. Importing this registers `torch.ops.eqsat_fx`.

Triton itself is imported only when a kernel is about to be built.
"""

from eqsat_fx.kernels.launch import can_run
from eqsat_fx.kernels.ops import without_idle_stores
from eqsat_fx.kernels.verdicts import KernelWarning, pays
from eqsat_fx.rewrites.operators.epilogue import KERNELS

__all__ = ["KernelWarning", "without_idle_stores"]

KERNELS.can_run, KERNELS.pays = can_run, pays
