"""The memory that is kept between calls."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import eqsat_fx
from eqsat_fx.kernels.cpu.native import buffers
from tests.kernels.paging import faults


def filled(value, count=buffers.LEAST):
    return buffers.empty((count,), torch.int32).fill_(value)


def test_buffers_in_use_never_overlap_whichever_thread_frees_them():
    def churn(seed):
        rng, held = random.Random(seed), {}
        for step in range(60):
            held[rng.randrange(6)] = step, filled(step, buffers.LEAST + rng.randrange(1 << 18))
            if step % 20 == 0:
                eqsat_fx.release_memory()
        return held.values()

    with ThreadPoolExecutor(3) as threads:
        for held in threads.map(churn, range(4)):
            assert all((x == step).all() for step, x in held)


def test_a_storage_that_outlives_its_tensor_keeps_its_values():
    storage = filled(7).untyped_storage()
    filled(8)
    assert (torch.empty(0, dtype=torch.int32).set_(storage) == 7).all()


def test_a_buffer_is_an_ordinary_tensor():
    x = buffers.empty_strided_cpu((512, 300), (1, 520), torch.float32).fill_(1)
    like = torch.empty_strided(x.shape, x.stride())
    assert x.untyped_storage().nbytes() == like.untyped_storage().nbytes()
    assert x.stride() == like.stride() and not x._is_view()
    assert (filled(3).resize_(2 * buffers.LEAST)[: buffers.LEAST] == 3).all()
    assert (filled(4).share_memory_() == 4).all()


def test_a_buffer_past_the_limit_comes_from_torch():
    x = buffers.empty((buffers.limit() + 1,), torch.uint8)
    assert x[-8:].fill_(1).sum() == 8


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("EQSAT_FX_KEEP_MB", "1G")
    with pytest.raises(ValueError, match="EQSAT_FX_KEEP_MB must be a whole number"):
        buffers.limit()


def test_a_compiled_step_faults_no_page_until_memory_is_released():
    x = torch.randn(3000, 3000, requires_grad=True)
    fast = torch.compile(torch.sin, backend="eqsat", options={"strict": True})

    def step():
        y = fast(x)
        return y, *torch.autograd.grad(y, x, y)

    first, second = step(), step()
    torch.testing.assert_close(first, (x.sin(), x.sin() * x.cos()))
    assert all(a.equal(b) and a.data_ptr() != b.data_ptr() for a, b in zip(first, second))
    del first, second
    assert min(faults(step) for _ in range(3)) < 16
    eqsat_fx.release_memory()
    assert faults(step) >= 16
