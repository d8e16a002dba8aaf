"""What we change in the Python that Inductor writes for a CPU graph, and in how it is built."""

from collections import Counter
from contextlib import suppress
from typing import Any

from torch import fx

from eqsat_fx.backend.replays import bodies
from eqsat_fx.fx.values import tensors_in, value_of
from eqsat_fx.internals import inductor
from eqsat_fx.kernels.cpu import frames, together
from eqsat_fx.kernels.cpu.native import buffers
from eqsat_fx.sharing.calls import calls_in
from eqsat_fx.warning import MOVED

MANY_CALLS = 64
"""Of our operators. From so many on, the graph's own block of frames adds too little to be seen."""


def makes_large_buffers(graph: fx.Graph) -> bool:
    made = tensors_in([value_of(x) for x in graph.nodes if x.op.startswith("call")])
    sizes = (x.numel() * x.dtype.itemsize for x in made if x.is_cpu)
    is_large = any(type(size) is not int or size >= buffers.LEAST for size in sizes)
    return is_large or any(map(makes_large_buffers, bodies(graph)))


def _calls_of_ours(graph: fx.Graph) -> int:
    own = sum(getattr(x.target, "namespace", None) == "eqsat" for x in graph.nodes)
    called = Counter(x.body for x in calls_in(graph))
    return own + sum(count * (1 + _calls_of_ours(body.graph)) for body, count in called.items())


def _prepare(graph: fx.Graph, code: Any) -> None:
    if makes_large_buffers(graph):
        code.header.writeline(f"from {buffers.__name__} import empty_strided_cpu")
    if calls_in(graph):
        threads = inductor.building_threads()
        code.header.writeline(f"from {together.__name__} import Together")
        code.header.writeline(f"async_compile = Together(async_compile, {threads})")
    else:
        inductor.build_kernels_as_defined(code)
    if _calls_of_ours(graph) >= MANY_CALLS:
        code.header.writeline(f"from {frames.__name__} import in_own_block")
        inductor.end_with(code, "call = in_own_block(call)")


class BeforeGeneration(inductor.SchedulerPass):
    """Large buffers come from our pool, and each kernel is built while the next are written.

    The kernels of shared layers are soon written, so those are built together.
    """

    def __call__(self, nodes: list[Any]) -> list[Any]:
        with suppress(*MOVED):  # the code is right without them
            graph, code = inductor.being_generated()
            if code:
                _prepare(graph, code)
        return nodes

    def uuid(self) -> str:
        """Our other passes key the caches."""
        return __name__
