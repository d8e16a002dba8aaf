"""An expert computes only the tokens that chose it, and the gate gets eager's gradient."""

import pytest
import torch
import torch.nn.functional as F

from tests.oracle import differences
from tests.rebuilt import Rebuilt

EXPERTS, WIDTH = 4, 512


def scattered(scores):
    top, chosen = scores.topk(2)
    return torch.zeros_like(scores).scatter(1, chosen, top.softmax(1))


def one_hot(scores):
    top, chosen = scores.topk(2)
    return (F.one_hot(chosen, EXPERTS) * top[..., None]).sum(1)


def chosen_yet_zero(scores):
    """Its value is 0 where it is chosen, but not its gradient."""
    return torch.where(scores > 0, scores - scores.detach(), 0)


def masked_softmax(scores):
    return scores.masked_fill(scores < scores.topk(2).values[:, 1:], -torch.inf).softmax(1)


def in_a_loop(share, x, w):
    return sum(share[:, i, None] * (x @ w[i]).tanh() for i in range(EXPERTS))


def batched(share, x, w):
    return ((x.expand(EXPERTS, -1, -1) @ w).tanh() * share.T[..., None]).sum(0)


def contracted(share, x, w):
    return torch.einsum("te,ted->td", share, torch.einsum("tk,ekd->ted", x, w).tanh())


def packings(gate, combine, grad=True):
    def function(scores, x, w):
        return combine(gate(scores), x, w)

    rebuilt = Rebuilt()
    compiled = rebuilt(function)
    for shunned in (0, 50):

        def make(shunned=shunned):
            scores = torch.randn(256, EXPERTS) - shunned * torch.eye(EXPERTS)[0]
            args = scores, torch.randn(256, WIDTH), torch.randn(EXPERTS, WIDTH, WIDTH) / 23
            return function, [x.requires_grad_(grad) for x in args]

        assert not differences(make, lambda _: compiled, grad)
    return rebuilt.operators["nonzero"]


@pytest.mark.parametrize("gate", [scattered, one_hot, chosen_yet_zero, masked_softmax, torch.relu])
def test_each_expert_is_packed(gate):
    assert packings(gate, in_a_loop) == EXPERTS


@pytest.mark.parametrize("combine", [batched, contracted])
@pytest.mark.parametrize("grad", [False, True])
def test_experts_in_one_matmul_are_packed_together(combine, grad):
    assert packings(scattered, combine, grad) == 1


def test_a_gate_whose_zeros_need_a_gradient_is_not_trusted():
    assert packings(lambda scores: scores - scores.detach(), in_a_loop) == 0
