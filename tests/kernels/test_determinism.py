"""No clock has a say under `torch.use_deterministic_algorithms`."""

import pytest
import torch
import torch.nn.functional as F

from eqsat_fx.kernels.triton import autotune, launch
from tests.kernels.calls import gelu_of_sum
from tests.kernels.programs import OPERATOR, PROGRAMS, case, kernels
from tests.oracle import differences
from tests.rebuilt import Rebuilt


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


def test_no_kernel_is_offered(triton_offered, deterministic):
    for offered in (1, 0):
        rebuilt = Rebuilt()
        assert not differences(case(*PROGRAMS["relu"]), rebuilt, False)
        assert len(kernels(rebuilt.graphs)) == offered
        deterministic()


def test_the_operator_asks_for_no_tuning(monkeypatch, no_tunings, deterministic):
    monkeypatch.setattr(launch, "can_run", lambda device, dtype: True)
    deterministic()
    x, w, b = torch.randn(9, 5), torch.randn(5, 7), torch.randn(7)
    out = OPERATOR(x, [w], [b], gelu_of_sum(torch.float32))[2]
    torch.testing.assert_close(out, F.gelu(x @ w + b))
    assert not autotune.tunings()
