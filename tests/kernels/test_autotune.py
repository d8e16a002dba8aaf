"""A kernel is chosen on evidence, and the evidence is kept."""

import json

import pytest
import torch
import torch.nn.functional as F

from bench.gpu_sections import kernel_row
from eqsat_fx.kernels import KernelWarning
from eqsat_fx.kernels.epilogues import Problem
from eqsat_fx.kernels.triton import autotune, functions, launch, source, trial
from tests.kernels.calls import gelu_of_sum, needs_kernels, rand
from tests.kernels.programs import DEVICE, OPERATOR, PROGRAMS, case, kernels
from tests.oracle import differences
from tests.rebuilt import Rebuilt

pytestmark = [*needs_kernels, pytest.mark.usefixtures("no_tunings")]
GELU = gelu_of_sum(torch.float32)
BIAS = (torch.float32, (False, False, True))
PROBLEM = Problem(GELU, torch.float32, DEVICE, (1, 70, 20, 9), (False, True), (BIAS,))


def clock(monkeypatch, kernel, library):
    """Sets the outcome of every timing, and gives a list with an entry for each."""
    timings = []

    def timed(ways, device):
        timings.append(ways)
        return {tile: kernel if tile else library for tile in ways}

    monkeypatch.setattr(trial, "timed", timed)
    return timings


@pytest.fixture
def spoil_relu(monkeypatch):
    def spoil(expression):
        spoilt = functions.FUNCTIONS["relu"]._replace(triton=expression)
        monkeypatch.setitem(functions.FUNCTIONS, "relu", spoilt)
        source.module.cache_clear()

    yield spoil
    source.module.cache_clear()


@pytest.mark.parametrize("seconds,chosen", [(0.5, True), (1.0, True), (1.01, False)])
def test_kernel_is_chosen_unless_it_is_slower(monkeypatch, seconds, chosen):
    clock(monkeypatch, seconds, 1.0)
    rebuilt = Rebuilt()
    assert not differences(case(*PROGRAMS["relu"], device=DEVICE), rebuilt, False)
    assert len(kernels(rebuilt.graphs)) == chosen


def test_operator_takes_the_library_at_a_size_where_the_kernel_is_slower(monkeypatch):
    clock(monkeypatch, 2.0, 1.0)
    x, w, b = rand(9, 5), rand(5, 7), rand(7)
    OPERATOR(x, [w], [b], GELU)
    monkeypatch.delattr(launch, "fused")
    torch.testing.assert_close(OPERATOR(x, [w], [b], GELU)[2], F.gelu(x @ w + b))


def test_tuning_outlives_the_process_and_serves_nearby_sizes(monkeypatch, tmp_path):
    timings = clock(monkeypatch, 1.0, 2.0)
    first = autotune.tuning(PROBLEM)
    monkeypatch.setattr(autotune, "_KNOWN", {})
    assert autotune.tuning(PROBLEM._replace(sizes=(1, 75, 20, 9))) == first
    assert len(timings) == 1 and any((tmp_path / "kernels").iterdir())


def test_another_size_layout_or_precision_gets_its_own_trial(monkeypatch, allow_tf32):
    timings = clock(monkeypatch, 1.0, 2.0)
    aligned = PROBLEM._replace(sizes=(1, 80, 20, 9))
    for problem in (PROBLEM, aligned, PROBLEM._replace(transposed=(True, True))):
        assert autotune.pays(problem)
    allow_tf32()
    assert autotune.pays(PROBLEM) and len(timings) == 4


@pytest.mark.parametrize(
    "expression,cause", [("tl.abs({0})", "differ from PyTorch"), ("tl.rectify({0})", "rectify")]
)
def test_wrong_or_broken_kernel_is_dropped_with_a_warning(spoil_relu, expression, cause):
    spoil_relu(expression)
    rebuilt = Rebuilt()
    with pytest.warns(KernelWarning, match=cause):
        assert not differences(case(*PROGRAMS["relu"], device=DEVICE), rebuilt, False)
    assert not kernels(rebuilt.graphs)


def test_trial_draws_none_of_the_programs_random_numbers():
    want = torch.rand(3, device=DEVICE)
    torch.manual_seed(0)
    assert autotune.tuning(PROBLEM)
    assert torch.equal(torch.rand(3, device=DEVICE), want)


def test_gpu_run_times_a_chosen_kernel_again(monkeypatch):
    clock(monkeypatch, 1.0, 2.0)
    autotune.tuning(PROBLEM)
    (row,) = (json.loads(json.dumps(kernel_row(*found))) for found in autotune.tunings())
    assert row["chosen"] and row["again_over_library"] == 2
