"""Programs that a careless rewrite breaks, through the whole backend."""

import pytest
import torch

from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.traps import CASES

INHERITED = set()
"""Inductor's own lowering differs from eager on these. docs/contract.md lists them."""


def backend(fn):
    return torch.compile(fn, backend="eqsat", options={"strict": True})


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_trap(name, grad):
    wrap = Rebuilt() if name in INHERITED else backend
    assert differences(CASES[name], wrap, grad) == []
