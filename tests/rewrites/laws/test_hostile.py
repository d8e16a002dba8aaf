"""The contract's accuracy, on programs that a law of the reals spoils."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import eqsat_fx
from bench.accuracy import measured
from eqsat_fx.rewrites.conditions import REFUSED
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.rules import RULES
from eqsat_fx.rewrites.terms.patterns import match, named
from tests.costs import favouring_fusion
from tests.rebuilt import Rebuilt
from tests.rewrites.laws.hostile import CASES, excess


def frozen(program):
    return lambda *inputs: eqsat_fx.optimize(program, inputs, freeze=True, strict=True).module(
        *inputs
    )


@pytest.mark.parametrize("mode", ["inference", "training", "frozen"])
@pytest.mark.parametrize("name", CASES)
def test_rebuilt_graph_is_as_accurate_as_eager(name, mode):
    wrap = frozen if mode == "frozen" else Rebuilt()
    assert excess(CASES[name], wrap, mode == "training") <= 4


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("small_table_under_autocast", "training"),
        ("edge_offsets_in_bfloat16", "inference"),
        ("norm_after_transposed_convolution", "frozen"),
        ("update_of_a_residual_far_from_origin", "inference"),
        ("update_of_many_residuals_far_from_origin", "inference"),
    ],
)
def test_inductor_keeps_that_accuracy(name, mode):
    assert measured(name, mode, "eqsat") <= 4
    assert not config.freezing


@pytest.mark.parametrize("name", ["edge_offsets_far_from_origin", "sum_of_small_residuals"])
def test_fast_numerics_keep_their_freedom(name):
    assert excess(CASES[name], Rebuilt(numerics="fast"), False) > 4


def chain(a, b, c):
    return a @ b @ c


def chain_inputs(dtype):
    return [torch.randn(shape, dtype=dtype) for shape in ((1024, 8), (8, 1024), (1024, 8))]


def test_a_law_that_cancels_runs_a_precision_higher_and_still_pays():
    result = eqsat_fx.optimize(chain, chain_inputs(torch.float32), strict=True)
    assert "float64" in result.program.graph_module.code
    assert result.report.after.flops < result.report.before.flops / 10


def test_float64_has_no_higher_precision_so_the_law_is_refused():
    with eqsat_fx.explore(chain, *chain_inputs(torch.float64)) as explorer:
        explorer.saturate()
        assert explorer.why_not("matmul_1")["reassociate"] == REFUSED


def test_a_rule_that_declares_nothing_is_taken_to_lose_everything():
    declare = Family("new", phase="algebra").rule(
        match(x=named("relu")), law="", example=Example(F.relu)
    )
    with pytest.raises(TypeError, match="takes y, but its pattern binds x"):
        declare(lambda y: y)
    assert declare(lambda x: x).loses == Loss.ANY
    assert not any(rule.loses for rule in RULES if rule.exact)


def test_large_scores_outlast_a_mask_in_a_portable_result():
    def optimized(program):
        def run(*inputs):
            result = eqsat_fx.optimize(program, inputs, strict=True, cost=favouring_fusion)
            assert any("fuse_attention" in x.rules for x in result.report.rewrites)
            return result.module(*inputs)

        return run

    assert excess(CASES["large_scores_in_a_wholly_masked_item"], optimized, True) <= 4
