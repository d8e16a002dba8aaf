"""Caches that grow alike are shared, though Dynamo gives each a symbol of its own."""

import pytest
import torch
from torch._inductor.utils import fresh_cache

from tests.checking import NewReports
from tests.rebuilt import Rebuilt
from tests.sharing.stacks import copies, mlp, tokens, weights, whole

COUNT = 4


def decode(x, ws, caches):
    grown = []
    for w, cache in zip(ws, caches, strict=True):
        grown.append(keys := torch.cat([cache, x @ w], 1))
        x = mlp(x + (x @ keys.mT / 8).softmax(-1) @ keys.sin(), w)
    return x, grown


def towers(x, ws, caches):
    return sum(mlp(cache, w).sum(1) for w, cache in zip(ws, caches, strict=True))


@torch.no_grad()
def check(compiled, function, *lengths):
    torch.manual_seed(0)
    given = tokens(2, 1), weights(COUNT), [tokens(2, n) for n in lengths]
    torch.testing.assert_close(compiled(*given), function(*given), rtol=1e-4, atol=1e-4)


def test_one_shared_graph_serves_until_the_lengths_part():
    rebuilt, reports = Rebuilt(share_layers=True), NewReports()
    compiled = rebuilt(decode)
    for length in (5, 6, 7, 20):
        check(compiled, decode, *[length] * COUNT)
    assert rebuilt.compiles == 2 and copies(reports) == [COUNT]
    for lengths in ((7, 7, 9, 7), (3, 4, 5, 6)):
        check(compiled, decode, *lengths)
    assert rebuilt.compiles == 3


def test_the_lengths_of_separate_towers_stay_free():
    rebuilt = Rebuilt(share_layers=True)
    compiled = rebuilt(towers)
    for lengths in ([5] * COUNT, [6] * COUNT, (3, 4, 5, 6)):
        check(compiled, towers, *lengths)
    assert rebuilt.compiles == 2


@pytest.mark.long
def test_a_graph_from_the_cache_is_guarded_too():
    with fresh_cache():
        for _ in range(2):
            torch.compiler.reset()
            compiled, reports = whole(decode), NewReports()
            for length in (5, 6):
                check(compiled, decode, *[length] * COUNT)
        assert copies(reports) == [COUNT]
        check(compiled, decode, 6, 6, 9, 6)
    assert [x.stage for x in reports] == ["cached", "cached", "inference"]
