"""`torch.compile(model, backend="eqsat")`: the engine runs as passes inside Inductor.

Whatever relies on private names of torch's is imported where it is used, so that a name that has
moved costs a warning and not the program.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import fx

from eqsat_fx.backend import verdicts
from eqsat_fx.backend.compilation import REPORTS, Compilation, tell
from eqsat_fx.backend.messages import log_while_tracing
from eqsat_fx.backend.replays import may_drop, watched
from eqsat_fx.options import NAMES, Options
from eqsat_fx.report import Report
from eqsat_fx.warning import MOVED


def reports() -> list[Report]:
    """A report for each graph that the backend has optimized, oldest first; the last 1,000."""
    return list(REPORTS)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compiled(module, example_inputs, mode, options or {}, {})


def compiled(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any],
    keywords: Mapping[str, Any],
) -> Callable[..., Any]:
    """`keywords` are those of a call that was meant for Inductor."""
    try:
        from eqsat_fx.backend.handover import Moved

        compiler = _compiler(module, mode, options, keywords)
    except MOVED as error:
        return _uncompiled(module, error, options)
    try:
        return compiler(example_inputs)
    except Moved as moved:
        return _uncompiled(module, moved.__cause__ or moved, options)


log_while_tracing(lambda each: each is backend)


def split(options: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Ours, checked, and Inductor's."""
    from eqsat_fx.internals import inductor

    theirs = {k: v for k, v in options.items() if k not in NAMES and inductor.has_option(k)}
    given = {name: value for name, value in options.items() if name not in theirs}
    return Options.of(given, inductor.option_names() if len(given.keys() - NAMES) else ()), theirs


def _compiler(
    module: fx.GraphModule,
    mode: str | None,
    options: Mapping[str, Any],
    keywords: Mapping[str, Any],
) -> Callable[[Sequence[Any]], Callable[..., Any]]:
    import eqsat_fx.kernels  # noqa: F401  (a graph from the cache may call them)
    from eqsat_fx.backend.checkpoints import extents
    from eqsat_fx.backend.handover import Handover
    from eqsat_fx.backend.head_start import HeadStart
    from eqsat_fx.backend.kept_reports import KeptReport
    from eqsat_fx.internals import inductor

    ours, theirs = split(options)
    if ours.verify:
        from eqsat_fx.checks.verify import checked_on_first_call
    is_package = inductor.compiles_a_package()
    if ours.verify and is_package:
        raise ValueError("verify needs a first call in Python, which AOTInductor does not make")
    compilation = Compilation(module, ours, portable=is_package)
    context = compilation.may_redraw, compilation.is_whole, is_package, extents(module.graph)
    handover = Handover(_identity(compilation.options, *context), compilation.go_without)
    head_start = HeadStart(compilation)
    settings = inductor.settings(mode, theirs)
    given = settings | (keywords.get("config_patches") or {})
    freezing = bool(given.get("freezing", inductor.config.freezing))
    kept = KeptReport(module, handover.identity, freezing, compilation.autocast)
    is_announced = verdicts.is_wanted() and compilation.is_dynamos and not is_package
    announcer = verdicts.Announcer(compilation, freezing=freezing) if is_announced else None

    def stage(run: Callable[[fx.Graph], None], graph: fx.Graph) -> None:
        if compilation.training or run == compilation.joint_stage:
            head_start.begin(graph)
        run(graph)
        if compilation.reached_joint_stage:
            head_start.wait()
        if compilation.failed or compilation.timed_out:
            handover.keep_out_of_caches()

    compile_graph = handover.prepared(
        settings,
        keywords,
        forward=partial(stage, compilation.forward_stage),
        joint=partial(stage, compilation.joint_stage),
        accurate=ours.numerics != "fast",
        keeps_buffers=compilation.keeps_buffers,
    )

    is_watched = not (compilation.training or is_package) and may_drop(module.graph)

    def compiler(example_inputs: Sequence[Any]) -> Callable[..., Any]:
        with head_start.around_compile(), compilation.layers.settings:
            try:
                compiled = compile_graph(module, example_inputs)
            except Exception as error:
                if not compilation.retreats(error):
                    raise
                compiled = compile_graph(module, example_inputs)
        report = compilation.report
        if not compilation.reached_joint_stage:
            REPORTS.append(report := kept.served())
        elif report and handover.cacheable:
            kept.store(report)
        if announcer and report:
            compiled = announcer.around(compiled, report)
        if is_watched:
            compiled = watched(compiled, compilation.draws, compilation.device)
        if ours.verify:
            return checked_on_first_call(compiled, compilation.original, ours)
        return compiled

    return compiler


def _uncompiled(
    module: fx.GraphModule, error: BaseException, options: Mapping[str, Any]
) -> Callable[..., Any]:
    """Inductor alone is no way out, since it is wrong in the cases that we keep it from."""
    strict = bool(options.get("strict"))
    with suppress(*MOVED):
        from eqsat_fx.internals.inductor import compiles_a_package

        strict |= compiles_a_package()  # which cannot be left uncompiled
    reason = tell("runs a graph uncompiled", error, strict=strict)
    REPORTS.append(Report("uncompiled", declined=reason, failed=True))
    module.recompile()
    return module.forward


def _identity(options: Options, *context: object) -> str | None:
    """Keys Inductor's caches. None, which turns them off, if the result depends on users' code."""
    if options.picks_rules:
        from eqsat_fx.rewrites.rules import RULES

        selected = options.selected()
        if any(rule not in RULES for rule in selected):
            return None
        options = replace(options, rules=tuple(rule.name for rule in selected), skip=())
    if callable(options.cost):
        return None
    return f"{_source_digest()} {options} {context}"


@cache
def _source_digest() -> str:
    import eqsat_fx.extract
    import eqsat_fx.rewrites

    digest = hashlib.sha256()
    for package in (eqsat_fx, eqsat_fx.rewrites, eqsat_fx.extract):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
