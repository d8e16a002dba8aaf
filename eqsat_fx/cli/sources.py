"""Turns what was typed into a model, and into the optimizer's options."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from eqsat_fx import internals
from eqsat_fx.api.optimizing import examples_for
from eqsat_fx.cli import archive
from eqsat_fx.cli.model import Model
from eqsat_fx.cli.request import Request
from eqsat_fx.cli.terminal import Failure, brief, step
from eqsat_fx.options import Options
from eqsat_fx.rewrites.laws.rule import Rule

_RETURNS = "Return (model, args) or (model, args, kwargs)."


def load(request: Request) -> Model:
    name = request.model
    for source in request.imports or ():
        _imported(source)
    source, _, factory = name.rpartition(":")
    on_disk = Path(name).exists() and Path(name).suffix != ".py"
    is_hub = name.startswith("hf:") and not on_disk
    is_factory = bool(source) and factory.isidentifier() and not (on_disk or is_hub)
    if not is_hub and (request.batch_size or request.length):
        raise Failure(f"{name}: brings its own inputs. --batch-size and --length are for hf:NAME.")
    if not is_factory and name.endswith(".py") and not is_hub:
        raise Failure(f"{name}: names no factory. Write {name}:FACTORY.")
    if request.dynamic and not (is_factory or is_hub):
        raise Failure(f"{name}: keeps the sizes that it was exported for. Leave out --dynamic.")
    with step(f"Loading {name}"):
        if is_hub:
            from eqsat_fx.cli import hub

            model = hub.load(name, request.batch_size or 2, request.length or 128)
        else:
            model = _made_by(source, factory) if is_factory else archive.load(Path(name))
    wants_free_sizes = request.dynamic and model.dynamic_shapes is None
    return replace(model, dynamic_shapes=_free_sizes(model)) if wants_free_sizes else model


def named_files(request: Request) -> Iterator[Path]:
    """Every file that a name in `request` may stand for. It runs none of them."""
    name = request.model
    yield Path(name)
    if name.startswith("hf:"):
        folder = Path(name.removeprefix("hf:"))
        read = "*config.json", "*.index.json", "*.safetensors", "*.bin"
        yield from (path for pattern in read for path in folder.glob(pattern))
    for source in (name.rpartition(":")[0], *(request.imports or ()), *(request.rules_from or ())):
        if source.endswith(".py"):
            yield Path(source)
        elif source:
            for root in (".", *sys.path):
                module = Path(root, *source.split("."))
                yield from (Path(f"{module}.py"), module / "__init__.py")


def imported_files() -> Iterator[Path]:
    """The source of every module so far, which includes those that a factory imports."""
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield Path(file)


def options(request: Request) -> dict[str, Any]:
    """The keywords for `Options`. Rules of the user's own count among "all"."""
    own = {rule.name: rule for source in request.rules_from or () for rule in _rules_in(source)}

    def resolved(lists: list[str]) -> list[str | Rule]:
        found: list[str | Rule] = []
        for name in (name.strip() for text in lists for name in text.split(",") if name.strip()):
            mine = [rule for rule in own.values() if name in (rule.name, rule.family, "all")]
            found += [name, *mine] if name == "all" or not mine else mine
        return found

    limits = {x: getattr(request, x) for x in ("time_limit", "node_limit", "iteration_limit")}
    given = {
        "rules": resolved(request.rules or ["all"]),
        "skip": resolved(request.skip or []),
        "numerics": request.numerics,
        "padding": request.padding,
        "cost": request.cost,
        "extraction": request.extraction,
        "check": request.check,
        "target": request.target,
        **{name: limit for name, limit in limits.items() if limit is not None},
    }
    try:
        Options.of(given)
    except ValueError as error:
        raise Failure(str(error)) from error
    return given


def _rules_in(source: str) -> list[Rule]:
    rules = [x for x in vars(_imported(source)).values() if isinstance(x, Rule)]
    if not rules:
        raise Failure(f"{source}: defines no rule. Declare one with @eqsat_fx.rule.")
    return rules


def _imported(source: str) -> ModuleType:
    """Runs a file once, with its folder on the path as for a script, or imports a module."""
    is_file = source.endswith(".py")
    path = Path(source).resolve()
    if is_file and not path.is_file():
        raise Failure(f"{source}: no such file. Check the path.")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise Failure(
            f"{source}: cannot be imported ({brief(error)}). Pass --strict for the traceback."
        ) from error


def _run_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that a neighbour's import finds the same module.
    name = path.stem.replace(".", "_")
    known = sys.modules.get(name)
    if known is not None and getattr(known, "__file__", None) != str(path):
        name = f"{name}_{abs(hash(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _made_by(source: str, factory: str) -> Model:
    name, module = f"{source}:{factory}", _imported(source)
    if not callable(getattr(module, factory, None)):
        functions = [key for key, x in vars(module).items() if callable(x)]
        nearest = difflib.get_close_matches(factory, functions, n=1)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else "Check its name."
        raise Failure(f"{source}: has no function {factory!r}. {advice}")
    try:
        made = getattr(module, factory)()
    except (Exception, SystemExit) as error:
        raise Failure(f"{name}: raised {brief(error)}. Pass --strict for the traceback.") from error
    made = (made,) if isinstance(made, ExportedProgram) else made
    if not isinstance(made, tuple | list) or not 1 <= len(made) <= 4:
        raise Failure(f"{name}: returned {type(made).__name__}. {_RETURNS}")
    program = made[0]
    args, kwargs, dynamic_shapes = (*made[1:], None, None, None)[:3]
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    try:
        examples = examples_for(program, args, kwargs)
    except (TypeError, ValueError) as error:
        raise Failure(f"{name}: {str(error).partition('. ')[0]}. {_RETURNS}") from error
    if examples is None and not isinstance(program, ExportedProgram):
        raise Failure(f"{name}: returned no inputs. {_RETURNS}")
    return Model(name, program, examples, dynamic_shapes)


def _free_sizes(model: Model) -> Any:
    if isinstance(model.program, ExportedProgram) or model.examples is None:
        raise Failure(f"{model.name}: is exported already. Leave out --dynamic.")
    sizes = torch.export.ShapesCollection()
    for x in internals.pytree.tree_leaves(model.examples):
        if isinstance(x, torch.Tensor) and not isinstance(x, nn.Parameter):
            sizes[x] = [torch.export.Dim.AUTO] * x.dim()
    return sizes
