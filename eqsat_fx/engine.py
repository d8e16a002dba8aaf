"""The state of one run, and its steps: encode, saturate, extract, rebuild."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.choose.forecast import Forecast
from eqsat_fx.choose.limits import never_much_worse
from eqsat_fx.choose.prices import Choice, Priced, choose, price
from eqsat_fx.choose.switches import switched
from eqsat_fx.encode.encoder import encode
from eqsat_fx.encode.examples import example_values
from eqsat_fx.encode.returned import mark_outputs, without_markers
from eqsat_fx.extract import cost
from eqsat_fx.fx.emit import Emitter
from eqsat_fx.fx.regions import find_regions
from eqsat_fx.fx.symbols import counts_of
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import (
    convolves_on_cpu,
    drop_dtype_checks,
    is_outermost,
    main_device,
    value_of,
)
from eqsat_fx.inputs.job import MASK_LENGTHS, Job
from eqsat_fx.options import Options
from eqsat_fx.provenance.blocked import blocked
from eqsat_fx.provenance.changes import Comparison
from eqsat_fx.provenance.profile import verdict
from eqsat_fx.provenance.unfused import unfused
from eqsat_fx.rebuild.branches import is_branch
from eqsat_fx.rebuild.builder import EmissionError, rebuild
from eqsat_fx.rebuild.stores import without_idle_stores
from eqsat_fx.report import Report
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.liveness.analysis import Liveness
from eqsat_fx.rewrites.operators.boundary import Boundary
from eqsat_fx.rewrites.target.local import target_for
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.tensors import is_symbolic, tensors_in
from eqsat_fx.saturate.egraph import EGraph
from eqsat_fx.saturate.saturation import RuleError, Saturation


class Engine:
    """The state of one run. Its methods are the pipeline's steps, and run inside `active()`."""

    def __init__(self, job: Job, options: Options) -> None:
        self.job, self.options = job, options
        self.deadline = time.monotonic() + options.time_limit
        self.seconds: dict[str, float] = {}
        values = [t for node in job.module.graph.nodes for t in tensors_in(value_of(node))]
        modes = (t.fake_mode for t in values if isinstance(t, internals.FakeTensor))
        self.fake_mode = next(modes, None) or internals.FakeTensorMode()
        self.symbolic = is_symbolic(values)
        self.counts = {**job.counts, **counts_of(job.module.graph)}
        self.analyses: dict[type, Any] = {}
        device = main_device(job.module.graph)
        with internals.real_tensors():
            self.target = target_for(device, options.described, runs_here=job.for_inductor)
        self.graph = internals.copy_graph(job.module.graph)
        self.graph.owning_module = job.module
        drop_dtype_checks(self.graph)
        is_body = job.for_inductor and job.stage == "inference" and not is_outermost(self.graph)
        self.gives_results = job.stage != "joint" and not is_body
        """False for a joint graph, which has had its forward stage, and for an operator's body."""
        self.may_zero = self.gives_results and job.is_whole and not job.is_preliminary
        if options.padding == "zero" and self.may_zero:
            mark_outputs(self.graph)
        with internals.autocast_as(internals.autocasting() if job.stage == "forward" else {}):
            self.regions = find_regions(self.graph)
        self.channels_last = job.for_inductor and convolves_on_cpu(self.graph)
        rules = [each for rule in options.selected() for each in (rule, *rule.variants)]
        rules = [] if is_branch(self.graph) else rules
        self.egraph = EGraph(rules, differentiable=job.stage == "forward")
        limits = options.node_limit, options.iteration_limit, self.deadline
        self.saturation = Saturation(self.egraph, *limits, is_preliminary=job.is_preliminary)

    def close(self) -> None:
        self.egraph.close()

    @contextmanager
    def active(self, step: str) -> Iterator[None]:
        job, start = self.job, time.perf_counter()
        known = setting.Setting(
            self.fake_mode.shape_env,
            differentiable=job.stage == "forward",
            has_backward=job.stage == "joint",
            rounding=self.options.numerics != "exact",
            accurate=self.options.numerics != "fast",
            portable=job.portable,
            for_inductor=job.for_inductor,
            freezing=bool(job.frozen),
            channels_last=self.channels_last,
            may_wait=job.may_wait,
            may_redraw=job.may_redraw,
            foreign=frozenset().union(*(rule.foreign for rule in self.egraph.rules)),
            dead=job.dead,
            counts=self.counts,
            analyses=self.analyses,
            target=self.target,
        )
        with ExitStack() as stack:
            stack.enter_context(internals.real_tensors())
            stack.enter_context(internals.without_callers_hooks())
            if known.differentiable:
                stack.enter_context(internals.whole_operators())
            stack.enter_context(internals.keeping_symbols(self.symbolic))
            stack.enter_context(setting.applied(known))
            stack.enter_context(torch.set_grad_enabled(job.has_gradients))
            stack.enter_context(internals.autocast_as(self.regions.autocast))
            yield
        self.seconds[step] = self.seconds.get(step, 0) + time.perf_counter() - start

    def encode(self) -> None:
        frozen = {x: self.job.frozen[x.name] for x in self.graph.nodes if x.name in self.job.frozen}
        weights = {x for x in self.graph.nodes if x.name in self.job.weights}
        tracer = Tracer(self.fake_mode)
        known = self.regions, frozen, weights, self.job.copies
        self.encoded = encode(self.graph, self.egraph, tracer, *known)
        root = self.encoded.terms[self.graph.output_node()]
        liveness = self.analyses[Liveness] = Liveness(root, self.egraph.terms, self.egraph.retired)
        liveness.outer_lengths = self.job.mask_lengths
        liveness.masks.examples = example_values(self.encoded, self.job.examples)

    def price(self) -> Priced:
        model = self._for_all_copies(_cost_model(self))
        return price(self.egraph, self.encoded, model, freezing=bool(self.job.frozen))

    def _for_all_copies(self, model: cost.CostModel) -> cost.CostModel:
        copies = self.encoded.zones.copies
        return lambda term: (
            copies(term) * (cost.estimate if isinstance(term.op, Boundary) else model)(term)
        )

    def extract(self, priced: Priced) -> Choice:
        def cheapest(among: Priced) -> Choice:
            remaining = max(self.deadline - time.monotonic(), 1.0)
            return choose(among, remaining, exact=self.options.extraction == "exact")

        best = cheapest(priced)
        # No kernel is timed at sizes that no call has had.
        model = cost.custom(self.options.cost) if callable(self.options.cost) else cost.estimate
        model = self._for_all_copies(model)
        forecast = Forecast(self.egraph, self.encoded, best, model, freezing=bool(self.job.frozen))
        safe = never_much_worse(best, priced, forecast, cheapest)
        may_branch = self.symbolic and self.gives_results
        return switched(best, safe, forecast) if may_branch and safe is not best else safe

    def rebuild(self, choice: Choice) -> fx.Graph:
        lowered = self.job.for_inductor and self.job.stage != "forward"
        table = internals.inductor_decompositions() if lowered else None
        symbols, autocast = self.encoded.symbols, self.regions.autocast
        emitter = Emitter(self.graph, symbols, self.fake_mode, autocast, table)
        try:
            self.emitted = rebuild(self.encoded, choice, self.egraph.origins, emitter)
        except EmissionError as failure:
            if step := self.egraph.steps[failure.term.number]:
                raise RuleError(step.rule.name, failure.error) from failure.error
            raise failure.error from None
        for count in self.counts:
            assert self.fake_mode.shape_env is not None
            internals.suggest(self.fake_mode.shape_env, count, hint(count))
        graph = without_markers(without_idle_stores(emitter.finished()))
        if self.job.copies and self.job.stage == "forward":
            graph.output_node().meta[MASK_LENGTHS] = self.analyses[Liveness].mask_lengths
        return graph

    def report(self, choice: Choice, graph: fx.Graph) -> Report:
        job, saturation = self.job, self.saturation
        comparison = Comparison(self.egraph, self.encoded, choice, self.emitted, graph)
        rewrites = comparison.rewrites()
        decisive = {rewrite.rule for rewrite in rewrites}
        nodes = {x.name: x for x in self.graph.nodes}
        softmaxes = unfused(self.encoded, saturation, choice)
        return Report(
            job.stage,
            rewrites,
            *comparison.totals(freezing=bool(job.frozen)),
            unfused=[x for x in softmaxes for _ in range(comparison.copies_of(nodes[x.node]))],
            blocked=blocked(self.encoded, choice) if self.may_zero else None,
            enodes=len(self.egraph.terms),
            iterations=tuple(saturation.iterations),
            applied=dict(+saturation.applied),
            laws={rule.name: rule.law for rule in self.egraph.rules if rule.name in decisive},
            seconds=dict(self.seconds),
            stopped_by=saturation.stopped_by,
            target=self.target,
            verdict=verdict(job.stage, comparison, rewrites),
            graphs=None if job.for_inductor else comparison.graphs(rewrites),
        )


def _cost_model(engine: Engine) -> cost.CostModel:
    options, egraph = engine.options, engine.egraph
    if callable(options.cost):
        return cost.custom(options.cost)
    if options.cost == "measured" and not torch.are_deterministic_algorithms_enabled():
        from eqsat_fx.extract.cost.measured import measured, settled

        root = engine.encoded.terms[engine.graph.output_node()]
        return measured(settled(egraph.terms, egraph.retired, root), engine.deadline)
    return cost.estimate
