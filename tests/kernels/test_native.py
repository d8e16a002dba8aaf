"""The C++ kernels, called directly."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from eqsat_fx import internals
from eqsat_fx.kernels import KernelWarning
from eqsat_fx.kernels.cpu.native import build
from tests.kernels.native_cases import Case, drawn
from tests.rebuilt import FUSED, Rebuilt


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def plain(*shape, **fields):
    return Case(*torch.randn(3, *shape), **fields)


@pytest.mark.parametrize("dtype", build.TYPES, ids=str)
def test_attention_equals_float64_on_odd_sizes_strides_and_masks(dtype):
    first = 150 * list(build.TYPES).index(dtype)
    for seed in range(first, first + 150):
        drawn(seed, dtype).check()


@pytest.mark.skipif(sys.platform != "linux", reason="the sanitizer is preloaded as on Linux")
@pytest.mark.parametrize(
    ("name", "cases", "dtype", "vector_bytes"),
    [
        pytest.param("attention", "native", "bfloat16", 16, marks=pytest.mark.long),
        ("attention", "native", "float32", 64),
        pytest.param("product", "product", "bfloat16", 16, marks=pytest.mark.long),
        ("product", "product", "float32", 64),
    ],
)
def test_other_vector_widths_are_right_and_stay_in_bounds(
    name, cases, dtype, vector_bytes, tmp_path
):
    library = tmp_path / "kernel.so"
    flags = "-std=c++17", "-shared", "-fPIC", "-w", "-fsanitize=address", "-xc++", "-"
    command = "g++", f"-DVECTOR_BYTES={vector_bytes}", "-o", library, *flags
    subprocess.run(command, input=build.source(name, getattr(torch, dtype)), text=True, check=True)
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={runtime}.so"], text=True).strip()
        for runtime in ("libasan", "libstdc++")
    )
    sanitized = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    sanitized["EQSAT_FX_KEEP_MB"] = "0"  # or it would not see where a result ends
    run = subprocess.run(
        [sys.executable, "-m", f"tests.kernels.{cases}_cases", library, dtype],
        cwd=Path(__file__).parents[2],
        env=os.environ | sanitized,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.parametrize("shared", [(1, 1), (1, 3), (2, 1)])
def test_any_number_of_threads_gives_the_same_bits(shared, threads):
    case = plain(2, 3, 200, 32, bias=torch.randn(*shared, 200, 200), dropout=0.1, causal=True)
    one = case.results(case.ours)
    for count in (2, 5):
        threads(count)
        assert all(map(torch.equal, one, case.results(case.ours)))


@pytest.mark.parametrize("spread", [10, 100, 1e4])
def test_large_scores_leave_gradients_as_exact_as_eagers(spread):
    case = plain(1, 2, 600, 64)
    case.q, case.k = case.q * spread, case.k * spread
    exact = case.results(case.reference, torch.float64)
    for ours, eager, truth in zip(case.results(case.ours), case.results(case.reference), exact):
        assert (ours - truth).norm() <= 4 * (eager - truth).norm() + 1e-30


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_wholly_masked_row_is_as_the_program_has_it(low):
    bias = torch.zeros(5, 5).masked_fill(torch.arange(5)[:, None] < torch.arange(1, 6), low).flip(0)
    bias[2] = low
    programs = {
        "nan": lambda q, k, v: (q @ k.mT * 0.3 + bias).softmax(-1) @ v,
        "kernel": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, bias, scale=0.3),
    }
    for dead_rows, program in programs.items():
        case = plain(1, 1, 5, 4, dead_rows=dead_rows)
        got = case.results(lambda q, k, v, case=case: case.ours(q, k, v, bias))
        for ours, eager in zip(got, case.results(program)):
            torch.testing.assert_close(ours, eager, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mask", [-6e4, 6e4, -65504])
@pytest.mark.parametrize("wide", [False, True])
def test_a_large_bias_absorbs_scores_in_the_dtype_that_adds_it(dtype, mask, wide):
    q, k, v = torch.randint(-2, 3, (3, 1, 2, 21, 4)).to(dtype)
    bias = torch.zeros(1, 1, 21, 21, dtype=torch.float32 if wide else dtype)
    bias[:, :, 2], bias[:, :, 5, 3:] = mask, mask
    case = Case(q, k, v, bias, dead_rows="nan", scale=0.5)

    def program(q, k, v, bias):
        return (q @ k.mT * 0.5 + bias).softmax(-1).to(dtype) @ v

    for ours, eager in zip(case.results(case.ours), case.results(program), strict=True):
        assert (ours - eager).norm() <= 2 * torch.finfo(dtype).eps * eager.norm()


def test_float16_stays_finite_where_every_masked_score_would_overflow():
    q, k = torch.full((2, 1, 1, 9, 4), 4.0).half()
    case = Case(q, -k, k)
    assert case.ours(q, -k, k, torch.full((9,), -65504.0).half()).equal(k)


def test_a_nan_score_spoils_its_row_alone():
    case = plain(1, 1, 20, 4)
    case.q[0, 0, 3, 1] = math.nan
    assert case.ours(case.q, case.k, case.v)[0, 0].isnan().all(1).nonzero().tolist() == [[3]]


def test_dropout_keeps_elements_at_its_rate_and_independently():
    case = Case(*torch.zeros(2, 4, 4, 256, 1), torch.eye(256).expand(4, 4, -1, -1), dropout=0.3)
    in_attention = case.ours(case.q, case.k, case.v) > 0
    alone = torch.ops.eqsat.dropout_mask(torch.rand(3), 1 << 20, 0.3).view(4, 4, 256, 256)
    for kept in (in_attention, alone):
        centred = (kept.float() - 0.7) / math.sqrt(0.21)
        assert abs(centred.mean()) < 0.005
        for dim, shift in ((0, 1), (1, 1), (2, 1), (2, 64), (3, 1), (3, 2), (3, 8), (3, 16)):
            assert abs((centred * centred.roll(shift, dim)).mean()) < 0.005


def test_a_mask_depends_on_its_seed_alone(threads):
    seed, mask = torch.rand(3), torch.ops.eqsat.dropout_mask
    whole = mask(seed, 100_003, 0.5)
    assert whole.view(torch.uint8).max() == 1
    assert not whole.equal(mask(seed.flip(0), 100_003, 0.5))
    threads(3)
    assert all(mask(seed, n, 0.5).equal(whole[:n]) for n in (0, 1, 13, 100_003))


WRONG = {
    "another dtype": {"bias": torch.zeros(5, 5, dtype=torch.float64)},
    "must match": {"bias": torch.zeros(5, 6)},
    "batches differ": {"k": torch.zeros(3, 2, 5, 4), "v": torch.zeros(3, 2, 5, 4)},
    "do not divide": {"k": torch.zeros(1, 3, 5, 4), "v": torch.zeros(1, 3, 5, 4)},
    "do not count": {"keys": torch.ones(1, 9, dtype=torch.bool)},
    "a later bias follows": {"later_bias": torch.zeros(1), "causal": True},
    "a gain goes with no later": {"keep": torch.ones(5), "later_bias": torch.zeros(1)},
    "needs a seed": {"dropout": 0.1},
    "takes floats": dict.fromkeys("qkv", torch.zeros(1, 2, 5, 4, dtype=torch.int32)),
}


@pytest.mark.parametrize("fault", WRONG)
def test_wrong_arguments_are_refused(fault):
    usual = dict.fromkeys("qkv", torch.zeros(1, 2, 5, 4))
    usual |= dict.fromkeys(["bias", "keep", "queries", "keys", "later_bias", "later_keep", "seed"])
    usual |= {"scale": 1.0, "cap": 0.0, "dropout": 0.0, "causal": False, "dead_rows": "nan"}
    with pytest.raises((ValueError, RuntimeError), match=fault):
        torch.ops.eqsat.attention(**usual | WRONG[fault])


def test_a_kernel_that_does_not_build_warns_once_and_torchs_runs(monkeypatch, request):
    def broken(source):
        raise RuntimeError("C++ compile failed\nmain.cpp:1: error: no vector types")

    def function(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    monkeypatch.setattr(internals, "compiled_library", broken)
    for cached in (build.library, build.builds):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    rebuilt, args = Rebuilt(), [torch.randn(2, 300, 16, requires_grad=True) for _ in range(3)]
    with pytest.warns(KernelWarning, match="no vector types") as caught:
        torch.testing.assert_close(rebuilt(function)(*args), function(*args), atol=1e-5, rtol=1e-4)
    assert sum(x.category is KernelWarning for x in caught) == 1
    assert (rebuilt.operators[FUSED], rebuilt.operators["trained_attention"]) == (1, 0)
