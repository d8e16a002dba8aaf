"""The laws of convolutions, pools and interpolations: each saves work, and equals eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eqsat_fx
from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt

X, SMALL = (2, 32, 24, 24), (2, 32, 8, 8)
MIX, WIDE, DEEP = (32, 32, 1, 1), (32, 32, 3, 3), (128, 128, 3)


def temporal(x, w):
    for dilation in (1, 2, 4, 8, 16, 32):
        x = x + F.conv1d(F.pad(x, (2 * dilation, 0)), w, dilation=dilation).tanh()
    return x[..., -1].sin()


def joined(a, b, w):
    maps = [F.interpolate(x, size=32, mode="bilinear") for x in (a, b)]
    return F.conv2d(torch.cat(maps, 1), w)


def doubled(x):
    return F.interpolate(x, scale_factor=2.0)


SAVINGS = {
    "pool after a mix": (lambda x, w, b: F.avg_pool2d(F.conv2d(x, w, b), 2), X, MIX, (32,)),
    "pool after a window": (lambda x, w: F.avg_pool2d(F.conv2d(x, w, padding=1), 2), X, WIDE),
    "mean of a window": (
        lambda x, w, b: F.conv2d(x, w, b, 2, 1).mean((2, 3)),
        (2, 32, 48, 48),
        WIDE,
        (32,),
    ),
    "mean of a transposed one": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1).mean((2, 3)),
        *(X, WIDE),
    ),
    "mean of the filters": (lambda x, w: F.conv2d(x, w).mean(1), X, (128, 32, 3, 3)),
    "mix after enlarging": (
        lambda x, w: F.conv2d(F.interpolate(x, size=37, mode="bicubic"), w),
        *((2, 128, 8, 8), (4, 128, 1, 1)),
    ),
    "mix of enlarged maps": (joined, (2, 128, 8, 8), (2, 128, 4, 4), (32, 256, 1, 1)),
    "window on repeated pixels": (lambda x, w: F.conv2d(doubled(x), w, padding=1), X, WIDE),
    "window on repeated channels": (
        lambda x, w: F.conv2d(x.repeat(1, 4, 1, 1), w),
        *((2, 8, 24, 24), WIDE),
    ),
    "window on a skip connection": (
        lambda x, y, w: F.conv2d(torch.cat([doubled(x), y], 1), w, padding=1),
        *((2, 120, 12, 12), (2, 8, 24, 24), (32, 128, 3, 3)),
    ),
    "branches": (
        lambda x, a, b, c: F.conv2d(x, a, padding=1) + F.conv2d(x, c) - F.conv2d(x, b, padding=1),
        *(X, WIDE, WIDE, MIX),
    ),
    "crop": (lambda x, w: F.conv2d(x, w, padding=1)[..., :5, 7:12].sin(), X, WIDE),
    "stride": (lambda x, w: F.conv2d(x, w, padding=1)[..., ::2, 1::2].sin(), X, WIDE),
    "crop of a pool": (lambda x, w: F.max_pool2d(F.conv2d(x, w), 3, 2, 1)[..., :3].sin(), X, WIDE),
    "last step": (temporal, (1, 128, 512), DEEP),
}


def made(fn, *shapes):
    return lambda: (
        fn,
        [(torch.randn(s) / 16).requires_grad_() for s in shapes],
    )


@pytest.mark.parametrize("name", SAVINGS)
def test_it_saves_a_third_of_the_work_and_keeps_gradients(name):
    optimized = Optimized()
    assert not differences(made(*SAVINGS[name]), optimized, True)
    report = optimized.result.report
    assert report.after.flops < report.before.flops * 2 / 3
    assert not report.stopped_by


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_interpolation_is_seen_whole_in_inference(mode):
    fn, *shapes = SAVINGS["mix after enlarging"]
    x, w = torch.randn(shapes[0]), nn.Parameter(torch.randn(shapes[1]) / 16)

    def program(x):
        return fn(x, w).detach(), w.detach()

    with mode():
        (y, alias), (expected, _) = Rebuilt()(program)(x), program(x)
    torch.testing.assert_close(y, expected)
    assert not y.requires_grad and not alias.requires_grad
    assert "commute_maps" in {rule for x in eqsat_fx.reports()[-2].rewrites for rule in x.rules}


class Branches(nn.Module):
    def __init__(self, sizes, stride, groups):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(32, 32, k, stride, k // 2, groups=groups), nn.BatchNorm2d(32))
            for k in sizes
        )
        self.branches.extend([nn.BatchNorm2d(32)] * (stride == 1))
        for name, value in self.state_dict().items():
            if value.dim() == 1:
                value.uniform_(0.5, 2) if "var" in name else value.normal_()

    def forward(self, x):
        return sum(branch(x) for branch in self.branches).relu()


@pytest.mark.parametrize(
    "shape", [((3, 1), 1, 1), ((3, 1), 2, 1), ((3, 3, 1), 1, 32), ((1, 1, 1, 1), 1, 1)]
)
def test_frozen_branches_merge_with_their_norms(shape):
    model, x = Branches(*shape).eval(), torch.randn(X)
    result = eqsat_fx.optimize(model, (x,), freeze=True, strict=True)
    products = ("convolution", "conv2d", "bmm", "mm")
    targets = [str(node.target).split(".")[1:2] for node in result.module.graph.nodes]
    assert sum(targets.count([name]) for name in products) == 1
    torch.testing.assert_close(result.module(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_kernel_that_covers_its_image_is_a_matmul():
    optimized = Optimized()
    shapes = (64, 3, 2, 6, 6), (48, 3, 2, 6, 6)
    assert not differences(made(lambda x, w: F.conv3d(x, w).sin(), *shapes), optimized, True)
    assert optimized.operators["mm"] == 1 and not optimized.operators["conv3d"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: F.conv2d(F.avg_pool2d(x, 2), w),
        lambda x, w: F.interpolate(F.conv2d(x, w), size=40, mode="bilinear"),
        lambda x, w: F.avg_pool2d(F.conv2d(x, w).relu(), 2),
    ],
)
def test_the_cheaper_order_stays(fn):
    optimized = Optimized()
    assert not differences(made(fn, X, MIX), optimized, True)
    assert not optimized.result.report.rewrites


@pytest.mark.parametrize(("mode", "width"), [("nearest", 82), ("nearest-exact", 41)])
def test_pixels_on_the_line_between_two_sources_are_eagers(mode, width):
    def fn(x, w):
        x = x.contiguous(memory_format=torch.channels_last)
        return F.conv2d(F.interpolate(x, size=(130, width), mode=mode), w).sum(1)

    shapes = (1, 64, 8, 4 if mode == "nearest" else 2), (32, 64, 1, 1)
    assert not differences(made(fn, *shapes), Optimized(), False)


def test_a_field_may_be_shorter_than_its_window():
    make = made(lambda x: F.avg_pool3d(x, 3, 2, 1)[:, :, :1].sin(), (2, 4, 16, 16, 16))
    optimized = Optimized()
    assert not differences(make, optimized, True)
    assert optimized.result.report.rewrites


def test_a_long_kernel_does_not_become_a_loop_for_each_tap():
    optimized = Optimized()
    assert not differences(
        made(lambda x, w: F.conv1d(x, w).mean(-1), (2, 1, 2000), (64, 1, 99)), optimized, False
    )
    assert optimized.result.report.after.nodes < 20
