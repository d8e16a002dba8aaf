"""`explain`: what the optimizer would do to a model, and why."""

import types
from collections.abc import Mapping
from typing import Any

import torch

from eqsat_fx import internals
from eqsat_fx.api import Prepared, Program, prepare
from eqsat_fx.options import Options
from eqsat_fx.pipeline import Job, attempt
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
    if isinstance(model, torch.export.ExportedProgram) and not (args or kwargs):
        return prepare(model, **tracing), chosen
    return prepare(_named_forward(model), args, kwargs, **tracing), chosen


def _named_forward(model: Program) -> Program:
    """`torch.export` records the source lines of functions that are called `forward` only."""
    if not isinstance(model, types.FunctionType):
        return model
    code = model.__code__.replace(co_name="forward")
    renamed = types.FunctionType(
        code, model.__globals__, model.__name__, model.__defaults__, model.__closure__
    )
    renamed.__kwdefaults__ = model.__kwdefaults__
    renamed.__dict__.update(model.__dict__)
    return renamed
