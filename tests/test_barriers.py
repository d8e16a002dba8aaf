"""Copies and casts that Inductor would drop, in other spellings than the traps have."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx.barriers import add_barriers
from tests.oracle import differences
from tests.test_traps import backend


def snapshots(x, flags, old_x, old_flags, table):
    old_x.copy_(x.clone())
    old_flags.copy_(flags)
    patched = table.index_put((torch.tensor([1]),), x[:1])
    x.mul_(3)
    flags.logical_not_()
    table.zero_()
    return patched, old_x.bfloat16().float() - old_x


def test_copies_outlive_their_inputs_and_a_cast_rounds():
    def make():
        x, old_x, table = (torch.randn(3, 4) * 100 for _ in range(3))
        return snapshots, (x, torch.rand(5) > 0.5, old_x, torch.rand(5) > 0.5, table)

    assert differences(make, backend, grad=False) == []


def update_cache(cache, row):
    cache.copy_(cache.index_put((torch.tensor([1]),), row))


@pytest.mark.parametrize("fn", [update_cache, lambda x, row: x.clone() + row])
def test_a_harmless_copy_gets_no_barrier(fn):
    graph = make_fx(fn, tracing_mode="fake")(torch.randn(3, 4), torch.randn(1, 4)).graph
    before = len(graph.nodes)
    add_barriers(graph)
    assert len(graph.nodes) == before
