"""Winograd's method, and the operands for which the kernel must do without it."""

import math

import pytest
import torch

import eqsat_fx.kernels  # noqa: F401


def convolved(x, w, winograd=True):
    window = [3, 3, *[1] * 6]
    (y,) = torch.ops.eqsat.fused_convolution(x, w.flatten(1).T, [], "-> p0", window, None, winograd)
    return y.mT.unflatten(2, x.shape[2:])


def operands(channels=64):
    return torch.randn(2, channels, 19, 22), torch.randn(80, channels, 3, 3) / 24


def error(y, exact):
    return (y - exact).abs().max()


@pytest.mark.parametrize("channels", [32, 64, 300])
@pytest.mark.parametrize("inputs", [torch.clone, torch.relu, lambda x: x + 1e4])
def test_ordinary_operands_take_it_and_are_as_exact_as_eagers(channels, inputs):
    x, w = operands(channels)
    x = inputs(x)
    found, exact = convolved(x, w), torch.conv2d(x.double(), w.double(), padding=1)
    assert (found != convolved(x, w, False)).float().mean() > 0.5
    assert error(found, exact) <= 2 * error(torch.conv2d(x, w, padding=1), exact)


def test_an_identity_filter_is_exact():
    x, w = operands()
    assert convolved(x, torch.nn.init.dirac_(w[:64])).equal(x)


def test_a_masked_filter_sees_nothing_of_later_pixels():
    x, w = operands()
    w[:, :, 2] = 0
    changed = torch.cat([x[:, :, :9], 1e6 * x[:, :, 9:]], 2)
    assert convolved(x, w)[:, :, :9].equal(convolved(changed, w)[:, :, :9])


@pytest.mark.parametrize("count", [1, 4, 32])
@pytest.mark.parametrize("filters", [1, 80])
def test_outliers_do_not_drown_the_results_whose_taps_pass_them_by(count, filters):
    x, w = operands()
    x[:, :count, 8, 8], w[:filters, :count, 0, 0] = 1e6, 0
    exact = torch.conv2d(x.double(), w.double(), padding=1)[:, :filters, 9, 9]
    eager = torch.conv2d(x, w, padding=1)[:, :filters, 9, 9]
    assert error(convolved(x, w)[:, :filters, 9, 9], exact) <= 4 * error(eager, exact)


def test_taps_that_meet_only_padding_do_not_drown_the_others():
    x, w = torch.randn(50, 64, 1, 1), operands()[1]
    w[..., 1, 1] /= 9
    exact = torch.conv2d(x.double(), w.double(), padding=1)
    assert error(convolved(x, w), exact) <= 4 * error(torch.conv2d(x, w, padding=1), exact)


@pytest.mark.parametrize(
    ("of_x", "of_w"), [(5e37, 1e-30), (1e-30, 1e38), (1e-38, 1e9), (1e9, 1e-39)]
)
def test_extreme_operands_neither_overflow_nor_underflow(of_x, of_w):
    x, w = operands()
    x, w = x.abs() * of_x, (w.abs().double() * of_w * 12).float()
    exact = torch.conv2d(x.double(), w.double(), padding=1)
    assert error(convolved(x, w), exact) <= 4 * error(torch.conv2d(x, w, padding=1), exact)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("place", [0, 1])
def test_what_is_not_finite_spreads_as_in_eager(value, place):
    x, w = pair = operands()
    pair[place][1, 5, 0, 2] = value
    expected = torch.conv2d(x, w, padding=1)
    torch.testing.assert_close(convolved(x, w), expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_any_number_of_threads_gives_the_same_bits(request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    x, w = operands()
    x[0, 0, 0, 0], w[70, :, 0] = 1e6, 0
    one = convolved(x, w)
    for count in (2, 3, 7):
        torch.set_num_threads(count)
        assert convolved(x, w).equal(one)
