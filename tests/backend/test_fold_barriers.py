"""Inductor's own folding of frozen weights, with our rules for it left out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config


class Frozen(nn.Module):
    def __init__(self, fn, *weights):
        super().__init__()
        self.fn, self.weights = fn, nn.ParameterList(weights)

    def forward(self, x):
        return self.fn(x, *[w for w in self.weights])  # torch 2.11 cannot unpack the list


def compiled(model, x, **options):
    """The result, and how many steps Inductor folded."""
    counters.clear()
    options |= {"strict": True, "skip": ["fold"], "fx_graph_cache": False}
    with torch.no_grad(), config.patch(freezing=True):
        result = torch.compile(model, backend="eqsat", options=options)(x)
    return result, counters["inductor"]["binary_folding"]


def normalised(convolution):
    norm = nn.BatchNorm2d(convolution.out_channels)
    for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(each, 0.5, 2)
    return nn.Sequential(convolution, norm).eval()


def misread(x, w, s):
    a, b, c, d, e = (F.conv2d(x, each, padding=1) for each in w)
    up = F.conv_transpose2d(x, w[0].tanh()) * s[:, None, None] + s[:, None, None]
    return up, torch.add(a, s[:, None, None], alpha=3), b * s[None], c * 2.0, d * 5.0, e - 7.0


@pytest.mark.parametrize("numerics", ["rounding", "fast"])
def test_steps_that_inductor_misreads_stay(numerics):
    model = Frozen(misread, torch.randn(5, 4, 4, 3, 3), torch.randn(4))
    x = torch.randn(2, 4, 4, 4)
    result, folded = compiled(model, x, numerics=numerics)
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)
    assert not folded


@pytest.mark.parametrize(("kind", "steps"), [(nn.Conv2d, 4), (nn.ConvTranspose2d, 0)])
def test_batch_norm_folds_into_an_ordinary_convolution(kind, steps):
    model, x = normalised(kind(4, 4, 3)), torch.randn(2, 4, 8, 8)
    result, folded = compiled(model, x)
    torch.testing.assert_close(result, model(x))
    assert folded == steps


def out_of_range(x, w, spread, large):
    a, b, c = (F.conv2d(x * 1e-20, each) for each in w)
    linear = x.flatten(1)[:, :4] @ w[0, :, :, 0, 0].tanh() / spread.flatten()
    return [y.clamp(-5, 5) for y in (a / spread, b * (1 / spread), c * large * large, linear)]


def test_a_zero_divisor_or_a_huge_scale_is_not_folded():
    spread = torch.tensor([1.0, 0.0, 2.0, 3.0]).view(4, 1, 1)
    model = Frozen(out_of_range, torch.randn(3, 4, 4, 3, 3), spread, torch.full((4, 1, 1), 1e20))
    x = torch.randn(2, 4, 8, 8)
    result, _ = compiled(model, x, enable_linear_binary_folding=True)
    torch.testing.assert_close(result, model(x))


def test_half_precision_is_folded_only_for_fast_numerics():
    weights = (torch.randn(4, 4, 3, 3) / 50).half(), torch.full((4, 1, 1), 1e-5).half()
    model = Frozen(lambda x, w, gain: F.conv2d(x, w) * gain, *weights)
    x = (torch.randn(2, 4, 8, 8) * 1000).half()
    torch.testing.assert_close(compiled(model, x)[0], model(x), rtol=4e-3, atol=1e-6)
    torch.compiler.reset()
    assert compiled(model, x, numerics="fast")[1] == 1
