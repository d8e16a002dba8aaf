import pickle

import pytest
import torch
from torch import fx

import eqsat_fx
from tests.soundness.costs import random_costs


def attention(q, k, v):
    return ((q @ k.mT / 3).softmax(-1) @ v).tanh()


def penalised(program, inputs):
    (first,) = torch.autograd.grad(program(*inputs).sum(), inputs[0], create_graph=True)
    return torch.autograd.grad(first.square().sum(), inputs)


@pytest.fixture
def inputs():
    return [torch.randn(2, 3, 64, 16, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("traced", [attention, fx.symbolic_trace(attention)])
def test_the_error_names_the_cause_and_a_cure_that_works(traced, inputs):
    fused = eqsat_fx.optimize(traced, inputs, strict=True).module
    with pytest.raises(RuntimeError, match=r'no double backward.*skip=\["attention"\]'):
        penalised(fused, inputs)
    kept = eqsat_fx.optimize(traced, inputs, strict=True, skip=["attention"]).module
    torch.testing.assert_close(penalised(kept, inputs), penalised(attention, inputs))


def test_our_own_backward_for_a_learned_bias_says_the_same(inputs):
    def biased(q, k, v, bias):
        return ((q @ k.mT + bias).softmax(-1) @ v).tanh()

    inputs = [torch.randn(3, 64, 64, requires_grad=True), *inputs]
    with random_costs(0, favoured="fuse_learned_bias"):
        fused = eqsat_fx.optimize(biased, [*inputs[1:], inputs[0]], custom_ops=True, strict=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        penalised(lambda bias, *others: fused.module(*others, bias), inputs)


def test_first_derivatives_tracing_and_pickling_are_as_they_were(inputs):
    fused = eqsat_fx.optimize(fx.symbolic_trace(attention), inputs, strict=True).module
    assert b"eqsat_fx" not in pickle.dumps(fused._forward_hooks)
    want = torch.autograd.grad(attention(*inputs).sum(), inputs)
    for program in (
        fused,
        pickle.loads(pickle.dumps(fused)),
        torch.compile(fused, backend="eager", fullgraph=True),
        torch.export.export(fused, tuple(inputs)).module(),
    ):
        got = torch.autograd.grad(program(*inputs).sum(), inputs, create_graph=True)
        torch.testing.assert_close(got, want)
    functional = torch.func.grad(lambda *x: fused(*x).sum(), argnums=(0, 1, 2))
    torch.testing.assert_close(functional(*inputs), want)
