"""The arguments that `optimize`, `explain` and `bench` have in common."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Argument, Option

MODEL_HELP = (
    "A .pt2 file, FILE.py:FACTORY, PACKAGE.MODULE:FACTORY, or hf:NAME. A factory returns "
    "(model, args) or (model, args, kwargs). Loading a .pt2 file runs code, as running a "
    "factory does: use only files that you trust."
)

RulesFrom = Annotated[
    list[str] | None,
    Option(
        metavar="SOURCE",
        help="Add the @eqsat_fx.rule rules of a .py file or a module.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, for scripts.")]
Strict = Annotated[bool, Option("--strict", help="Show the traceback of a failure.")]


@dataclass(frozen=True)
class Request:
    model: Annotated[str, Argument(help=MODEL_HELP, metavar="MODEL", show_default=False)]
    batch_size: Annotated[
        int | None, Option(help="For hf: models; 2 if left out.", min=1, metavar="N")
    ] = None
    length: Annotated[
        int | None, Option(help="Tokens, for hf: models; 128 if left out.", min=1, metavar="N")
    ] = None
    dynamic: Annotated[
        bool,
        Option("--dynamic", help="Keep every size of a factory's inputs free that can be."),
    ] = False
    freeze: Annotated[
        bool, Option("--freeze", help="For inference only: fold weight-only work.")
    ] = False
    imports: Annotated[
        list[str] | None,
        Option(
            "--import",
            help="First import a .py file or a module, for the model's custom operators or types.",
            metavar="SOURCE",
        ),
    ] = None
    rules: Annotated[
        list[str] | None,
        Option(help="Rules or families to use, in place of all.", metavar="NAME,..."),
    ] = None
    skip: Annotated[
        list[str] | None, Option(help="Rules or families to leave out.", metavar="NAME,...")
    ] = None
    rules_from: RulesFrom = None
    numerics: Annotated[
        Literal["exact", "rounding", "fast"],
        Option(help="exact: only rules that move data. fast: also laws that may lose accuracy."),
    ] = "rounding"
    padding: Annotated[
        Literal["keep", "zero"],
        Option(help="zero: outputs may be 0 at the positions that attention hides as padding."),
    ] = "keep"
    cost: Annotated[
        Literal["model", "measured"], Option(help="measured: time candidates on the device.")
    ] = "model"
    extraction: Annotated[
        Literal["exact", "greedy"], Option(help="greedy: leave the solver out.")
    ] = "exact"
    time_limit: Annotated[
        float | None,
        Option(help="Seconds, after which the best graph so far is taken.", min=0, metavar="S"),
    ] = None
    node_limit: Annotated[
        int | None, Option(help="E-nodes, after which saturation stops.", min=0, metavar="N")
    ] = None
    iteration_limit: Annotated[
        int | None, Option(help="Iterations, after which saturation stops.", min=0, metavar="N")
    ] = None
    check: Annotated[
        bool, Option(help="Run both sides of each chosen rewrite on random operands.")
    ] = True
    target: Annotated[
        str | None, Option(help="Optimize for a machine that `target` described.", metavar="FILE")
    ] = None
    strict: Strict = False
    json: Json = False


def taking_request(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Request` in place of the command's first parameter."""
    shared = inspect.signature(Request).parameters
    _, *own = inspect.signature(command).parameters.values()
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(Request(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
