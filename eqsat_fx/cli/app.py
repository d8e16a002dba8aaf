"""The commands and their flags. The work is in the modules that each one imports."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from eqsat_fx.cli.request import Json, Request, RulesFrom, Strict, taking_request
from eqsat_fx.cli.terminal import Exit, Failure, print_json, running, step

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that help takes
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 done, 1 the optimizer failed, 2 bad input, 3 the result differs from "
    "the original, 130 interrupted.",
)

SaveEGraph = Annotated[
    Path | None, Option(metavar="FILE", help="Save the e-graph as JSON, as `extract` reads it.")
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Save the report as one HTML page.")]
CustomOps = Annotated[
    bool, Option("--custom-ops", help="Allow our own operators. The result then needs eqsat_fx.")
]
Rounds = Annotated[int, Option(min=1, help="How often each contender is timed.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"eqsat-fx {metadata.version('eqsat-fx')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Optimize PyTorch models by equality saturation.

    Loading a .pt2 file runs code: use only files that you trust.
    """


@app.command()
@taking_request
def optimize(
    request: Request,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .pt2 to write.")],
    verify: Annotated[bool, Option(help="Check the result against the original first.")] = True,
    custom_ops: CustomOps = False,
    html: Html = None,
    save_egraph: SaveEGraph = None,
) -> None:
    """Optimize a model into a .pt2 file that runs with torch alone."""
    with running(strict=request.strict):
        from eqsat_fx.cli import offline

        outcome = offline.optimize(request, output, verify, custom_ops, html, save_egraph)
    outcome.show(as_json=request.json)


@app.command()
@taking_request
def explain(
    request: Request,
    joint: Annotated[
        bool, Option("--joint", help="Take forward and backward as one graph.")
    ] = False,
    custom_ops: CustomOps = False,
    html: Html = None,
    save_egraph: SaveEGraph = None,
) -> None:
    """Say what would be rewritten and what would not, and why."""
    with running(strict=request.strict):
        from eqsat_fx.cli import offline

        report = offline.explain(request, joint, custom_ops, html, save_egraph)
    if request.json:
        print_json({"model": request.model, "report": report.to_dict()})
    else:
        print(report)


@app.command()
@taking_request
def bench(
    request: Request,
    training: Annotated[bool, Option("--training", help="Time the backward too.")] = False,
    rounds: Rounds = 15,
) -> None:
    """Time a model in eager mode, under Inductor and under eqsat."""
    with running(strict=request.strict):
        from eqsat_fx.cli import race, sources

        if training and request.freeze:
            raise Failure("--freeze is for inference. Leave out either it or --training.")
        chosen = sources.options(request)
        model = sources.load(request)
        results = race.run(model, chosen, rounds, training=training, freeze=request.freeze)
    results.show(as_json=request.json)


@app.command()
def demo(rounds: Rounds = 15, strict: Strict = False, json: Json = False) -> None:
    """Compile, check and time a bundled model."""
    with running(strict=strict):
        from eqsat_fx.cli import demo_model, race

        results = race.run(demo_model.reranker(), {}, rounds)
    results.show(as_json=json)


@app.command()
def rules(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Only these rules or families.")
    ] = None,
    rules_from: RulesFrom = None,
    markdown: Annotated[bool, Option("--markdown", help="Print the whole catalogue.")] = False,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """List the rewrite rules and their laws."""
    with running(strict=strict):
        from eqsat_fx.cli import listing

        chosen = listing.chosen(names, rules_from)
    listing.show(chosen, as_json=json, as_markdown=markdown)


@app.command()
def target(
    device: Annotated[Literal["cpu", "cuda"], Option(help="Which of this machine's.")] = "cpu",
    threads: Annotated[
        int | None, Option(min=1, metavar="N", help="For a CPU; torch's number if left out.")
    ] = None,
    strict: Strict = False,
) -> None:
    """Print this machine's description, as JSON for --target."""
    with running(strict=strict), step("Calibrating"):
        import torch

        from eqsat_fx.rewrites.target.local import local_target

        if device == "cuda" and not torch.cuda.is_available():
            raise Failure("This machine has no CUDA device. Run the command on one that has.")
        torch.set_num_threads(threads or torch.get_num_threads())
        described = local_target(device)
    print(described.to_json(), end="")


@app.command()
def extract(
    file: Annotated[Path, Argument(metavar="FILE", help="An e-graph in egraph-serialize's JSON.")],
    time_limit: Annotated[
        float, Option(min=0, help="Seconds, after which the best choice so far is taken.")
    ] = 30,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """Find the cheapest acyclic program in a saved e-graph."""
    with running(strict=strict), step(f"Extracting from {file}"):
        from eqsat_fx.extract.graph import NoAcyclicChoiceError, SolverError
        from eqsat_fx.extract.serialize import extract_file

        try:
            found = extract_file(file, time_limit)
        except OSError as error:
            raise Failure(f"{file}: {error.strerror}. Give the path of a JSON file.") from error
        except NoAcyclicChoiceError as error:
            raise Failure(f"{file}: {error}") from error
        except ValueError as error:
            raise Failure(str(error)) from error
        except SolverError as error:
            raise Failure(f"{file}: {error}", Exit.FAILED) from error
    if json:
        print_json(found)
    else:
        print(f"cost {found['cost']:.7g}, over {len(found['choices']):,} e-classes")
