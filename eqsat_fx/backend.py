"""`torch.compile(model, backend="eqsat")`: the engine runs as passes inside Inductor."""

import hashlib
import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import fx

# A graph from the cache may call the operators that these two register.
import eqsat_fx.kernels
import eqsat_fx.rewrites.operators  # noqa: F401
from eqsat_fx import inductor, internals
from eqsat_fx.emit import EMITTED
from eqsat_fx.options import NAMES, Options
from eqsat_fx.report import Report
from eqsat_fx.rewrites import onednn_kernels
from eqsat_fx.values import tensors_in, value_of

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
    theirs = {k: v for k, v in (options or {}).items() if k not in NAMES and inductor.has_option(k)}
    given = {name: value for name, value in (options or {}).items() if name not in theirs}
    ours = Options.of(given, inductor.option_names() if len(given.keys() - NAMES) else ())
    compilation = Compilation(module, ours)
    identity = _identity(ours)
    compiled = inductor.compile_graph(
        module,
        example_inputs,
        inductor.settings(mode, theirs),
        forward=inductor.Pass(compilation.forward_stage, identity),
        joint=inductor.Pass(compilation.joint_stage, identity),
    )
    if not compilation.reached_joint_stage:
        _REPORTS.append(Report("cached", cached=True))
    if ours.verify:
        from eqsat_fx.verify import checked_on_first_call

        return checked_on_first_call(compiled, compilation.original, ours)
    return compiled


class Compilation:
    """The two stages of one Dynamo graph."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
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
        self.reached_joint_stage = self.failed = False

    def forward_stage(self, graph: fx.Graph) -> None:
        # The bodies of higher-order operators come here too, but not their grad mode.
        if self.training and graph.owning_module is self.module:
            with internals.autocast_as(self.autocast):
                self._optimize(self.module, "forward")

    def joint_stage(self, graph: fx.Graph) -> None:
        self.reached_joint_stage = True
        if not inductor.is_outermost(graph) and not inductor.multiplies(graph):
            return  # it may be a pointwise body, such as flex_attention's, which takes no reshape
        inputs = graph.find_nodes(op="placeholder")
        if any(node.name.startswith("tangents") for node in inputs):
            self._optimize(inductor.owner(graph), "joint")
        else:
            count = internals.frozen_input_count() if inductor.is_outermost(graph) else 0
            self._optimize(inductor.owner(graph), "inference", [x.name for x in inputs[:count]])

    def _optimize(self, module: fx.GraphModule, stage: Any, frozen: Sequence[str] = ()) -> None:
        from eqsat_fx.pipeline import Job, attempt  # slow to import, and idle on a cache hit

        if EMITTED in module.meta:
            return
        if self.failed:
            return  # one warning for one compile
        job = Job(module, stage, for_inductor=True, portable=False, frozen=frozen)
        graph, report = attempt(job, self.options)
        _REPORTS.append(report)
        if graph is not None and report.rewrites:
            module.graph = graph
        self.failed = report.failed


def _identity(options: Options) -> str | None:
    """Keys Inductor's caches. None, which turns them off, if the result depends on users' code."""
    if options.picks_rules:
        from eqsat_fx.rewrites.rules import RULES

        selected = options.selected()
        if any(rule not in RULES for rule in selected):
            return None
        options = replace(options, rules=tuple(rule.name for rule in selected), skip=())
    if callable(options.cost):
        return None
    return f"{_source_digest()} {options} {onednn_kernels.is_faster()}"


@cache
def _source_digest() -> str:
    package = Path(inspect.getfile(Options)).parent
    digest = hashlib.sha256()
    for folder in (package, package / "rewrites", package / "extract"):
        for path in sorted(folder.resolve().rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
