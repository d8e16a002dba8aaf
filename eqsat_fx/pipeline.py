"""One graph through the engine: encode, saturate, extract, rebuild, check."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from torch import fx

from eqsat_fx import internals
from eqsat_fx.checks.rewrites import Fault, check
from eqsat_fx.engine import Engine
from eqsat_fx.fx.regions import UnknownModeError
from eqsat_fx.fx.values import main_device
from eqsat_fx.inputs.job import Job
from eqsat_fx.options import Options
from eqsat_fx.provenance.changes import Comparison
from eqsat_fx.report import Report
from eqsat_fx.report.records import Totals
from eqsat_fx.rewrites.laws.trials import FalseRuleError
from eqsat_fx.saturate.saturation import RuleError
from eqsat_fx.warning import OptimizationWarning

MAX_GRAPH_NODES = 200_000
"""A larger graph is declined. The joint graph of a 100-layer transformer has about 25,000."""
MAX_WRONG_RULES = 4
"""With more, the fault is likely to lie elsewhere, and the graph is left as it is."""


def run(job: Job, options: Options) -> tuple[fx.Graph, Report]:
    """Starts over without any rule that raises, or fails its check."""
    left_out: list[str] = []
    while True:
        is_last = len(left_out) == MAX_WRONG_RULES
        try:
            result = _once(job, options)
        except RuleError as error:
            if options.strict or is_last:
                cause = error.__cause__ or error
                cause.add_note(f"It came from the rule {error.rule}.")
                raise cause from None
            rule, reason = error.rule, str(error)
        else:
            if not isinstance(result, Fault):
                break
            if (options.strict and result.is_certain) or not result.rule or is_last:
                with internals.real_tensors():
                    raise FalseRuleError(result.message, result.operands)
            rule, reason = result.rule, result.message
        warnings.warn(
            f"eqsat goes on without a rule, as {reason}", OptimizationWarning, stacklevel=3
        )
        left_out.append(rule)
        options = replace(options, rules=[x for x in options.selected() if x.name != rule])
    graph, report = result
    checks = report.checks and replace(report.checks, left_out=tuple(left_out))
    return graph, replace(report, checks=checks)


def _once(job: Job, options: Options) -> tuple[fx.Graph, Report] | Fault:
    with without_collections(), closing(Engine(job, options)) as engine:
        with engine.active("encode"):
            engine.encode()
        with engine.active("saturate"):
            for _ in engine.saturation:
                pass
        with engine.active("extract"):
            choice = engine.extract(engine.price())
        with engine.active("rebuild"):
            graph = engine.rebuild(choice)
        with engine.active("report"):
            report = engine.report(choice, graph)
        if not options.check:
            return graph, report
        with engine.active("check"):
            comparison = Comparison(engine.egraph, engine.encoded, choice, engine.emitted, graph)
            found = check(engine, comparison, report.rewrites)
        if isinstance(found, Fault):
            return found
        return graph, replace(
            report, checks=found, seconds={**report.seconds, "check": engine.seconds["check"]}
        )


@contextmanager
def without_collections() -> Iterator[None]:
    """A run's objects live to its end, yet each collection walks all of torch's too."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def attempt(job: Job, options: Options) -> tuple[fx.Graph | None, Report]:
    """Like `run`, but gives no graph where the original must stay. `job.module` is not changed."""
    size = len(job.module.graph.nodes)
    _require_device(job, options)
    try:
        if size > MAX_GRAPH_NODES:
            raise ValueError(f"the graph has {size:,} nodes, and the limit is {MAX_GRAPH_NODES:,}")
        return run(job, options)
    except UnknownModeError as reason:
        return None, _unchanged(job, str(reason))
    except Exception as error:
        if options.strict:
            raise
        return None, failed(job, f"{type(error).__name__}: {error}")


def _require_device(job: Job, options: Options) -> None:
    """A compile may meet graphs for several devices, but a program that is handed to us is one."""
    if options.described and not job.for_inductor:
        used = main_device(job.module.graph).type
        if used != options.described.device:
            raise ValueError(
                f"the target describes {options.described.device}, but the program runs on {used}"
            )


def failed(job: Job, reason: str) -> Report:
    message = f"eqsat left a graph unoptimized ({reason}). Pass strict=True to raise instead."
    warnings.warn(message, OptimizationWarning, stacklevel=3)
    return replace(_unchanged(job, reason), failed=True)


def _unchanged(job: Job, reason: str) -> Report:
    size = Totals(nodes=len(job.module.graph.nodes))
    return Report(job.stage, before=size, after=size, declined=reason)
