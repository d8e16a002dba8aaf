"""Optimizes a graph of calls as a whole, in a time that does not grow with their number."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.extract.cost import analytic
from eqsat_fx.fx.describing import operator_name
from eqsat_fx.fx.effects import has_effect, writes
from eqsat_fx.fx.regions import modes_before
from eqsat_fx.fx.symbols import counts_of
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import value_of
from eqsat_fx.inputs.job import Job
from eqsat_fx.options import Options
from eqsat_fx.pipeline import run
from eqsat_fx.report import Report
from eqsat_fx.rewrites.terms.term import Work
from eqsat_fx.sharing.abridging import Abridger
from eqsat_fx.sharing.calls import Call, Unshared, inline, unwrap_writes
from eqsat_fx.sharing.expanding import Layer, Uneven, expand
from eqsat_fx.sharing.faking import faking
from eqsat_fx.sharing.reporting import for_all_copies
from eqsat_fx.sharing.runs import Run, runs_in
from eqsat_fx.sharing.sizes import example
from eqsat_fx.walk import reached

MOST_APART = 2
"""So many of a run's last copies may be rewritten each in a way of its own."""
_SELECTIONS = "getitem", "select", "slice", "index"
MOST_LOST = 0.02
_CALL, _VALUE = 2e-6, 2e-7
"""Seconds of Python, for a call and for each value that it takes or gives."""
_TRAINED, _TRANSPOSING = 3, 4
"""How many times as much a training step loses, and the passes that two changes of layout cost."""


def optimized(job: Job, options: Options) -> tuple[fx.Graph, Report]:
    """Raises `Unshared` where a rewrite would be lost. Adds new bodies to `job.module`."""
    apart: Counter[int] = Counter()
    seconds: Counter[str] = Counter()
    while True:
        graph = internals.copy_graph(job.module.graph)
        module = fx.GraphModule(job.module, graph)
        with faking(graph, gradients=job.has_gradients, is_lowered=job.stage != "forward") as mode:
            abridged = _abridged(module.graph, mode, apart, job.frozen)
        if not abridged.gaps:
            raise Unshared("too few layers are rewritten alike")
        if abridged.reads_left_out and options.padding == "zero":
            raise Unshared("padding is told by the outputs, and layers pass values to others")
        copies = {x.zone: x.copies for gap in abridged.gaps for x in gap.samples}
        graph, report = run(
            replace(
                job, module=module, weights=abridged.weights, frozen=abridged.frozen, copies=copies
            ),
            options,
        )
        seconds.update(report.seconds)
        if abridged.reads_left_out and report.verdict and report.verdict.padded is not None:
            raise Unshared("the rows that a mask discards would not be known to each layer")
        try:
            with faking(graph, gradients=job.has_gradients, is_lowered=job.stage != "forward"):
                layers = expand(graph, abridged)
        except Uneven as uneven:
            apart[uneven.run] += 1
            if apart[uneven.run] > MOST_APART:
                raise
        else:
            break
    if job.has_gradients and any(counts_of(x.body.graph) for x in layers):
        raise Unshared("each layer counts the rows that a mask of its own keeps")
    if options.share_layers is None and (share := _cost(layers, report)) > MOST_LOST:
        raise Unshared(f"calling each copy is predicted to cost {share:.0%} of the run time")
    for node in graph.find_nodes(op="get_attr"):
        if not hasattr(job.module, name := str(node.target).partition(".")[0]):
            setattr(job.module, name, getattr(module, name))
    return graph, for_all_copies(replace(report, seconds=dict(seconds)), layers)


def _cost(layers: Sequence[Layer], report: Report) -> float:
    """The calls, and what Inductor cannot fuse across them, as a share of the time."""
    assert report.target is not None
    lost = 0.0
    for layer in layers:
        sample, values = layer.sample, len(layer.operands) + len(layer.escaping)
        passes = _TRANSPOSING * sample.is_image
        work = Work(read=(1 + passes) * sample.handed, written=passes * sample.handed, loops=1)
        each = analytic.seconds(work, torch.float32, report.target) + _CALL + _VALUE * values
        lost += sample.copies * each * (_TRAINED if report.stage == "forward" else 1)
    return lost / report.after.seconds


def _abridged(
    graph: fx.Graph,
    mode: internals.FakeTensorMode,
    apart: Mapping[int, int],
    frozen: Mapping[str, object],
) -> Abridger:
    unwrap_writes(graph)
    tracer = Tracer(mode)
    trace = cache(tracer)

    def is_pure(node: fx.Node) -> bool:
        is_call = node.op.startswith("call")
        return not is_call or not (has_effect(node, trace(node)) or writes(node, trace(node)))

    weights = internals.parameters(graph)
    abridger, modes = Abridger(graph, tracer, weights, frozen), modes_before(graph)
    for whole in runs_in(graph, weights, is_pure):
        number = len(abridger.gaps)
        kept = _alike(whole, apart.get(number, 0) + _is_read_in_part(whole))
        with mode, modes[whole.calls[0].node].entered():
            for call in whole.calls:
                if call not in kept:
                    inline(call)
            if kept:
                abridger.abridge(replace(whole, calls=kept), modes[kept[0].node])
    return abridger


def _alike(run: Run, apart: int) -> Sequence[Call]:
    """Without the last `apart`, nor any at either end that is the only one of its kind."""
    calls = list(run.calls[: len(run.calls) - apart])
    alone = {x.calls[0] for x in replace(run, calls=calls).kinds if len(x.calls) == 1}
    for end in (0, -1):
        while calls and calls[end] in alone:
            del calls[end]
    return calls


def _is_read_in_part(run: Run) -> bool:
    """A guess that the last copy will be narrowed, which saves an attempt."""

    def elements(node: fx.Node) -> int:
        value = value_of(node)
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return example(value.numel()) if is_float else 0

    def readers(node: fx.Node) -> list[fx.Node]:
        selections = (x for x in node.users if operator_name(x) in _SELECTIONS)
        parts = {x for x in selections if 0 < elements(x) <= elements(node) / 4}
        return [x for x in node.users if x not in parts]

    last = run.calls[-1].results
    whole = reached([last[i] for i in run.carried.values() if i in last], readers)
    return not any(x.op == "output" or x.target is internals.INVOKE for x in whole)
