"""The optimizer's part in one compile. Imports are late for the reason given in `__init__`."""

import time
import warnings
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import fx

from eqsat_fx.backend.layers import Layers, Retreat
from eqsat_fx.backend.replays import Draws, draws_of, may_drop
from eqsat_fx.options import Options
from eqsat_fx.report import Report
from eqsat_fx.warning import MOVED, OptimizationWarning

if TYPE_CHECKING:
    from eqsat_fx.inputs.job import Stage

REPORTS: deque[Report] = deque(maxlen=1000)


def tell(outcome: str, error: BaseException, *, strict: bool) -> str:
    """Warns of a private name that has moved, or raises."""
    reason = f"torch {torch.__version__} is not as eqsat expects ({type(error).__name__}: {error})"
    advice = "Upgrade eqsat-fx, or install torch 2.13."
    if strict:
        raise RuntimeError(f"{reason}. {advice}") from error
    message = f"eqsat {outcome}: {reason}. {advice} Pass strict=True to raise instead."
    warnings.warn(message, OptimizationWarning, stacklevel=2)
    return reason


class Compilation:
    """The two stages of one Dynamo graph."""

    def __init__(self, module: fx.GraphModule, options: Options, portable: bool = False) -> None:
        """A `portable` result runs without Python, so it calls none of our operators."""
        from eqsat_fx import internals
        from eqsat_fx.fx.values import main_device, value_key, value_of
        from eqsat_fx.rewrites.target.local import target_for
        from eqsat_fx.rewrites.terms.tensors import tensors_in

        self.module, self.portable = module, portable
        self.is_dynamos = any(value_key(x) == "example_value" for x in module.graph.nodes)
        self.original = (
            fx.GraphModule(module, internals.copy_graph(module.graph)) if options.verify else module
        )
        with internals.real_tensors():
            self.device = main_device(module.graph)
            self.target = target_for(self.device, options.described, runs_here=True)
        self.options = replace(options, target=self.target)
        has_native = self.device.type == "cpu" and "native" in self.target.kernels
        self.keeps_buffers = has_native and not portable
        self._is_exported = portable and not self.is_dynamos
        self.grad_enabled = torch.is_grad_enabled() and not self._is_exported
        self.training = self.grad_enabled and any(
            t.requires_grad
            for t in tensors_in([value_of(x) for x in module.graph.output_node().all_input_nodes])
        )
        self.autocast = internals.autocasting()
        self.reached_joint_stage = self.failed = self.timed_out = False
        self._missed: set[str] = set()
        self.report: Report | None = None
        """The latest on the outermost graph. Its verdict counts the stage before it."""
        self.draws, self.is_whole = Draws(are_replayed=True), False
        try:
            self._read_frame()
        except MOVED as error:
            self.go_without("its own dropout, or zeros at padding", error)
        self.layers = Layers(module, self.options, training=self.training)
        self._recorded: list[Report] = []
        self._raised: Exception | None = None
        """An error of our own, under `strict`."""
        self.may_redraw = not (self.training and self.draws.are_replayed)

    def _read_frame(self) -> None:
        from eqsat_fx.internals import dynamo

        draws = draws_of(dynamo.compiling_code())
        if self.training and not draws.are_replayed and may_drop(self.module.graph):
            dynamo.guard_on(draws, "are_replayed")
        self.draws, self.is_whole = draws, dynamo.is_whole_call(self.module)

    def go_without(self, what: str, error: Exception) -> None:
        """Tells, once in a compile, that `what` needs a private name that has moved."""
        if what not in self._missed:
            tell(f"compiles a graph without {what}", error, strict=self.options.strict)
            self._missed.add(what)

    def forward_stage(self, graph: fx.Graph) -> None:
        from eqsat_fx import internals
        from eqsat_fx.backend import checkpoints
        from eqsat_fx.inputs.job import decomposed

        # The bodies of higher-order operators come here too, but not their grad mode.
        switches = not self.grad_enabled and any(
            x.target is internals.SET_GRAD for x in graph.nodes
        )
        is_wanted = self.training or (decomposed(graph) and not switches)
        # In any other graph, the example values may be missing or stale.
        has_values = self.is_dynamos or self._is_exported
        if has_values and graph.owning_module is self.module and self.layers.flat is None:
            with internals.autocast_as(self.autocast):
                self._open_regions(graph)
                if is_wanted:
                    self._through_checkpoints()
                if not self.training:
                    self._outline(checkpoints.opened(self.module.graph))
                self.layers.hand_over()

    def _open_regions(self, graph: fx.Graph) -> None:
        from eqsat_fx.sharing.calls import calls_in

        if calls_in(graph):
            from eqsat_fx.sharing.opening import open_miscompiled

            open_miscompiled(graph)

    def _outline(self, graph: fx.Graph) -> bool:
        try:
            return self.is_dynamos and self.layers.outline(graph)
        except MOVED as error:
            self.go_without("shared layers", error)
            return False

    def _through_checkpoints(self) -> None:
        from eqsat_fx.backend import checkpoints

        module, written = self.module, self.module.graph
        opened = checkpoints.opened(written) if self.training else written
        if self.training and self._outline(opened):
            try:
                self._optimize(module, "forward")
                return checkpoints.keep_counts(module.graph)
            except Retreat as reason:
                self.layers.give_up(str(reason))
        if opened is written:
            return self._optimize(module, "forward")
        module.graph = opened
        self._optimize(module, "forward")
        if module.graph is opened:
            module.graph = written
        checkpoints.keep_counts(module.graph)

    def joint_stage(self, graph: fx.Graph) -> None:
        from eqsat_fx.backend.handover import multiplies, owner
        from eqsat_fx.fx.values import has_backward, is_outermost
        from eqsat_fx.sharing.calls import finish_bodies, mark_of, recompute_flags

        self.reached_joint_stage = True
        module, training = owner(graph), has_backward(graph)
        # Any other may be a pointwise body, such as flex_attention's, which takes no reshape.
        is_free = is_outermost(graph) or multiplies(graph) or (training and mark_of(graph))
        if not self.layers.waits(module) and is_free:
            self._optimize(module, "joint" if training else "inference")
            finish_bodies(module.graph)
        if training and not is_outermost(module.graph):
            recompute_flags(module.graph)

    def retreats(self, error: Exception) -> bool:
        """True if a compile that failed so may succeed with the flat graph, which is put back."""
        from eqsat_fx.internals import dynamo

        cause = getattr(error, "inner_exception", error)
        if self.layers.flat is None or cause is self._raised or dynamo.is_control_flow(error):
            return False
        said = str(cause).strip().partition("\n")[0]
        is_ours = isinstance(cause, Retreat)
        self.layers.give_up(said if is_ours else f"torch cannot compile them as calls ({said})")
        dynamo.forget_unbound_sizes()
        others = [x for x in REPORTS if all(x is not y for y in self._recorded)]
        REPORTS.clear()
        REPORTS.extend(others)
        self.report, self.reached_joint_stage, self.failed = None, False, False
        return True

    def _optimize(self, module: fx.GraphModule, stage: "Stage") -> None:
        if self.failed:
            return  # one warning for one compile
        try:
            # The pipeline is slow to import, and idle on a cache hit.
            import eqsat_fx.pipeline  # noqa: F401
            from eqsat_fx import internals
            from eqsat_fx.fx.emit import EMITTED
            from eqsat_fx.fx.values import is_outermost, main_device
            from eqsat_fx.inputs.job import Job, decomposed
            from eqsat_fx.rebuild.branches import is_branch

            waits = not internals.records_cuda_graphs(main_device(module.graph))
            redraws = self.may_redraw and not internals.draws_as_eager()
            frozen = _frozen(module.graph) if stage == "inference" else {}
        except MOVED as error:
            self.go_without("its rewrites", error)
            REPORTS.append(Report(stage, declined=f"{type(error).__name__}: {error}", failed=True))
            self.failed = True
            return
        if EMITTED in module.meta or is_branch(module.graph):
            return
        job = Job(module, stage, for_inductor=True, portable=self.portable, frozen=frozen)
        job = replace(job, may_wait=waits, may_redraw=redraws, is_whole=self.is_whole)
        job = replace(job, grad_enabled=self.grad_enabled)
        job = replace(job, is_preliminary=stage == "forward" and not self.training)
        deadline = time.monotonic() + self.options.time_limit
        try:
            graph, report = self.layers.attempt(job, self.options)
        except Exception as error:
            self._raised = None if isinstance(error, Retreat) else error
            raise
        removed = (name for rewrite in report.rewrites for name in rewrite.removed)
        if job.is_preliminary and decomposed(module.graph).isdisjoint(removed):
            graph = None  # the joint stage knows more, and will find the rest
        is_told = graph is not None or report.failed or not job.is_preliminary
        if is_told and not self.layers.holds(module.graph, report):
            self._record(report, is_body=stage != "forward" and not is_outermost(module.graph))
        if report.checks and (left_out := report.checks.left_out):  # one warning for one compile
            self.options = replace(
                self.options, rules=[x for x in self.options.selected() if x.name not in left_out]
            )
        if graph is not None and (report.rewrites or report.shared):
            module.graph = graph
        self.failed = report.failed
        # Saturation, the timing of kernels and the solver all stop short only past the limit.
        self.timed_out |= time.monotonic() >= deadline

    def _record(self, report: Report, *, is_body: bool) -> None:
        if not is_body:
            report = self.layers.completed(report)
            if self.report and self.report.verdict and report.verdict:
                report = replace(report, verdict=report.verdict.following(self.report.verdict))
            self.report = report
        self._recorded.append(report)
        REPORTS.append(report)


def _frozen(graph: fx.Graph) -> dict[str, object]:
    """The inputs that Inductor is going to freeze: their names, and their real values."""
    from eqsat_fx import internals
    from eqsat_fx.fx.values import is_outermost

    values = internals.frozen_inputs() if is_outermost(graph) else ()
    return dict(zip((x.name for x in graph.find_nodes(op="placeholder")), values, strict=False))
