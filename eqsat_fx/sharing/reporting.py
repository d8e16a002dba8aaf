"""Reports that speak of the whole graph, though the optimizer saw one copy of each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import TypeVar

from eqsat_fx.report import Report
from eqsat_fx.report.records import Checks, Shared, Totals
from eqsat_fx.report.verdict import by_rule, totals
from eqsat_fx.sharing.expanding import Layer

T = TypeVar("T", int, float)


def for_all_copies(report: Report, layers: Sequence[Layer]) -> Report:
    old = sum((x.sample.copies - 1) * x.sample.nodes for x in layers)
    new = sum((x.sample.copies - 1) * len(x.body.graph.nodes) for x in layers)
    return replace(
        report,
        before=replace(report.before, nodes=report.before.nodes + old),
        after=replace(report.after, nodes=report.after.nodes + new),
        shared=tuple(Shared(x.sample.module, x.sample.copies, x.sample.nodes) for x in layers),
    )


def with_body(report: Report, body: Report) -> Report:
    """Of a joint graph, and of a body that it calls."""
    verdict, other = report.verdict, body.verdict
    if verdict and other:
        verdict = replace(
            verdict,
            before=verdict.before + other.before,
            after=verdict.after + other.after,
            floor=verdict.floor + other.floor,
            kinds=totals([*verdict.kinds, *other.kinds]),
            modules=totals([*verdict.modules, *other.modules]),
            gains=by_rule([*verdict.gains, *other.gains]),
        )
    checks, more = report.checks, body.checks
    if checks and more:
        checks = Checks(
            checks.checked + more.checked,
            checks.shrunk + more.shrunk,
            _added(checks.unchecked, more.unchecked),
            checks.steps + more.steps,
            checks.left_out + more.left_out,
        )
    return replace(
        report,
        rewrites=[*body.rewrites, *report.rewrites],
        before=_summed(report.before, body.before),
        after=_summed(report.after, body.after),
        unfused=[*body.unfused, *report.unfused],
        enodes=report.enodes + body.enodes,
        applied=_added(report.applied, body.applied),
        laws={**report.laws, **body.laws},
        seconds=_added(report.seconds, body.seconds),
        stopped_by=report.stopped_by or body.stopped_by,
        checks=checks,
        verdict=verdict,
    )


def _summed(a: Totals, b: Totals) -> Totals:
    return Totals(*map(sum, zip(astuple(a), astuple(b), strict=True)))


def _added(a: Mapping[str, T], b: Mapping[str, T]) -> dict[str, T]:
    return {name: a.get(name, 0) + b.get(name, 0) for name in {**a, **b}}
