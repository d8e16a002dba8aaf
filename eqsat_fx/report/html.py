"""A report as HTML, with its pictures and styles inside it."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby

import jinja2
from markupsafe import Markup

from eqsat_fx.report import drawing
from eqsat_fx.report.records import (
    NEGLIGIBLE,
    Findings,
    Line,
    Rewrite,
    duration,
    saving,
    shared_source,
    split_source,
)
from eqsat_fx.report.text import CALLS

MAX_DRAWN = 32
"""The most nodes in one picture. A larger graph is drawn one rewrite at a time."""
MAX_PICTURED = 24
"""The most kinds of rewrite that get pictures."""


def page(report: Findings) -> str:
    return _templates().get_template("page.html.j2").render(body=Markup(fragment(report)))


def fragment(report: Findings) -> str:
    groups = report.alike()
    is_small = report.graphs is not None and max(map(len, report.graphs)) <= MAX_DRAWN
    pictured = groups[:MAX_PICTURED] if report.graphs and not is_small else []
    template = _templates().get_template("report.html.j2")
    return template.render(
        report=report,
        groups=groups,
        whole=_whole(report) if is_small else None,
        pictures=[_around(report, max(group, key=_clarity)) for group in pictured],
        negligible=NEGLIGIBLE,
        calls=CALLS,
    )


def _clarity(rewrite: Rewrite) -> tuple[int, int]:
    """Of rewrites that are alike, the best to draw shows all the new work and the least else."""
    return len(rewrite.added), -len(rewrite.removed)


def _whole(report: Findings) -> list[Markup]:
    return [
        Markup(drawing.dataflow(lines, {x.name for x in lines if x.changed}, colours).svg)
        for lines, colours in zip(report.graphs or (), (drawing.REMOVED, drawing.ADDED))
    ]


def _around(report: Findings, rewrite: Rewrite) -> list[tuple[Markup | None, int]]:
    """Before and after: a picture of the nodes nearest the result, and how many it leaves out."""
    sides = zip(
        report.graphs or (), (rewrite.removed, rewrite.added), (drawing.REMOVED, drawing.ADDED)
    )
    pictures = []
    for lines, names, colours in sides:
        shown = set(names[:MAX_DRAWN])
        picture = drawing.dataflow(drawing.excerpt(lines, shown), shown, colours)
        pictures.append((Markup(picture.svg) if shown else None, len(names) - len(shown)))
    return pictures


def _computing(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if line.operator != "input"]


def _runs(lines: Sequence[Line]) -> list[tuple[int, int]]:
    """Where each stretch of changed nodes starts, and its length."""
    stretches = groupby(range(len(lines)), key=lambda i: lines[i].changed)
    runs = [list(run) for changed, run in stretches if changed]
    return [(run[0], len(run)) for run in runs]


def _phases(report: Findings) -> list[dict[str, object]]:
    numbered = groupby(enumerate(report.iterations), key=lambda pair: pair[1].phase)
    runs = [(name, list(run)) for name, run in numbered]
    return [
        {
            "name": name,
            "start": run[0][0],
            "iterations": len(run),
            "matches": sum(x.matches for _, x in run),
            "enodes": run[-1][1].enodes,
        }
        for name, run in runs
    ]


def _amount(number: float, unit: str = "") -> str:
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g} {prefix}{unit}"
    return f"{number:.0f} {unit}".strip()


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        amount=_amount,
        computing=_computing,
        duration=lambda seconds: duration(seconds).replace("us", "µs"),
        phases=_phases,
        runs=_runs,
        saving=saving,
        shared_source=shared_source,
        split_source=split_source,
    )
    return environment
