"""Convolutions, pooling and resampling as people write them, each beside a cheaper equivalent.

The format is that of `fragments`: each entry returns (as_written, rewritten, args).
"""

import math

import torch
import torch.nn.functional as F

from bench.workloads.fragments import activation, weight

CASES = {}


def case(make):
    CASES[make.__name__] = make
    return make


def kernel(*shape):
    return torch.nn.Parameter(torch.randn(*shape) / math.sqrt(math.prod(shape[1:])))


def resized(x, size):
    return F.interpolate(x, size, mode="bilinear")


@case
def densenet_transition():
    w = kernel(256, 512, 1, 1)
    return (
        lambda x: F.avg_pool2d(F.conv2d(x.relu(), w), 2),
        lambda x: F.conv2d(F.avg_pool2d(x.relu(), 2), w),
        (activation(4, 512, 28, 28),),
    )


@case
def segformer_head():
    """Four scales are projected, enlarged, joined and mixed."""
    widths, inner, side = (32, 64, 160, 256), 256, 64
    projections, mix = [kernel(inner, c, 1, 1) for c in widths], kernel(inner, 4 * inner, 1, 1)

    def as_written(*maps):
        return F.conv2d(
            torch.cat([resized(F.conv2d(x, p), side) for x, p in zip(maps, projections)], 1), mix
        ).relu()

    def rewritten(*maps):
        pieces = zip(maps, projections, mix.chunk(4, 1))
        return sum(resized(F.conv2d(F.conv2d(x, p), m), side) for x, p, m in pieces).relu()

    return (
        as_written,
        rewritten,
        tuple(activation(2, c, side >> i, side >> i) for i, c in enumerate(widths)),
    )


@case
def upsample_then_3x3():
    """As in a diffusion model's decoder. Each output pixel reads 4 distinct inputs, not 9."""
    w = kernel(256, 256, 3, 3)
    spread = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])

    def rewritten(x):
        merged = (spread @ w @ spread.T).transpose(0, 1)
        return F.conv_transpose2d(x, merged, stride=2, padding=1)

    return (
        (lambda x: F.conv2d(F.interpolate(x, scale_factor=2.0), w, padding=1)),
        rewritten,
        (activation(1, 256, 48, 48),),
    )


@case
def parallel_branches():
    """As in RepVGG and MobileOne, before anyone has merged them."""
    a, b, c = kernel(96, 96, 3, 3), kernel(96, 96, 3, 3), kernel(96, 96, 1, 1)
    return (
        lambda x: (F.conv2d(x, a, padding=1) + F.conv2d(x, b, padding=1) + F.conv2d(x, c)).relu(),
        lambda x: F.conv2d(x, a + b + F.pad(c, (1, 1, 1, 1)), padding=1).relu(),
        (activation(4, 96, 40, 40),),
    )


@case
def convolve_then_average():
    w = kernel(128, 64, 3, 3)

    def rewritten(x):
        n = x.size(2) - 2
        means = torch.stack(
            [x[..., i : i + n, j : j + n].mean((2, 3)) for i in range(3) for j in range(3)], 2
        )
        return F.linear(means.flatten(1), w.flatten(1))

    return (lambda x: F.conv2d(x, w).mean((2, 3))), rewritten, (activation(4, 64, 48, 48),)


@case
def causal_convolutions_last_step():
    """A temporal network of which only the last step is read."""
    layers = [(kernel(128, 128, 3), 2**i) for i in range(4)]

    def network(x):
        for w, dilation in layers:
            x = x + F.conv1d(F.pad(x, (2 * dilation, 0)), w, dilation=dilation).relu()
        return x[..., -1]

    return network, (lambda x: network(x[..., -31:])), (activation(8, 128, 512),)


@case
def upsample_then_classify():
    w, b = kernel(21, 256, 1, 1), weight(21)
    return (
        lambda x: F.conv2d(resized(x, 128), w, b),
        lambda x: resized(F.conv2d(x, w, b), 128),
        (activation(1, 256, 32, 32),),
    )


@case
def grey_image_repeated():
    """A scan is repeated three times to fit a stem that was trained on colour."""
    w = kernel(64, 3, 7, 7)
    return (
        lambda x: F.conv2d(x.repeat(1, 3, 1, 1), w, stride=2, padding=3),
        lambda x: F.conv2d(x, w.sum(1, keepdim=True), stride=2, padding=3),
        (torch.randn(4, 1, 224, 224),),
    )
