"""Relative positions, at sizes where the cost model takes the laws, and their near misses."""

import pytest
import torch
import torch.nn.functional as F

from tests.checking import NewReports
from tests.oracle import differences
from tests.rebuilt import Rebuilt


def buckets(offsets):
    far = (offsets.abs().clamp(min=1).log() * 4).long().clamp(max=15)
    return far + 16 * (offsets > 0)


def grid(x):
    return torch.arange(x.size(-2))[:, None], torch.arange(x.size(-1))


def looked_up(index):
    def fn(x, table):
        return x + F.embedding(buckets(index(*grid(x))), table).permute(2, 0, 1)

    return fn, lambda n: [(4, n, n + 8), (32, 4)]


def gathered(index):
    def fn(x, q, p):
        return x + (q @ p.mT).gather(-1, buckets(index(*grid(x))).expand(x.shape))

    return fn, lambda n: [(4, n, n + 8), (4, n, 8), (4, 256, 8)]


def maker(fn, shapes):
    return lambda: (fn, [(torch.randn(shape) / 8).requires_grad_() for shape in shapes])


def applied(spelling, index, length, training):
    (fn, shapes), reports = spelling(index), NewReports()
    assert differences(maker(fn, shapes(length)), Rebuilt(), training) == []
    return reports.rules


LAWS = {"look_up_offsets": looked_up, "skew_product": gathered}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("length", [256, 97])
def test_function_of_the_offset_is_computed_once_for_each(law, length, training):
    assert law in applied(LAWS[law], lambda i, j: 2 * i - 2 * j + 3, length, training)


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("index", [lambda i, j: i + j, lambda i, j: (j - i) * (i > 5)])
@pytest.mark.parametrize("training", [False, True])
def test_function_of_the_position_stays(law, index, training):
    assert law not in applied(LAWS[law], index, 256, training)


@pytest.mark.parametrize("law", LAWS)
def test_one_compile_serves_every_length(law):
    (fn, shapes), wrap, reports = LAWS[law](lambda i, j: j - i), Rebuilt(dynamic=True), NewReports()
    compiled = wrap(fn)
    for length in (200, 33, 128):
        assert differences(maker(fn, shapes(length)), lambda _: compiled, False) == []
    assert wrap.compiles == 1 and law in reports.rules
