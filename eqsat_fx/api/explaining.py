"""`explain`: what the optimizer would do to a model, and why."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from eqsat_fx import internals
from eqsat_fx.advice.prediction import Assumptions
from eqsat_fx.advice.unlocks import advised, or_own
from eqsat_fx.api.calls import call_of
from eqsat_fx.api.optimizing import Prepared, Program, prepare
from eqsat_fx.inputs.closures import modules_of
from eqsat_fx.inputs.job import Job
from eqsat_fx.options import Options
from eqsat_fx.pipeline import attempt
from eqsat_fx.report import Report
from eqsat_fx.report.verdict import Verdict

_TRACING = ("dynamic_shapes", "joint", "freeze")


def explain(
    model: Program, /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Reports how `model(*args, **kwargs)` would be optimized. Nothing is compiled or changed.

    `options` holds the keywords of `optimize`, such as `{"joint": True, "skip": ["batch"]}`.
    The verdict is the backend's: on a training step if gradients are enabled and the model is in
    training mode, and otherwise on inference.
    """
    prepared, chosen = prepared_call(model, args, kwargs, options)
    freeze = bool((options or {}).get("freeze"))
    report = explain_job(prepared.job, chosen)
    is_trained = _is_trained(model, internals.pytree.tree_leaves((args, kwargs)))
    return with_advice(report, prepared, chosen, is_trained=is_trained, freeze=freeze)


def _is_trained(model: Program, inputs: list[Any]) -> bool:
    if not torch.is_grad_enabled() or isinstance(model, ExportedProgram):
        return False
    if isinstance(model, nn.Module):
        return model.training
    needs_gradient = any(getattr(x, "requires_grad", False) for x in inputs)
    return needs_gradient or any(x.training for x in modules_of(model).values())


def with_advice(
    report: Report, prepared: Prepared, options: Options, *, is_trained: bool, freeze: bool
) -> Report:
    """The report with the backend's verdict on the same call, in place of its own."""

    def advice() -> Verdict:
        return advised(Assumptions(call_of(prepared, not freeze and is_trained), options, freeze))

    return report if report.declined else replace(report, verdict=or_own(report.verdict, advice))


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
