"""`optimize`: the engine on a graph, with no compile after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from eqsat_fx.fx_input import job_for
from eqsat_fx.options import Options
from eqsat_fx.pipeline import attempt
from eqsat_fx.report import Report


@dataclass(frozen=True)
class Result:
    module: Any
    """Called as the program was."""
    program: Any
    """The optimized program, of the kind that was given."""
    report: Report


def optimize(program: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Result:
    """Optimizes `program` for inputs like `example_inputs`, and leaves it unchanged."""
    chosen = Options.of(options)
    job = job_for(program, example_inputs)
    graph, report = attempt(job, chosen)
    module = job.module if graph is None else fx.GraphModule(job.module, graph)
    return Result(module, module, report)
