"""A report as text: the verdict first, and the search behind it last."""

from collections.abc import Iterator

from eqsat_fx.report.records import NEGLIGIBLE, Blocked, Findings, duration, split_source
from eqsat_fx.report.verdict import MOST_ROWS, Verdict

CALLS = {"joint": "a training step", "inference": "a call"}
"""What a stage's seconds are of. A forward graph's count the backward of what needs a gradient."""


def text(report: Findings) -> str:
    return "\n".join(_lines(report))


def _lines(report: Findings) -> Iterator[str]:
    if report.cached and not report.verdict:
        yield "served from Inductor's cache: the optimizer did not run"
        return
    if report.declined:
        yield f"{report.stage} graph left unchanged: {report.declined}"
        return
    if verdict := report.verdict:
        yield from _speed(verdict)
        yield from _rewrites(verdict)
    for first, *others in report.unfused_alike():
        yield f"  {1 + len(others)} x not fused: {first.reason}{_at(first.source)}"
    if report.blocked and (saving := _blocked_saving(report.blocked, verdict)):
        output, *rest = report.blocked.outputs
        more = f" and {len(rest)} more" if rest else ""
        yield (
            f"  blocked: the output {output.node}, {output.type}{_at(output.source)}{more}, "
            f'holds padded rows; padding="zero" would save {duration(saving)}'
        )
    if verdict:
        yield from _unlocks(verdict)
    yield f"Search: {report.before.nodes} -> {report.after.nodes} nodes, {report.saturation}"
    for layer in report.shared:
        yield f"  compiled once: {layer}"
    if report.unshared:
        yield f"  repeated layers were compiled one by one: {report.unshared}"
    if report.cached:
        yield "  served from Inductor's cache: this is the report of the compile that filled it"
    if report.checks and (report.rewrites or report.checks.left_out):
        yield f"  {report.checks}"
    if report.target:
        yield f"  for {report.target}"


def _blocked_saving(blocked: Blocked, verdict: Verdict | None) -> float:
    """In the verdict's seconds, where that has run the optimizer again."""
    if verdict is None or verdict.unlocks is None:
        return blocked.saving
    return sum(verdict.after * (1 - 1 / x.gain) for x in verdict.unlocks if x.name == "padding")


def _speed(verdict: Verdict) -> Iterator[str]:
    call = f" {CALLS[verdict.stage]}" if verdict.stage in CALLS else ""
    yield (
        f"{verdict.stage} graph: predicted {verdict.speedup:.2f}x Inductor's speed, "
        f"{duration(verdict.before)} -> {duration(verdict.after)}{call}"
    )
    if verdict.padded is not None:
        yield f"  if masks discard {verdict.padded:.0%} of the rows"
    kinds, modules = verdict.rows(verdict.kinds), verdict.rows(verdict.modules)
    width = max(20, *(len(x.name) for x in (*kinds, *modules)), 0)
    for title, rows in (("Where the time goes", kinds), ("By module", modules)):
        if rows:
            yield f"{title:{width + 2}} {'Inductor':>9} {'eqsat':>9}"
        for x in rows:
            yield f"  {x.name:{width}} {duration(x.before):>9} {duration(x.after):>9}"
        if rows is kinds and verdict.floor:
            yield f"  {'floor, for the FLOPs':{width}} {'':9} {duration(verdict.floor):>9}"


def _rewrites(verdict: Verdict) -> Iterator[str]:
    yield "Rewrites" if verdict.gains else "No rewrite was predicted to pay"
    for gain in verdict.notable:
        saved = f", saves {duration(gain.saving)}" if gain.saving >= NEGLIGIBLE else ""
        saved += f", approximate to {gain.tolerance:g}" if gain.tolerance else ""
        yield f"  {gain.count} x {gain.rule}{saved}{_at(gain.source)}"
    if rest := [x for x in verdict.gains if x not in verdict.notable]:
        names = ", ".join(x.rule for x in rest[:MOST_ROWS]) + ", ..." * (len(rest) > MOST_ROWS)
        yield f"  {sum(x.count for x in rest)} that save little or serve the others: {names}"


def _unlocks(verdict: Verdict) -> Iterator[str]:
    if verdict.failure:
        yield f"This is of this graph alone: no more could be predicted ({verdict.failure})"
        return
    if verdict.unlocks is None:
        yield "To learn what would unlock more, call eqsat_fx.explain or set EQSAT_FX_VERDICT=1"
        return
    yield "What would unlock more" if verdict.unlocks else "No option would unlock more"
    for unlock in verdict.unlocks:
        yield f"  {unlock.gain:.2f}x  {unlock.change}"
        yield f"         {unlock.proviso}"


def _at(source: str) -> str:
    return f" ({split_source(source)[0]})" if source else ""
