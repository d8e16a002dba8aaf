"""Real architectures under `strict`: the rebuilt graphs match eager, gradients included."""

import pytest
import torch

from bench.workloads.models import TUNED, UNFUSED
from tests.checking import NewReports
from tests.rebuilt import FUSED, Rebuilt

MODELS = UNFUSED | TUNED


def shortened(inputs):
    return {
        k: v[:2] if v.is_floating_point() else v[:2, :: v.size(1) // 128].contiguous()
        for k, v in inputs.items()
    }


def step(model, run, inputs, training):
    with torch.set_grad_enabled(training):
        out = run(**inputs)[0]
    if not training:
        return [out]
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)) / out.numel() ** 0.5
    return [out, *torch.autograd.grad(out, list(model.parameters()), seed, materialize_grads=True)]


@pytest.mark.parametrize(
    ("name", "training"),
    [
        pytest.param(name, training, marks=[pytest.mark.long] * (i % 2 == training))
        for i, name in enumerate(MODELS)
        for training in (False, True)
    ],
)
def test_model(one_build, name, training):
    model, inputs, layers = MODELS[name]()
    for stack in [x for x in model.modules() if isinstance(x, torch.nn.ModuleList) and len(x) > 4]:
        del stack[2:]  # the others are alike
    inputs, wrap, reports = shortened(inputs), Rebuilt(), NewReports()
    got, want = (step(model, run, inputs, training) for run in (wrap(model), model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert all(x.stopped_by is None and x.enodes < 12 * x.before.nodes for x in reports)
    if name in UNFUSED:
        assert (wrap.operators[FUSED], wrap.operators[f"{FUSED}_backward"]) == (
            layers,
            layers * training,
        )
