"""`eqsat-fx optimize` and `eqsat-fx explain`."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from eqsat_fx.api.explaining import explain_job, with_advice
from eqsat_fx.api.optimizing import Prepared, prepare
from eqsat_fx.checks.verify import Check, compare
from eqsat_fx.cli import archive, sources, summary
from eqsat_fx.cli.model import Model
from eqsat_fx.cli.outputs import Outputs, replacing
from eqsat_fx.cli.request import Request
from eqsat_fx.cli.terminal import Exit, Failure, brief, console, print_json, step
from eqsat_fx.extract import serialize
from eqsat_fx.inputs.exported import exported
from eqsat_fx.inputs.job import Job
from eqsat_fx.options import Options
from eqsat_fx.pipeline import Engine, attempt
from eqsat_fx.report import Report


@dataclass(frozen=True)
class Outcome:
    model: str
    output: Path
    report: Report
    check: Check | None
    unchecked: str | None
    """Why there is no check."""

    def show(self, *, as_json: bool) -> None:
        if as_json:
            print_json(
                {
                    "model": self.model,
                    "output": str(self.output),
                    "check": summary.check_fields(self.check),
                    "not_checked": self.unchecked,
                    "report": self.report.to_dict(),
                }
            )
            return
        out = console()
        out.print(summary.changes([self.report]))
        if not self.report.declined:
            out.print()
            out.print(summary.totals(self.report))
        out.print()
        if self.check:
            out.print(summary.checked(self.check, "the original"))
        else:
            out.print(f"The result was not checked: {self.unchecked}.", style="yellow")
        out.print(f"Wrote {self.output}")


def optimize(
    request: Request,
    output: Path,
    verify: bool,
    custom_ops: bool,
    html: Path | None,
    egraph: Path | None,
) -> Outcome:
    in_place = output, Path(request.model)  # an archive may give way to its optimized self
    with replacing((output, html, egraph), sources.named_files(request), in_place) as outputs:
        options, model = _loaded(request, outputs)
        prepared = _prepared(model, request, custom_ops=custom_ops)
        with step("Optimizing"):
            graph, report = attempt(prepared.job, options)
            _, program = prepared.finish(graph)
        with step(f"Writing {output}"), outputs.writing(output) as draft:
            assert isinstance(program, ExportedProgram)
            archive.save(program, draft, model.extra_files)
        del program
        check, unchecked = None, None
        if not verify:
            unchecked = "--no-verify was given"
        elif model.examples is None:
            unchecked = f"{model.name} holds no example inputs"
        else:
            check = _checked(model, prepared.original, draft, gradients=not request.freeze)
        _save_report(report, html, outputs)
        _save_egraph(prepared.job, options, egraph, outputs)
    return Outcome(model.name, output, report, check, unchecked)


def explain(
    request: Request, joint: bool, custom_ops: bool, html: Path | None, egraph: Path | None
) -> Report:
    if joint and request.freeze:
        raise Failure("--freeze is for inference. Leave out either it or --joint.")
    with replacing((html, egraph), sources.named_files(request)) as outputs:
        options, model = _loaded(request, outputs)
        prepared = _prepared(model, request, joint=joint, custom_ops=custom_ops)
        with step("Optimizing"):
            report = explain_job(prepared.job, options)
        with step("Seeking what would unlock more"):
            lenient = replace(options, strict=request.strict)
            report = with_advice(report, prepared, lenient, is_trained=joint, freeze=request.freeze)
        _save_report(report, html, outputs)
        _save_egraph(prepared.job, options, egraph, outputs)
    return report


def _loaded(request: Request, outputs: Outputs) -> tuple[Options, Model]:
    options = Options.of({**sources.options(request), "strict": True})
    model = sources.load(request)
    outputs.spare(sources.imported_files())
    return options, model


def _prepared(model: Model, request: Request, **settings: bool) -> Prepared:
    """Everything is exported first, an FX graph too, since a .pt2 file is what comes out."""
    program, (args, kwargs) = model.program, model.examples or (None, None)
    with step("Tracing"):
        try:
            if not isinstance(program, ExportedProgram):
                assert model.examples is not None
                sizes = None if settings.get("joint") else model.dynamic_shapes
                program = exported(program, model.examples, sizes)
            return prepare(program, args, kwargs, freeze=request.freeze, **settings)
        except Exception as error:
            raise Failure(
                f"{model.name}: cannot be traced on its inputs ({brief(error)}). "
                "Pass --strict for the traceback."
            ) from error


def _checked(model: Model, original: nn.Module, draft: Path, *, gradients: bool) -> Check:
    """Checks the file as written, so that a fault in saving it shows too."""
    assert model.examples is not None
    with step("Checking against the original"):
        try:
            written = archive.load(draft).program
        except Failure as failure:
            raise RuntimeError(f"the result does not load: {failure.message}") from None
        assert isinstance(written, ExportedProgram)
        try:
            check = compare(original, written.module(), *model.examples, gradients=gradients)
        except Exception as error:
            raise Failure(
                f"{model.name}: does not run on its example inputs ({brief(error)}). "
                "Mend them, or pass --no-verify."
            ) from error
    if check.mismatch:
        raise Failure(
            f"{model.name}: the result differs from the original, so nothing was written: "
            f"{check.mismatch}. Try --numerics exact, or --skip a rule that `explain` lists.",
            Exit.MISMATCH,
        )
    return check


def _save_report(report: Report, path: Path | None, outputs: Outputs) -> None:
    if path:
        with outputs.writing(path) as draft:
            report.save(draft)


def _save_egraph(job: Job, options: Options, path: Path | None, outputs: Outputs) -> None:
    if not path:
        return
    with step("Saving the e-graph"), closing(Engine(job, options)) as engine:
        with engine.active("saturate"):
            engine.encode()
            for _ in engine.saturation:
                pass
            graph = engine.price().graph
        with outputs.writing(path) as draft:
            serialize.write(graph, draft)
