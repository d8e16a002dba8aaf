"""Runs the example in a rule's declaration, on other inputs than it was written for."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from unittest import mock

import torch
from torch import fx
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx import engine, pipeline
from eqsat_fx.encode.original import Original
from eqsat_fx.inputs.graph import job_for
from eqsat_fx.options import Options
from tests.oracle import observe
from tests.soundness.accuracy import inaccuracies
from tests.soundness.costs import random_costs
from tests.soundness.symbolic import SymbolicTrace
from tests.soundness.tensors import LAYOUTS, doubled, laid_out, mismatches, nudge_all

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}


@dataclass(frozen=True)
class Variant:
    seed: int = 0
    resized: bool = False
    """Other sizes and strides."""
    edge_size: int | None = None
    edge_value: float | None = None
    dtype: torch.dtype = torch.float64
    gradients: bool = True
    for_inductor: bool = False
    custom_ops: bool = field(default=False, repr=False)
    """Not in the text that seeds a trial, which should draw alike with and without."""
    numerics: str = "fast"
    """Any other is held to the contract's accuracy."""
    spread: tuple[tuple[float, float], ...] = ((1, 0),)
    """Scales and shifts, one for each argument. A shift repeats indices and empties masks."""
    autocast: torch.dtype | None = None
    frozen: bool = False
    """All arguments but the first."""
    symbolic: bool = False
    """Optimized at the example's own sizes, and called at the variant's."""

    @property
    def coarsest(self):
        return self.autocast or self.dtype


class Trial:
    """One rule on one variant of its example, under costs that favour the rule's result."""

    def __init__(self, rule, variant, rules=None):
        self.rule, self.example, self.variant = rule, rule.example, variant
        self.options = {"rules": rules, "extraction": "greedy", "strict": True}
        self.options |= {"numerics": variant.numerics, "check": False}
        self.is_joint = "joint" in self.example.graph
        self.differentiable = (
            variant.gradients
            and rule.keeps_gradients
            and not (self.is_joint or rule.example.frozen or variant.frozen)
        )
        rng = random.Random(f"{rule.name} {variant}")
        self.shapes = self._shapes(rng)
        layouts = LAYOUTS[: 1 + 4 * (variant.resized and not variant.symbolic)]
        self.layouts = [rng.choice(layouts) for _ in self.shapes]
        self.spreads = [rng.choice(variant.spread) for _ in self.shapes]
        self.spoilt = rng.randrange(len(self.shapes)), rng.randrange(1 << 16)

    def _shapes(self, rng):
        """Equal sizes stay equal. An example that spells out its sizes rejects most changes."""
        declared = self.example.shapes
        sizes = sorted({size for shape in declared for size in shape} - {1})
        for _ in range(40 * self.variant.resized):
            new = {size: rng.choice([size, rng.randint(2, 2 * size)]) for size in sizes}
            if self.variant.edge_size is not None:
                new[rng.choice(sizes)] = self.variant.edge_size
            shapes = [[new.get(size, 1) for size in shape] for shape in declared]
            try:
                torch.atleast_1d(self.example.function(*map(torch.randn, shapes)))
            except (RuntimeError, IndexError, TypeError, ValueError):
                continue
            return shapes
        return declared

    def make(self, nudge=0, exactly=False, shapes=None):
        variant = self.variant
        rng = torch.Generator().manual_seed(variant.seed)
        args = [
            torch.randn(shape, generator=rng, dtype=torch.float64)
            for shape in shapes or self.shapes
        ]
        args = [x * scale + shift for x, (scale, shift) in zip(args, self.spreads)]
        if variant.edge_value is not None and (x := args[self.spoilt[0]]).numel():
            x.view(-1)[self.spoilt[1] % x.numel()] = variant.edge_value
        args = [laid_out(x.to(variant.dtype), layout) for x, layout in zip(args, self.layouts)]
        function = self.example.function if exactly or not variant.autocast else self._autocast
        if self.is_joint:
            result = function(*args)
            tangent = torch.randn(result.shape, generator=rng).to(variant.coarsest)
            function, args = partial(self._with_backward, function), [*args, tangent.to(result)]
        nudge_all(args, nudge, variant.autocast)
        args = [x.requires_grad_(self.differentiable) for x in args]
        return function, list(map(doubled, args)) if exactly else args

    def _autocast(self, *args):
        with torch.autocast("cpu", self.variant.autocast):
            return self.example.function(*args)

    def observed(self, wrap=lambda function: function, **changes):
        return observe(
            lambda: self.make(**changes), wrap, self.differentiable, self.variant.coarsest
        )

    def _with_backward(self, function, *args):
        with torch.enable_grad():
            primals = [x.detach().requires_grad_() for x in args[:-1]]
            result = function(*primals)
            gradients = torch.autograd.grad(result, primals, args[-1], allow_unused=True)
        return result.detach(), *(x for x in gradients if x is not None)

    def optimized(self, function, args, **options):
        table = select_decomp_table() if self.example.graph == "decomposed joint" else None
        if self.variant.symbolic:
            _, args = self.make(shapes=self.example.shapes)
            trace = SymbolicTrace(lambda *inputs: function(*inputs), args, decompositions=table)
            sizes = dict(zip(chain(*self.example.shapes), chain(*self.shapes), strict=True))
            trace.require(sizes.get)
            traced = trace.module
        else:
            traced = make_fx(lambda *x: function(*x), table, pre_dispatch=not self.is_joint)(*args)
        inputs = traced.graph.find_nodes(op="placeholder")
        if self.is_joint:
            inputs[-1].name = "tangents"
        stage = "joint" if self.is_joint else "forward" if self.differentiable else "inference"
        places = range(1, len(self.shapes)) if self.variant.frozen else self.example.frozen
        frozen = {inputs[i].name: args[i] for i in places}
        job = replace(job_for(traced, args), stage=stage, frozen=frozen)
        inside = self.variant.for_inductor
        job = replace(job, for_inductor=inside, portable=not (inside or self.variant.custom_ops))
        with (
            random_costs(self.variant.seed, favoured=self.rule.name) as egraphs,
            mock.patch.object(engine, "rebuild", wraps=engine.rebuild) as rebuild,
        ):
            graph, self.report = pipeline.run(job, Options.of(self.options | options))
        (self.egraph,), self.chosen = egraphs, rebuild.call_args.args[1].chosen.values()
        return fx.GraphModule(job.module, graph)

    @property
    def reached_the_result(self):
        """A rule that only unites terms which were there leaves no trace but the change itself."""
        steps = zip(self.egraph.terms, self.egraph.steps, strict=True)
        made = {term for term, step in steps if step and step.rule is self.rule}
        credited = any(self.rule.name in x.rules or not made for x in self.report.rewrites)
        return credited or not made.isdisjoint(self.chosen)

    @property
    def _reorders_non_finite_values(self):
        """Where an infinity turns into NaN depends on the order of the arithmetic.

        A NaN stays where it is, except in a fused attention, which masks by adding.
        """
        value, fused = self.variant.edge_value or 0, self.report.applied.get("fuse_attention")
        return math.isinf(value) and not self.rule.exact or math.isnan(value) and fused

    def faults(self, **options):
        def wrap(function):
            return lambda *args: self.optimized(function, args, **options)(*args)

        want, got = self.observed(), self.observed(wrap)
        if options.get("numerics") == "exact":
            return mismatches(want, got, 0)
        if self.variant.numerics != "fast":
            return inaccuracies(self.observed, want, got, self.variant.coarsest)
        if self.rule.family == "rows" and not _is_finite(want[0]):
            # One in a discarded row may be gone, but none may be new.
            for name, eager in want[0].items():
                got[0][name] = got[0][name].where(eager.isfinite(), eager)
            return mismatches(want, got, TOLERANCES[self.variant.dtype])
        if self._reorders_non_finite_values and not _is_finite(want[0]):
            # A limit of the kernel: it gives 0 for a row that an infinite q or k makes all -inf.
            excused = (
                math.isinf(self.variant.edge_value) and "fuse_attention" in self.report.applied
            )
            return ["a NaN or an infinity is hidden"] * (_is_finite(got[0]) and not excused)
        is_masked = {"fill_scores", "fuse_attention"} <= self.report.applied.keys()
        if is_masked and math.isinf(self.variant.edge_value or 0) and not _is_finite(got[0]):
            # Another: it adds its mask, so an infinity under the mask spoils that row.
            eager, ours = want[0]["out0"], got[0]["out0"]
            rest = ours.isfinite()
            holds = rest.any() and torch.allclose(ours[rest], eager[rest], 1e-9, 1e-9)
            return [] if holds else ["the other rows differ"]
        written = {term.dtype for term in self.egraph.terms if isinstance(term.op, Original)}
        coarsest = torch.float32 if torch.float32 in written else self.variant.dtype
        return mismatches(want, got, TOLERANCES[coarsest])


def _is_finite(observed):
    return all(x.isfinite().all() for name, x in observed.items() if name.startswith("out"))
