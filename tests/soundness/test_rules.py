"""Every rule, from its declaration. `EQSAT_ROUNDS=20` tries twenty times as many inputs."""

import math
import os
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import product

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx.engine import Engine
from eqsat_fx.inputs.graph import job_for
from eqsat_fx.options import Options
from eqsat_fx.rewrites.rules import RULES
from tests.soundness.declared import Trial, Variant
from tests.soundness.symbolic import GuardFails

pytestmark = pytest.mark.usefixtures("fast_matmuls", "small_blocks")
ROUNDS = int(os.environ.get("EQSAT_ROUNDS", 1))
ON_CPU = [rule for rule in RULES if rule.example.device == "cpu"]


def each(rules):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: rule.name)


@cache
def home(rule):
    """The first setting in which the rule fires: some need float32, Inductor or inference."""
    dtypes = torch.float64, torch.float32
    for gradients, for_inductor, dtype in product((True, False), (False, True), dtypes):
        trial = Trial(rule, Variant(dtype=dtype, gradients=gradients, for_inductor=for_inductor))
        trial.optimized(*trial.make())
        if trial.report.applied.get(rule.name):
            return trial.variant
    return Variant(custom_ops=True)  # for what stands in for our C++ kernels


def variants(rule, seed):
    like = partial(replace, home(rule), seed=seed)
    yield like(resized=True, gradients=False)
    yield like(resized=True, edge_size=1, dtype=torch.float32)
    yield like(resized=True, edge_size=0)
    yield like(resized=True, dtype=torch.bfloat16, numerics="rounding")
    yield like(edge_value=math.nan)
    yield like(edge_value=(-math.inf, math.inf, 0.0)[seed % 3])


def hostile_variants(rule, seed):
    like = partial(replace, home(rule), seed=seed, numerics="rounding", dtype=torch.float32)
    far = (1, 0), (1, 1e4), (1, -1e4)
    yield like(spread=far)
    yield like(spread=far, frozen=True)
    yield like(spread=((1, 0), (1, 40), (1, -40)), dtype=torch.bfloat16)
    yield like(spread=((1, 0), (1, 8)), autocast=torch.bfloat16)
    if runs_in_float16(rule.example):
        limits = (1e-3, 0), (300, 0), (1e4, 0)
        yield like(spread=limits, dtype=torch.float16, frozen=seed % 2 == 1)


def runs_in_float16(example):
    """Eager rejects a constant such as -1e9."""
    try:
        example.function(*(torch.ones(shape, dtype=torch.float16) for shape in example.shapes))
    except RuntimeError:
        return False
    return True


def test_names_are_unique():
    assert len({rule.name for rule in RULES}) == len(RULES)


@each(ON_CPU)
def test_rule_fires_on_its_example_and_its_result_equals_eager(rule):
    for seed in range(8):
        trial = Trial(rule, replace(home(rule), seed=seed))
        assert not trial.faults()
        assert trial.report.applied.get(rule.name), "the rule does not fire on its example"
        if trial.reached_the_result:
            return
    pytest.fail("no choice of costs makes the rule's result run")


@each([rule for rule in RULES if rule not in ON_CPU])
def test_rule_for_another_device_fires_on_fake_tensors(rule, triton_offered):
    with FakeTensorMode():
        args = [torch.empty(shape, device=rule.example.device) for shape in rule.example.shapes]
    job = job_for(make_fx(rule.example.function, pre_dispatch=True)(*args), args)
    applied = Counter()
    for stage in ("forward", "inference"):
        inside_inductor = replace(job, stage=stage, for_inductor=True, portable=False)
        with closing(Engine(inside_inductor, Options())) as engine, engine.active("saturate"):
            engine.encode()
            list(engine.saturation)
            applied += engine.saturation.applied
    assert applied[rule.name]


@each(ON_CPU)
def test_rule_holds_for_other_sizes_strides_dtypes_and_values(rule):
    for seed in range(ROUNDS):
        for variant in variants(rule, seed):
            trial = Trial(rule, variant)
            advice = "If only gradients differ, and must, declare keeps_gradients=False."
            assert not trial.faults(), (variant, trial.shapes, trial.layouts, advice)


@each(ON_CPU)
def test_rule_is_as_accurate_as_eager_on_hostile_values(rule):
    for seed in range(ROUNDS):
        for variant in hostile_variants(rule, seed):
            trial = Trial(rule, variant)
            assert not trial.faults(), (variant, trial.spreads)


@each(ON_CPU)
def test_rule_holds_when_symbolic_sizes_change(rule):
    """An example that spells out a size is called again at the same one."""
    for seed in range(ROUNDS):
        trial = Trial(rule, replace(home(rule), seed=seed, resized=True, symbolic=True))
        try:
            assert not trial.faults(), trial.shapes
        except GuardFails:
            trial.shapes = rule.example.shapes
            assert not trial.faults()


@each([rule for rule in ON_CPU if rule.exact])
def test_exact_rule_keeps_every_bit(rule):
    trial = Trial(rule, Variant(edge_value=-0.0))
    assert not trial.faults(numerics="exact")
    assert trial.report.applied.get(rule.name)
    for seed in range(2 * ROUNDS):
        variant = Variant(seed, resized=True, dtype=torch.float32, edge_value=math.nan)
        assert not Trial(rule, variant).faults(numerics="exact"), variant
