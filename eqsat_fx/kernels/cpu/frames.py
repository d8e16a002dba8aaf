"""Room on CPython's stack for a graph's calls. The Python that Inductor writes imports this.

CPython keeps frames in blocks of 16 KB, and unmaps a block when its first frame returns. If a
graph's own frame leaves a block nearly full, each operator that it calls maps a block, faults it
in and unmaps it. That depends on the depth from which the graph is called, and can cost 7%.
"""

from collections.abc import Callable
from typing import Any

_SLOTS = 1 << 16
"""CPython rounds up the block for so large a frame to twice that. Only used pages are touched."""


def in_own_block(call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    def run(args: list[Any]) -> Any:
        return call(args)

    run.__code__ = run.__code__.replace(co_stacksize=_SLOTS)
    return run
