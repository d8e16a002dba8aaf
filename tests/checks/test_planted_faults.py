"""The check catches a wrong rule, names it, and goes on to a right result."""

import pytest
import torch

import eqsat_fx
from tests.checks.mutants import MUTANTS, plant
from tests.rebuilt import Rebuilt
from tests.soundness.costs import random_costs


def results(mutant, function, n):
    torch.manual_seed(n)
    inputs, training = mutant.inputs(n), mutant.stage != "inference"
    for x in inputs:
        x.requires_grad_(training and x.is_floating_point())
        for dim in (i for i, size in enumerate(x.shape) if size == n and mutant.dynamic):
            torch._dynamo.maybe_mark_dynamic(x, dim)
    out = function(*inputs)
    return (
        [out, *torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)]
        if training
        else out
    )


def compare(mutant, **options):
    stages = ("forward",) if mutant.stage == "forward" else ("joint",)
    compiled = Rebuilt(stages, extraction="greedy", **options)(mutant.function)
    with random_costs(0, favoured=mutant.rule):
        for n in (9, 14)[: 1 + mutant.dynamic]:
            got, want = (results(mutant, f, n) for f in (compiled, mutant.function))
            tolerance = 1e-4 if mutant.inputs(n)[0].dtype == torch.float32 else 5e-2
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", MUTANTS)
@pytest.mark.long
def test_a_planted_fault_is_caught(name, monkeypatch):
    mutant = MUTANTS[name]
    plant(monkeypatch, *mutant[:3])
    with pytest.raises(AssertionError, match="not close"):
        compare(mutant, check=False)

    with pytest.warns(eqsat_fx.OptimizationWarning) as caught:
        compare(mutant, strict=False)
    (message,) = [str(x.message) for x in caught if x.category is eqsat_fx.OptimizationWarning]
    assert f"the rule {mutant.rule} is wrong" in message
    assert eqsat_fx.reports()[-1].checks.left_out == (mutant.rule,)

    program = message.partition("shows it:\n\n")[2]
    with pytest.raises((AssertionError, RuntimeError), match=r"not close|invalid for input"):
        exec(program, {})
