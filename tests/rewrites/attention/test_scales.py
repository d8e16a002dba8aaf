"""Scales that neither q nor k can carry, and shifts that turn the scores round."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from eqsat_fx.rewrites.laws.rule import Example
from eqsat_fx.rewrites.rules.attention import QKV, multiply_scores
from tests.oracle import differences
from tests.rebuilt import FUSED, Optimized, Rebuilt
from tests.rewrites.attention.attention_cases import ALLOWED, F16, F32, excess, fusing, leaf
from tests.soundness.declared import Trial
from tests.soundness.test_rules import hostile_variants, variants

L = 64


def qkv(dtype=F32, depth=16):
    return [leaf(2, 3, L, depth, dtype=dtype) for _ in "qkv"]


def first_gpt(s, m):
    return s * m - 1e4 * (1 - m)


PROGRAMS = {
    "a mask of 0 and 1": (first_gpt, lambda: torch.ones(L, L).tril(-1)),
    "a learned scale between fills": (
        lambda s, m: (s.masked_fill(m > 1, -3) / m).masked_fill(m.abs() < 0.5, -math.inf),
        lambda: leaf(3, L, L, dtype=F32),
    ),
    "a cap for each head": (lambda s, m: (s / 9).tanh() * m, lambda: leaf(3, 1, 1, dtype=F32)),
    "the maximum less the scores": (lambda s, m: s.amax(-1, True) - s, lambda: torch.zeros(())),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_fused(name):
    adjusted, mask = PROGRAMS[name]

    def fn(q, k, v, m):
        return adjusted(q @ k.mT / 4, m).softmax(-1) @ v

    rebuilt = Rebuilt(["forward"], cost=fusing)
    assert not differences(lambda: (fn, [*qkv(), mask()]), rebuilt, True)
    assert (rebuilt.operators["trained_attention"], rebuilt.operators["bmm"]) == (1, 0)


def test_the_law_holds_for_any_mask():
    example = Example(lambda q, k, v, m: first_gpt(q @ k.mT, m).softmax(-1) @ v, *QKV, (5, 6))
    rule = replace(multiply_scores, example=example)
    for variant in (*variants(rule, 0), *hostile_variants(rule, 0)):
        assert not Trial(rule, replace(variant, for_inductor=True)).faults(), variant


def test_no_key_is_skipped_where_the_gain_lets_a_score_outweigh_its_mask():
    def make():
        fn = lambda q, k, v, m: first_gpt(q @ k.mT, m).softmax(-1) @ v  # noqa: E731
        return fn, [*qkv(torch.float64), 1e4 + torch.arange(L * L).view(L, L).double() % 3]

    rebuilt = Rebuilt(cost=fusing)
    assert not differences(make, rebuilt, False)
    assert rebuilt.operators["attention"] == 1


def test_float16_takes_a_scale_for_each_head_that_q_could_not_hold():
    def make():
        q, k, v = (x.detach() for x in qkv(F16))
        fn = lambda q, k, v, t: (q @ k.mT * t).softmax(-1) @ v  # noqa: E731
        return fn, [q * 1e3, k / 1e4, v, torch.tensor([1, 30, 100], dtype=F16).view(3, 1, 1)]

    rebuilt = Rebuilt(cost=fusing)
    assert excess(make, rebuilt, False) <= ALLOWED
    assert rebuilt.operators["attention"] == 1


@pytest.mark.parametrize("is_built", [False, True])
def test_torchs_kernel_takes_only_a_multiplied_mask_that_is_provably_causal(is_built):
    def fn(q, k, v, m):
        return first_gpt(q @ k.mT, torch.ones(L, L).tril() if is_built else m).softmax(-1) @ v

    optimized = Optimized(cost=fusing)
    assert not differences(lambda: (fn, [*qkv(), torch.ones(L, L).tril()]), optimized, True)
    assert optimized.operators[FUSED] == is_built


@pytest.mark.parametrize("kernel", ["ours", "torch's"])
def test_sdpa_is_improved_at_a_symbolic_head_size(kernel, request):
    def fn(q, k, v):
        past = torch.ones(q.size(2), q.size(2), dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(q, k, v, past)

    def by_flops(operation):
        return operation.flops * operation.name.endswith("attention")

    if kernel != "ours":
        request.getfixturevalue("without_native")
    rebuilt = Rebuilt(dynamic=True, cost=by_flops)
    compiled = rebuilt(fn)
    for depth in (16, 40):
        make = lambda n=depth: (fn, [leaf(2, 3, 300, n, dtype=F32) for _ in "qkv"])  # noqa: E731
        assert not differences(make, lambda _: compiled, False)
    (call,) = (x for x in rebuilt.graphs[0].graph.nodes if "attention" in str(x.target))
    assert rebuilt.compiles == 1 and any(x is True for x in call.args[4:])
    assert ("eqsat" in str(call.target)) == (kernel == "ours")
