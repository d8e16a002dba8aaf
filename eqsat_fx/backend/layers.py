"""Whether one compile shares its repeated layers, and the way back to the flat graph."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import fx

from eqsat_fx.options import Options
from eqsat_fx.report import Report
from eqsat_fx.report.records import Shared
from eqsat_fx.warning import MOVED

if TYPE_CHECKING:
    from eqsat_fx.inputs.job import Job


class Retreat(Exception):
    """The graph must be compiled flat. The message says why."""


class Layers:
    def __init__(self, module: fx.GraphModule, options: Options, *, training: bool) -> None:
        self.module, self.wanted, self.training = module, options.share_layers, training
        self.is_strict = options.strict
        self.flat: fx.Graph | None = None
        """The graph as written, while the module's own holds calls."""
        self.settings = ExitStack()
        self._reason: str | None = None
        self._shared: tuple[Shared, ...] = ()
        self._bodies: dict[int, Report] = {}

    def outline(self, graph: fx.Graph) -> bool:
        """Gives the module the calls that `graph`, which is or stands for its own, can make."""
        from eqsat_fx.internals import inductor, regions
        from eqsat_fx.sharing.outlining import outlined

        if self.wanted is False or self._reason:
            return False
        try:
            found = outlined(
                self.module, graph, training=self.training, is_wanted=bool(self.wanted)
            )
        except Exception as error:
            if self.is_strict or isinstance(error, MOVED):
                raise
            found = f"{type(error).__name__}: {error}"
        if isinstance(found, fx.Graph):
            self.flat, self.module.graph = self.module.graph, found
            if obstacle := inductor.obstacle_to_regions():
                self.give_up(obstacle)
            elif self.training:
                self.settings.enter_context(regions.tracing_schemas_once())
                self.settings.enter_context(regions.backward_without_autocast())
                # The user has marked no region, and could not heed this.
                self.settings.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "invoke_subgraph traced multiple backward")
        else:
            self._reason = found
        return self.flat is not None

    def hand_over(self) -> None:
        """Readies the calls for AOTAutograd."""
        if self.flat is not None:
            from eqsat_fx.sharing.modes import move_autocast_inside

            move_autocast_inside(self.module.graph)
            self.module.recompile()

    def give_up(self, reason: str) -> None:
        assert self.flat is not None
        self.module.graph, self.flat, self._reason = self.flat, None, reason
        self.module.delete_all_unused_submodules()
        self.settings.close()
        self._shared, self._bodies = (), {}

    def waits(self, module: fx.GraphModule) -> bool:
        """True for a body that is optimized together with the graph that calls it."""
        from eqsat_fx.fx.values import has_backward, is_outermost
        from eqsat_fx.sharing.calls import mark_of, set_aside

        if self.flat is None or self.training:
            return False
        if is_outermost(module.graph) and has_backward(module.graph):
            raise Retreat("the graph has a backward, though no output needs a gradient")
        if is_body := mark_of(module.graph) is not None:
            set_aside(module)
        return is_body

    def attempt(self, job: "Job", options: Options) -> tuple[fx.Graph | None, Report]:
        """Like the pipeline's, for a graph that may call shared layers or be one."""
        from eqsat_fx import pipeline
        from eqsat_fx.fx.symbols import counts_of
        from eqsat_fx.fx.values import is_outermost
        from eqsat_fx.inputs.job import MASK_LENGTHS
        from eqsat_fx.sharing.calls import Unshared, mark_of
        from eqsat_fx.sharing.optimizing import optimized

        graph = job.module.graph
        is_first = job.stage == "forward" if self.training else is_outermost(graph)
        if self.flat is None or not is_first:
            if mark := mark_of(graph):
                around = self.module.graph
                job = replace(job, copies={0: mark.copies}, counts=counts_of(around))
                job = replace(job, mask_lengths=around.output_node().meta.get(MASK_LENGTHS, ()))
            return pipeline.attempt(job, options)
        try:
            graph, report = optimized(job, options)
        except Unshared as reason:
            raise Retreat(str(reason)) from None
        except Exception as error:
            if options.strict:
                raise
            raise Retreat(f"{type(error).__name__}: {error}") from error
        self._shared = tuple(report.shared)
        return graph, report

    def holds(self, graph: fx.Graph, report: Report) -> bool:
        """True for the report on a body's joint graph, which becomes part of its caller's."""
        from eqsat_fx.sharing.calls import mark_of

        if report.stage != "joint" or report.failed or not (mark := mark_of(graph)):
            return False
        self._bodies.setdefault(mark.zone, report)  # there is one for each layout of the gradients
        return True

    def completed(self, report: Report) -> Report:
        """That of the outermost graph."""
        from eqsat_fx.sharing.reporting import with_body

        for body in self._bodies.values():
            report = with_body(report, body)
        return replace(report, shared=self._shared, unshared=self._reason)
