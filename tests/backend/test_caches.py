"""A compile that went worse than it might is not what a later one gets from a cache."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch._functorch import config as autograd_config
from torch._inductor.fx_passes import post_grad

from eqsat_fx import OptimizationWarning, engine, pipeline
from eqsat_fx.backend import compilation
from eqsat_fx.saturate import saturation
from tests.checking import NewReports


def chain(x, a, b):
    return x @ (a @ b)


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    """Of graphs. The C++ compiler's results are slow to make, and stay."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.codecache import FxGraphCache

    for cache in (AOTAutogradCache, FxGraphCache):
        folder = str(tmp_path / cache.__name__)
        monkeypatch.setattr(cache, "_get_tmp_dir", staticmethod(lambda folder=folder: folder))


def step(training):
    """Whether the optimizer ran on the last graph, and rewrote the program."""
    torch.compiler.reset()
    inputs = [torch.randn(*x, requires_grad=training) for x in ((64, 256), (256, 32), (32, 256))]
    reports = NewReports()
    out = torch.compile(chain, backend="eqsat")(*inputs)
    if training:
        out.sum().backward()
    torch.testing.assert_close(out, chain(*inputs), rtol=1e-3, atol=1e-2)
    assert not list(reports)[-1].cached or "x reassociate, saves" in str(list(reports)[-1])
    return "cached" if list(reports)[-1].cached else "reassociate" in reports.rules


def failure(patch, stage="inference"):
    def run(job, options, run=pipeline.run):
        if job.stage == stage:
            raise MemoryError
        return run(job, options)

    patch.setattr(pipeline, "run", run)


def failure_before_autograd(patch):
    failure(patch, "forward")


def failure_after_autograd(patch):
    failure(patch, "joint")


def slow(patch, owner, name):
    """An hour passes as `owner.name` starts."""
    clock, original = [0.0], getattr(owner, name)

    def late(*args, **kwargs):
        clock[0] += 3600
        return original(*args, **kwargs)

    patch.setattr(owner, name, late)
    time = SimpleNamespace(monotonic=lambda: clock[0], perf_counter=lambda: clock[0])
    for module in (compilation, engine, saturation):
        patch.setattr(module, "time", time)


def slow_saturation(patch):
    slow(patch, saturation.Saturation, "__iter__")


def slow_solver(patch):
    slow(patch, engine.Engine, "extract")


def lost_patterns(patch):
    patch.delattr(post_grad, "remove_assert_ops")


@contextmanager
def suffering(fault):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fault(patch)
        yield
    assert sum(w.category is OptimizationWarning for w in caught) <= 1


@pytest.mark.parametrize(
    ("fault", "training", "bundled"),
    [
        (failure, False, False),
        (failure_before_autograd, True, False),
        (failure_after_autograd, True, False),
        (slow_saturation, False, False),
        (slow_solver, True, False),
        (lost_patterns, False, False),
        (failure_before_autograd, True, True),
        (slow_solver, False, True),
        (lost_patterns, False, True),
    ],
)
def test_only_a_success_is_cached(fault, training, bundled):
    with autograd_config.patch(bundled_autograd_cache=bundled):
        with suffering(fault):
            step(training)
        assert [step(training), step(training)] == [True, "cached"]
