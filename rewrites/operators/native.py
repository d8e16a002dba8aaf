"""Where our C++ kernels may be called."""

import torch

from eqsat_fx.kernels.cpu.native.build import TYPES, builds
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.term import Term


def has_native(kernel: str, operand: Term, dtype: torch.dtype | None = None) -> bool:
    """Only under Inductor, which needs a compiler too. The first call builds the kernel."""
    known, dtype = setting.current(), dtype or operand.dtype
    is_here = known.for_inductor and not known.portable and operand.device.type == "cpu"
    is_offered = dtype in TYPES and known.target.on(operand.device).has("native", dtype)
    return is_here and is_offered and builds(kernel, dtype)
