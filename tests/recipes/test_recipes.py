"""Each code block of docs/recipes.md, on a small model: `make test-recipes`."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch.optim.optimizer import register_optimizer_step_pre_hook

import eqsat_fx
from bench.recipes import BLOCKS, RECIPES, Followed
from eqsat_fx import backend
from tests.backend.test_fold_barriers import misread
from tests.checking import NewReports, attend

RESULTS = ("tokens", "labels", "embeddings", "images", "logits", "outputs")


@pytest.fixture(autouse=True)
def strict_and_apart(monkeypatch, tmp_path, one_build):
    split = backend.split
    monkeypatch.setattr(backend, "split", lambda options: split({**options, "strict": True}))
    monkeypatch.chdir(tmp_path)
    settings = {"skip_fwd_side_effects_in_bwd_under_checkpoint": False}
    with torch._dynamo.config.patch(settings), torch._inductor.config.patch(fx_graph_cache=False):
        yield


def observed(title, name):
    """The results, the gradients at each step of training, and how many graphs were compiled."""
    gradients = []

    def at_step(optimizer, *_):
        """New weights, so that no factor of LoRA's stays near zero, and no error builds up."""
        weights = [x for group in optimizer.param_groups for x in group["params"]]
        gradients.append([x.grad.clone() for x in weights if x.grad is not None])
        rng = torch.Generator().manual_seed(len(gradients))
        for x in weights:
            x.data.copy_(torch.randn(x.shape, generator=rng) / 8)
            x.grad = None

    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    with register_optimizer_step_pre_hook(at_step):
        names = Followed(title, RECIPES[title].job(True), name).names
    results = {x: names[x] for x in RESULTS if x in names}
    if "labels" in results:
        results["labels"] = [{x["label"]: x["score"]} for x in results["labels"]]
    if "inputs" in names and name == "eager":
        results["outputs"] = names["model"](*names["inputs"]).detach()
    assert results or gradients
    return (results, gradients), counters["stats"]["unique_graphs"]


def test_every_block_of_the_page_is_run():
    assert BLOCKS.keys() == RECIPES.keys()


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_equals_eager_and_compiles_no_more_than_inductor(title):
    pytest.importorskip(RECIPES[title].needs)
    with torch.compiler.set_stance("force_eager"):
        expected, _ = observed(title, "eager")
    reports = NewReports()
    actual, graphs = observed(title, "eqsat")
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert reports.rules and not any(report.failed for report in reports)
    if graphs:
        assert graphs <= observed(title, "inductor")[1]


class Trapped(torch.nn.Module):
    """Work for our kernels, and steps that Inductor alone gets wrong."""

    def __init__(self, writes):
        super().__init__()
        self.writes = writes
        self.weights = torch.nn.ParameterList([torch.randn(5, 4, 4, 3, 3) / 6, torch.randn(4)])
        self.register_buffer("total", torch.ones(4))

    def forward(self, x, q):
        before = self.total.clone()
        if self.writes:
            self.total.add_(x[0, 0, 0])
        return *misread(x, *self.weights), before, attend(q, q.sin(), q.cos()).half().float()


WITH_TORCH_ALONE = """
import sys, torch, torch._inductor.codecache
sys.modules["eqsat_fx"] = None
inputs, calls = torch.load("calls.pt")
package = torch._inductor.aoti_load_package("model.pt2")
for *expected, rounded in calls:
    *actual, last = package(*inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(last.half(), rounded.half())
    assert last.equal(last.half().float())
"""


@pytest.mark.parametrize("writes", [False, True])
@torch.no_grad()
def test_a_frozen_package_runs_with_torch_alone(fast_matmuls, writes):
    model, inputs = Trapped(writes), (torch.randn(2, 4, 4, 4), torch.randn(2, 256, 32))
    exported, reports = torch.export.export(model, inputs), NewReports()
    with eqsat_fx.enable(freezing=True):
        torch._inductor.aoti_compile_and_package(exported, package_path="model.pt2")
    assert "fuse_attention" in reports.rules
    torch.save((inputs, [model(*inputs) for _ in range(2)]), "calls.pt")
    subprocess.run([sys.executable, "-c", WITH_TORCH_ALONE], check=True)


def test_a_package_cannot_be_verified():
    exported = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    with eqsat_fx.enable(verify=True), pytest.raises(ValueError, match="AOTInductor"):
        torch._inductor.aoti_compile_and_package(exported)
