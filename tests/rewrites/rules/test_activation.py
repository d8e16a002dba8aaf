"""The tanh form of GELU, however it is spelled, runs on a sigmoid, and no form loses digits."""

import pytest
import torch
import torch.nn.functional as F

from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt


def tanhs(fn, training):
    def make():
        x = torch.randn(256, 256)
        x[0, :4] = torch.tensor([torch.inf, -torch.inf, torch.nan, -200])
        return fn, (x.requires_grad_(),)

    wrap = Rebuilt()
    assert differences(make, wrap, training) == []
    return wrap.operators["tanh"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "fn", [lambda x: F.gelu(x, approximate="tanh"), lambda x: 0.5 * x * (x.tanh() + 1.0)]
)
def test_no_tanh_is_left(fn, training):
    assert tanhs(fn, training) == 0


@pytest.mark.parametrize("fn", [lambda x: x.tanh() + 2, lambda x: 1 - x.tanh() * x.sin().tanh()])
@pytest.mark.parametrize("training", [False, True])
def test_near_miss_keeps_its_tanh(fn, training):
    assert tanhs(fn, training) > 0


@pytest.mark.parametrize("training", [False, True])
def test_a_slope_that_is_differentiated_keeps_its_digits_near_zero(training):
    x = (1e-6 * torch.randn(256, 256)).requires_grad_(training)
    optimized = Optimized(cost=lambda op: op.name == "tanh")
    slope = optimized(lambda x: 1 - x.tanh() * x.tanh())(x)
    assert bool(optimized.operators["tanh"]) == training
    if training:
        torch.testing.assert_close(*torch.autograd.grad(slope.sum(), x), -2 * x, atol=0, rtol=1e-5)


def test_a_spelled_out_gelu_keeps_its_tail_and_its_range_without_inductor():
    def gelu(x):
        return x * 0.5 * (1 + (x * 0.5**0.5).erf())

    x = torch.cat([torch.linspace(-6, -3, 200_000), torch.tensor([3e38])])
    found, exact = Optimized()(gelu)(x), gelu(x.double())
    assert (found - exact).abs().max() <= 4 * (gelu(x) - exact).abs().max()
