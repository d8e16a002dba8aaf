"""What only our own CPU kernel can fuse, and the attention rules on their way to it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from eqsat_fx.rewrites.rules import RULES
from eqsat_fx.rewrites.target.description import reference
from tests.oracle import differences
from tests.rebuilt import FUSED, Optimized, Rebuilt
from tests.rewrites.attention.attention_cases import ALLOWED, CASES, F32, excess, fusing, leaf
from tests.soundness.declared import Trial
from tests.soundness.test_rules import hostile_variants, variants

STEPS = "scale_scores", "bias_scores", "fill_scores", "softmax_of_scores", "hide_weights"


@pytest.mark.parametrize("rule", [x for x in RULES if x.name in STEPS], ids=lambda x: x.name)
def test_each_step_of_a_spelling_holds_on_it(rule):
    for variant in (*variants(rule, 0), *hostile_variants(rule, 0)):
        trial = Trial(rule, replace(variant, for_inductor=True))
        assert not trial.faults(), variant


def qkv(length=200):
    return [leaf(2, 3, length, 32, dtype=F32) for _ in "qkv"]


PROGRAMS = {
    "a soft cap": (lambda q, k, v, b: ((q @ k.mT / 9).tanh() * 5).softmax(-1) @ v, ()),
    "a learned bias": (lambda q, k, v, b: (q @ k.mT / 6 + b).softmax(-1) @ v, (3, 200, 200)),
    "a learned bias for each key": (lambda q, k, v, b: (q @ k.mT / 6 + b).softmax(-1) @ v, (200,)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_chosen_for(name):
    (function, shape), rebuilt = PROGRAMS[name], Rebuilt()

    def make():
        return function, [*qkv(), torch.randn(shape, requires_grad=bool(shape))]

    assert not differences(make, rebuilt, True)
    assert (rebuilt.operators["trained_attention"], rebuilt.operators["bmm"]) == (1, 0)


@pytest.mark.parametrize("is_torch_slower", [False, True])
def test_a_call_of_sdpa_trains_on_it_where_torch_multiplies_slower(is_torch_slower, request):
    if is_torch_slower:
        request.getfixturevalue("fast_matmuls")
    rebuilt = Rebuilt()
    assert not differences(lambda: (F.scaled_dot_product_attention, qkv()), rebuilt, True)
    assert rebuilt.operators["trained_attention"] == is_torch_slower


@pytest.mark.parametrize("operand, value", [(0, -torch.inf), (1, torch.inf)])
def test_an_infinite_score_spoils_no_more_gradients_than_in_sdpa(operand, value, fast_matmuls):
    tensors, rebuilt = qkv(), Rebuilt()
    tensors[operand].data[0, 0, 180, 3] = value
    attend = F.scaled_dot_product_attention
    eager, ours = (
        torch.autograd.grad(f(*tensors).sum(), tensors) for f in (attend, rebuilt(attend))
    )
    assert rebuilt.operators["trained_attention"] == 1
    for expected, found in zip(eager, ours):
        torch.testing.assert_close(found[expected.isfinite()], expected[expected.isfinite()])


def test_it_reads_projections_where_a_merged_matmul_leaves_them():
    def function(x, *weights):
        q, k, v = (F.linear(x, w).unflatten(2, (2, -1)).transpose(1, 2) for w in weights)
        return (q @ k.mT).softmax(-1) @ v

    def make():
        return function, [leaf(2, 200, 64, dtype=F32), *(torch.randn(64, 64) / 20 for _ in "qkv")]

    rebuilt = Rebuilt(cost=lambda operation: float(operation.name == "contract"))
    assert not differences(make, rebuilt, True)
    (call,) = (x for x in rebuilt.graphs[0].graph.nodes if "trained_attention" in str(x.target))
    assert len({x.meta["val"].untyped_storage()._cdata for x in call.args[:3]}) == 1


def test_its_masks_lie_along_the_keys():
    def function(q, k, v, real):
        seen = torch.ones(200, 200, dtype=torch.bool).tril(1) & real[:, None, None]
        hidden = torch.where(seen, 0.0, -1e30).bool()
        return (q @ k.mT).masked_fill(hidden, -1e30).softmax(-1) @ v

    rebuilt = Rebuilt(cost=fusing, skip=["rows"])
    assert not differences(lambda: (function, [*qkv(), torch.rand(2, 200) < 0.7]), rebuilt, True)
    (call,) = (x for x in rebuilt.graphs[0].graph.nodes if "trained_attention" in str(x.target))
    assert [x.meta["val"].stride(-1) for x in call.args[3:5]] == [1, 1]


def causal_and_padded(spelling, low):
    def function(q, k, v, real):
        s, past = q @ k.mT / 6, torch.ones(200, 200, dtype=torch.bool).tril()
        masked = {
            "added": lambda: s + torch.where(past & real, 0, low).to(s.dtype),
            "filled": lambda: s.masked_fill(~(past & real), low),
            "filled, then added": lambda: s.masked_fill(~past, low) + (~real * low).to(s.dtype),
        }
        return masked[spelling]().softmax(-1) @ v

    return function


@pytest.mark.parametrize(
    ("spelling", "dtype", "low", "training"),
    [
        ("added", F32, torch.finfo(F32).min, False),
        ("added", torch.float16, -6e4, True),
        ("filled", torch.bfloat16, -1e4, False),
        ("filled, then added", F32, -1e9, True),
    ],
)
def test_a_causal_and_padded_mask_is_never_square(spelling, dtype, low, training):
    def make():
        real = torch.arange(200) >= torch.tensor([0, 37]).view(2, 1, 1, 1)
        tensors = [x.detach().to(dtype).requires_grad_() for x in qkv()]
        return causal_and_padded(spelling, low), [*tensors, real]

    rebuilt = Rebuilt(skip=["rows"], target=multiplying_halves_at(1 / 16))
    assert not differences(make, rebuilt, training)
    (call,) = (x for x in rebuilt.graphs[0].graph.nodes if str(x.target).startswith("eqsat."))
    assert {x.meta["val"].size(2) for x in call.args[3:9] if x} == {1}


def multiplying_halves_at(lead):
    cpu = reference("cpu")
    rates = dict.fromkeys(["bfloat16", "float16"], lead * cpu.rates.float32)
    return replace(cpu, kernels=("native",), rates=replace(cpu.rates, **rates))


@pytest.mark.parametrize("is_added_first", [False, True])
def test_a_mask_in_half_precision_absorbs_scores_only_if_they_are_not_yet_widened(is_added_first):
    def function(q, k, v, mask):
        s = (q @ k.mT / 16).masked_fill(torch.arange(200) < 0, -torch.inf)
        s = (s + mask).float() if is_added_first else s.float() + mask
        return s.softmax(-1).to(v.dtype) @ v

    def make():
        return function, [x.detach().bfloat16() for x in (*qkv(), torch.full([200], -1e4))]

    rebuilt = Rebuilt(target=multiplying_halves_at(1 / 16))
    assert not differences(make, rebuilt, False)
    assert rebuilt.operators["attention"] == 1


@pytest.mark.parametrize(
    "name",
    ["float32_bias_beyond_float16", "keys_and_values_far_from_zero", "empty_rows_added_in_float16"],
)
def test_half_precision_is_trained_as_exactly_as_in_eager(name):
    rebuilt = Rebuilt(cost=fusing)
    assert excess(CASES[name], rebuilt, True) <= ALLOWED
    assert rebuilt.operators["trained_attention"]


@pytest.mark.parametrize(
    ("lead", "numerics", "fused"), [(1 / 16, "rounding", 1), (4, "rounding", 0), (4, "fast", 1)]
)
def test_the_rates_decide_who_trains_under_autocast(lead, numerics, fused):
    """torch's backward is inexact on large scores, so by default it stays unfused instead."""

    def function(q, k, v, real):
        with torch.autocast("cpu"):
            return (q @ k.mT / 16 + torch.where(real, 0, -1e30)).softmax(-1) @ v

    rebuilt = Rebuilt(skip=["rows"], target=multiplying_halves_at(lead), numerics=numerics)
    assert not differences(lambda: (function, [*qkv(), torch.rand(200) < 0.7]), rebuilt, True)
    assert (rebuilt.operators[FUSED], rebuilt.operators["trained_attention"]) == (fused, lead < 1)


def dropping(q, k, v):
    return F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True), 0.4)


def test_dropouts_draw_from_our_generator_and_the_backward_sees_the_same_masks():
    rebuilt, (q, k, v) = Rebuilt(), qkv()
    compiled = rebuilt(dropping)

    def run(seed):
        torch.manual_seed(seed)
        return compiled(q, k, v)

    out, incoming = run(0), torch.randn_like(v)
    assert out.equal(run(0)) and not out.equal(run(1))
    assert (out[:, :, 9:] == 0).float().mean().item() == pytest.approx(0.4, abs=0.01)
    (dv,) = torch.autograd.grad(out, v, incoming)  # the result is linear in v
    torch.testing.assert_close((dv * v).sum(), (out * incoming).sum(), rtol=1e-4, atol=1e-3)
    assert (rebuilt.operators["trained_attention"], rebuilt.operators["dropout_mask"]) == (1, 1)


def test_fallback_random_keeps_the_numbers_of_eager():
    with torch._inductor.config.patch(fallback_random=True):
        assert not differences(lambda: (dropping, qkv()), Rebuilt(), True)


def test_through_inductor_dropout_keeps_the_mean_and_a_reentrant_checkpoint_its_masks():
    compiled = torch.compile(dropping, backend="eqsat", options={"strict": True})
    q, k, _ = qkv()
    out = compiled(q, k, v := torch.ones_like(q, requires_grad=True))
    assert out.mean().item() == pytest.approx(1, abs=0.02)
    assert torch.autograd.grad(out.sum(), v)[0].mean().item() == pytest.approx(out.mean().item())

    out = checkpoint(compiled, q, k, v, use_reentrant=True)
    (out * (incoming := torch.randn_like(out))).sum().backward()
    torch.testing.assert_close(v.grad.sum(), (out * incoming).sum(), rtol=1e-4, atol=1e-2)


def large_scores(spread):
    def function(q, k, v):
        return (q @ k.mT * 0.3).softmax(-1) @ v

    return lambda: (
        function,
        [(torch.randn(1, 2, 600, 64) * x).requires_grad_() for x in (spread, spread, 1)],
    )


@pytest.mark.parametrize("spread", [10, 100])
def test_large_scores_are_trained_as_exactly_as_in_eager(spread):
    rebuilt = Rebuilt(cost=fusing)
    assert excess(large_scores(spread), rebuilt, True) <= ALLOWED
    assert rebuilt.operators["trained_attention"]


def test_in_a_checkpoint_rows_that_one_large_score_rules_are_as_exact_as_in_eager():
    def attention(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def make():
        k = torch.eye(64).repeat(2, 1, 1)
        q = 3000 * k + 2993 * k.roll(1, 1) + torch.randn_like(k)
        args = [x.requires_grad_() for x in (q, k, torch.randn_like(k))]
        return lambda *args: checkpoint(attention, *args, use_reentrant=False), args

    rebuilt = Rebuilt(cost=fusing)
    assert excess(make, rebuilt, True) <= ALLOWED
    assert (rebuilt.operators["attention_backward"], rebuilt.operators["bmm"]) == (1, 0)


def test_the_heads_of_a_batch_of_one_are_trained_without_copies():
    def function(x, w):
        q, k, v = (y.transpose(1, 2) for y in F.linear(x, w).view(1, 200, 3, 4, 16).unbind(2))
        return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2) @ w.T

    def make():
        return function, [leaf(1, 200, 64, dtype=F32), torch.randn(192, 64) / 20]

    rebuilt = Rebuilt(cost=fusing)
    assert not differences(make, rebuilt, True)
    (call,) = (x for x in rebuilt.graphs[0].graph.nodes if "trained_attention" in str(x.target))
    assert call.meta["val"].shape == (1, 200, 4, 16)


def test_on_torchs_kernel_huge_scores_round_alike_in_both_passes():
    (function, args), wrap = large_scores(1e4)(), Optimized(cost=fusing)
    got, want = (torch.autograd.grad(f(*args).sum(), args) for f in (wrap(function), function))
    assert wrap.operators[FUSED] and all(x.isfinite().all() for x in got)
    torch.testing.assert_close(got[2], want[2])
