"""Sizes that are 1 but not written so, through the whole backend and at several lengths."""

import pytest
import torch
import torch.nn.functional as F

from eqsat_fx.backend import handover


def last_row(x, p):
    """`select_earlier` slices the cosine, at bounds that have two names."""
    cos = p[:, :, 0].cos()[:, :, None]
    return (x * cos).tanh()[:, -1] * 2, cos.sum(1)


def own_bounds(x, p):
    """The program's slices and pads, by either name of the length."""
    m, n = x.shape[1], p.shape[1]
    y = (x + p).cos()
    longer = torch.cat([y, y[:, :1]], 1)
    rows = y[:, m - 1 : m], y[:, n - 1 : n], *(F.pad(longer, (0, 0, 0, 0, 0, -k)) for k in (m, n))
    return tuple(row * x for row in rows)


def one_step(x, p):
    """The slice has `(n + 15) // 16` rows, and only a guard says that this is 1."""
    return (x.cos()[:, ::16] * p,)


def compare(fn, compiled, *, grad=False, lengths=(11, 6)):
    for length in lengths:
        inputs = [torch.randn(3, length, 18, 32, requires_grad=grad) for _ in range(2)]
        for x in inputs:
            torch._dynamo.maybe_mark_dynamic(x, 1)
        got, want = compiled(*inputs), fn(*inputs)
        torch.testing.assert_close(got, want)
        if grad:
            got, want = (torch.autograd.grad(sum(map(torch.sum, y)), inputs) for y in (got, want))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("fn", "grad"), [(last_row, False), (own_bounds, False), (one_step, False), (one_step, True)]
)
def test_a_row_is_broadcast(fn, grad):
    compare(fn, torch.compile(fn, backend="eqsat", options={"strict": True}), grad=grad)


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="Inductor is mended by 2.16")
def test_the_programs_reach_the_fault(monkeypatch):
    monkeypatch.setattr(handover, "spell_out_unit_sizes", lambda graph: None)
    with torch.compiler.config.patch(force_disable_caches=True):
        with pytest.raises(AssertionError, match="not close"):
            compare(one_step, torch.compile(one_step, backend="eqsat"))
