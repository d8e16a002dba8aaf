"""The operators of the term language. Each module holds one family's axes, cost and lifting."""

from eqsat_fx.rewrites.operators import (  # noqa: F401
    attention,
    blocked_backward,
    constants,
    contraction,
    convolution,
    flex,
    gather,
    masked_rows,
    onednn,
    pointwise,
    reductions,
    slices,
    views,
)
