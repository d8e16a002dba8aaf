"""Speed and peak memory beside Inductor's, at other sizes than a program was compiled for."""

import argparse
import sys
from functools import partial

import torch

from bench.isolated import EAGER_FREE, in_fresh_process, usage
from bench.peers import own_frame, use_threads
from bench.results import markdown
from bench.step import Step
from bench.timing import interleave, speedup
from bench.workloads.growth import CASES, MORE

LEAST_SPEED, MOST_MEMORY, SPARE_MEGABYTES = 0.75, 1.25, 64
HALF_TOLERANCE = 1e-2


def warmed_up(case, numerics):
    """The last call of a case under each backend, once all its calls have been made."""
    use_threads(1)
    torch.manual_seed(0)
    fn, calls = (CASES | MORE)[case]()
    training = fn(*calls[0]).requires_grad
    steps = [Step(fn, args, training) for args in calls]
    ours = {"backend": "eqsat", "options": {"strict": True, "numerics": numerics}}
    last, matches = {}, True
    for name, settings in {"inductor": {}, "eqsat": ours}.items():
        compiled = torch.compile(own_frame(fn), **settings)
        for step in steps:
            results = step(compiled)
            found = step.compare(results)
            is_half = results[0].dtype.itemsize == 2
            matches &= found["output_error"] <= HALF_TOLERANCE if is_half else found["matches"]
        last[name] = partial(steps[-1], compiled)
    return last, matches


def speed(case, numerics, rounds):
    calls, matches = warmed_up(case, numerics)
    samples = interleave(calls, rounds)
    return speedup(samples["eqsat"], samples["inductor"])["median"], matches


def megabytes(case, numerics):
    peaks = {}
    for name, call in warmed_up(case, numerics)[0].items():
        with usage() as used:
            call()
        peaks[name] = used["megabytes"]
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=[*CASES, *MORE])
    parser.add_argument("--more", action="store_true", help="add training, layers and chunks")
    parser.add_argument("--numerics", default="rounding", choices=["rounding", "fast"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    rows = []
    for case in dict.fromkeys([*args.cases, *(MORE if args.more else ())]):
        ratio, matches = in_fresh_process(speed, case, args.numerics, args.rounds)
        peaks = in_fresh_process(megabytes, case, args.numerics, env=EAGER_FREE)
        fits = peaks["eqsat"] <= MOST_MEMORY * peaks["inductor"] + SPARE_MEGABYTES
        row = {
            "case": case,
            "speed over Inductor": f"{ratio:.2f}",
            "peak MB": round(peaks["eqsat"]),
            "Inductor's": round(peaks["inductor"]),
            "equals eager": matches,
            "passes": matches and fits and ratio >= LEAST_SPEED,
        }
        rows.append(row)
        print(row, flush=True)
    print(f"\n{markdown(rows)}")
    return not all(row["passes"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
