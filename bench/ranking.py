"""How often the analytic cost model ranks two equivalent programs as the clock does.

Each program is priced by the engine as written, and timed after stock Inductor. Timings are kept
in results/ranking.json, and only missing ones are taken, so a changed model is scored in seconds.
To save compiles, the sizes of a family share one: the dimensions that differ are dynamic in it.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.decomposition import select_decomp_table

from bench.results import machine, markdown
from bench.step import Step
from bench.timing import interleave, speedup
from bench.workloads import fragments
from bench.workloads.fragments import activation, weight
from eqsat_fx.inputs.job import Job
from eqsat_fx.options import Options
from eqsat_fx.pipeline import run

DECISIVE = 1.1
"""A pair counts if the clock puts its two programs further apart than this."""
BOTH, INFERENCE = ("inference", "training"), ("inference",)


@dataclass(frozen=True)
class Family:
    spellings: Callable
    """Gives the two programs first."""
    arguments: Callable
    sizes: list[tuple[int, ...]]
    modes: tuple[str, ...] = BOTH


def chain():
    return (lambda a, b, c: (a @ b) @ c), (lambda a, b, c: a @ (b @ c))


def siblings():
    weights = [weight(64, 256) for _ in range(6)]

    def separate(x):
        return reduce(torch.mul, [F.linear(x, w).tanh() for w in weights])

    def merged(x):
        return reduce(torch.mul, [y.tanh() for y in F.linear(x, torch.cat(weights)).chunk(6, -1)])

    return separate, merged


def attention():
    def unfused(q, k, v):  # Inductor's own patterns do not match a scale on q alone
        return (q * 0.125 @ k.mT).softmax(-1) @ v

    return unfused, lambda q, k, v: F.scaled_dot_product_attention(q, k, v)


def heads(batch, length, width):
    return [activation(batch, 4, length, width) for _ in range(3)]


def graph(nodes, edges):
    return [torch.randn(nodes, 64), *(torch.randint(nodes, (edges,)) for _ in range(2))]


FAMILIES = {
    "chain": Family(
        chain,
        lambda m, k, n, p: [activation(m, k) / 16, activation(k, n), activation(n, p) / 16],
        [(512, 256, 256, 384), (2048, 8, 512, 64), (8, 512, 512, 6), (300, 64, 400, 200)],
    ),
    "siblings": Family(siblings, lambda rows: [activation(rows, 256)], [(2,), (48,), (2048,)]),
    "attention": Family(attention, lambda b, n: heads(b, n, 64), [(64, 8), (8, 64), (2, 768)]),
    "low_rank_adapter": Family(
        fragments.low_rank_adapter, lambda n: [torch.randn(n, 1024)], [(16,), (256,), (2048,)]
    ),
    "edge_messages": Family(
        fragments.edge_messages, graph, [(2000, 30000), (6000, 5000), (30000, 2000)]
    ),
    "linear_attention": Family(
        fragments.linear_attention,
        lambda b, n: heads(b, n, 64),
        [(64, 16), (16, 80), (2, 512)],
    ),
    "ranking_shared_user": Family(
        fragments.ranking_shared_user,
        lambda users, items: [torch.randn(users, 512), torch.randn(users, items, 64)],
        [(8, 500), (1000, 2)],
        INFERENCE,
    ),
    "upsample_then_project": Family(
        fragments.upsample_then_project, lambda n: [torch.randn(n, 256, 24, 24)], [(2,)], INFERENCE
    ),
    "grouped_query_decode": Family(
        fragments.grouped_query_decode,
        lambda n: [activation(4, 32, 1, 64), *heads(4, n, 64)[:2]],
        [(16,), (1024,)],
        INFERENCE,
    ),
}


def leaves(tensors):
    return [x.detach().requires_grad_(x.requires_grad) for x in tensors]


def label(name, mode, sizes):
    return f"{name} {mode} {'x'.join(map(str, sizes))}"


def timed(name, mode, rounds):
    """Yields each size's label, with the seconds of both programs and the ratio of the two."""
    family = FAMILIES[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    programs = family.spellings()[:2]
    compiled = [torch.compile(fn, fullgraph=True) for fn in programs]
    cases = [leaves(family.arguments(*sizes)) for sizes in family.sizes]
    for tensors in zip(*cases):
        for dim in range(tensors[0].dim()):
            if len({x.size(dim) for x in tensors}) > 1:
                for x in tensors:
                    torch._dynamo.maybe_mark_dynamic(x, dim)
    # Inductor tunes for the first sizes that it sees, so the largest go first.
    order = sorted(zip(family.sizes, cases), key=lambda pair: -sum(x.numel() for x in pair[1]))
    for sizes, args in order:
        step = Step(programs[0], args, mode == "training")
        calls = {i: partial(step, fn) for i, fn in enumerate(compiled)}
        if not all(step.compare(call())["matches"] for call in calls.values()):
            raise AssertionError(f"{label(name, mode, sizes)}: the programs differ from eager")
        first, second = interleave(calls, rounds, turn_seconds=0.03).values()
        seconds = [statistics.median(first), statistics.median(second)]
        yield label(name, mode, sizes), {"seconds": seconds, "ratio": speedup(second, first)}


def estimate(fn, args, mode):
    """The cost of `fn` as written, in the stage that first chooses between its spellings."""
    costs = []

    def price(stage, module, _):
        job = Job(module, stage, for_inductor=True, portable=False)
        costs.append(run(job, Options(extraction="greedy", strict=True))[1].before.seconds)
        return module

    backend = partial(price, "forward")
    if mode == "inference":
        backend = aot_autograd(
            fw_compiler=lambda *given: make_boxed_func(price("inference", *given)),
            decompositions=select_decomp_table(),
        )
    torch.compiler.reset()
    with torch.set_grad_enabled(mode == "training"):
        torch.compile(fn, backend=backend, fullgraph=True, dynamic=False)(*args)
    return sum(costs)


def verdict(clock, model):
    """Each is the first program's time over the second's."""
    if max(clock, 1 / clock) <= DECISIVE:
        return "tie"
    return "right" if (clock - 1) * (model - 1) > 0 else "WRONG"


def scored(name, mode, timings):
    family = FAMILIES[name]
    programs = family.spellings()[:2]
    for sizes in family.sizes:
        pair = label(name, mode, sizes)
        model = [estimate(fn, leaves(family.arguments(*sizes)), mode) for fn in programs]
        clock = timings[pair]["ratio"]["median"]
        yield {
            "pair": pair,
            "clock ms": " / ".join(f"{1e3 * s:.3g}" for s in timings[pair]["seconds"]),
            "model ms": " / ".join(f"{1e3 * s:.3g}" for s in model),
            "clock ratio": f"{clock:.2f}",
            "model ratio": f"{model[0] / model[1]:.2f}",
            "verdict": verdict(clock, model[0] / model[1]),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES)
    parser.add_argument("--modes", nargs="+", default=BOTH, choices=BOTH)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--retime", action="store_true", help="ignore the stored timings")
    parser.add_argument("--timings", type=Path, default=Path("results/ranking.json"))
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    torch.set_num_threads(1)
    timings = json.loads(args.timings.read_text())["pairs"] if args.timings.exists() else {}
    work = [(n, mode) for n in args.families for mode in FAMILIES[n].modes if mode in args.modes]
    for name, mode in work:
        if args.retime or any(label(name, mode, s) not in timings for s in FAMILIES[name].sizes):
            print(f"timing {name}, {mode}", flush=True)
            timings |= timed(name, mode, args.rounds)
            args.timings.parent.mkdir(parents=True, exist_ok=True)
            args.timings.write_text(json.dumps({"machine": machine(), "pairs": timings}, indent=1))
    rows = [row for name, mode in work for row in scored(name, mode, timings)]
    right, wrong, ties = ([r["verdict"] for r in rows].count(v) for v in ("right", "WRONG", "tie"))
    print(f"{markdown(rows)}\n")
    print(f"{right} of {right + wrong} pairs ranked as the clock does; {ties} more are within 10%.")


if __name__ == "__main__":
    main()
