"""What the check runs, what it costs, and that it lets right rewrites through."""

import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import eqsat_fx
from eqsat_fx import pipeline
from eqsat_fx.checks import examiner
from eqsat_fx.inputs.graph import job_for
from eqsat_fx.options import Options
from eqsat_fx.rewrites.operators.pointwise import mul
from eqsat_fx.rewrites.operators.slices import Slice
from tests.checks.mutants import MUTANTS, attention, causal, on_operand, plant
from tests.rebuilt import Rebuilt
from tests.soundness.costs import random_costs


def fusing(operation):
    return operation.seconds / (100 if operation.name == "fused_attention" else 1)


def report_on(fn, *shapes, device="cpu", dtype=torch.float32, grad=False, **options):
    """On tensors that hold no data, so sizes cost nothing and no GPU is needed."""
    with FakeTensorMode():
        args = [
            torch.empty(x, device=device, dtype=dtype, requires_grad=grad)
            if isinstance(x, tuple)
            else torch.empty(x.shape, device=device, dtype=x.dtype)
            for x in shapes
        ]
        traced = make_fx(lambda *inputs: fn(*inputs), pre_dispatch=True)(*args)
    job = replace(job_for(traced, args), portable=False)
    return pipeline.run(job, Options(**{"strict": True, "cost": fusing, **options}))[1]


def assert_all_checked(report, rule):
    assert any(rule in rewrite.rules for rewrite in report.rewrites)
    assert (report.checks.checked, report.checks.unchecked) == (len(report.rewrites), {})


def masked(q, k, v, keep):
    return (q @ k.mT).masked_fill(keep.logical_not(), -math.inf).softmax(-1) @ v


def left_padded(q, k, v, mask):
    future = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).triu(1)
    scores = (q @ k.mT).masked_fill(future, -1e9) + (1 - mask.to(q.dtype)) * -1e9
    return scores.softmax(-1) @ v


def last_token(x, qkv, up, down, vocabulary):
    q, k, v = (t.unflatten(2, (32, 128)).transpose(1, 2) for t in (x @ qkv).split(4096, 2))
    x = x + causal(q, k, v).transpose(1, 2).flatten(2)
    return F.linear(x + F.gelu(F.layer_norm(x, (4096,)) @ up) @ down, vocabulary)[:, -1]


QKV, LONG = [(2, 2, 12, 8)] * 3, [(8, 32, 4096, 128)] * 3
FLAGS, IDS = torch.ones(2, 1, 12, 12, dtype=torch.bool), torch.ones(4, 64, dtype=torch.long)
RIGHT = {
    "rows of -inf": ("fuse_attention", masked, *QKV, FLAGS),
    "rows that round to a tie": ("fuse_attention", left_padded, *QKV, FLAGS[:, :, :1].long()),
    "saturated": ("fuse_attention", lambda q, k, v: attention(q * 300, k, v), *QKV),
    "positive only": ("select_earlier", lambda x: x.log().neg().rsqrt()[:, -1] * 2, (64, 64)),
    "indices": ("gather_later", lambda t, w, i: F.embedding(i, t) @ w, (5, 64), (64, 64), IDS),
    "computed indices": ("gather_later", lambda t, w, i: t[2 * i] @ w, (5, 64), (64, 64), IDS),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name, dtype):
    rule, *case = RIGHT[name]
    assert_all_checked(report_on(*case, dtype=dtype, grad=True, numerics="fast"), rule)


def test_dropout_in_a_cuda_kernel():
    def fn(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    assert_all_checked(report_on(fn, *QKV, device="cuda", dtype=torch.half), "drop_weights")


def test_a_long_masked_attention_for_cuda_is_shrunk():
    keep = torch.empty(8, 1, 4096, 4095, dtype=torch.bool, device="meta")
    keys = [(8, 32, 4095, 128)] * 2
    report = report_on(masked, LONG[0], *keys, keep, device="cuda", dtype=torch.half)
    assert_all_checked(report, "fuse_attention")
    assert report.checks.shrunk


def test_the_last_layer_of_a_large_model_is_checked(monkeypatch):
    shapes = (8, 4096, 4096), (4096, 3 * 4096), (4096, 16384), (16384, 4096), (128256, 4096)
    report = report_on(last_token, *shapes)
    assert_all_checked(report, "select_earlier")
    assert report.checks.steps < examiner.BUDGET / 2


def test_a_fault_in_a_shrunk_program_is_confirmed_at_its_real_size(monkeypatch):
    plant(monkeypatch, *MUTANTS["dropped causal mask"][:3])
    with pytest.raises(eqsat_fx.FalseRuleError, match="the rule fuse_attention is wrong at"):
        report_on(causal, *[(2, 4, 256, 64)] * 3)


def test_a_fault_too_large_to_confirm_is_avoided_but_not_raised(monkeypatch):
    plant(monkeypatch, *MUTANTS["dropped scale"][:3])
    with pytest.warns(eqsat_fx.OptimizationWarning, match="too large to confirm"):
        assert report_on(attention, *LONG).checks.left_out == ("scale_scores",)


def test_a_fault_in_emitting_is_caught(monkeypatch):
    run = Slice.run
    monkeypatch.setattr(Slice, "run", lambda self, x: run(self, x.flip(-1)))
    with pytest.raises(eqsat_fx.FalseRuleError):
        report_on(lambda x, w: (x @ w)[:, -1] * 2, (4, 64, 64), (64, 64))


def test_a_users_rule_that_is_wrong_at_another_size():
    @eqsat_fx.rule(lambda x: x.exp().mean(0), inputs=[(2, 3)])
    def halves(x):
        return x[:8].exp().mean(0)

    with pytest.warns(eqsat_fx.OptimizationWarning, match="the rule halves is wrong"):
        report = report_on(lambda x: x.exp().mean(0), (512, 64), rules=[halves], strict=False)
    assert "left out halves" in str(report)


def test_both_forms_of_a_choice_by_size_are_run(monkeypatch):
    def optimized():
        args = torch.randn(2048, 256), torch.randn(256, 256), torch.randn(256, 256)
        shapes = [{0: Dim("rows")}, None, None]
        options = {"dynamic_shapes": shapes, "strict": True, "numerics": "fast"}
        return eqsat_fx.optimize(lambda x, a, b: x @ a @ b, args, **options)

    result = optimized()
    assert "cond" in result.program.graph_module.code
    assert_all_checked(result.report, "reassociate")
    plant(monkeypatch, "reassociate", "contract", on_operand(0, lambda x: mul(x, 1.01)))
    with pytest.raises(eqsat_fx.FalseRuleError, match="the rule reassociate is wrong"):
        optimized()


def test_other_sizes_differ_and_keep_to_the_guards(monkeypatch):
    def fn(x, y):
        assert x.size(0) % 4 == 0 and y.size(0) > 100
        return (x[:, None] * y).sin()[-1] * 2

    seen, traced = [], examiner.traced

    def watched(*args):
        program = traced(*args)
        seen.append(tuple(x.shape[0] for x in program.operands))
        return program

    monkeypatch.setattr(examiner, "traced", watched)
    monkeypatch.setattr(examiner, "_AGREED", {})
    Rebuilt(dynamic=True)(fn)(torch.randn(400, 1), torch.randn(120, 1))
    pairs = {x for x in seen if len(x) == 2}
    assert len(pairs) == 3 and (400, 120) in pairs
    assert all(m % 4 == 0 and n > 100 and m != n for m, n in pairs)


def layers(count):
    def fn(x, *weights):
        for w in weights:
            x = attention(x @ w, x, x)
        return x

    return report_on(fn, (2, 2, 12, 8), *[(8, 8)] * count)


def test_repeated_layers_run_once_and_history_changes_no_report(monkeypatch):
    runs, difference = [], examiner.difference
    monkeypatch.setattr(examiner, "difference", lambda *x: runs.append(x) or difference(*x))
    monkeypatch.setattr(examiner, "_AGREED", {})
    state = torch.get_rng_state()
    first = layers(12)
    assert first.checks.checked >= 12 and 0 < len(runs) <= 3
    runs.clear()
    assert layers(12).checks == first.checks and not runs
    assert torch.equal(state, torch.get_rng_state())


def test_the_report_says_what_was_not_checked(monkeypatch):
    monkeypatch.setattr(examiner, "BUDGET", -(10**9))
    report = layers(2)
    assert "checked 0 of 2 rewrites; 2 not, as the budget of work was spent" in str(report)
    assert "budget of work" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["checks"]["checked"] == 0


def test_the_option():
    assert report_on(attention, *QKV, check=False).checks is None
    with pytest.raises(ValueError, match="check must be True or False"):
        Options(check="no")


def test_two_reads_of_one_attribute_get_the_same_values():
    places = torch.arange(42).view(7, 6) % 5
    traced = torch.fx.symbolic_trace(lambda x: torch.stack([x[places], x[places]], -2))
    for seed in range(8):
        with random_costs(seed, favoured="batch_concatenated"):
            report = eqsat_fx.optimize(traced, (torch.randn(5),), strict=True).report
        assert report.checks.checked == len(report.rewrites)


def test_an_index_that_only_the_new_side_reads_raises_no_alarm():
    def fn(x, v, w, rows, columns):
        y = x @ v
        return y.sin(), F.linear(y, w)[rows[:, None], columns]

    floats = torch.randn(1, 8, 3, 40), torch.randn(40), torch.randn(12, 3)
    args = *floats, torch.zeros(3, dtype=torch.long), torch.tensor([7, 2])
    traced, rules = make_fx(fn, pre_dispatch=True)(*args), set()
    for seed in range(12):
        with random_costs(seed, favoured="merge_siblings"):
            report = eqsat_fx.optimize(traced, args, strict=True).report
        rules.update(rule for rewrite in report.rewrites for rule in rewrite.rules)
    assert "merge_siblings" in rules


def test_two_reads_of_one_piece_get_the_same_operand():
    def fn(x):
        pieces = x.split(4, 1)
        first = pieces[0]
        return first.transpose(0, 1), torch.cat([first, pieces[0]], 1), pieces[2]

    x, checked = torch.randn(2, 12, requires_grad=True), 0
    for seed in range(8):
        with random_costs(seed):
            result = eqsat_fx.optimize(torch.fx.symbolic_trace(fn), [x], strict=True)
        torch.testing.assert_close(result.module(x), fn(x))
        checked += result.report.checks.checked if result.report.checks else 0
    assert checked
