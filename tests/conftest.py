import gc

import pytest
import torch

from bench.one_library import kernels_built_together
from eqsat_fx.backend import replays
from eqsat_fx.kernels.cpu import blocked_loss
from eqsat_fx.rewrites.operators import native
from eqsat_fx.rewrites.target import calibration, local
from tests.targets import FAST_NATIVE, FAST_ONEDNN, SMALL_BLOCKS, rates_with

# Test processes run side by side, and the programs are too small to gain from threads.
torch.set_num_threads(1)
# A full collection walks all that earlier tests have imported and cached.
gc.set_threshold(100_000, 20, 50)


@pytest.fixture(autouse=True)
def fresh_state():
    """Dynamo caches by code object, so one test's compile could otherwise serve the next."""
    torch.compiler.reset()
    replays._KNOWN.clear()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plain_cpu(monkeypatch):
    """Tests get the same graphs on any machine."""
    monkeypatch.setattr(calibration, "rates", rates_with())


@pytest.fixture
def onednn(plain_cpu, monkeypatch):
    monkeypatch.setattr(calibration, "rates", rates_with(**FAST_ONEDNN))


@pytest.fixture
def own_matmul(plain_cpu, monkeypatch):
    monkeypatch.setattr(calibration, "rates", rates_with(**FAST_NATIVE))
    monkeypatch.setattr("eqsat_fx.rewrites.operators.native_matmul.HANDLING", 0)


@pytest.fixture
def fast_matmuls(plain_cpu, monkeypatch):
    monkeypatch.setattr(calibration, "rates", rates_with(**FAST_ONEDNN, **FAST_NATIVE))


@pytest.fixture
def without_native(monkeypatch):
    """As on a machine that cannot build our C++ kernels."""
    monkeypatch.setattr(native, "builds", lambda kernel, dtype: False)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in SMALL_BLOCKS.items():
        monkeypatch.setattr(blocked_loss, name, value)


@pytest.fixture
def triton_offered(monkeypatch):
    """The rules take any device to have Triton. The operator then runs in plain PyTorch."""
    monkeypatch.setattr(local, "_triton_runs", lambda device, dtype: True)


@pytest.fixture
def one_build():
    """For graphs of many C++ kernels, where starting the compiler for each takes most of a test."""
    with kernels_built_together():
        yield
