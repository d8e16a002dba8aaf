"""Rules of one's own meet what real models hold: other numbers, casts, and any operator."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import eqsat_fx
from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt


@torch.library.custom_op("model_tests::rms_norm", mutates_args=())
def kernel(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


kernel.register_fake(lambda x, weight, eps: torch.empty_like(x))


def rms_norm(x, weight, eps):
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * weight


@pytest.fixture(scope="module")
def fused_rms():
    @eqsat_fx.rule(rms_norm, inputs=[(4, 8), (8,), 1e-6], always=True)
    def fused_rms(x, weight, eps):
        return kernel(x, weight, eps)

    return fused_rms


def fired(rule, function, *args):
    optimized = Optimized(rules=["all", rule])
    assert not differences(lambda: (function, args), optimized, grad=False)
    return sum(rewrite.rule == rule.name for rewrite in optimized.result.report.rewrites)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_rule_takes_every_norm_with_its_own_number_and_casts(fused_rms, dtype):
    model = torch.nn.Sequential(LlamaRMSNorm(32, 1e-5), LlamaRMSNorm(32, 0.5)).to(dtype)
    rebuilt = Rebuilt(rules=["all", fused_rms])
    assert not differences(lambda: (model, [torch.randn(2, 5, 32).to(dtype)]), rebuilt, False)
    calls = rebuilt.graphs[0].graph.find_nodes(
        op="call_function", target=torch.ops.model_tests.rms_norm.default
    )
    assert [call.args[2] for call in calls] == [1e-5, 0.5]
    assert {call.meta["val"].dtype for call in calls} == {dtype}
    assert fused_rms.law.endswith("= rms_norm(x, weight, eps)")


def test_a_replacement_of_several_steps_keeps_the_precision_of_the_program():
    rule = eqsat_fx.rule(lambda a, b: a.exp() * b.exp() * 2, always=True)(
        lambda a, b: (a + b).exp() * 2
    )
    a, b = (
        torch.full((8, 8), 9.03, dtype=torch.bfloat16),
        torch.full((8, 8), 0.03, dtype=torch.bfloat16),
    )
    assert fired(rule, lambda a, b: (a.float().exp() * b.float().exp()).bfloat16() * 2, a, b) == 1


def test_a_rule_that_holds_for_the_examples_number_alone_is_false():
    with pytest.raises(eqsat_fx.FalseRuleError, match="\n  3\n"):
        eqsat_fx.rule(lambda x, n: x * n, inputs=[(3, 4), 2])(lambda x, n: x + x)
    rule = eqsat_fx.rule(
        lambda x, n: x * n, inputs=[(3, 4), 2], when=lambda x, n: n == 2, always=True
    )(lambda x, n: x + x)
    assert fired(rule, lambda x: (x * 2).sin() * 3, torch.randn(5, 6)) == 1
    with pytest.raises(ValueError, match="reaches no operator"):
        eqsat_fx.rule(lambda x, n: x * (1 / n), inputs=[(3, 4), 2.5])(lambda x, n: x / n)


def mixed_up(x, w):
    return F.conv2d(F.interpolate(x, scale_factor=2.0, mode="bilinear"), w)


PATTERNS = {
    "argmax": (lambda x: x.softmax(-1).argmax(-1), lambda x: x.argmax(-1), [(5, 6)], [(7, 9)]),
    "diag": (
        lambda d, x: torch.diag(d) @ x,
        lambda d, x: d[:, None] * x,
        [(5,), (5, 6)],
        [(7,), (7, 9)],
    ),
    "sort": (lambda x: x.sort().values.sum(-1), lambda x: x.sum(-1), [(5, 6)], [(3, 7, 9)]),
    "second result": (
        lambda x: (-x).cummin(0).indices,
        lambda x: x.cummax(0).indices,
        [(5, 6)],
        [(7, 9)],
    ),
    "custom": (
        lambda x, w: kernel(x, w, 0.1) * 2,
        lambda x, w: kernel(x, w * 2, 0.1),
        [(4, 8), (8,)],
        [(5, 6), (6,)],
    ),
    "interpolation": (
        mixed_up,
        lambda x, w: F.interpolate(F.conv2d(x, w), scale_factor=2.0, mode="bilinear"),
        [(2, 3, 4, 5), (6, 3, 1, 1)],
        [(3, 4, 6, 7), (5, 4, 1, 1)],
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_may_hold_any_pure_operator(name):
    before, after, inputs, shapes = PATTERNS[name]
    rule = eqsat_fx.rule(before, inputs=inputs, always=True)(after)
    assert fired(rule, before, *map(torch.randn, shapes)) == 1


def test_such_an_operator_matches_only_with_the_same_settings():
    before, after, inputs, _ = PATTERNS["argmax"]
    rule = eqsat_fx.rule(before, inputs=inputs, always=True)(after)
    assert not fired(rule, lambda x: x.softmax(-1).argmax(0), torch.randn(6, 6))
    assert not fired(rule, lambda x: x.softmax(-1).T.argmax(-1), torch.randn(6, 6))


def test_a_rule_about_repeated_pixels_leaves_the_graph_optimized():
    def enlarged(x):
        return F.interpolate(x, scale_factor=2.0)

    rule = eqsat_fx.rule(
        lambda x, w: F.conv2d(enlarged(x), w), inputs=[(2, 3, 4, 5), (6, 3, 1, 1)]
    )(lambda x, w: enlarged(F.conv2d(x, w)))
    args = torch.randn(2, 32, 16, 16), torch.randn(32, 32, 1, 1)
    report = eqsat_fx.explain(
        lambda x, w: F.conv2d(enlarged(x), w),
        *args,
        options={"rules": ["all", rule], "strict": True},
    )
    assert report.after.flops < report.before.flops / 3


@pytest.mark.parametrize("when_emitted", [False, True])
def test_a_rule_that_raises_is_dropped_alone_by_name(when_emitted):
    calls = []

    @eqsat_fx.rule(lambda x: x * x.sigmoid(), always=True)
    def brittle(x):
        calls.append(x.shape[-1])
        if calls.count(13) > when_emitted:
            raise KeyError("thirteen")
        return F.silu(x)

    def program(x, w):
        y = x @ w
        return (y * y.sigmoid())[-1] + 0

    args = torch.randn(400, 64), torch.randn(64, 13)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = eqsat_fx.optimize(program, args, rules=["all", brittle])
    (message,) = (str(x.message) for x in caught if x.category is eqsat_fx.OptimizationWarning)
    assert "the rule brittle raised KeyError" in message
    assert result.report.checks.left_out == ("brittle",)
    assert result.report.after.flops < result.report.before.flops / 100
    torch.testing.assert_close(result.module(*args), program(*args))


def test_an_approximation_needs_its_tolerance_and_is_marked():
    def by_tanh(x):
        return F.gelu(x, approximate="tanh")

    for tolerance in (0, 1e-5):
        with pytest.raises(eqsat_fx.FalseRuleError, match="tolerance="):
            eqsat_fx.rule(lambda x: F.gelu(x), tolerance=tolerance)(by_tanh)
    rule = eqsat_fx.rule(lambda x: F.gelu(x), tolerance=3e-3, always=True)(by_tanh)
    x = torch.randn(40, 50)
    result = eqsat_fx.optimize(lambda x: F.gelu(x) + 1, (x,), rules=["all", rule], strict=True)
    assert torch.equal(result.module(x), by_tanh(x) + 1) and rule.keeps_gradients
    assert "approximate to 0.003" in str(result.report) and "≈" in result.report._repr_html_()


@pytest.mark.parametrize(
    ("program", "says"),
    [
        (
            lambda x, w: x * (x.pow(2).sum(-1, True) + 1e-6).rsqrt() * w,
            "at sum_1, the pattern has mean where the program has sum",
        ),
        (
            lambda x, w: x * (x.pow(4).mean(-1, True) + 1e-6).rsqrt() * w,
            "at pow_1, pow is given [2] in the pattern, and [4] in the program",
        ),
        (lambda x, w: rms_norm(x, w, 0.1), None),
    ],
)
def test_why_not_names_the_nearest_miss(fused_rms, program, says):
    options = {"rules": ["all", fused_rms]}
    with eqsat_fx.explore(
        program, torch.randn(5, 16), torch.randn(16), options=options
    ) as explorer:
        explorer.saturate()
        assert explorer.why_not("mul_1").get("fused_rms") == says
