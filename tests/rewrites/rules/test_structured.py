"""Products with structured matrices, and choices by order."""

import math

import pytest
import torch
import torch.nn.functional as F

import eqsat_fx
from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt


def trained(*shape):
    return (torch.randn(shape) / 4).requires_grad_()


def rules_of(report):
    return {rule for rewrite in report.rewrites for rule in rewrite.rules}


INDICATORS = {
    "one_hot": lambda i: F.one_hot(i, 300).float(),
    "some outside": lambda i: (2 * i[:, None] - 100 == torch.arange(300)).float(),
    "scatter": lambda i: torch.zeros(len(i), 300).scatter(1, i[:, None], 1),
    "weighted": lambda i: torch.where(i[:, None] == torch.arange(300), i[:, None] / 99, 0),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", INDICATORS)
def test_a_product_with_one_hot_rows_is_a_lookup(name, training):
    def make():
        return lambda i, w: INDICATORS[name](i) @ w, [torch.randint(300, (200,)), trained(300, 64)]

    rebuilt = Rebuilt()
    assert not differences(make, rebuilt, training)
    assert not rebuilt.operators["mm"]


@pytest.mark.parametrize("training", [False, True])
def test_a_product_with_a_diagonal_matrix_scales(training):
    def make():
        return lambda d, a: torch.diag(d) @ a @ torch.diag(d), [trained(200), trained(200, 200)]

    rebuilt = Rebuilt()
    assert not differences(make, rebuilt, training)
    assert not rebuilt.operators["mm"]


def test_a_kronecker_product_is_never_built():
    def make():
        inputs = [trained(32, 32), trained(24, 24), trained(32 * 24, 16)]
        return lambda a, b, x: torch.kron(a, b) @ x, inputs

    optimized = Optimized()
    assert not differences(make, optimized, True)
    assert optimized.result.report.after.flops < optimized.result.report.before.flops / 4


def solved(a, b):
    return torch.linalg.inv(a) @ b, b.mT @ a.mT.inverse()


@pytest.mark.parametrize("training", [False, True])
def test_a_product_with_an_inverse_is_a_solve(training):
    def make():
        a = torch.randn(2, 128, 128) / 50 + torch.eye(128)
        return solved, [a.requires_grad_(), trained(128, 4)]

    rebuilt = Rebuilt()
    assert not differences(make, rebuilt, training)
    assert rebuilt.operators["_linalg_solve_ex"] and not rebuilt.operators["linalg_inv_ex"]


def test_a_singular_matrix_still_raises():
    a, b = torch.eye(128), torch.ones(128, 4)
    result = eqsat_fx.optimize(solved, (a, b), strict=True)
    assert "solve_for_product" in rules_of(result.report)
    # torch 2.11 drops the check from every compile, whatever the backend.
    compiled = [torch.compile(solved, backend="eqsat")] * (torch.__version__ >= "2.13")
    for program in (result.module, *compiled):
        with pytest.raises(torch.linalg.LinAlgError, match="singular"):
            program(a * 0, b)


SPOILERS = {
    "distinct": lambda x: x,
    "ties": lambda x: (x * 4).round(),
    "infinite": lambda x: x.where(x.abs() < 2, x * math.inf),
    "nan": lambda x: x.where(x < 2.5, math.nan),
}


@pytest.mark.parametrize("values", SPOILERS)
@pytest.mark.parametrize(
    ("part", "descending"), [(slice(9), True), (slice(-12, -2), True), (0, False)]
)
def test_the_end_of_a_sort_keeps_the_order_of_ties(part, descending, values):
    def fn(x):
        return [y[:, part] * 1 for y in x.sort(dim=-1, descending=descending)]

    def make():
        return fn, [SPOILERS[values](torch.randn(6, 4000)).requires_grad_()]

    optimized = Optimized(custom_ops=True)
    assert not differences(make, optimized, True)
    assert optimized.operators["top_places"] == 1 and not optimized.operators["sort"]


@pytest.mark.parametrize("training", [False, True])
def test_a_max_pool_goes_first_only_where_gradients_stay(training):
    def make():
        x = torch.randn(2, 8, 64, 64) * 40  # sigmoid rounds many of these to 1
        inputs = [x.requires_grad_(training), torch.randn(8, 1, 1)]
        return lambda x, b: F.max_pool2d((x + b).sigmoid(), 4), inputs

    optimized = Optimized()
    assert not differences(make, optimized, training)
    assert ("choose_before_monotone" in rules_of(optimized.result.report)) != training
