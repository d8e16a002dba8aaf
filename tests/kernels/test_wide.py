"""The C++ product of float64 and float32, called directly."""

import random

import pytest
import torch

import eqsat_fx.kernels  # noqa: F401
from tests.soundness.tensors import LAYOUTS, laid_out


def results(multiply, a, b):
    out = multiply(a, b)
    return out, *torch.autograd.grad(out, (a, b), out.detach().sin())


def test_it_equals_a_widened_product_on_odd_sizes_and_strides():
    rng = random.Random(0)
    for _ in range(100):
        batch, rows = rng.choice([0, 1, 1, 1, 3]), rng.choice([0, 1, 2, 3, 4, 7, 16, 21])
        depth, columns = (rng.choice([0, 1, 3, 8, 13, 64, 65, 130, 300]) for _ in range(2))
        a, b = torch.randn(batch, rows, depth).double(), torch.randn(batch, depth, columns)
        a, b = (laid_out(x, rng.choice(LAYOUTS)).requires_grad_() for x in (a, b))
        got = results(torch.ops.eqsat.trained_wide_matmul, a, b)
        want = results(lambda a, b: a @ b.double(), a, b)
        torch.testing.assert_close(got[:2], want[:2], atol=1e-10, rtol=0)
        torch.testing.assert_close(got[2], want[2], atol=1e-10, rtol=2**-23)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_any_number_of_threads_gives_the_same_bits(is_transposed, request):
    a, b = torch.randn(1, 5, 400).double().requires_grad_(), torch.randn(1, 400, 400)
    b = (b.mT if is_transposed else b).requires_grad_()
    one = results(torch.ops.eqsat.trained_wide_matmul, a, b)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    assert all(map(torch.equal, one, results(torch.ops.eqsat.trained_wide_matmul, a, b)))


def test_wrong_arguments_are_refused():
    a, b = torch.zeros(1, 2, 3), torch.zeros(1, 4, 5)
    with pytest.raises(ValueError, match="takes float64"):
        torch.ops.eqsat.wide_matmul(a, b)
    with pytest.raises(ValueError, match="cannot multiply"):
        torch.ops.eqsat.wide_matmul(a.double(), b)
