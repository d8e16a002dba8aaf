"""Dropout on packed rows draws other numbers, but is still one dropout."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.rewrites.liveness.padded import inputs, masks, matmul_rows, pooled
from tests.soundness.costs import random_costs


def dropping(q, k, v, seen):
    return F.scaled_dot_product_attention(q, k, v, seen, dropout_p=0.3)


def test_a_stack_with_dropout_is_packed_and_its_backward_sees_the_same_masks():
    rebuilt = Rebuilt()
    compiled = rebuilt(partial(pooled, attend=dropping, dropout=0.2))
    x, mask, *weights = inputs(masks()["holes"], layers=1)
    x, *weights = (t.detach().double().requires_grad_() for t in (x, *weights))

    def loss(x, seed=1):
        torch.manual_seed(seed)
        return compiled(x, mask, *weights).sin().sum()

    direction = torch.randn_like(x)
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close(
        (torch.autograd.grad(loss(x), x)[0] * direction).sum(), slope, rtol=1e-5, atol=1e-5
    )
    assert loss(x) != loss(x, seed=2)
    assert all(matmul_rows(rebuilt))


@pytest.mark.parametrize("kernel", ["trained_attention", "sequence_attention"])
def test_attention_keeps_its_weights_at_the_stated_rate(kernel, request):
    if kernel == "sequence_attention":
        request.getfixturevalue("without_native")

    def weights(q, mask):
        return dropping(q, q, torch.eye(64).expand_as(q), mask[:, None, None])

    rebuilt, mask = Rebuilt(), masks(4, 64)["left"].bool()
    found = rebuilt(weights)(torch.zeros(4, 8, 64, 64, requires_grad=True), mask)
    assert rebuilt.operators[kernel] == 1
    scaled = (found * mask.sum(1)[:, None, None, None]).permute(0, 3, 1, 2)
    assert torch.allclose(scaled[scaled > 0], torch.tensor(1 / 0.7))
    assert (scaled[mask] == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert not scaled[~mask].any()


@pytest.mark.parametrize("seed", range(4))
def test_two_readers_see_one_mask(seed):
    def function(x, w, a, b):
        h = F.dropout(x @ w, 0.5)
        return h * a, h * b

    x, w = torch.rand(9, 4, requires_grad=True), torch.rand(4, 16)
    a, b = (torch.arange(9)[:, None] < n for n in (5, 7))
    with random_costs(seed):
        first, second = Rebuilt(check=False)(function)(x, w, a, b)
    torch.testing.assert_close(first[:5], second[:5])


def test_without_a_mask_every_dropout_draws_eagers_numbers_even_an_unread_one():
    def function(x, w):
        unread = torch.cat([F.dropout(x, 0.5), x])[len(x) :]
        return F.dropout(unread @ w, 0.5)[:, 0] + F.dropout(x.T, 0.1).sum()

    def make():
        return function, [torch.randn(s, requires_grad=True) for s in ((9, 4), (4, 16))]

    with torch._inductor.config.patch(fallback_random=True), random_costs(0):
        assert not differences(make, Rebuilt(), True)
