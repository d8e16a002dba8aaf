"""Shared layers compute what eager does, and are rewritten as the flat graph's are."""

import pytest
import torch

from tests.checking import NewReports
from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.sharing.stacks import STACKS

USES = [
    (name, grad) for name, (*_, trains) in STACKS.items() for grad in (False, True)[: 1 + trains]
]
KERNELS = "mm", "bmm", "addmm", "attention", "trained_attention", "sequence_attention", "nonzero"


def whole(fn, dynamic=None, **options):
    options = {"strict": True, "share_layers": True, **options}
    return torch.compile(fn, backend="eqsat", dynamic=dynamic, options=options)


def copies(reports):
    return [x.copies for x in list(reports)[-1].shared]


@pytest.mark.parametrize(("name", "grad"), USES)
def test_a_stack_equals_eager(name, grad):
    make, expected, _ = STACKS[name]
    reports = NewReports()
    assert differences(make, Rebuilt(share_layers=True), grad) == []
    assert copies(reports) == expected, list(reports)[-1].unshared


@pytest.mark.long
@pytest.mark.usefixtures("one_build")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("name", "grad"), USES)
def test_a_stack_equals_eager_through_inductor(name, grad, dynamic):
    make, expected, _ = STACKS[name]
    reports = NewReports()
    assert differences(make, lambda fn: whole(fn, dynamic), grad) == []
    assert copies(reports) == expected, list(reports)[-1].unshared
