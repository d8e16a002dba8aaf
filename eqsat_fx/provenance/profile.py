"""Where the predicted time goes, in the program and in the result."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch

from eqsat_fx.choose.prices import PREFERENCE, running
from eqsat_fx.fx.describing import module_path, source_line
from eqsat_fx.provenance.changes import Comparison
from eqsat_fx.provenance.lineage import Lineage, kind
from eqsat_fx.report.records import Rewrite
from eqsat_fx.report.verdict import Gain, Spent, Verdict, by_rule, totals
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.liveness.analysis import Liveness
from eqsat_fx.rewrites.terms.term import Term


def verdict(stage: str, comparison: Comparison, rewrites: Sequence[Rewrite]) -> Verdict:
    costs, origins = comparison.choice.costs, comparison.egraph.origins
    (before, after), copies = comparison.sides, comparison.encoded.zones.copies
    seconds = [(x, costs[x], 0.0) for x in before]
    seconds += [(x, 0.0, costs[x] / (PREFERENCE if x.op.is_preferred else 1)) for x in after]
    kinds = {x: _kind(x) for x in {*before, *after}}
    lineage = Lineage(comparison.egraph)
    paths = {x: module_path(origins[lineage.first(x).number]) for x in kinds}
    blocks = _blocks(set(paths.values()))
    return Verdict(
        stage,
        before=sum(x for _, x, _ in seconds),
        after=sum(x for _, _, x in seconds),
        floor=sum(copies(x) * _least_seconds(part) for x in after for part in _parts(x)),
        kinds=totals(Spent(kinds[x], *both) for x, *both in seconds),
        modules=totals(Spent(blocks[paths[x]], *both) for x, *both in seconds),
        gains=by_rule(_gains(comparison, rewrites, lineage)),
        padded=Liveness.current().masks.dead if Liveness.current().has_masks else None,
    )


def _gains(comparison: Comparison, rewrites: Sequence[Rewrite], lineage: Lineage) -> Iterator[Gain]:
    """A rewrite may span a whole model. What its faster kernels save is told apart."""
    costs, egraph = comparison.choice.costs, comparison.egraph
    changes = {change.node.name: change for change in comparison.changes}
    sharing = Counter(x for change in comparison.changes for x in change.new)
    for rewrite in rewrites:
        left, repeats = rewrite.saving, comparison.copies_of(changes[rewrite.node].node)
        for kernel in (x for x in changes[rewrite.node].new if x.op.library):
            step = egraph.steps[kernel.number]
            if not step or step.rule.phase != "kernels" or step.rule.name == rewrite.rule:
                continue
            plain = (x for x in lineage.ancestors(kernel) if x in costs)
            saving = (costs[next(plain, kernel)] - costs[kernel]) / sharing[kernel] / repeats
            if saving > 0:
                left -= saving
                line = source_line(egraph.origins[lineage.first(kernel).number])
                count = max(comparison.encoded.zones.copies(kernel) // repeats, 1)
                yield Gain(step.rule.name, count, saving, line, 0)
        yield Gain(rewrite.rule, 1, left, rewrite.source, rewrite.tolerance)


def _parts(term: Term) -> Sequence[Term]:
    return running(term, freezing=setting.current().freezing)


def _kind(term: Term) -> str:
    """A node as written is of the kind of its kernel, or else of its last step that computes."""
    parts = sorted(_parts(term), key=lambda x: (x.op.library, x.op.kind != "copies and lookups"))
    if any("softmax" in x.op.name for x in parts) and parts[-1].op.library:
        return "attention"  # a call of SDPA that torch spells out
    return kind(parts[-1] if parts else term)


def _blocks(paths: Collection[str]) -> dict[str, str]:
    """Repeated modules count as one. A leaf counts with its siblings, as kernels fuse those."""
    parents = {x.rpartition(".")[0] for x in paths}
    blocks = {x: x if x in parents else x.rpartition(".")[0] or x for x in paths}
    return {path: re.sub(r"(?<=\.)\d+\b", "*", block) for path, block in blocks.items()}


def _least_seconds(term: Term) -> float:
    if not term.op.library:
        return 0
    rates, dtype = setting.current().target.rates, term.operands[0].dtype or torch.float32
    others = () if dtype == torch.float64 else (rates.onednn, rates.native or 0)
    return sum(
        2 * x.batch * x.m * x.n * x.k / max([rates.matmul(dtype) * max(x.rate, 1), *others])
        for x in term.op.work(term).matmuls
    )
