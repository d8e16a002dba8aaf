"""A matmul in which each row names its own matrix. A matrix that no row names is not read."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from eqsat_fx import internals

_TAGS = [torch.Tag.cudagraph_unsafe]


def _members(groups: Tensor) -> Iterator[tuple[int, Tensor]]:
    counts = groups.bincount().tolist()
    rows = groups.argsort(stable=True).split(counts) if counts else ()
    return ((group, part) for group, part in enumerate(rows) if counts[group])


@torch.library.custom_op("eqsat::grouped_matmul", mutates_args=(), tags=_TAGS)
def grouped_matmul(x: Tensor, w: Tensor, groups: Tensor) -> Tensor:
    """Row `i` is `x[i] @ w[groups[i]]`."""
    out = _product(x, w, groups)
    with internals.autocast_as({}):
        for group, rows in _members(groups):
            out.index_copy_(0, rows, x.index_select(0, rows) @ w[group])
    return out


@torch.library.custom_op("eqsat::grouped_matmul_backward", mutates_args=(), tags=_TAGS)
def grouped_matmul_backward(grad: Tensor, x: Tensor, w: Tensor, groups: Tensor) -> Tensor:
    """The gradient of `w`."""
    out = torch.zeros_like(w)
    for group, rows in _members(groups):
        torch.mm(x.index_select(0, rows).T, grad.index_select(0, rows), out=out[group])
    return out


@grouped_matmul.register_fake
def _(x: Tensor, w: Tensor, groups: Tensor) -> Tensor:
    return _product(x, w, groups)


def _product(x: Tensor, w: Tensor, groups: Tensor) -> Tensor:
    return x.new_empty(groups.size(0), w.size(2))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w, groups = ctx.saved_tensors
    dx = grouped_matmul(grad, w.mT, groups) if ctx.needs_input_grad[0] else None
    dw = grouped_matmul_backward(grad, x, w, groups) if ctx.needs_input_grad[1] else None
    return dx, dw, None


grouped_matmul_backward.register_fake(lambda grad, x, w, groups: torch.empty_like(w))
grouped_matmul.register_autograd(_backward, setup_context=_save)
