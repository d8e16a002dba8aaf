"""When layers are shared, what the report says, and the way back to the flat graph."""

import json
from collections import Counter

import pytest
import torch
import torch._inductor.lowering
from torch import nn
from torch._inductor.fx_utils import FakeTensorUpdater

from eqsat_fx.internals import INVOKE
from eqsat_fx.sharing.calls import calls_in
from eqsat_fx.sharing.periods import Stretch, stretches
from tests.checking import NewReports
from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.sharing.stacks import STACKS, copies, mlp, through, tokens, weights, whole


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.epsilon = nn.Linear(width, width), 0.5

    def forward(self, x):
        return x + (self.linear(x).tanh() * (x.square().mean(-1, True) + self.epsilon).rsqrt())


class Model(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(width) for _ in range(depth)))

    def forward(self, x):
        return self.layers(x)


@torch.no_grad()
def report_on(depth=16, width=512, **options):
    model, x, reports = Model(depth, width), torch.randn(256 * width // 512, width), NewReports()
    torch.testing.assert_close(Rebuilt(**options)(model)(x), model(x), rtol=1e-4, atol=1e-4)
    (report,) = reports
    return report


def test_by_default_a_deep_model_is_shared_and_the_report_says_so():
    report = report_on()
    assert "compiled once: 16 copies of layers.* (" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["shared"][0]["copies"] == 16
    assert "16 copies of layers.*" in report._repr_html_()


def test_the_report_counts_every_copy(own_matmul):
    shared, flat = report_on(), report_on(share_layers=False)
    assert not flat.shared and flat.unshared is None
    rules = [Counter(x.rule for x in each.rewrites) for each in (shared, flat)]
    assert rules[0] == rules[1] != {}
    assert shared.before.flops == flat.before.flops
    assert shared.verdict.speedup == pytest.approx(flat.verdict.speedup, rel=0.02)
    assert [x.count for x in shared.verdict.gains] == [x.count for x in flat.verdict.gains]


def test_layers_too_quick_for_their_calls_stay_flat():
    report = report_on(width=16)
    assert not report.shared and "of the run time" in report.unshared
    assert report.unshared in str(report)


def test_a_shallow_model_is_left_alone():
    report = report_on(depth=4)
    assert not report.shared and report.unshared is None


def test_the_search_sees_one_copy():
    few, many = (report_on(depth, 64, share_layers=True) for depth in (3, 30))
    inputs = 27 * 2
    assert many.enodes == few.enodes + inputs


def test_torch_traces_a_body_no_more_often_for_more_copies(monkeypatch):
    stock, counts = type(INVOKE).gen_schema, Counter()

    def counted(*arguments):
        counts[depth] += 1
        return stock(*arguments)

    monkeypatch.setattr(type(INVOKE), "gen_schema", counted)
    for depth in (3, 6):
        torch.compiler.reset()
        args = [tokens(), *weights(depth)]
        options = {"strict": True, "share_layers": True}
        fn = torch.compile(lambda x, *ws: through(mlp, x, ws), backend="eqsat", options=options)
        with torch._functorch.config.patch(enable_autograd_cache=False):
            torch.testing.assert_close(
                fn(*args), through(mlp, args[0], args[1:]), rtol=1e-4, atol=1e-4
            )
    assert counts[3] == counts[6] > 0


@torch.no_grad()
def test_inductor_runs_no_call_again_whose_body_has_kept_its_results(monkeypatch):
    def update(*arguments):
        before = counts["calls"]
        updated = stock_update(*arguments)
        counts["updates"] += 1
        counts["again"] += counts["calls"] - before
        return updated

    def call(*arguments):
        counts["calls"] += 1
        return stock_call(*arguments)

    counts, reports = Counter(), NewReports()
    stock_update, stock_call = FakeTensorUpdater.incremental_update, type(INVOKE).__call__
    monkeypatch.setattr(FakeTensorUpdater, "incremental_update", update)
    monkeypatch.setattr(type(INVOKE), "__call__", call)
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert differences(STACKS["hidden_states"][0], whole, False) == []
    assert copies(reports) == [5] and counts["updates"] and not counts["again"]


def test_the_option_is_checked():
    with pytest.raises(ValueError, match="share_layers must be True, False or None"):
        Rebuilt(share_layers="yes")


@pytest.mark.parametrize("grad", [False, True])
def test_where_torch_cannot_compile_a_call_the_flat_graph_runs(monkeypatch, grad):
    def refuse(*arguments):
        raise NotImplementedError("no regions here")

    monkeypatch.setattr(torch._inductor.ir.InvokeSubgraph, "create", refuse)

    def make():
        return lambda x, *ws: through(lambda x, w: x + (x @ w).sin().relu(), x, ws), args

    args, reports = [tokens(), *weights(3)], NewReports()
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert differences(make, whole, grad) == []
    assert [x.stage for x in reports] == (["forward", "joint"] if grad else ["inference"])
    assert all("no regions here" in x.unshared and not x.shared for x in reports)


def test_where_torch_cannot_compile_the_calls_of_a_backward_that_is_flat(monkeypatch):
    def refuse(body, *operands):
        if "_bw_" not in body.name:
            return create(body, *operands)
        refused.append(body)
        raise NotImplementedError("no regions here")

    create, refused, reports = torch._inductor.ir.InvokeSubgraph.create, [], NewReports()
    monkeypatch.setattr(torch._inductor.ir.InvokeSubgraph, "create", refuse)
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert differences(STACKS["saved_result"][0], whole, True) == []
    assert len(refused) == 1 and copies(reports) == [5]


def test_the_flat_graph_is_not_blamed_for_the_symbols_of_a_failed_trace(monkeypatch):
    def fail(graph):
        if calls_in(graph):
            torch._guards.detect_fake_mode().shape_env.create_unbacked_symint()
            raise NotImplementedError("no regions here")

    monkeypatch.setattr("eqsat_fx.backend.handover.expose_aliases", fail)
    reports = NewReports()
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert differences(STACKS["saved_result"][0], whole, True) == []
    assert "no regions here" in list(reports)[-1].unshared


def test_a_fault_in_finding_layers_costs_only_the_sharing(monkeypatch):
    monkeypatch.setattr("eqsat_fx.sharing.finding.Finder.runs", lambda _: 1 / 0)
    report = report_on(depth=3, share_layers=True, strict=False)
    assert "ZeroDivisionError" in report.unshared and not report.failed
    with pytest.raises(Exception, match="division by zero"):
        report_on(depth=3, share_layers=True)


def test_a_weight_that_only_feeds_a_detached_result_gets_no_gradient():
    def fn(x, *ws):
        seen = 0
        for a, b in zip(ws[:4], ws[4:], strict=True):
            x, probe = mlp(x, a), (x @ b).tanh()
            seen = seen + probe.detach().sum()
        return x + seen

    ws = weights(8)
    Rebuilt(share_layers=True)(fn)(tokens(), *ws).sum().backward()
    assert [w.grad is None for w in ws] == [False] * 4 + [True] * 4


@torch.no_grad()
def test_a_layers_float_is_a_constant_until_it_changes():
    model, x, reports = Model(4, 16), torch.randn(5, 16), NewReports()
    rebuilt = Rebuilt(dynamic=True, share_layers=True)
    compiled = rebuilt(model)
    torch.testing.assert_close(compiled(x), model(x))
    assert copies(reports) == [4]
    for epsilon in (2.0, 3.0, 4.0, 5.0, 6.0):
        model.layers[2].epsilon = epsilon
        torch.testing.assert_close(compiled(x), model(x))
    assert len(rebuilt.graphs) <= 3


@pytest.mark.long
@pytest.mark.parametrize("scale", [1.0, 1e30])
@torch.no_grad()
def test_weights_are_folded_only_if_those_of_every_copy_stay_in_range(own_matmul, scale):
    class Scaled(Layer):
        def __init__(self, width):
            super().__init__(width)
            self.scale = nn.Parameter(torch.rand(width))

        def forward(self, x):
            return (self.linear(x * 1e-30) * self.scale).tanh() * x.cos()

    model, x = nn.Sequential(*(Scaled(256) for _ in range(4))), torch.randn(256, 256)
    model[2].linear.weight.mul_(scale)
    model[2].scale.mul_(scale)
    reports = NewReports()
    with torch._inductor.config.patch(freezing=True):
        found = whole(model, freezing=True)(x)
    torch.testing.assert_close(found, model(x), rtol=1e-4, atol=1e-4)
    assert copies(reports) == [4]


def test_a_region_that_is_not_shared_is_still_optimized_inside():
    region = torch.compiler.nested_compile_region(lambda x: (x @ x.sin().mT / 8).softmax(-1) @ x)
    x, reports = tokens(2, 256), NewReports()
    fn = whole(lambda x: region(region(x).cos() * 2))
    with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
        torch.testing.assert_close(fn(x), region(region(x).cos() * 2))
    assert "fuse_attention" in reports.rules


def test_stretches_are_found_at_their_shortest_period():
    assert stretches("xy" + "abcde" * 6 + "abz" + "pqrs" * 3, 3) == [
        Stretch(2, 34, 5),
        Stretch(35, 47, 4),
    ]
    assert stretches("abcdeabcde", 3) == []
