"""The C++ matmul and convolution, called directly."""

import math

import pytest
import torch

from eqsat_fx.kernels.cpu.native.steps import FUNCTIONS
from eqsat_fx.kernels.epilogues import ARITY, FLOATS
from tests.kernels.calls import MEANINGS
from tests.kernels.product_cases import RESIDUAL, check_convolution, check_matmul, ours


@pytest.mark.parametrize("check", [check_matmul, check_convolution])
@pytest.mark.parametrize("dtype", FLOATS)
def test_it_equals_float64_on_odd_sizes_strides_and_empty_tensors(check, dtype):
    for seed in range(300 if dtype == torch.float32 else 60):
        check(seed, dtype)


def test_it_has_every_function_of_an_epilogue():
    assert sorted(FUNCTIONS) == sorted(ARITY)


def applied(function, y, extra):
    arguments = MEANINGS[function][0]
    dtype = "bool" if function == "positive" else "float32"
    steps = f"t0={function}.{dtype}({arguments}) t1=cast.float32(t0) -> t1"
    extras = [extra] * ("e0" in arguments)
    return ours.fused_matmul(torch.ones(1, 1), [y], extras, steps)[0]


@pytest.mark.parametrize("function", MEANINGS)
@pytest.mark.parametrize("scale", [1e-20, 1e-3, 0.3, 1, 3, 8])
def test_a_function_is_as_exact_as_eagers(function, scale):
    y, extra = torch.randn(2, 1, 5000) * scale
    meaning = MEANINGS[function][1]
    exact = meaning(y.double(), extra.double())
    found, eager = applied(function, y, extra), meaning(y, extra)
    assert (found - exact).norm() <= 4 * (eager - exact).norm() + 1e-8 * exact.norm()


@pytest.mark.parametrize("function", MEANINGS)
def test_a_function_is_finite_where_eagers_is_and_passes_a_nan_on(function):
    y = torch.tensor([[0, 1e-30, 87.5, 88.6, 89, 100, 104, 1e10, 1e38, math.inf, math.nan]])
    y = torch.cat([y, -y], 1)
    found, eager = applied(function, y, y.flip(1)), MEANINGS[function][1](y, y.flip(1))
    exact = MEANINGS[function][1](y.double(), y.flip(1).double()).float()
    is_near = found.isclose(eager, atol=1e-44) | found.isclose(exact, atol=1e-42)
    assert is_near[eager.isfinite()].all()
    assert found[y.isnan()].isnan().equal(eager[y.isnan()].isnan())


@pytest.mark.parametrize("rows", [1, 4, 50])
@pytest.mark.parametrize("depth", [300, 5000, 100_000])
def test_a_long_sum_is_as_exact_as_eagers(rows, depth):
    x, w = torch.rand(rows, depth), torch.rand(depth, 40)
    exact = x.double() @ w.double()
    for weight in (w, w.T.contiguous().T):
        (found,) = ours.fused_matmul(x, [weight], [], "-> p0")
        assert (found - exact).norm() <= 4 * (x @ weight - exact).norm()


@pytest.mark.parametrize("columns", [2, 8])
def test_a_narrow_product_is_as_exact_as_eagers(columns):
    x, w = torch.rand(4096, 256), torch.rand(columns, 256).T
    exact = x.double() @ w.double()
    (found,) = ours.fused_matmul(x, [w], [], "-> p0")
    assert (found - exact).norm() <= 3 * (x @ w - exact).norm()


@pytest.mark.parametrize("cast", ["bfloat16", "float32"])
def test_a_cast_from_or_to_half_precision_rounds(cast):
    x, w = torch.randn(2, 40, 40).bfloat16()
    source = "float32" if cast == "bfloat16" else "bfloat16"
    steps = f"t0=mul.{source}(p0,0.3) t1=cast.{cast}(t0) t2=add.float32(t1,0) -> t2"
    (found,) = ours.fused_matmul(x, [w], [], steps)
    assert found.dtype == torch.float32 and found.bfloat16().float().equal(found)


def test_an_infinite_weight_spares_the_pixels_for_which_it_meets_padding():
    x, w, residual = torch.randn(2, 16, 30, 30), torch.randn(80, 16, 3, 3), torch.randn(2, 900, 80)
    w[70, 0, 0, 0] = math.inf
    eager = torch.conv2d(x, w, padding=1).flatten(2).mT
    with torch.autocast("cpu"):
        found = ours.fused_convolution(x, w.flatten(1).T, [residual], RESIDUAL, [3, 3, *[1] * 6])
    torch.testing.assert_close(found[0], (eager + residual).relu(), atol=1e-4, rtol=1e-4)


def test_any_number_of_threads_gives_the_same_bits(request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    x, w, images = torch.randn(900, 300).T, torch.randn(900, 200), torch.randn(2, 100, 19, 19)
    window = [3, 3, 1, 1, 1, 1, 1, 1]

    def results():
        products = [ours.fused_matmul(rows, [w], [w[0]], RESIDUAL) for rows in (x, x[:2], x[:9])]
        return [y for (y,) in (*products, ours.fused_convolution(images, w, [], "-> p0", window))]

    one = results()
    for count in (2, 3, 7):
        torch.set_num_threads(count)
        assert all(map(torch.equal, one, results()))


SQUARE = torch.zeros(4, 4)
WRONG = {
    "float32": (SQUARE.double(), [SQUARE.double()], [], "-> p0"),
    "differ in dtype": (SQUARE, [SQUARE.half()], [], "-> p0"),
    "is expected": (SQUARE, [torch.zeros(5, 4)], [], "-> p0"),
    "is expected$": (SQUARE, [SQUARE], [], "-> p0", 4),
    "no matrix": (SQUARE[0], [SQUARE], [], "-> p0"),
    "reads": (SQUARE, [SQUARE], [], RESIDUAL),
    "must match": (SQUARE, [SQUARE], [torch.zeros(3)], RESIDUAL),
    "an extra": (SQUARE, [SQUARE], [SQUARE.half()], RESIDUAL),
    "float16": (SQUARE, [SQUARE], [], "t0=relu.float16(p0) -> t0"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_matmul_is_refused(fault):
    with pytest.raises((ValueError, RuntimeError), match=fault):
        ours.fused_matmul(*WRONG[fault])


@pytest.mark.parametrize(
    ("window", "fault"),
    [
        ([2, 2, 1, 1], "two dimensions"),
        ([2, 2, 0, 1, 0, 0, 1, 1], "impossible"),
        ([2, 2, 1, 1, -1, 0, 1, 1], "impossible"),
        ([2, 2, 1, 1, 0, 0, 4, 1], "does not fit"),
        ([3, 2, 1, 1, 0, 0, 1, 1], "is expected"),
    ],
)
def test_a_wrong_window_is_refused(window, fault):
    with pytest.raises(ValueError, match=fault):
        ours.fused_convolution(SQUARE[None, None], SQUARE, [], "-> p0", window)
