import pytest
import torch

from eqsat_fx.kernels.triton import autotune


@pytest.fixture
def no_tunings(monkeypatch, tmp_path):
    """A process that has met no shape, on a machine that has not either."""
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "_KNOWN", {})


@pytest.fixture
def allow_tf32():
    """Call it to let float32 matmuls use tensor cores for the rest of the test."""
    yield lambda: torch.set_float32_matmul_precision("high")
    torch.set_float32_matmul_precision("highest")
