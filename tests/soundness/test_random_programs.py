"""A seeded sample of random programs. `make fuzz` runs many more."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eqsat_fx.rewrites import conditions
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.slices import Concat, concat
from eqsat_fx.rewrites.rules import RULES
from eqsat_fx.rewrites.terms.indexed import opened
from eqsat_fx.rewrites.terms.patterns import match, named
from tests.oracle import observe
from tests.soundness import stacked
from tests.soundness.accuracy import inaccuracies
from tests.soundness.declared import Trial, Variant
from tests.soundness.fuzz import COMPILED_ROUTES, FAST_ROUTES, Case, judge

SEEDED = {"derandomize": True, "deadline": None, "suppress_health_check": list(HealthCheck)}


def assert_equals_eager(case):
    verdict, faults, _ = judge(case)
    assert verdict != "wrong", f"{faults}\n{case}"


@settings(max_examples=60, **SEEDED)
@given(st.randoms(use_true_random=False))
def test_optimize(rng):
    assert_equals_eager(Case.drawn(rng, FAST_ROUTES))


@settings(max_examples=100, **SEEDED)
@given(st.randoms(use_true_random=False))
def test_optimize_on_hostile_values(rng):
    assert_equals_eager(Case.drawn(rng, FAST_ROUTES, hostile=True))


@settings(max_examples=40, **SEEDED)
@given(st.randoms(use_true_random=False))
def test_laws_hold_where_they_do_not_pay(rng):
    case = Case.drawn(rng, ["make_fx"])
    options = {"extraction": "greedy", "numerics": "fast", "node_limit": 400, "check": False}
    with mock.patch.object(conditions, "_pass_over"):
        assert_equals_eager(replace(case, options=options))


@pytest.mark.long
@settings(max_examples=20, **SEEDED)
@given(st.randoms(use_true_random=False))
def test_stacks_of_one_layer(rng):
    assert_equals_eager(Case.drawn(rng, COMPILED_ROUTES, draw=stacked.draw))


@pytest.mark.long
@pytest.mark.parametrize(("seed", "call"), [(142, ".chunk("), (780151, ".split(")])
def test_a_stack_in_which_the_sizes_of_a_split_become_numbers(seed, call):
    rng = random.Random(seed)
    rng.random(), rng.random(), rng.random()  # as the fuzzer does, to choose a route
    case = Case.drawn(rng, COMPILED_ROUTES, draw=stacked.draw)
    assert case.route == "dynamic" and call in str(case)
    assert_equals_eager(case)


@pytest.mark.long
def test_hostile_values_expose_laws_that_are_not_held_to_eagers_accuracy():
    for seed in range(2000):
        case = Case.drawn(random.Random(seed), ["make_fx"], hostile=True)
        if "@" in str(case) and "softmax" not in str(case):
            options = {"numerics": "fast", "extraction": "greedy", "check": False}
            if judge(replace(case, options=options))[0] == "wrong":
                return assert_equals_eager(case)
    pytest.fail("no loss of accuracy was noticed")


@pytest.mark.parametrize("route", COMPILED_ROUTES)
def test_backend(route):
    for hostile in (False, True):
        assert_equals_eager(Case.drawn(random.Random(f"{route} {hostile}"), [route], hostile))


planted = Family("planted", phase="recognise", loses=Loss.NONE)


@planted.rule(
    match(term=named("detach")),
    law="detach(x) = x",
    example=Example(lambda x: x * x.detach(), (3,)),
)
def drops_a_detach(term):
    f = opened(term)
    return f.operands[0].arranged(f.result)


@planted.rule(
    match(outer=named("cast").of(inner=named("cast"))),
    law="cast(cast(x)) = x",
    example=Example(lambda x: x.bfloat16().to(x.dtype).sin(), (3,)),
)
def drops_a_lossy_cast(outer, inner):
    f = opened(outer)
    (x,) = f.operands[0].open(inner).operands
    require(x.dtype == outer.dtype, "the dtype changes")
    return x.arranged(f.result)


@planted.rule(
    match(whole=Concat),
    law="cat(x, y) = cat(y, x)",
    example=Example(lambda x: torch.cat([x, x.sin()]).cos(), (3,)),
)
def swaps_pieces(whole):
    return concat(whole.operands[::-1], whole.op.rows)


@planted.rule(
    match(quotient=named("div").of(named("exp"), addition=named("add").of(named("sum")))),
    law="exp(x) / (sum(exp(x)) + c) = softmax(x)",
    example=Example(lambda x: x.exp() / (x.exp().sum(1, True) + 1), (3, 4)),
)
def overlooks_an_addend(quotient, addition):
    f = opened(quotient)
    z = f.operands[1].open(addition).operands[0]
    return f.on([f.operands[0], z]).arranged(f.result)


PLANTED = pytest.mark.parametrize(
    "rule",
    [drops_a_detach, drops_a_lossy_cast, swaps_pieces, overlooks_an_addend],
    ids=lambda rule: rule.name,
)


@PLANTED
def test_unsound_rule_is_caught_on_its_own_example(rule):
    assert any(Trial(rule, Variant(seed), rules=[*RULES, rule]).faults() for seed in range(3))


@PLANTED
def test_unsound_rule_is_caught_by_random_programs(rule):
    tell_tale = {drops_a_detach: "detach", drops_a_lossy_cast: "* 3).", swaps_pieces: "cat"}
    for seed in range(2000):
        case = Case.drawn(random.Random(seed), FAST_ROUTES)
        # Drawing is cheap, so only programs on which the rule might fire are run.
        if tell_tale.get(rule, "True) + 1)") in str(case):
            options = {"rules": ["all", rule], "extraction": "greedy", "check": False}
            verdict, faults, _ = judge(replace(case, options=options))
            if verdict == "wrong" and any("values" in fault for fault in faults):
                return
    pytest.fail("the planted rule went unnoticed")


@pytest.mark.parametrize(("floor", "is_accurate"), [(0, True), (1e-13, False)])
def test_the_reference_is_trusted_no_further_than_its_own_rounding(floor, is_accurate):
    def observed(function, nudge=0, exactly=False):
        x = torch.full((8,), -22.0, dtype=torch.float64 if exactly else torch.float32)
        return observe(lambda: (function, [x]), lambda f: f, False)

    eager = partial(observed, lambda x: 1 - x.tanh() ** 2)
    ours = observed(lambda x: x.cosh() ** -2 + floor)
    assert (not inaccuracies(eager, eager(), ours, torch.float32)) == is_accurate
