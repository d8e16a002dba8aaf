"""Whether one compile shares its repeated layers, and the way back to the flat graph."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import fx

from eqsat_fx.options import Options
from eqsat_fx.report import Report

if TYPE_CHECKING:
    from eqsat_fx.inputs.job import Job


class Retreat(Exception):
    """AOTAutograd has traced the calls, so the compile must start again."""


class Layers:
    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.module, self.wanted = module, options.share_layers
        self.flat: fx.Graph | None = None
        """The graph as written, while the module's own holds calls."""
        self.reason: str | None = None
        """Why sharing was given up."""
        self.settings = ExitStack()
        self._bodies: dict[int, Report] = {}
        self._last: Report | None = None

    def outline(self, graph: fx.Graph, *, training: bool) -> bool:
        """Gives the module the calls that `graph`, which is or stands for its own, can make."""
        from eqsat_fx.internals import inductor
        from eqsat_fx.sharing.outlining import outlined

        if self.wanted is False or self.reason:
            return False
        found = outlined(self.module, graph, training=training, is_wanted=bool(self.wanted))
        if found is not None:
            self.flat, self.module.graph = self.module.graph, found
            if obstacle := inductor.obstacle_to_regions():
                self.give_up(obstacle)
            elif training:  # so that a failure is met while there is a way back
                self.settings.enter_context(inductor.lowering_backward_at_once())
        return self.flat is not None

    def give_up(self, reason: str) -> None:
        assert self.flat is not None
        self.module.graph, self.flat, self.reason = self.flat, None, reason
        self.module.delete_all_unused_submodules()
        self.settings.close()
        self._bodies.clear()
        self._last = None

    def optimized(self, job: "Job", options: Options) -> tuple[fx.Graph, Report] | str:
        """The graph of calls with new bodies, or the reason why there is none."""
        from eqsat_fx.sharing.calls import Unshared
        from eqsat_fx.sharing.optimizing import optimized

        try:
            graph, self._last = optimized(job, options)
        except Unshared as reason:
            return str(reason)
        except Exception as error:
            if options.strict:
                raise
            return f"{type(error).__name__}: {error}"
        return graph, self._last

    def keep(self, zone: int, report: Report) -> None:
        """That of a body's joint graph. torch makes another for gradients in another layout."""
        self._bodies.setdefault(zone, report)

    def completed(self, report: Report) -> Report:
        """That of the outermost graph, with its bodies'."""
        from eqsat_fx.sharing.reporting import with_body

        for body in self._bodies.values():
            report = with_body(report, body)
        return replace(report, shared=self._last.shared if self._last else (), unshared=self.reason)
