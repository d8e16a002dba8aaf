"""A graph's calls map no memory for their frames, from whatever depth it is run."""

import torch
from torch import nn

from eqsat_fx.backend.generation import MANY_CALLS
from tests.kernels.paging import faults


def faults_at(depth, call):
    return faults_at(depth - 1, call) if depth else faults(call)


@torch.no_grad()
def test_no_depth_makes_each_call_of_a_layer_fault():
    layers = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2 * MANY_CALLS + 4))
    model = nn.Sequential(*layers)
    fast = torch.compile(model, backend="eqsat", options={"strict": True, "share_layers": True})
    x = torch.randn(2, 4)
    torch.testing.assert_close(fast(x), model(x))
    # These frames fill more than one of CPython's blocks.
    counts = [min(faults_at(depth, lambda: fast(x)) for _ in range(3)) for depth in range(200)]
    assert max(counts) < MANY_CALLS / 2
