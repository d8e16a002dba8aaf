import pytest
import torch

from eqsat_fx.rewrites import onednn_kernels

# Test processes run side by side, and the programs are too small to gain from threads.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_state():
    """Dynamo caches by code object, so one test's compile could otherwise serve the next."""
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plain_cpu(monkeypatch):
    """Tests get the same graphs on any machine."""
    monkeypatch.setattr(onednn_kernels, "is_faster", lambda: False)


@pytest.fixture
def onednn(plain_cpu, monkeypatch):
    monkeypatch.setattr(onednn_kernels, "is_faster", torch.backends.mkldnn.is_available)
