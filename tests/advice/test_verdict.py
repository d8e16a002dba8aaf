"""The verdict: speed over Inductor, where the time goes, and what would unlock more."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import eqsat_fx
from eqsat_fx.advice.prediction import Assumptions
from eqsat_fx.advice.unlocks import _without_outputs
from eqsat_fx.api.calls import call_of
from eqsat_fx.api.optimizing import prepare
from eqsat_fx.backend.compilation import Compilation
from eqsat_fx.backend.verdicts import Announcer
from eqsat_fx.options import Options
from tests.rebuilt import Rebuilt


def explained(model, *args, **options):
    return eqsat_fx.explain(model, *args, options={"strict": True, **options})


def unlocks(report):
    return {x.name: x for x in report.verdict.unlocks}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        self.norm = nn.BatchNorm1d(512)

    def forward(self, x):
        return self.norm(self.mix((x @ x.mT).softmax(-1) @ x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.layers(x)


def test_it_opens_the_report_and_accounts_for_all_the_time(own_matmul):
    report = explained(Stack().eval(), torch.randn(2, 512, 64))
    verdict, lines = report.verdict, str(report).splitlines()
    assert lines[0].startswith(f"inference graph: predicted {verdict.speedup:.2f}x Inductor's")
    assert 0 < verdict.floor < verdict.after < verdict.before
    for rows in (verdict.kinds, verdict.modules):
        assert sum(x.before for x in rows) == pytest.approx(verdict.before)
        assert sum(x.after for x in rows) == pytest.approx(verdict.after)
    modules = {x.name: x for x in verdict.modules}
    assert 0.2 < modules["layers.*.mix"].after / modules["layers.*.mix"].before < 1
    assert {x.name: x for x in verdict.kinds}["attention"].after > 0
    assert "fuse_epilogue" in [x.rule for x in verdict.notable]
    assert "identity_view" not in [x.rule for x in verdict.notable]
    assert json.loads(json.dumps(report.to_dict()))["verdict"]["speedup"] == verdict.speedup
    assert f"{verdict.speedup:.2f}×" in report._repr_html_()


def test_a_training_step_is_predicted_as_the_backend_reports_it_and_nothing_changes():
    model, x = Stack(), torch.randn(2, 512, 64)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    verdict = explained(model, x).verdict
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    Rebuilt()(model)(x)
    forward, joint = (report.verdict for report in eqsat_fx.reports()[-2:])
    assert verdict.stage == joint.stage == "joint" and joint.unlocks is None
    assert (joint.before, joint.after) == pytest.approx((verdict.before, verdict.after), rel=0.02)
    assert joint.before >= forward.before and "fuse_attention" in [x.rule for x in joint.gains]


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.a = nn.Parameter(torch.randn(512, 512)), nn.Parameter(torch.randn(512, 8))

    def forward(self, x):
        return x @ (self.w + self.a @ self.a.T)


def sines(x):
    for _ in range(12):
        x = x.sin()
    return x[:, -1] * 2


@pytest.mark.parametrize(
    "name, model, shape, given, then",
    [
        ("freezing", Adapted, (4, 512), {}, {"freeze": True}),
        ("numerics", Adapted, (4, 512), {}, {"numerics": "fast"}),
        ("budget", lambda: sines, (256, 256), {"iteration_limit": 3}, {"iteration_limit": 10_000}),
    ],
)
def test_an_unlock_is_what_the_option_then_gives(name, model, shape, given, then):
    model, x = model(), torch.randn(shape)
    with torch.no_grad():
        before, after = explained(model, x, **given), explained(model, x, **then)
    unlock = unlocks(before)[name]
    assert unlock.gain == pytest.approx(before.verdict.after / after.verdict.after)
    assert unlock.gain > 1.2 and name not in unlocks(after)
    assert unlock.change in str(before) and unlock.change.startswith('options={"')


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(128, 1024), nn.ReLU(), nn.Linear(1024, 128))

    def forward(self, x, mask):
        h = x[:, None]
        return self.mix(F.scaled_dot_product_attention(h, h, h, mask[:, None, None])[:, 0])


def test_padding_is_priced_by_the_mask_of_the_example():
    model, x = Encoder().eval(), torch.randn(4, 128, 128)
    masks = (torch.arange(128).expand(4, -1).lt(n).contiguous() for n in (32, 128))
    sparse, full = (explained(model, x, mask) for mask in masks)
    assert sparse.verdict.padded == 0.75 and 2.5 < unlocks(sparse)["padding"].gain < 4.5
    assert 'options={"padding": "zero"}' in str(sparse)
    assert full.verdict.padded == 0 and "padding" not in unlocks(full)


def test_padding_is_offered_beside_a_pooler_of_the_first_token():
    def pooled(x, mask):
        hidden = model(x, mask)
        return hidden, hidden[:, 0].tanh()

    model, mask = Encoder().eval(), torch.arange(128).expand(4, -1).lt(32).contiguous()
    report = explained(pooled, torch.randn(4, 128, 128), mask)
    assert unlocks(report)["padding"].gain > 2
    assert [x.type for x in report.blocked.outputs] == ["f32[4, 128, 128]"]


def test_an_output_is_named_only_if_it_is_in_the_way():
    def with_weights(q):
        weights = (q @ q.mT).softmax(-1)
        return weights @ q, weights

    def unrelated(q):
        return q.relu(), q @ q.mT

    q = torch.randn(8, 1024, 16)
    assert "f32[8, 1024, 1024]" in unlocks(explained(with_weights, q))["output"].change
    assert not unlocks(explained(unrelated, q))


def test_the_logits_are_tried_without_but_never_the_loss():
    def step(x, labels):
        logits = x.sin()
        return F.cross_entropy(logits, labels), logits

    args = torch.randn(8, 16, requires_grad=True), torch.arange(8)
    assumed = Assumptions(call_of(prepare(step, args), True), Options())
    (trial,) = _without_outputs(assumed)
    assert "f32[8, 16]" in trial.change


def test_a_graph_break_is_priced_by_joining_the_graphs(capsys):
    def broken(q):
        weights = (q @ q.mT).softmax(-1)
        torch._dynamo.graph_break()
        return weights @ q

    compiled, q = torch.compile(broken, backend=announcing), torch.randn(8, 1024, 16)
    for _ in range(2):
        torch.testing.assert_close(compiled(q), broken(q))
    said = capsys.readouterr().err
    assert said.count("eqsat: inference graph: predicted") == 2
    assert f"remove the graph break at test_verdict.py:{broken.__code__.co_firstlineno + 2}" in said


def test_the_variable_prints_the_verdict_of_a_job_once(monkeypatch, capsys, one_build):
    monkeypatch.setenv("EQSAT_FX_VERDICT", "1")
    model = Adapted()
    compiled = torch.compile(model, backend="eqsat", dynamic=True, options={"strict": True})
    with torch.no_grad():
        for x in (torch.randn(4, 512), torch.randn(3, 512)):
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-3)
    assert capsys.readouterr().err.count('options={"freezing": True}') == 1
    assert "freezing" in unlocks(eqsat_fx.reports()[-1])


@pytest.mark.filterwarnings("error::eqsat_fx.OptimizationWarning")
def test_advice_that_fails_costs_only_itself(monkeypatch):
    monkeypatch.setattr("eqsat_fx.advice.unlocks.predict", lambda assumed: 1 / 0)
    report = explained(sines, torch.randn(64, 64))
    assert report.rewrites and report.verdict.unlocks is None
    assert "ZeroDivisionError" in report.verdict.failure and report.verdict.failure in str(report)


def picked(x):
    return sines(x)[x[:, 0] > 0].sum()


def counted(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    return sines(x).sum() + x.new_ones(count).sum()


@pytest.mark.parametrize("function, training", [(picked, True), (counted, False)])
def test_sizes_may_depend_on_data(function, training, capsys):
    x = torch.randn(64, 64, requires_grad=training)
    verdict = explained(function, x).verdict
    assert not verdict.failure and verdict.unlocks == [] and verdict.speedup > 2
    compiled = torch.compile(function, backend=announcing, fullgraph=True)
    torch.testing.assert_close(compiled(x), function(x))
    assert f"{verdict.stage} graph: predicted {verdict.speedup:.2f}x" in capsys.readouterr().err


@pytest.mark.parametrize("training", [True, False])
def test_a_function_has_the_verdict_of_the_model_that_it_calls(training):
    model, x = Adapted().train(training), torch.randn(4, 512)
    own, called = explained(model, x), explained(lambda x: model(x), x)
    assert called.verdict.stage == ("joint" if training else "inference")
    assert called.verdict.after == pytest.approx(own.verdict.after)
    assert unlocks(called).keys() == unlocks(own).keys()


def test_the_callers_autocast_counts():
    model, x = nn.Linear(512, 512).eval(), torch.randn(256, 512)
    with torch.autocast("cpu"):
        halved = explained(model, x).verdict
    assert not halved.failure and halved.before != explained(model, x).verdict.before


def test_a_joint_graph_is_not_differentiated_again():
    args = torch.randn(64, 64), torch.randn(64, 64, requires_grad=True)
    graph = make_fx(lambda x, w: torch.autograd.grad(F.gelu(x @ w).sum(), w))(*args)
    report = explained(graph, *args)
    assert report.verdict.before == pytest.approx(report.before.seconds, rel=0.5)


def announcing(module, _):
    announcer = Announcer(Compilation(module, Options(strict=True)), freezing=False)
    return announcer.around(module.forward, eqsat_fx.Report("inference"))


def test_the_verdict_leaves_a_job_as_it_is(capsys):
    calls = []

    @torch.library.custom_op("verdict_test::ids", mutates_args=())
    def ids(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    ids.register_fake(torch.empty_like)

    def block(x, w, places, scale):
        return torch.vmap(lambda row: row @ w)(x)[ids(places)] * scale

    compiled = torch.compile(block, backend=announcing, dynamic=True)
    args = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8), torch.arange(3), 0.5
    got = torch.autograd.grad(compiled(*args).sum(), args[0])
    assert len(calls) == 1 and "joint graph: predicted" in capsys.readouterr().err
    torch.testing.assert_close(got, torch.autograd.grad(block(*args).sum(), args[0]))


def gated(x, a, b, c):
    return (F.gelu(x @ a) @ b) * (F.gelu(x @ a) @ c)


@pytest.mark.parametrize("wrap", [torch.compile(backend=announcing), Rebuilt()])
def test_a_checkpoint_around_a_compiled_block_sees_nothing_of_ours(wrap):
    shapes = (256, 64), (64, 512), (512, 64), (512, 64)
    args = [(torch.randn(shape) / 8).requires_grad_() for shape in shapes]
    got = torch.autograd.grad(checkpoint(wrap(gated), *args, use_reentrant=False).mean(), args)
    torch.testing.assert_close(got, torch.autograd.grad(gated(*args).mean(), args))


def test_ignored_labels_are_counted_behind_an_operator_that_has_no_terms():
    def loss(x, w, labels):
        return F.cross_entropy(x.tanh() @ w, F.pad(labels, (0, 1), value=-100)[1:])

    labels = torch.randint(512, (256,)).masked_fill(torch.arange(256) < 192, -100)
    args = torch.randn(256, 64, requires_grad=True), torch.randn(64, 512), labels
    assert explained(loss, *args).verdict.padded == 0.75
