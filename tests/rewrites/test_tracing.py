"""Operators whose C++ kernels take no symbolic sizes."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import eqsat_fx
from tests.rebuilt import Rebuilt


def scaled(x, w, b):
    return x @ w * 0.3 + b


def batched(x, w, b):
    return torch.baddbmm(b, x, w, alpha=0.3)[:, -1].tanh()


def operands(batch, rows):
    shapes = (batch, rows, 16), (batch, 16, 24), (24,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def optimized(fn):
    graph = make_fx(fn, tracing_mode="symbolic")(*operands(3, 50))
    return eqsat_fx.optimize(graph, operands(3, 50), strict=True).module


@pytest.mark.parametrize("wrap", [optimized, lambda fn: Rebuilt(dynamic=True)(fn)])
@pytest.mark.parametrize("fn", [scaled, batched])
def test_baddbmm_with_symbolic_sizes(fn, wrap):
    wrapped = wrap(fn)
    for inputs in (operands(3, 50), operands(5, 7)):
        got, want = (
            [y, *torch.autograd.grad(y.sum(), inputs)] for y in (wrapped(*inputs), fn(*inputs))
        )
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
