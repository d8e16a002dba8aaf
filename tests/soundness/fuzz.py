"""Random programs against eager: `python -m tests.soundness.fuzz --count 10000`."""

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
from unittest import mock

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import eqsat_fx
from eqsat_fx import pipeline
from eqsat_fx.fx_input import job_for
from eqsat_fx.options import Options
from eqsat_fx.rewrites import onednn_kernels
from tests.oracle import observe
from tests.rebuilt import Rebuilt
from tests.soundness.costs import random_costs
from tests.soundness.motifs import draw
from tests.soundness.programs import N, Program
from tests.soundness.tensors import mismatches

FAST_ROUTES = ("symbolic_trace", "symbolic_trace", "make_fx", "frozen")
COMPILED_ROUTES = ("both stages", "joint stage", "inference", "dynamic")
ONEDNN_AT_ANY_SIZE = {
    "is_faster": torch.backends.mkldnn.is_available,
    "LEAST_WORK": 0,
    "LEAST_SIZE": 2,
    "LEAST_REUSE": 0,
}


@dataclass(frozen=True)
class Case:
    program: Program
    route: str
    grad: bool
    cost_seed: int | None
    """None for the analytic cost model."""
    options: dict = field(default_factory=dict)

    @staticmethod
    def drawn(rng, routes):
        route = rng.choice(routes)
        grad = route.endswith(("stage", "stages")) or rng.random() < 0.7
        options = {"extraction": "exact" if rng.random() < 0.1 else "greedy"}
        options |= {"numerics": "exact"} if rng.random() < 0.08 else {}
        cost_seed = rng.randrange(1 << 30) if rng.random() < 0.85 else None
        grad &= route not in ("frozen", "inference")
        return Case(draw(rng), route, grad, cost_seed, options)

    def __str__(self):
        return f"# {self.route}, grad={self.grad}, {self.cost_seed}, {self.options}\n{self.program}"

    def observed(self, wrap, n=N, nudge=0):
        def make():
            args = self.program.arguments(self.grad, n)
            for x in args if nudge else ():
                if x.is_floating_point() and 0 not in x.stride():
                    x.data *= 1 + nudge * torch.finfo(x.dtype).eps * torch.randn_like(x)
            if self.route != "dynamic":
                return self.program.function(), args
            args.insert(0, torch.zeros(n))
            for x in args:
                for dim in (i for i, size in enumerate(x.shape) if size and size % n == 0):
                    torch._dynamo.maybe_mark_dynamic(x, dim)
            return self.program.function(dynamic=True), args

        return observe(make, wrap, self.grad)

    def sizes(self):
        """The values of `n` at which eager runs."""
        found = []
        for n in (N, 11)[: 1 + (self.route == "dynamic")]:
            try:
                self.observed(lambda function: function, n)
            except Exception:
                break
            found.append(n)
        return found


class Runner:
    """Takes a case along its route. With `plain`, only torch's own part of it runs."""

    def __init__(self, case, plain=False):
        self.case, self.plain = case, plain
        stages = ("joint",) if case.route == "joint stage" else ("forward", "joint")
        self.rebuilt = Rebuilt(() if plain else stages, **case.options)
        self.compiled, self.reports = None, []

    def __call__(self, function):
        if self.case.route in FAST_ROUTES:
            return lambda *args: self._optimized(function)(*args)
        self.compiled = self.compiled or self.rebuilt(function)
        return self.compiled

    def _optimized(self, function):
        case = self.case
        args = case.program.arguments(case.grad)
        if case.route == "symbolic_trace":
            traced = fx.symbolic_trace(function)
        else:
            tracer = make_fx(function, pre_dispatch=case.route == "make_fx")
            traced = tracer(*case.program.arguments(case.grad))
        if self.plain:
            FakeTensorProp(traced, FakeTensorMode(allow_non_fake_inputs=True)).propagate(*args)
            return traced
        if case.route != "frozen":
            result = eqsat_fx.optimize(traced, args, strict=True, **case.options)
            self.reports.append(result.report)
            return result.module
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
            want = case.observed(lambda function: function, n)
            try:
                with (
                    nullcontext() if case.cost_seed is None else random_costs(case.cost_seed),
                    mock.patch.multiple(onednn_kernels, **ONEDNN_AT_ANY_SIZE),
                ):
                    got = case.observed(self, n)
            except Exception as error:
                frames = traceback.extract_tb(
                    getattr(error, "inner_exception", error).__traceback__
                )
                place = " < ".join(f"{f.name}:{f.lineno}" for f in frames[::-1] if "eqsat" in f[0])
                return [f"{type(error).__name__}: {str(error)[:300]} at {place[:200]}"]
            differing = mismatches(want, got, tolerance)
            for nudge in (1, 4, 16) if differing and tolerance else ():
                # A value that eager itself moves for a rounding error in the input proves nothing.
                nudged = case.observed(lambda function: function, n, nudge)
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
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--compiled", type=float, default=0.05, help="share run by torch.compile")
    parser.add_argument("--shrink", type=int, default=60, help="attempts to shrink a failure")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    gc.freeze()  # or each collection walks all of torch
    verdicts, rules, deadline = Counter(), Counter(), time.monotonic() + given.seconds
    for seed in range(given.seed, given.seed + given.count):
        rng = random.Random(seed)
        case = Case.drawn(rng, COMPILED_ROUTES if rng.random() < given.compiled else FAST_ROUTES)
        verdict, faults, reports = judge(case)
        verdicts[verdict] += 1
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
