"""The backend among other things in a process: other compiles, threads, forks and caches."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._inductor import config

import eqsat_fx
from tests.checking import NewReports, block, block_inputs

UNCACHED = {"strict": True, "cost": lambda operation: operation.seconds}


def chain(x, a, b):
    return x[0] @ (a @ b)


def settings():
    return {name: repr(value) for name, value in config.get_config_copy().items()}


def test_settings_reach_no_other_compile():
    inside, proceed = threading.Event(), threading.Event()

    def waiting(operation):
        inside.set()
        proceed.wait(60)
        return operation.seconds

    inputs = block_inputs(grad=False)
    torch.compile(lambda x, a, b: x[0] @ a)(*inputs)  # Inductor fills in some settings lazily
    before = settings()
    compiled = torch.compile(chain, backend="eqsat", options={"strict": True, "cost": waiting})
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(compiled, *inputs)
        assert inside.wait(120)
        meanwhile = settings()
        proceed.set()
        torch.testing.assert_close(result.result(), chain(*inputs))
    assert before == settings()
    # In torch 2.11 a patch is seen by all threads, and Dynamo's lock keeps their compiles out.
    assert before == meanwhile or torch.__version__ < "2.12"
    reports = NewReports()
    torch.compile(lambda x, a, b: x[1] @ (a @ b))(*inputs)
    assert not list(reports)


def test_threads_optimize_at_once():
    lengths = (8, 24, 40, 64)
    # Tracing patches torch for the whole process, so it is done beforehand.
    jobs = [(fx.symbolic_trace(block), block_inputs(length)) for length in lengths]
    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(lambda job: eqsat_fx.optimize(*job, strict=True), jobs))
    for (traced, inputs), result in zip(jobs, results, strict=True):
        assert result.module.code == eqsat_fx.optimize(traced, inputs).module.code
        torch.testing.assert_close(result.module(*inputs), block(*inputs))
    assert results[-1].report.rewrites


def test_threads_compile_at_once():
    functions = [chain, lambda x, a, b: (x[1] @ a) @ b]
    inputs, reports = block_inputs(grad=False), NewReports()

    def compiled(function):
        return torch.compile(function, backend="eqsat", options=UNCACHED)(*inputs)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(compiled, functions))
    torch.testing.assert_close(results, [function(*inputs) for function in functions])
    assert len(list(reports)) == 2


def _optimize_in_child(pipe):
    inputs = block_inputs(grad=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = eqsat_fx.optimize(fx.symbolic_trace(block), inputs).module
    messages = [str(w.message) for w in caught if w.category is eqsat_fx.OptimizationWarning]
    pipe.send((torch.allclose(module(*inputs), block(*inputs), atol=1e-5), messages))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_child_of_a_fork_runs_and_is_told_why_it_is_not_optimized():
    eqsat_fx.optimize(fx.symbolic_trace(block), block_inputs(), strict=True)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_optimize_in_child, args=(theirs,))
    child.start()
    try:
        assert ours.poll(120), "the child hangs"
        equal, (message,) = ours.recv()
    finally:
        child.kill()
    assert equal and "forked" in message


def test_freezing():
    model = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 16), nn.BatchNorm1d(16)).eval()
    model[2].running_var.uniform_(0.5, 2)
    x, reports = torch.randn(32, 16), NewReports()
    with torch.no_grad(), config.patch(freezing=True):
        want = model(x)
        got = torch.compile(model, backend="eqsat", options=UNCACHED)(x)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert "reassociate" in reports.rules


def towers(x, w, a, b):
    pieces = x.split(8, -1)
    heads = [F.layer_norm(pieces[i] @ w, (8,)).tanh() for i in range(4)]
    return block(torch.cat(heads, -1), a, b)[:, -1]


def describe_one_result():
    x, a, b = block_inputs()
    inputs = x, torch.randn(8, 8, requires_grad=True), a, b
    result = eqsat_fx.optimize(fx.symbolic_trace(towers), inputs, strict=True)
    return json.dumps([result.module.code, [x.rules for x in result.report.rewrites]])


def test_another_process_gives_the_same_graph():
    script = "import tests.test_process as t; print(t.describe_one_result())"
    other = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert other.stdout.splitlines()[-1] == describe_one_result()
    assert json.loads(describe_one_result())[1]
