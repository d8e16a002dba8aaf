"""`torch.compile(model, backend="eqsat")`: the engine runs as passes inside Inductor.

Whatever relies on private names of torch's is imported where it is used, so that a name that has
moved costs a warning and not the program.
"""

import hashlib
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from eqsat_fx.options import NAMES, Options
from eqsat_fx.report import Report
from eqsat_fx.warning import MOVED, OptimizationWarning

_REPORTS: deque[Report] = deque(maxlen=1000)


def reports() -> list[Report]:
    """A report for each graph that the backend has optimized, oldest first; the last 1,000."""
    return list(_REPORTS)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    options = options or {}
    try:
        from eqsat_fx.inductor import Moved

        compiler = _compiler(module, mode, options)
    except MOVED as error:
        return _uncompiled(module, error, options)
    try:
        return compiler(example_inputs)
    except Moved as moved:
        return _uncompiled(module, moved.__cause__ or moved, options)


def _compiler(
    module: fx.GraphModule, mode: str | None, options: Mapping[str, Any]
) -> Callable[[Sequence[Any]], Callable[..., Any]]:
    # A graph from the cache may call the operators that these two register.
    import eqsat_fx.kernels
    import eqsat_fx.rewrites.operators  # noqa: F401
    from eqsat_fx import inductor

    theirs = {k: v for k, v in options.items() if k not in NAMES and inductor.has_option(k)}
    given = {name: value for name, value in options.items() if name not in theirs}
    ours = Options.of(given, inductor.option_names() if len(given.keys() - NAMES) else ())
    if ours.verify:
        from eqsat_fx.verify import checked_on_first_call
    compilation = Compilation(module, ours)
    handover = inductor.Handover(_identity(ours), compilation.go_without)

    def stage(run: Callable[[fx.Graph], None], graph: fx.Graph) -> None:
        run(graph)
        if compilation.failed or compilation.timed_out:
            handover.keep_out_of_caches()

    compile_graph = handover.prepared(
        inductor.settings(mode, theirs),
        forward=partial(stage, compilation.forward_stage),
        joint=partial(stage, compilation.joint_stage),
        accurate=ours.numerics != "fast",
    )

    def compiler(example_inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = compile_graph(module, example_inputs)
        if not compilation.reached_joint_stage:
            _REPORTS.append(Report("cached", cached=True))
        if ours.verify:
            return checked_on_first_call(compiled, compilation.original, ours)
        return compiled

    return compiler


def _uncompiled(
    module: fx.GraphModule, error: BaseException, options: Mapping[str, Any]
) -> Callable[..., Any]:
    """Inductor alone is no way out, since it is wrong in the cases that we keep it from."""
    reason = _tell("runs a graph uncompiled", error, strict=bool(options.get("strict")))
    _REPORTS.append(Report("uncompiled", declined=reason, failed=True))
    module.recompile()
    return module.forward


def _tell(outcome: str, error: BaseException, *, strict: bool) -> str:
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

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        from eqsat_fx import internals
        from eqsat_fx.values import tensors_in, value_of

        self.module = module
        self.original = (
            fx.GraphModule(module, internals.copy_graph(module.graph)) if options.verify else module
        )
        self.options = options
        self.training = torch.is_grad_enabled() and any(
            t.requires_grad
            for t in tensors_in([value_of(x) for x in module.graph.output_node().all_input_nodes])
        )
        self.autocast = internals.autocasting()
        self.reached_joint_stage = self.failed = self.timed_out = False
        self._missed: set[str] = set()

    def go_without(self, what: str, error: Exception) -> None:
        """Tells, once in a compile, that `what` needs a private name that has moved."""
        if what not in self._missed:
            _tell(f"compiles a graph without {what}", error, strict=self.options.strict)
            self._missed.add(what)

    def forward_stage(self, graph: fx.Graph) -> None:
        from eqsat_fx import internals

        # The bodies of higher-order operators come here too, but not their grad mode.
        if self.training and graph.owning_module is self.module:
            with internals.autocast_as(self.autocast):
                self._optimize(self.module, "forward")

    def joint_stage(self, graph: fx.Graph) -> None:
        from eqsat_fx import inductor

        self.reached_joint_stage = True
        if not inductor.is_outermost(graph) and not inductor.multiplies(graph):
            return  # it may be a pointwise body, such as flex_attention's, which takes no reshape
        inputs = graph.find_nodes(op="placeholder")
        training = any(node.name.startswith("tangents") for node in inputs)
        self._optimize(inductor.owner(graph), "joint" if training else "inference")

    def _optimize(self, module: fx.GraphModule, stage: Any) -> None:
        if self.failed:
            return  # one warning for one compile
        try:
            from eqsat_fx.branches import is_branch
            from eqsat_fx.emit import EMITTED
            from eqsat_fx.pipeline import Job, attempt  # slow to import, and idle on a cache hit

            frozen = _frozen(module.graph) if stage == "inference" else {}
        except MOVED as error:
            self.go_without("its rewrites", error)
            _REPORTS.append(Report(stage, declined=f"{type(error).__name__}: {error}", failed=True))
            self.failed = True
            return
        if EMITTED in module.meta or is_branch(module.graph):
            return
        job = Job(module, stage, for_inductor=True, portable=False, frozen=frozen)
        deadline = time.monotonic() + self.options.time_limit
        graph, report = attempt(job, self.options)
        _REPORTS.append(report)
        if graph is not None and report.rewrites:
            module.graph = graph
        self.failed = report.failed
        # Saturation, the timing of kernels and the solver all stop short only past the limit.
        self.timed_out |= time.monotonic() >= deadline


def _frozen(graph: fx.Graph) -> dict[str, Any]:
    """The inputs that Inductor is going to freeze: their names, and their real values."""
    from eqsat_fx import inductor, internals

    values = internals.frozen_inputs() if inductor.is_outermost(graph) else ()
    return dict(zip((x.name for x in graph.find_nodes(op="placeholder")), values, strict=False))


def _identity(options: Options) -> str | None:
    """Keys Inductor's caches. None, which turns them off, if the result depends on users' code."""
    from eqsat_fx.rewrites import onednn_kernels

    if options.picks_rules:
        from eqsat_fx.rewrites.rules import RULES

        selected = options.selected()
        if any(rule not in RULES for rule in selected):
            return None
        options = replace(options, rules=tuple(rule.name for rule in selected), skip=())
    if callable(options.cost):
        return None
    # Costs depend on the CPU's instructions, and machines may share a cache.
    cpu = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    return f"{_source_digest()} {options} {cpu} {onednn_kernels.is_faster()}"


@cache
def _source_digest() -> str:
    import eqsat_fx.extract
    import eqsat_fx.rewrites

    digest = hashlib.sha256()
    for package in (eqsat_fx, eqsat_fx.rewrites, eqsat_fx.extract):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
