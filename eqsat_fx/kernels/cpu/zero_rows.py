"""A matmul of a gradient, which skips the rows of it that turn out to be zero."""

import torch
from torch import Tensor

LEAST_DEAD = 0.15
"""A smaller share of zero rows does not pay for copying the others."""


def _live_rows(gradient: Tensor) -> Tensor | None:
    """None if nearly all are. The first column tells that at once."""
    least = max(LEAST_DEAD * gradient.size(0), 1)
    suspects = (gradient[:, 0] == 0).nonzero()[:, 0] if gradient.numel() else None
    if suspects is None or len(suspects) < least:
        return None
    low, high = (f(gradient, 1).index_select(0, suspects) for f in (torch.amin, torch.amax))
    dead = suspects[(low == 0) & (high == 0)]
    if len(dead) < least:
        return None
    return (
        gradient.new_ones(len(gradient), dtype=torch.bool)
        .index_fill_(0, dead, False)
        .nonzero()[:, 0]
    )


def _matmul(a: Tensor, b: Tensor, rows: str, onednn: bool) -> Tensor:
    """`a @ b`. `rows` names the lines that may be zero: "a", "a.T" or "b", by their rows."""

    def times(x: Tensor, y: Tensor) -> Tensor:
        if onednn:
            return torch.ops.eqsat.onednn_matmul(x, y, None)
        return torch.mm(x, y, out=_result(x, y))  # autocast leaves a call with `out` alone

    live = _live_rows({"a": a, "a.T": a.T, "b": b}[rows])
    if live is None:
        return times(a, b)
    if rows == "a":
        return _result(a, b).zero_().index_copy_(0, live, times(a.index_select(0, live), b))
    return times(a.T.index_select(0, live).T, b.index_select(0, live))


def _result(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return a.new_empty(a.size(0), b.size(1))


# `custom_op` would add some 20 microseconds to each call.
_NAME = "eqsat::matmul_skipping_zeros"
_SCHEMA = torch.library.infer_schema(_matmul, mutates_args=())
torch.library.define(_NAME, _SCHEMA, tags=[torch.Tag.flexible_layout])
torch.library.impl(_NAME, "cpu", _matmul)
torch.library.register_fake(_NAME, _result)
