import gc
import inspect
import json
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eqsat_fx
from eqsat_fx.choose.prices import PREFERENCE
from eqsat_fx.cli import catalogue
from eqsat_fx.rewrites.rules import RULES
from tests.costs import favouring_fusion
from tests.rebuilt import Rebuilt

QKV = [(2, 4, 256, 32)] * 3


def explained(function, shapes, grad=False, **options):
    inputs = [torch.randn(shape, requires_grad=grad) for shape in shapes]
    options = {"strict": True, "cost": favouring_fusion, **options}
    return eqsat_fx.optimize(function, inputs, **options).report


def attention(q, k, v):
    weights = (q @ k.mT / 8).softmax(-1)
    return weights @ v


class Layer(nn.Module):
    def forward(self, x, scale=1.0):
        return (x @ x.mT * scale).softmax(-1) @ x


def test_a_rewrite_names_its_rule_its_line_and_its_nodes():
    report = explained(attention, QKV)
    (rewrite,) = report.rewrites
    line = inspect.getsourcelines(attention)[1] + 2
    assert rewrite.source == f"{__file__}:{line}: return weights @ v"
    told = eqsat_fx.explain(attention, *map(torch.randn, QKV), options={"strict": True})
    assert told.rewrites[0].source == rewrite.source and "1 x fuse_attention, saves" in str(told)
    assert rewrite.rule == "fuse_attention" and "scale_scores" in rewrite.rules
    assert {"matmul", "div", "softmax", "matmul_1"} <= set(rewrite.removed)
    assert any("scaled_dot_product" in name for name in rewrite.added)
    assert "1 x fuse_attention, saves" in str(report) and f"py:{line})" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["rewrites"][0]["rule"] == "fuse_attention"


def test_totals_count_the_work():
    report = explained(lambda a, b, c: a @ b @ c, [(512, 8), (8, 512), (512, 8)], numerics="fast")
    assert (report.before.flops, report.after.flops) == (4 * 512 * 512 * 8, 4 * 512 * 8 * 8)
    assert report.before.kernels == report.after.kernels == 2
    assert report.before.bytes > 2 * 4 * 512 * 512 > report.after.bytes


def test_rewrites_that_share_work_each_get_their_part_of_the_saving():
    def siblings(x, a, b, c):
        return (x @ a).sin() * (x @ b).cos() * (x @ c).exp()

    report = explained(siblings, [(2, 8), (8, 8), (8, 8), (8, 8)])
    savings = [rewrite.saving for rewrite in report.rewrites]
    assert savings and min(savings) >= 0
    assert sum(savings) == pytest.approx(report.before.seconds - report.after.seconds, rel=0.01)


def test_explain_passes_keywords_on_and_names_modules():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Layer(), Layer()])

        def forward(self, x, *, model):
            return self.layers[1](self.layers[0](x, model))

    options = {"cost": favouring_fusion}
    report = eqsat_fx.explain(Model(), torch.randn(2, 256, 32), model=0.5, options=options)
    fused = [x.module for x in report.rewrites if x.rule == "fuse_attention"]
    assert fused == ["layers.0", "layers.1"]
    with pytest.raises(ValueError, match="Did you mean 'joint'"):
        eqsat_fx.explain(Layer(), torch.randn(2, 4, 4), options={"joimt": True})


@pytest.mark.parametrize(
    "function, rules",
    [
        (lambda x: x.view(4, 6).sin().view(2, 12).t().reshape(-1).cos(), []),
        (lambda x: x.view(4, 6) @ x.view(6, 4), []),
        (lambda x: x.view(4, 6).view(2, 12).sin(), ["identity_view"]),
        (lambda x: x.clone().sin(), ["identity_view"]),
        (lambda x: x.sin() + x.sin(), ["common_subexpression"]),
        (lambda x: torch.cat(x.split(4)).sin(), ["join_slices"]),
    ],
    ids=["needed reshapes", "reshaped operands", "two views", "copy", "duplicate", "split and cat"],
)
def test_there_are_rewrites_exactly_when_work_changed(function, rules):
    assert [x.rule for x in explained(function, [24]).rewrites] == rules
    x = torch.randn(24)
    torch.testing.assert_close(Rebuilt()(function)(x), function(x))
    assert bool(eqsat_fx.reports()[-1].rewrites) == bool(rules)


def test_the_backends_report_is_small_and_keeps_nothing_alive():
    model = nn.Sequential(nn.Linear(32, 32), Layer())
    with torch.no_grad():
        Rebuilt(cost=favouring_fusion)(model)(torch.randn(2, 256, 32))
    report, weight = eqsat_fx.reports()[-1], weakref.ref(model[0].weight)
    assert "fuse_attention" in [x.rule for x in report.rewrites] and report.graphs is None
    assert "test_report.py" in str(report) and "fuse_attention" in report._repr_html_()
    pickled = pickle.dumps(report)
    assert len(pickled) < 5000 and b"torch._" not in pickled and b"torch.fx" not in pickled
    del model
    torch.compiler.reset()
    gc.collect()
    assert weight() is None


def with_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


@pytest.mark.parametrize(
    "function, options, rule, says",
    [
        (lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v, {}, "fuse_attention", "cap scores"),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, {}, "attend", "does not sum over"),
        (lambda q, k, v: (q @ k.mT).softmax(1) @ v, {}, "softmax_of_scores", "keys alone"),
        (lambda q, k, v: (q @ k.mT).half().float().softmax(-1) @ v, {}, "cast_stage", "rounds"),
        (lambda q, k, v: (q @ k.mT).relu().softmax(-1) @ v, {}, None, "apply relu"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).sqrt() @ v, {}, None, "apply sqrt"),
        (lambda q, k, v: F.dropout((q @ k.mT).softmax(-1)) @ v, {}, "fuse_attention", "dropout"),
        (attention, {"skip": ["attention"]}, None, "leave out the attention rules"),
        (attention, {"skip": ["attend"]}, None, "leave out attend"),
        (attention, {"numerics": "exact"}, None, "leave out the attention rules"),
        (attention, {"node_limit": 1}, None, "stopped by node_limit"),
    ],
)
def test_why_not_names_the_condition(function, options, rule, says):
    report = explained(function, QKV, **options)
    (unfused,) = report.unfused
    assert says in unfused.reason and unfused.rule == rule and unfused.costs is None
    assert unfused.reason in str(report) and "softmax" in unfused.source


def test_why_not_in_the_backends_decomposed_graph(without_native):
    with torch.no_grad():
        capped = Rebuilt()(lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v)
        capped(*torch.randn(3, 2, 16, 8))
    (unfused,) = eqsat_fx.reports()[-1].unfused
    assert "cap scores" in unfused.reason


def test_why_not_gives_the_costs_that_decided():
    (unfused,) = explained(with_weights, QKV, cost="model").unfused
    saved, spent = unfused.costs
    assert 0 < saved < spent and "weights are needed anyway, by an output" in unfused.reason

    def cost(operation):
        return 1.0 if operation.name == "fused_attention" else operation.seconds

    report = explained(attention, QKV, cost=cost)
    saved, spent = report.unfused[0].costs
    assert saved == pytest.approx(report.before.seconds, rel=0.01)
    assert spent == pytest.approx(PREFERENCE, rel=0.01)


def test_only_an_unfused_softmax_between_matmuls_is_explained():
    assert not explained(attention, QKV).unfused
    assert not explained(attention, QKV, grad=True, joint=True).unfused
    assert not explained(lambda q, k: (q @ k.mT).softmax(-1), QKV[:2]).unfused


def test_the_catalogue_has_a_row_for_each_rule():
    rows = [line for line in catalogue.markdown().splitlines() if line.startswith("| `")]
    assert sorted(row.split("`")[1] for row in rows) == sorted(rule.name for rule in RULES)
    assert {row.replace(r"\|", "").count("|") for row in rows} == {6}
