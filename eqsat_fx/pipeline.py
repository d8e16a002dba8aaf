"""One graph through the engine: encode, saturate, extract, rebuild."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from torch import fx

from eqsat_fx.engine import Engine, Job
from eqsat_fx.options import Options
from eqsat_fx.regions import UnknownModeError
from eqsat_fx.report import Report, Totals

MAX_GRAPH_NODES = 200_000
"""A larger graph is declined. The joint graph of a 100-layer transformer has about 25,000."""


class OptimizationWarning(UserWarning):
    """A graph was left as it was, because optimizing it failed."""


def run(job: Job, options: Options) -> tuple[fx.Graph, Report]:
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
            return graph, engine.report(choice, graph)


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


def failed(job: Job, reason: str) -> Report:
    message = f"eqsat left a graph unoptimized ({reason}). Pass strict=True to raise instead."
    warnings.warn(message, OptimizationWarning, stacklevel=3)
    return replace(_unchanged(job, reason), failed=True)


def _unchanged(job: Job, reason: str) -> Report:
    size = Totals(nodes=len(job.module.graph.nodes))
    return Report(job.stage, before=size, after=size, declined=reason)
