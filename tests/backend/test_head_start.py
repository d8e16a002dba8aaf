import threading
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.cpp_builder import CppBuilder

from eqsat_fx import internals
from eqsat_fx.backend import head_start
from eqsat_fx.internals import inductor


@pytest.mark.parametrize("least_nodes, probes", [(1, 1), (100, 0)])
def test_one_probe_runs_and_if_it_fails_it_leaves_no_trace(monkeypatch, least_nodes, probes):
    threads = []

    def probe():
        threads.append(threading.current_thread())
        raise ImportError("it has moved")

    monkeypatch.setattr(inductor, "probe_instruction_sets", probe)
    monkeypatch.setattr(head_start, "LEAST_NODES", least_nodes)
    monkeypatch.setattr(head_start.HeadStart, "_has_probed", False)
    with torch._inductor.config.patch(fx_graph_cache=False):
        compiled = torch.compile(lambda x: x @ x, backend="eqsat", options={"strict": True})
        for x in (torch.randn(4, 4), torch.randn(4, 4).double()):
            torch.testing.assert_close(compiled(x), x @ x)
    assert [thread.is_alive() for thread in threads] == [False] * probes


def test_attention_is_built_ahead_for_a_graph_that_looks_like_it(monkeypatch):
    begun = []
    monkeypatch.setattr(head_start, "begin_building", lambda *args: begun.append(args[:2]))
    monkeypatch.setattr(head_start, "LEAST_NODES", 1)
    x = torch.randn(4, 4)
    for function, expected in ((torch.mm, []), (lambda x, y: (x @ y).softmax(-1), [x.dtype])):
        monkeypatch.setattr(head_start.HeadStart, "_has_probed", False)
        with torch._inductor.config.patch(fx_graph_cache=False):
            torch.compile(function, backend="eqsat", options={"strict": True})(x, x)
        assert begun == [("attention", dtype) for dtype in expected]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: (x @ x / 2 + x).softmax(-1, dtype=torch.float32), torch.bfloat16),
        (lambda x: F.scaled_dot_product_attention(x, x, x), torch.bfloat16),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), torch.float32),
    ],
)
def test_under_autocast_it_is_built_for_the_dtype_of_the_products(function, dtype):
    def backend(module, inputs):
        guesses.append(head_start._attention_dtypes(module.graph))
        return module

    guesses = []
    with torch.autocast("cpu"):
        torch.compile(function, backend=backend)(torch.randn(1, 1, 4, 4))
    assert guesses == [{dtype}]


def test_inductors_kernel_is_built_once_and_before_the_code_is_whole(monkeypatch):
    events, build, generate = [], CppBuilder.build, PythonWrapperCodegen.generate
    number = uuid4().int % 10**6

    def building(self):
        events.extend(["build"] * self.get_target_file_path().endswith("main.so"))
        build(self)

    monkeypatch.setattr(CppBuilder, "build", building)
    monkeypatch.setattr(
        PythonWrapperCodegen, "generate", lambda *x: events.append("whole") or generate(*x)
    )
    options = {"strict": True, "compile_threads": 1}
    found = torch.compile(lambda x: x + number, backend="eqsat", options=options)(torch.arange(3))
    assert found.tolist() == [number, number + 1, number + 2] and events == ["build", "whole"]


def test_a_build_that_failed_ahead_is_tried_again(monkeypatch):
    def interrupted(self):
        raise OSError("the compiler was killed")

    source = f'// {uuid4()}\nextern "C" int answer() {{ return 42; }}'
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as builder:
        patch.setattr(CppBuilder, "build", interrupted)
        internals.compiled_library(source, builder)
    assert internals.compiled_library(source)().answer() == 42
