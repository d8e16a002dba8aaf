import egglog
import pytest
import torch
import torch.nn.functional as F

import eqsat_fx
from eqsat_fx.dsl import Tensor
from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt


@torch.library.custom_op("notebook_tests::rms_norm", mutates_args=())
def rms_kernel(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    assert x.is_contiguous() and x.dim() == 2
    return F.rms_norm(x, weight.shape, weight, 1e-6)


rms_kernel.register_fake(lambda x, weight: torch.empty_like(x))


def scaled(x, weight, eps=1e-6, dim=-1):
    return x * (x.pow(2).mean(dim, keepdim=True) + eps).rsqrt() * weight


def rms_norm(x, weight):
    return scaled(x, weight)


def gated(x):
    return x * x.sigmoid()


@pytest.fixture(scope="module")
def fused_rms():
    @eqsat_fx.rule(rms_norm, inputs=[(4, 8), (8,)], always=True)
    def fused_rms(x, weight):
        return rms_kernel(x, weight)

    return fused_rms


@pytest.fixture(scope="module")
def exp_of_sum():
    @eqsat_fx.rule(lambda a, b: a.exp() * b.exp())
    def exp_of_sum(a, b):
        return (a + b).exp()

    return exp_of_sum


def case(function, *shapes, grad=True):
    return lambda: (function, [torch.randn(shape, requires_grad=grad) for shape in shapes])


def fired(rule, make):
    """How often `optimize` chose the rule, once its result is found to equal eager's."""
    optimized = Optimized(rules=["all", rule])
    assert differences(make, optimized, grad=True) == []
    return sum(rewrite.rule == rule.name for rewrite in optimized.result.report.rewrites)


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda a, b: a.exp() * b.exp(), [(3, 40, 50), (3, 40, 50)]),
        (lambda a, b: a.exp().t() * b.exp().reshape(50, 40), [(40, 50), (2000,)]),
        (lambda a, b: a.exp() * b.exp(), [(400, 2), (400, 1)]),
    ],
    ids=["another rank", "views", "broadcast"],
)
def test_a_rule_matches_at_other_shapes(exp_of_sum, function, shapes):
    assert fired(exp_of_sum, case(function, *shapes)) == 1


def test_cost_may_decide_against_a_rule(exp_of_sum):
    def outer(a, b):
        return a.exp() * b.exp()

    a, b = torch.randn(500, 1), torch.randn(500)
    report = eqsat_fx.explain(outer, a, b, options={"rules": ["all", exp_of_sum], "strict": True})
    assert report.applied["exp_of_sum"] and not report.rewrites


def test_a_rule_runs_without_the_built_in_ones(exp_of_sum):
    optimized = Optimized(rules=[exp_of_sum])
    make = case(lambda a, b: a.exp() * b.exp(), (40, 50), (40, 50))
    assert differences(make, optimized, grad=True) == []
    assert optimized.operators["exp"] == 1


@pytest.mark.parametrize(
    "function, shapes, count",
    [
        (rms_norm, [(2, 5, 16), (16,)], 1),
        (lambda x, w: w * ((1e-6 + (x**2.0).mean(-1, True)).rsqrt() * x), [(5, 16), (16,)], 1),
        (lambda x, w: scaled(x, w[:, None], dim=1), [(2, 16, 5), (16,)], 1),
        (lambda x, w: scaled(x, w, eps=1e-2), [(5, 16), (16,)], 0),
        (lambda x, w: scaled(x, w, dim=0), [(16, 16), (16,)], 0),
        (rms_norm, [(5, 16), (5, 16)], 0),
        (lambda x, y, w: x * (y.pow(2).mean(-1, True) + 1e-6).rsqrt() * w, [(4, 4), (4, 4), 4], 0),
        (lambda x, w: x.t() * (x.pow(2).mean(-1, True) + 1e-6).rsqrt() * w, [(4, 4), 4], 0),
    ],
    ids=["3-d", "commuted", "channels", "eps", "axis", "full weight", "two inputs", "transposed"],
)
def test_a_custom_operator_replaces_its_pattern_and_no_near_miss(
    fused_rms, function, shapes, count
):
    assert fired(fused_rms, case(function, *shapes, grad=False)) == count


def test_an_operator_with_no_backward_stays_out_of_training(fused_rms):
    assert fired(fused_rms, case(rms_norm, (5, 16), (16,))) == 0


def test_the_backend_keeps_sizes_symbolic(fused_rms):
    rebuilt = Rebuilt(dynamic=True, rules=["all", fused_rms])
    compiled = rebuilt(lambda x, w: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * w)
    for shape in [(3, 5, 16), (4, 7, 24)]:
        x, w = torch.randn(shape), torch.randn(shape[-1])
        torch.testing.assert_close(compiled(x, w), rms_norm(x, w))
    assert rebuilt.compiles == 1 and rebuilt.operators["rms_norm"] == 1


@pytest.mark.parametrize("grad", [False, True])
def test_a_pattern_that_inductor_decomposes_is_found_in_the_backend(grad):
    @eqsat_fx.rule(lambda a, b: F.gelu(a) * b, always=True)
    def by_erfc(a, b):
        return a * b * torch.erfc(a * -(0.5**0.5)) / 2

    rebuilt = Rebuilt(rules=["all", by_erfc])
    make = case(lambda x: F.gelu(x[:, :8]) * x[:, 8:], (4, 16))
    assert differences(make, rebuilt, grad) == []
    assert rebuilt.operators["erfc"] >= 1 and not rebuilt.operators["erf"]


def test_a_pattern_may_hold_matmuls_and_slices():
    def swiglu(x, w):
        gate, up = (x @ w).chunk(2, -1)
        return F.silu(gate) * up

    @eqsat_fx.rule(swiglu, inputs=[(3, 5), (5, 8)], always=True)
    def by_glu(x, w):
        y = x @ w
        gate, up = y.chunk(2, -1)
        return gate * F.glu(torch.cat([up, gate], -1))

    assert fired(by_glu, case(lambda x, w: swiglu(x, w.t()), (2, 7, 6), (20, 6))) == 1


def test_the_condition_decides():
    rule = eqsat_fx.rule(
        lambda x: x.sum(-1) / 8, inputs=[(3, 8)], when=lambda x: x.shape[-1] == 8, always=True
    )(lambda x: x.mean(-1))
    assert fired(rule, case(lambda x: x.sum(-1) / 8, (5, 8))) == 1
    assert fired(rule, case(lambda x: x.sum(-1) / 8, (5, 9))) == 0

    rebuilt = Rebuilt(dynamic=True, rules=["all", rule])
    compiled = rebuilt(lambda x: x.sum(-1) / 8)
    for x in (torch.randn(5, 8), torch.randn(5, 9)):
        torch.testing.assert_close(compiled(x), x.sum(-1) / 8)
    assert rebuilt.compiles == 1


def test_other_gradients_keep_a_rule_from_running_before_autograd():
    rule = eqsat_fx.rule(gated, always=True)(lambda x: x * x.sigmoid().detach())
    assert not rule.keeps_gradients
    assert fired(rule, case(gated, (4, 4))) == 0


@pytest.mark.parametrize(
    "before, after, says",
    [
        (gated, lambda x: F.gelu(x), "the pattern gives .* and the replacement"),
        (lambda x: x.pow(2).sqrt(), lambda x: x * 1, "the pattern gives"),
        (lambda x: x.pow(2).log(), lambda x: 2 * x.log(), "replacement nan"),
        (lambda x: x.mean(-1), lambda x: x.sum(-1) / 6, "the pattern gives"),
        (lambda x: x.sum(-1), lambda x: x.sum(-1, keepdim=True), r"f32\[6, 1\]"),
        (gated, lambda x: F.silu(x).double(), "f64"),
        (gated, lambda x: F.silu(x, inplace=True), "writes to an argument"),
        (gated, lambda x: F.silu(x.view(36)).view(6, 6), "raises RuntimeError"),
    ],
    ids=["values", "sign", "nan", "one size only", "shape", "dtype", "mutation", "raises"],
)
def test_a_false_rule_is_refused_with_a_counterexample(before, after, says):
    with pytest.raises(eqsat_fx.FalseRuleError, match=says) as refused:
        eqsat_fx.rule(before)(after)
    (x,) = refused.value.inputs
    with pytest.raises((AssertionError, RuntimeError)):
        given = x.clone()
        torch.testing.assert_close((after(given), given), (before(x), x))


@pytest.mark.parametrize(
    "declare, says",
    [
        (lambda: eqsat_fx.rule(3), "must be a function"),
        (lambda: eqsat_fx.rule(gated)(torch.ones(2)), "needs the pattern"),
        (lambda: eqsat_fx.rule(gated, inputs=(4, 4))(gated), "a shape for each argument"),
        (lambda: eqsat_fx.rule(gated, when=lambda x: x.dim() == 3)(gated), "its own inputs"),
        (lambda: eqsat_fx.rule(gated, when=lambda x: x.min() > 0)(gated), "not their values"),
        (lambda: eqsat_fx.rule(lambda x: (x, x))(gated), "one tensor, not a tuple"),
        (lambda: eqsat_fx.rule(lambda x: x + torch.rand_like(x))(gated), "aten.rand_like.*random"),
        (lambda: eqsat_fx.rule(lambda x: x.t().t())(gated), "nothing but a view"),
        (lambda: eqsat_fx.rule(lambda x, y: x.sin())(lambda x, y: x.sin()), "all of its arguments"),
    ],
)
def test_a_declaration_that_cannot_work_says_why(declare, says):
    with pytest.raises((TypeError, ValueError), match=says):
        declare()


def test_declaring_a_rule_draws_none_of_the_users_random_numbers():
    state = torch.get_rng_state()
    eqsat_fx.rule(gated)(lambda x: F.silu(x))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_rule_in_egglogs_dsl():
    x, y = egglog.vars_("x y", Tensor)
    rule = eqsat_fx.rule(egglog.rewrite(x.exp() ** 2 / y.exp()).to((2 * x - y).exp()), name="ratio")
    assert fired(rule, case(lambda a, b: a.exp() ** 2 / b.exp(), (30, 40), (30, 40))) == 1
    with pytest.raises(eqsat_fx.FalseRuleError):
        eqsat_fx.rule(egglog.rewrite(x @ y).to(y @ x), name="commute")
    with pytest.raises(ValueError, match="does not bind y"):
        eqsat_fx.rule(egglog.rewrite(x.exp()).to(y), name="unbound")
    with pytest.raises(ValueError, match="one-way"):
        eqsat_fx.rule(egglog.birewrite(x + y).to(y + x), name="both_ways")
