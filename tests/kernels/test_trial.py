"""The parts of a trial that need no Triton."""

import itertools

import pytest
import torch

from eqsat_fx.kernels.epilogues import Problem
from eqsat_fx.kernels.triton import autotune, launch, trial
from eqsat_fx.kernels.triton.reference import evaluate
from tests.kernels.calls import gated, gelu_of_sum

CPU = torch.device("cpu")


def problem(dtype, batch=1):
    extras = ((dtype, (False, False, True)),)
    return Problem(gelu_of_sum(dtype), dtype, CPU, (batch, 1100, 24, 300), (True, False), extras)


@pytest.mark.parametrize("batch", [1, 2])
def test_made_up_operands_pose_the_same_problem(batch):
    posed = problem(torch.bfloat16, batch)
    assert launch.problem_of(trial.made_up(posed)) == posed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_check_takes_either_rounding_and_finds_one_wrong_element(dtype):
    call = trial.made_up(problem(dtype))
    trial.check(call, evaluate(call, {"p0": call.x.double() @ call.weights[0].double()}))
    trial.check(call, results := evaluate(call))
    results[1][-1, -1] += 0.5
    with pytest.raises(ArithmeticError, match="1 elements of t0"):
        trial.check(call, results)


def test_timing_gives_seconds_a_call(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(launch, "interpreting", lambda: False)
    monkeypatch.setattr(trial.time, "perf_counter", lambda: now[0])
    costs = {"fast": 1e-4, "slow": 0.02}
    ways = {name: lambda s=s: now.insert(0, now[0] + s) for name, s in costs.items()}
    assert trial.timed(ways, CPU) == pytest.approx(costs)


def test_buckets_are_narrow_and_keep_alignment():
    for size in range(1, 5000):
        bucket = autotune._bucket(size)
        assert size <= bucket <= 1.25 * size and (bucket % 16 == 0) == (size % 16 == 0)


def test_every_tiling_is_legal_and_fits_amperes_shared_memory(allow_tf32):
    allow_tf32()
    for dtype, products, size in itertools.product(
        (torch.bfloat16, torch.float32), (1, 2), (1, 17, 4096)
    ):
        posed = Problem(gated(dtype), dtype, CPU, (1, *[size] * 3), (False,) * (1 + products), ())
        for tile in launch.tiles(posed):
            assert all(side >= 16 and side.bit_count() == 1 for side in tile[:3])
            assert (tile.m + products * tile.n) * tile.k * dtype.itemsize * tile.stages <= 163 << 10
