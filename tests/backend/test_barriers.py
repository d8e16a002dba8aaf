"""Copies and casts that Inductor would drop, in other spellings than the traps have."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx.backend.barriers import add_barriers
from tests.backend.test_traps import backend
from tests.oracle import differences


def snapshots(x, flags, old_x, old_flags, table, doubled, counts, old_counts, codes, old_codes, z):
    old_x.copy_(x.clone())
    old_flags.copy_(flags)
    patched = table.index_put((torch.tensor([1]),), x[:1])
    halved = doubled.index_put((torch.tensor([1]),), x[:1])
    doubled.copy_(halved * 2)
    floored, saved = counts.floor(), codes.clone()
    counts.mul_(3)
    old_counts.copy_(floored)
    codes.copy_(old_codes)
    old_codes.copy_(saved)
    z.mul_(2)
    window = (old_x[1:] ** 1).as_strided((2,), (1,), 0) + 1
    x.mul_(3)
    flags.logical_not_()
    table.zero_()
    return patched, halved, window, old_x.bfloat16().t().float() - old_x.t(), x.clone().copy_(3) + x


def test_copies_outlive_their_inputs_and_a_cast_rounds():
    def make():
        x, old_x, *tables = (torch.randn(3, 4) * 100 for _ in range(4))
        flags, old_flags = (torch.rand(5) > 0.5 for _ in range(2))
        counts = [torch.randint(99, (5,)) for _ in range(2)]
        codes = [torch.randint(99, (5,)).to(torch.uint16) for _ in range(2)]
        z = torch.randn(2, dtype=torch.complex64)
        return snapshots, (x, flags, old_x, old_flags, *tables, *counts, *codes, z)

    assert differences(make, backend, grad=False) == []


def update_cache(cache, row):
    cache.copy_(cache.index_put((torch.tensor([1]),), row))


@pytest.mark.parametrize("fn", [update_cache, lambda x, row: x.clone() + row])
def test_a_harmless_copy_gets_no_barrier(fn):
    graph = make_fx(fn, tracing_mode="fake")(torch.randn(3, 4), torch.randn(1, 4)).graph
    before = len(graph.nodes)
    add_barriers(graph)
    assert len(graph.nodes) == before


def test_the_backward_does_not_read_an_input_that_was_overwritten():
    def fn(x, state):
        out = (x * state.exp()).sin()
        with torch.no_grad():
            state.add_(1)
        return out

    x = torch.randn(4, requires_grad=True)
    compiled = torch.compile(fn, backend="eqsat", options={"strict": True})
    got, want = (torch.autograd.grad(f(x, torch.zeros(4)).sum(), x) for f in (compiled, fn))
    torch.testing.assert_close(got, want)


def test_a_batched_matmul_takes_a_size_that_depends_on_data():
    def fn(x, keep):
        rows = x[:, keep.nonzero()[:, 0]]
        return rows.sin().mT @ rows.cos()

    x, keep = torch.randn(2, 9, 8), torch.arange(9) % 3 > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = torch.compile(fn, backend="eqsat", fullgraph=True, options={"strict": True})(
            x, keep
        )
    torch.testing.assert_close(found, fn(x, keep))
