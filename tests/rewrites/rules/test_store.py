"""What is stored before a broadcast, and what Inductor may as well compute in place."""

import pytest
import torch

from tests.checking import NewReports
from tests.oracle import differences
from tests.rebuilt import Rebuilt

CASES = {
    "store_slow_operand": (lambda x, y: x * y.cos(), lambda x, y: x * y.abs()),
    "store_mask_as_float": (
        lambda x, y: x.masked_fill(y.long() == 0, 3),
        lambda x, y: x.masked_fill(y > 0, 3),
    ),
    "store_before_softmax": (
        lambda x, y: (x + (x @ y).mT / 16).softmax(-1),
        lambda x, y: (x + x @ y / 16).softmax(-1),
    ),
}


def rules(fn, training):
    def make():
        return fn, (torch.randn(32, 128, 128, requires_grad=True), torch.randn(128, 128))

    reports = NewReports()
    assert differences(make, Rebuilt(), training) == []
    return reports.rules


@pytest.mark.parametrize("rule", CASES)
@pytest.mark.parametrize("training", [False, True])
def test_only_the_costly_operand_is_stored(rule, training):
    costly, cheap = CASES[rule]
    assert rule in rules(costly, training) and rule not in rules(cheap, training)


def test_an_additive_mask_is_stored_if_its_flags_would_be_widened_for_each_copy():
    def adding(test):
        return lambda x, y: x + torch.where(test(y), 0.0, -9.0)

    assert "store_slow_operand" in rules(adding(lambda y: y.long().bool()), False)
    assert "store_slow_operand" not in rules(adding(lambda y: y > 0), False)
