"""Lets a process's one-time calls of the C++ compiler run while the optimizer works.

Before its first CPU kernel, Inductor builds and loads a trial for each instruction set. That and
our own kernels take seconds in other processes, during which this one would be idle.
"""

import contextvars
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import ClassVar

import torch
from torch import fx

from eqsat_fx.backend.compilation import Compilation
from eqsat_fx.backend.generation import makes_large_buffers
from eqsat_fx.backend.replays import bodies
from eqsat_fx.fx.values import tensors_in, value_of
from eqsat_fx.internals import inductor
from eqsat_fx.kernels.cpu.native import shelf
from eqsat_fx.kernels.cpu.native.build import TYPES, begin_building
from eqsat_fx.warning import MOVED

LEAST_NODES = 100
"""A smaller graph is soon optimized, and may need no C++ kernel at all."""
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_MOST_STEPS = 12


class HeadStart:
    _has_probed: ClassVar[bool] = False
    """Inductor remembers what it found, for the life of the process."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self._threads: ThreadPoolExecutor | None = None

    @contextmanager
    def around_compile(self) -> Iterator[None]:
        """A graph from the cache needs the probe too, and that cache may lack its trials."""
        with ExitStack() as stack:
            with suppress(*MOVED):
                stack.enter_context(inductor.judging_trials(_passes))
            stack.callback(self.wait)
            yield

    def begin(self, graph: fx.Graph) -> None:
        compilation = self._compilation
        size = sum(len(x.nodes) for x in (graph, *bodies(graph)))
        is_worth_it = size >= LEAST_NODES and compilation.device.type == "cpu"
        if HeadStart._has_probed or compilation.portable or not is_worth_it:
            return
        HeadStart._has_probed = True
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 3))
        # In the order in which they are needed. Any error is met again then.
        for dtype in _attention_dtypes(compilation.module.graph):
            if compilation.target.has("native", dtype):
                begin_building("attention", dtype, self._threads)
        if compilation.target.rates.native and compilation.target.has("native", torch.float32):
            begin_building("product", torch.float32, self._threads)
        self._threads.submit(contextvars.copy_context().run, inductor.probe_instruction_sets)
        if compilation.keeps_buffers and makes_large_buffers(graph):
            begin_building("buffers", torch.float32, self._threads)

    def wait(self) -> None:
        """Or Inductor would repeat the work, and a fork would inherit its locks."""
        if self._threads:
            self._threads.shutdown()


def _passes(text: str, trial: Callable[[], bool]) -> bool:
    """A trial that has passed on this machine is not built again."""
    record = shelf.place(text, ".passed")
    if record and record.exists():
        return True
    if passed := trial():
        shelf.keep(record, b"")
    return passed


def _attention_dtypes(graph: fx.Graph) -> set[torch.dtype]:
    """A guess. If it is wrong, the kernel is built later, or for nothing."""
    found = [_dtype(_scores(x)) for x in graph.nodes if _name(x) == "softmax"]
    for call in graph.nodes:
        if _name(call) == "scaled_dot_product_attention" and (dtype := _dtype(call)):
            # With dropout, torch spells it out in float32 at least.
            drops = call.kwargs.get("dropout_p", call.args[4] if len(call.args) > 4 else 0)
            found.append(torch.promote_types(dtype, torch.float32) if drops else dtype)
    return {x for x in TYPES if x in found}.union(*map(_attention_dtypes, bodies(graph)))


def _scores(softmax: fx.Node) -> fx.Node:
    """The product that it reads, which may be narrower. Failing that, itself."""
    node = softmax
    for _ in range(_MOST_STEPS):
        node = next((x for x in node.all_input_nodes if _dtype(x) in TYPES), node)
        if _name(node) in _PRODUCTS:
            return node
    return softmax


def _name(node: fx.Node) -> object:
    return getattr(node.target, "__name__", node.target)


def _dtype(node: fx.Node) -> torch.dtype | None:
    return next((x.dtype for x in tensors_in(value_of(node))), None)
