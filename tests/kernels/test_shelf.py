"""What is built for one model serves the next, whatever becomes of Inductor's cache."""

import pytest
import torch
from torch._inductor.cpu_vec_isa import VecISA

from eqsat_fx import internals
from eqsat_fx.backend import head_start
from eqsat_fx.kernels.cpu.native import build, shelf


@pytest.fixture(autouse=True)
def empty_shelf(monkeypatch, tmp_path):
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))


def test_a_library_is_built_once_and_again_if_it_is_damaged(monkeypatch, tmp_path):
    builds, compiled = [], internals.compiled_library
    monkeypatch.setattr(internals, "compiled_library", lambda x: builds.append(x) or compiled(x))
    load = build.library.__wrapped__
    load("dropout", torch.float32)
    (kept,) = tmp_path.glob("built/*.so")
    kept.write_text("half a file")
    for _ in range(2):
        assert load("dropout", torch.float32).dropout_mask
    assert len(builds) == 2


def test_another_processor_has_another_place(monkeypatch):
    own = shelf.place("source", ".so")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": False})
    assert shelf.place("source", ".so") != own
    with torch.compiler.config.patch(force_disable_caches=True):
        assert shelf.place("source", ".so") is None


def test_any_compile_may_skip_a_trial_and_only_ours_do():
    """So may one from the cache, where none of our passes run."""
    stock, seen = VecISA.check_build, []
    options = {"post_grad_custom_pre_pass": lambda graph: seen.append(VecISA.check_build)}
    torch.compile(lambda x: x @ x, backend="eqsat", options=options)(torch.randn(4, 4))
    assert VecISA.check_build is stock and seen and stock not in seen


def test_only_a_trial_that_passed_is_remembered():
    assert not head_start._passes("a", lambda: False)
    assert head_start._passes("a", lambda: True)
    assert head_start._passes("a", lambda: False)
    assert not head_start._passes("b", lambda: False)
