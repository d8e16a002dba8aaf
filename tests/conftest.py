import pytest
import torch

# Test processes run side by side, and the programs are too small to gain from threads.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_state():
    """Dynamo caches by code object, so one test's compile could otherwise serve the next."""
    torch.compiler.reset()
    torch.manual_seed(0)
