"""Random programs against eager: `python -m tests.soundness.fuzz --count 20000`."""

import argparse
import gc
import random
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import eqsat_fx
from eqsat_fx import pipeline
from eqsat_fx.inputs.graph import job_for
from eqsat_fx.kernels.cpu import blocked_loss, onednn
from eqsat_fx.options import Options
from eqsat_fx.rewrites.operators import native_matmul
from eqsat_fx.rewrites.target import calibration
from tests.oracle import observe
from tests.rebuilt import Rebuilt
from tests.soundness import masked, motifs, stacked
from tests.soundness.accuracy import NotingOverflow, inaccuracies
from tests.soundness.costs import random_costs
from tests.soundness.programs import N, Program
from tests.soundness.symbolic import GuardFails, SymbolicTrace, tracer
from tests.soundness.tensors import doubled, mismatches, nudge_all
from tests.targets import FAST_NATIVE, FAST_ONEDNN, SMALL_BLOCKS, rates_with

FAST_ROUTES = ("symbolic_trace", "symbolic_trace", "make_fx", "frozen", "symbolic")
COMPILED_ROUTES = ("both stages", "joint stage", "inference", "dynamic")
INDUCTOR_ROUTES = ("inductor", "inductor, frozen", "inductor, dynamic", "inductor, dynamic")
ONEDNN_AT_ANY_SIZE = {"LEAST_WORK": 0, "LEAST_SIZE": 2, "LEAST_REUSE": 0}


@dataclass(frozen=True)
class Case:
    program: Program
    route: str
    grad: bool
    cost_seed: int | None
    """None for the analytic cost model."""
    options: dict = field(default_factory=dict)
    hostile: bool = False
    """Its values are extreme, so it is judged by its error against float64."""
    discards: bool = False
    """It has rows that are thrown away, and with them any NaN of theirs."""

    @staticmethod
    def drawn(rng, routes, hostile=False, draw=motifs.draw):
        route = rng.choice(routes)
        grad = route.endswith(("stage", "stages")) or rng.random() < 0.7
        options = {"extraction": "exact" if rng.random() < 0.1 else "greedy"}
        options |= {"numerics": "exact"} if rng.random() < 0.08 else {}
        options |= {"numerics": "fast"} if not hostile and rng.random() < 0.5 else {}
        cost_seed = rng.randrange(1 << 30) if rng.random() < 0.85 else None
        grad &= not route.endswith(("frozen", "inference"))
        program = draw(rng, hostile)
        if hostile and program.dtype == torch.float32 and rng.random() < 0.35:
            program = replace(program, autocast=rng.choice([torch.bfloat16, torch.float16]))
            route = "make_fx" if route == "symbolic_trace" else route
        options |= {"share_layers": True} if draw is stacked.draw else {}
        return Case(program, route, grad, cost_seed, options, hostile, draw is masked.draw)

    @property
    def is_dynamic(self):
        return self.route.endswith(("dynamic", "symbolic"))

    def __str__(self):
        return f"# {self.route}, grad={self.grad}, {self.cost_seed}, {self.options}\n{self.program}"

    def arguments(self, n=N):
        return [torch.zeros(n)] * self.is_dynamic + self.program.arguments(self.grad, n)

    def observed(self, wrap=lambda function: function, n=N, nudge=0, exactly=False):
        """`nudge` moves the inputs by about so many roundings. `exactly` computes in float64."""

        def make():
            args = self.arguments(n)
            nudge_all(args, nudge, self.program.autocast)
            for x in args if self.route.endswith("dynamic") else ():
                for dim in (i for i, size in enumerate(x.shape) if size and size % n == 0):
                    torch._dynamo.maybe_mark_dynamic(x, dim)
            program = self.program.in_float64() if exactly else self.program
            return program.function(self.is_dynamic), list(map(doubled, args)) if exactly else args

        return observe(make, wrap, self.grad, self.program.coarsest)

    def sizes(self):
        """The values of `n` at which eager runs."""
        found = []
        for n in (N, 11, 17)[: 1 + 2 * self.is_dynamic]:
            try:
                self.observed(n=n)
                self.observed(n=n, exactly=self.hostile)
            except Exception:
                break
            found.append(n)
        return found


class Frozen(torch.nn.Module):
    """A function, all of whose arguments but the first are weights."""

    def __init__(self, function, weights):
        super().__init__()
        self.function, self.count = function, len(weights)
        for i, weight in enumerate(weights):
            self.register_buffer(f"weight{i}", weight)

    def forward(self, x):
        return self.function(x, *(getattr(self, f"weight{i}") for i in range(self.count)))


def strided_like(real, fake):
    """The contract pins the strides that fake tensors foresee, which are at times not eager's."""
    strides = fake.stride()
    if any(isinstance(x, torch.SymInt) for x in (*fake.shape, *strides)):
        sizes = {n.node.expr: m for n, m in zip(fake.shape, real.shape) if type(n) is not int}
        strides = [x if type(x) is int else x.node.expr.subs(sizes) for x in strides]
        if not all(type(x) is int or x.is_Integer for x in strides):
            return real
    if all(a == b or n < 2 for a, b, n in zip(real.stride(), strides, real.shape)):
        return real
    return real.new_empty_strided(real.shape, list(map(int, strides))).copy_(real)


def as_foreseen(traced):
    foreseen = [node.meta["val"] for node in traced.graph.output_node().args[0]]
    return lambda *inputs: list(map(strided_like, traced(*inputs), foreseen))


class Runner:
    """Takes a case along its route. With `plain`, only torch's own part of it runs."""

    def __init__(self, case, plain=False):
        self.case, self.plain = case, plain
        stages = ("joint",) if case.route == "joint stage" else ("forward", "joint")
        self.rebuilt = Rebuilt(() if plain else stages, **case.options)
        self.compiled, self.reports = None, []

    def __call__(self, function):
        route = self.case.route
        if route == "symbolic":
            return lambda *args: self._symbolic(function, args)(*args)
        if route in FAST_ROUTES:
            return lambda *args: self._optimized(function)(*args)
        if route == "inductor, frozen":
            return lambda x, *weights: self._frozen(function, x, weights)
        build = self._inductor if route in INDUCTOR_ROUTES else self.rebuilt
        self.compiled = self.compiled or build(function)
        return self.compiled

    def _inductor(self, function):
        torch.compiler.reset()
        options = {"strict": True, **self.case.options}
        ours = {} if self.plain else {"backend": "eqsat", "options": options}
        return torch.compile(function, **ours)

    def _frozen(self, function, x, weights):
        with torch._inductor.config.patch(freezing=True):
            return self._inductor(Frozen(function, weights))(x)

    def _symbolic(self, function, args):
        """Traced and optimized once, with a symbol for each size that is a multiple of `n`."""
        if self.compiled is None:
            self.trace = SymbolicTrace(function, args, lambda size: size % N == 0)
            traced = self.trace.module
            if self.plain:
                self.compiled = as_foreseen(traced)
            else:
                self.compiled = self._result(traced, self.case.arguments())
        self.trace.require(lambda size: size if size % N else size // N * len(args[0]))
        return self.compiled

    def _result(self, traced, args):
        result = eqsat_fx.optimize(traced, args, strict=True, **self.case.options)
        self.reports.append(result.report)
        return result.module

    def _optimized(self, function):
        case = self.case
        args = case.program.arguments(case.grad)
        if case.route == "symbolic_trace":
            traced = fx.symbolic_trace(function)
        else:
            trace = tracer(function, pre_dispatch=case.route == "make_fx")
            traced = trace(*case.program.arguments(case.grad))
        if self.plain:
            mode = FakeTensorMode(allow_non_fake_inputs=True)
            foreseen = FakeTensorProp(traced, mode).propagate(*args)
            return lambda *inputs: list(map(strided_like, traced(*inputs), foreseen))
        if case.route != "frozen":
            return self._result(traced, args)
        names = [node.name for node in traced.graph.find_nodes(op="placeholder")]
        job = replace(
            job_for(traced, args), stage="inference", frozen=dict(zip(names[1:], args[1:]))
        )
        graph, report = pipeline.run(job, Options.of(case.options))
        self.reports.append(report)
        return fx.GraphModule(job.module, graph)

    def faults(self, sizes):
        case, found = self.case, []
        dtypes = {x.dtype for _, x in case.program.inputs.values()}
        single = torch.float32 in dtypes or "float32" in str(case) or "float()" in str(case)
        tolerance = 1e-4 if single else 1e-7
        if case.options.get("numerics") == "exact" and case.route in FAST_ROUTES:
            tolerance = 0
        for n in sizes:
            want = case.observed(n=n)
            try:
                with (
                    nullcontext() if case.cost_seed is None else random_costs(case.cost_seed),
                    mock.patch.multiple(onednn, **ONEDNN_AT_ANY_SIZE),
                    mock.patch.multiple(blocked_loss, **SMALL_BLOCKS),
                    mock.patch.object(
                        calibration, "rates", rates_with(**FAST_ONEDNN, **FAST_NATIVE)
                    ),
                    mock.patch.object(native_matmul, "LEAST_WORK", 0),
                ):
                    got = case.observed(self, n)
            except GuardFails:
                break
            except Exception as error:
                frames = traceback.extract_tb(
                    getattr(error, "inner_exception", error).__traceback__
                )
                place = " < ".join(f"{f.name}:{f.lineno}" for f in frames[::-1] if "eqsat" in f[0])
                return [f"{type(error).__name__}: {str(error)[:300]} at {place[:200]}"]
            if case.hostile and tolerance:
                found += inaccuracies(partial(case.observed, n=n), want, got, case.program.coarsest)
                continue
            may_be_finite = case.discards
            if tolerance and mismatches(want, got, tolerance):
                # Whether a sum overflows on the way depends on the order of its terms.
                with NotingOverflow() as overflow:
                    case.observed(n=n)
                may_be_finite |= overflow.in_matmul
            for name, eager in want[0].items() if may_be_finite else ():
                if name in got[0] and got[0][name].shape == eager.shape:
                    got[0][name] = got[0][name].where(eager.isfinite(), eager)
            differing = mismatches(want, got, tolerance)
            for nudge in (1, 4, 16) if differing and tolerance else ():
                # A value that eager itself moves for a rounding error in the input proves nothing.
                nudged = case.observed(n=n, nudge=nudge)
                unstable = mismatches(want, nudged, tolerance / 4)
                differing = [x for x in differing if x not in unstable or "values" not in x]
            found += differing
        return found


def judge(case):
    """Gives "equal", "invalid", "inherited" or "wrong", what differs, and the engine's reports."""
    sizes = case.sizes()
    if not sizes:
        return "invalid", [], []
    known = {id(report): report for report in eqsat_fx.reports()}
    ours = Runner(case)
    faults = ours.faults(sizes)
    reports = ours.reports + [r for r in eqsat_fx.reports() if id(r) not in known]
    if not faults and ours.rebuilt.compiles < 2:
        return "equal", [], reports
    plain = Runner(case, plain=True)
    if inherited := plain.faults(sizes):
        return "inherited", inherited, reports
    faults += ["a new guard"] * (ours.rebuilt.compiles > plain.rebuilt.compiles)
    return "wrong" if faults else "equal", faults, reports


def shrunk(case, attempts=60):
    candidates = case.program.smaller()
    for _ in range(attempts):
        if (program := next(candidates, None)) is None:
            break
        if len(str(program)) < len(str(case.program)):
            if judge(smaller := replace(case, program=program))[0] == "wrong":
                case, candidates = smaller, program.smaller()
    return case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--compiled", type=float, default=0.05, help="share run by torch.compile")
    parser.add_argument("--inductor", type=float, default=0, help="share compiled by Inductor too")
    parser.add_argument("--hostile", type=float, default=0.75, help="share with hostile values")
    parser.add_argument("--masked", type=float, default=0.05, help="share of padded layers")
    parser.add_argument("--stacked", action="store_true", help="repeat each, and share the copies")
    parser.add_argument("--shrink", type=int, default=60, help="attempts to shrink a failure")
    parser.add_argument("--verbose", action="store_true", help="list torch's own faults too")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    gc.freeze()  # or each collection walks all of torch
    verdicts, rules, deadline = Counter(), Counter(), time.monotonic() + given.seconds
    for seed in range(given.seed, given.seed + given.count):
        rng = random.Random(seed)
        routes = COMPILED_ROUTES if rng.random() < given.compiled or given.stacked else FAST_ROUTES
        routes = INDUCTOR_ROUTES if rng.random() < given.inductor else routes
        draw = masked.draw if random.Random(str(seed)).random() < given.masked else motifs.draw
        draw = stacked.draw if given.stacked else draw
        case = Case.drawn(rng, routes, hostile=rng.random() < given.hostile, draw=draw)
        verdict, faults, reports = judge(case)
        verdicts[verdict] += 1
        verdicts += Counter(shared=any(x.shared for x in reports))
        if verdict == "inherited" and given.verbose:
            print(f"seed {seed}, {case.route}, inherited: {faults}", flush=True)
        rules.update({rule for x in reports for rewrite in x.rewrites for rule in rewrite.rules})
        if verdict == "wrong":
            print(f"\nseed {seed}: {faults}\n{shrunk(case, given.shrink)}", flush=True)
        if seed % 1000 == 999:
            print(f"up to seed {seed}: {dict(verdicts)}", flush=True)
        if time.monotonic() > deadline:
            break
    print(f"\nseeds {given.seed} to {seed}: {dict(verdicts)}")
    print(f"programs whose result came from each rule: {dict(rules.most_common())}")
    return bool(verdicts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
