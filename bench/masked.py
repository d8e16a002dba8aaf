"""Programs whose masks discard rows, beside Inductor and beside a form that skips those rows.

python -m bench.masked [--cases ...] [--modes inference training]
"""

import argparse
import statistics
import sys
from functools import partial

import torch

from bench.peers import own_frame, use_threads
from bench.results import markdown
from bench.step import Step
from bench.timing import interleave, speedup
from bench.workloads.masked import CASES, MORE, UNWRAPPED


def measured(case, training, rounds):
    """One compile serves a batch with dead rows, another such batch, and one with none."""
    torch.compiler.reset()
    torch.manual_seed(0)
    written, rewritten, batch = (CASES | MORE | UNWRAPPED)[case]()
    options = {"strict": True} | ({"padding": "zero"} if case in UNWRAPPED else {})
    compiled = {
        "inductor": torch.compile(own_frame(written)),
        "eqsat": torch.compile(own_frame(written), backend="eqsat", options=options),
    }
    if case in CASES:
        compiled["rewritten"] = torch.compile(own_frame(rewritten), fullgraph=True)
    # With padding="zero", the second function is what the result must equal.
    expected = rewritten if case in UNWRAPPED else written
    first, partly, full = (
        Step(expected, x, training) for x in (batch(), batch(), batch(full=True))
    )
    for function in compiled.values():
        first(function)
    with torch.compiler.set_stance("fail_on_recompile"):
        matches = all(x.compare(x(compiled["eqsat"]))["matches"] for x in (partly, full))
        some = interleave({name: partial(partly, f) for name, f in compiled.items()}, rounds)
        none = interleave(
            {name: partial(full, compiled[name]) for name in ("inductor", "eqsat")}, rounds
        )

    def ratio(samples, baseline):
        return (
            speedup(samples["eqsat"], samples[baseline])["median"] if baseline in samples else None
        )

    return {
        "case": case,
        "mode": "training" if training else "inference",
        "over Inductor": ratio(some, "inductor"),
        "share of rewritten": ratio(some, "rewritten"),
        "nothing masked": ratio(none, "inductor"),
        "equals eager": matches if rewritten else None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=[*CASES], choices=[*CASES, *MORE, *UNWRAPPED])
    modes = ["inference", "training"]
    parser.add_argument("--modes", nargs="+", default=modes, choices=modes)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    use_threads(args.threads)
    rows, shares = [], []
    for case in args.cases:
        for mode in args.modes:
            row = measured(case, mode == "training", args.rounds)
            shares += filter(None, [row["share of rewritten"]])
            rows.append({k: f"{x:.2f}" if type(x) is float else x for k, x in row.items()})
            print(*rows[-1].values(), flush=True)
    print(f"\n{markdown(rows)}")
    if shares:
        print(f"\nshare of rewritten, geometric mean: {statistics.geometric_mean(shares):.2f}")
    return any(row["equals eager"] is False for row in rows)


if __name__ == "__main__":
    sys.exit(main())
