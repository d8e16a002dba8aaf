"""Every rule, from its declaration. `EQSAT_ROUNDS=20` tries twenty times as many inputs."""

import math
import os

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from eqsat_fx.rewrites.rules import RULES
from tests.soundness.declared import Trial, Variant

ROUNDS = int(os.environ.get("EQSAT_ROUNDS", 1))
ON_CPU = [rule for rule in RULES if rule.example.device == "cpu"]


def each(rules):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: rule.name)


def variants(seed):
    yield Variant(seed, resized=True, gradients=False)
    yield Variant(seed, resized=True, edge_size=1, dtype=torch.float32)
    yield Variant(seed, resized=True, edge_size=0)
    yield Variant(seed, resized=True, dtype=torch.bfloat16)
    yield Variant(seed, edge_value=math.nan)
    yield Variant(seed, edge_value=(-math.inf, math.inf, 0.0)[seed % 3])


def test_names_are_unique():
    assert len({rule.name for rule in RULES}) == len(RULES)


@each(ON_CPU)
def test_rule_fires_on_its_example_and_its_result_equals_eager(rule):
    for seed in range(8):
        trial = Trial(rule, Variant(seed))
        assert not trial.faults()
        assert trial.report.applied.get(rule.name), "the rule does not fire on its example"
        if trial.reached_the_result:
            return
    pytest.fail("no choice of costs makes the rule's result run")


@each([rule for rule in RULES if rule not in ON_CPU])
def test_rule_for_another_device_fires_on_fake_tensors(rule):
    trial = Trial(rule, Variant(gradients=False))
    with FakeTensorMode():
        args = [torch.empty(shape, device=rule.example.device) for shape in trial.shapes]
    trial.optimized(rule.example.function, args)
    assert trial.report.applied.get(rule.name)


@each(ON_CPU)
def test_rule_holds_for_other_sizes_strides_dtypes_and_values(rule):
    for seed in range(ROUNDS):
        for variant in variants(seed):
            trial = Trial(rule, variant)
            assert not trial.faults(), (variant, trial.shapes, trial.layouts)


@each([rule for rule in ON_CPU if rule.exact])
def test_exact_rule_keeps_every_bit(rule):
    trial = Trial(rule, Variant(edge_value=-0.0))
    assert not trial.faults(numerics="exact")
    assert trial.report.applied.get(rule.name)
    for seed in range(2 * ROUNDS):
        variant = Variant(seed, resized=True, dtype=torch.float32, edge_value=math.nan)
        assert not Trial(rule, variant).faults(numerics="exact"), variant
