"""Compiles a model with Inductor and with our backend, checks both, and times them beside eager."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import typer
from rich.table import Table
from torch.export import ExportedProgram

from eqsat_fx import internals
from eqsat_fx.backend import reports
from eqsat_fx.checks.verify import Check, compare
from eqsat_fx.cli import summary
from eqsat_fx.cli.model import Model
from eqsat_fx.cli.terminal import Exit, Failure, brief, console, print_json, step
from eqsat_fx.fx.values import drop_dtype_checks
from eqsat_fx.internals import inductor
from eqsat_fx.report import Report

_TURN_SECONDS = 0.05


@dataclass(frozen=True)
class Results:
    model: str
    training: bool
    seconds: dict[str, float]
    """The median time of a call, for each contender."""
    compile_seconds: dict[str, float]
    check: Check
    reports: list[Report]

    def show(self, *, as_json: bool) -> None:
        if as_json:
            print_json(
                {
                    "model": self.model,
                    "training": self.training,
                    "threads": torch.get_num_threads(),
                    "seconds": self.seconds,
                    "compile_seconds": self.compile_seconds,
                    "check": summary.check_fields(self.check),
                    "reports": [report.to_dict() for report in self.reports],
                }
            )
        else:
            self._print()
        if self.check.mismatch:
            raise typer.Exit(Exit.MISMATCH)

    def _print(self) -> None:
        out, threads = console(), torch.get_num_threads()
        mode = "training" if self.training else "inference"
        out.print(
            f"{self.model}: {mode}, {threads} CPU thread{'s' * (threads > 1)}\n", style="bold"
        )
        out.print(summary.changes(self.reports))
        out.print(f"\n{summary.checked(self.check, 'eager')}\n")
        table = Table("", box=None, pad_edge=False)
        for heading in ("time", "against Inductor", "compile"):
            table.add_column(heading, justify="right")
        for name, seconds in self.seconds.items():
            table.add_row(
                name,
                f"{seconds * 1e3:.4g} ms",
                f"{self.seconds['inductor'] / seconds:.2f}x",
                f"{self.compile_seconds[name]:.1f} s" if name in self.compile_seconds else "",
            )
        out.print(table)


def run(
    model: Model,
    options: Mapping[str, Any],
    rounds: int,
    *,
    training: bool = False,
    freeze: bool = False,
) -> Results:
    if model.examples is None:
        raise Failure(
            f"{model.name}: holds no example inputs to run on. Use a factory that loads the file "
            "and returns the program with its inputs."
        )
    program, (args, kwargs) = model.program, model.examples
    eager = _module_of(program) if isinstance(program, ExportedProgram) else program
    # A compile that Inductor's graph cache serves runs no pass, and so has no rewrites to show.
    settings: dict[str, Any] = {"fx_graph_cache": False, "freezing": freeze}
    contenders = {
        "eager": eager,
        "inductor": torch.compile(eager, options=settings),
        "eqsat": torch.compile(
            eager, backend="eqsat", options={**settings, **options, "strict": True}
        ),
    }
    calls = {name: _call(each, args, kwargs, training) for name, each in contenders.items()}
    earlier = len(reports())
    with torch.set_grad_enabled(training), inductor.config.patch(freezing=freeze):
        try:
            calls["eager"]()
        except Exception as error:
            what = "train" if training else "run"
            raise Failure(
                f"{model.name}: does not {what} on its inputs ({brief(error)})."
            ) from error
        compiling = {}
        for name in ("inductor", "eqsat"):
            with step(f"Compiling with {name}"):
                compiling[name] = _seconds(calls[name], 1)
        made = reports()[earlier:]
        with step("Timing"):
            seconds = _interleaved(calls, rounds)
        with step("Checking"):
            check = compare(eager, contenders["eqsat"], args, kwargs, gradients=training)
    return Results(model.name, training, seconds, compiling, check, made)


def _module_of(program: ExportedProgram) -> torch.nn.Module:
    module = program.module()
    drop_dtype_checks(module.graph)
    module.recompile()
    return module


def _call(
    model: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object], training: bool
) -> Callable[[], None]:
    def call() -> None:
        result = model(*args, **kwargs)
        if training:
            outputs = internals.pytree.tree_leaves(result)
            roots = [x for x in outputs if getattr(x, "requires_grad", False)]
            if not roots:
                raise ValueError("no output requires a gradient")
            torch.autograd.backward(roots, [torch.ones_like(x) for x in roots])

    return call


def _seconds(call: Callable[[], None], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / repeats


def _interleaved(calls: Mapping[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    """Every contender runs in every round, so that a drift in speed hits them all alike."""
    repeats = {name: 1 + int(_TURN_SECONDS / _seconds(call, 2)) for name, call in calls.items()}
    samples = [
        {name: _seconds(calls[name], repeats[name]) for name in calls} for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}
