"""Programs that a careless rewrite breaks, through the whole backend."""

import pytest
import torch

from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.traps import CASES


def backend(fn):
    return torch.compile(fn, backend="eqsat", options={"strict": True})


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_trap(name, grad):
    if name == "contiguous_needed_by_dtype_view" and grad and torch.__version__ < "2.13":
        pytest.xfail("Inductor lays the copy out by columns, and then cannot view it")
    wrap = backend if grad or name.startswith("attn_") else Rebuilt()
    assert differences(CASES[name], wrap, grad) == []
