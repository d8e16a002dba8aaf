"""Lets Inductor's one-time look at the C++ compiler run while the optimizer works.

Before its first CPU kernel, Inductor builds and loads a trial for each instruction set. That takes
seconds in other processes, during which this one would be idle.
"""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

from torch import fx

from eqsat_fx.fx.values import main_device
from eqsat_fx.internals import inductor

LEAST_NODES = 100
"""A smaller graph is soon optimized, and may need no C++ kernel at all."""


class HeadStart:
    _has_probed: ClassVar[bool] = False
    """Inductor remembers what it found, for the life of the process."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None

    def begin(self, graph: fx.Graph) -> None:
        if (
            not HeadStart._has_probed
            and len(graph.nodes) >= LEAST_NODES
            and main_device(graph).type == "cpu"
        ):
            HeadStart._has_probed = True
            self._thread = ThreadPoolExecutor(1)
            # Inductor meets any error again, when it looks for itself.
            self._thread.submit(contextvars.copy_context().run, inductor.probe_instruction_sets)

    def wait(self) -> None:
        """Or Inductor would repeat the work, and a fork would inherit its locks."""
        if self._thread:
            self._thread.shutdown()
