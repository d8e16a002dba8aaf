"""`explain`: what the optimizer would do to a model, and why."""

from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram

from eqsat_fx import internals
from eqsat_fx.api.optimizing import Prepared, Program, prepare
from eqsat_fx.inputs.job import Job
from eqsat_fx.options import Options
from eqsat_fx.pipeline import attempt
from eqsat_fx.report import Report

_TRACING = ("dynamic_shapes", "joint", "freeze")


def explain(
    model: Program, /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Reports how `model(*args, **kwargs)` would be optimized. Nothing is compiled or changed.

    `options` holds the keywords of `optimize`, such as `{"joint": True, "skip": ["batch"]}`.
    """
    prepared, chosen = prepared_call(model, args, kwargs, options)
    return explain_job(prepared.job, chosen)


def explain_job(job: Job, options: Options) -> Report:
    with internals.autocast_as({}):
        return attempt(job, options)[1]


def prepared_call(
    model: Program,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
) -> tuple[Prepared, Options]:
    given = dict(options or {})
    tracing = {name: given.pop(name) for name in _TRACING if name in given}
    chosen = Options.of(given, _TRACING)
    if isinstance(model, ExportedProgram) and not (args or kwargs):
        return prepare(model, **tracing), chosen
    return prepare(model, args, kwargs, **tracing), chosen
