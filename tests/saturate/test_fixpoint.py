"""A later law enables an earlier one, so neither the spelling nor the order of rules matters."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import eqsat_fx
from bench.fixpoint import measured
from eqsat_fx.inputs.graph import job_for
from tests.checking import NewReports
from tests.rebuilt import Rebuilt
from tests.saturate.properties import MOST, found_again, moved_by_shuffling, run
from tests.soundness.fuzz import Case


def sines(x, count=70):
    for _ in range(count):
        x = x.sin()
    return x


SPELLINGS = {
    "summed scores": (
        lambda q, k, p, v: (q @ k.mT + q @ p.mT).softmax(-1) @ v,
        lambda q, k, p, v: (q @ (k + p).mT).softmax(-1) @ v,
        [(8, 512, 32)] * 4,
    ),
    "summed values": (
        lambda q, k, v, u: (w := (q @ k.mT).softmax(-1)) @ v + w @ u,
        lambda q, k, v, u: (q @ k.mT).softmax(-1) @ (v + u),
        [(8, 512, 32)] * 4,
    ),
    "long chain": (lambda x: sines(x)[:, -1] * 2, lambda x: sines(x[:, -1]) * 2, [(512, 512)]),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_costs_what_the_best_one_does(name, grad):
    poor, best, shapes = SPELLINGS[name]
    args = [(torch.randn(shape) / 2).requires_grad_(grad) for shape in shapes]
    ours, theirs = (eqsat_fx.optimize(fn, args, strict=True, verify=True) for fn in (poor, best))
    assert ours.report.after.seconds <= 1.05 * theirs.report.after.seconds
    assert ", saturated" in str(ours.report)


@pytest.mark.parametrize("budget", ["iteration_limit", "node_limit", "time_limit"])
def test_the_report_names_the_budget_that_stopped_it(budget):
    x = torch.randn(64, 64)
    limit = {"iteration_limit": 20, "node_limit": 160, "time_limit": 0}[budget]
    result = eqsat_fx.optimize(SPELLINGS["long chain"][0], (x,), strict=True, **{budget: limit})
    assert result.report.stopped_by == budget
    assert f"stopped by {budget}: raise that option" in str(result.report)
    torch.testing.assert_close(result.module(x), sines(x)[:, -1] * 2)


def test_later_rounds_see_only_what_is_new():
    poor, _, shapes = SPELLINGS["summed scores"]
    iterations = eqsat_fx.explain(poor, *map(torch.randn, shapes)).iterations
    assert [x.matches for x in iterations[-5:]] == [0] * 5


@pytest.mark.parametrize("case", ["heads_in_a_loop", "last_token_logits", "low_rank_adapter"])
def test_a_workload_reaches_a_fixpoint(case):
    row = measured(case, training=True, shuffles=1)
    assert row["search"] == "saturated"
    assert max(row["found again"], row["moved by shuffling"]) < MOST


@pytest.mark.long
def test_a_gather_that_has_moved_is_priced_as_it_is_when_read_back():
    assert measured("graph_network", training=False, shuffles=1)["found again"] < MOST


def test_random_programs_reach_a_fixpoint():
    jobs = []
    for seed in range(40):
        case = Case.drawn(random.Random(seed), ["make_fx"])
        if case.sizes():
            traced = make_fx(case.program.function(False), pre_dispatch=True)(*case.arguments())
            jobs.append(job_for(traced, case.arguments()))
    results = [run(job) for job in jobs]
    assert not any(report.stopped_by for _, report in results)
    assert max(found_again(job, graph)[0] for job, (graph, _) in zip(jobs, results)) < MOST
    assert max(moved_by_shuffling(job, x, 0)[0] for job, (_, x) in zip(jobs, results)) < MOST


def test_a_step_that_changes_nothing_the_second_time_is_not_repeated_for_ever():
    def function(q, k, v):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        return out / 512, out

    q, k = torch.randn(2, 4, 3, 7, 4, dtype=torch.float16)
    v = q.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    for x in (q, k, v):
        torch._dynamo.maybe_mark_dynamic(x, 2)
    reports = NewReports()
    Rebuilt(iteration_limit=300)(function)(q, k, v)
    assert [report.stopped_by for report in reports] == [None]
