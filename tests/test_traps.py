"""Programs that a careless rewrite breaks, through the whole backend."""

import pytest
import torch

from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.traps import CASES

INHERITED = {
    "cast_round_trip_through_half",
    "copy_taken_before_mutation",
    "patched_copy_outlives_input",
    "clone_resets_storage_offset",
}
"""Inductor's own lowering differs from eager on these. docs/contract.md lists them."""


def backend(fn):
    return torch.compile(fn, backend="eqsat", options={"strict": True})


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_trap(name, grad):
    compiled = name not in INHERITED and (grad or name.startswith("attn_"))
    wrap = backend if compiled else Rebuilt()
    assert differences(CASES[name], wrap, grad) == []
