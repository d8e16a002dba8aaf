"""Which spellings of attention run the fused kernel, and whether they still equal eager.

Settings: `static` sizes; a `dynamic` sequence length, run at two lengths on one compile;
`all-dynamic`, the same under dynamic=True; and `bfloat16` autocast. Under autocast eager is itself
inexact, so the row also gives our error against float32 as a multiple of eager's.
"""

import argparse
import collections
import itertools
import json
from functools import partial
from pathlib import Path

import torch

from bench.kernels import count_kernels
from bench.measure import recording_failure
from bench.peers import Peer, eqsat, own_frame, use_threads
from bench.results import markdown
from bench.step import Step, error
from bench.workloads.spellings import CASES, L
from tests.oracle import differences, observe

SETTINGS = ["static", "dynamic", "bfloat16", "all-dynamic"]
OTHER_LENGTH = 400


def in_bfloat16(make):
    fn, args = make()

    def autocast(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return fn(*args)

    return autocast, args


def with_dynamic_length(make, length):
    """Marks just the axes that follow the length."""
    fn, args = make(length)
    for arg, longer in zip(args, make(2 * length)[1]):
        for axis in range(arg.ndim):
            if arg.size(axis) != longer.size(axis):
                torch._dynamo.mark_dynamic(arg, axis)
    return fn, args


def builders(make, setting):
    """The programs that one compile has to serve."""
    return {
        "static": [make],
        "bfloat16": [partial(in_bfloat16, make)],
        "dynamic": [partial(with_dynamic_length, make, L), partial(make, OTHER_LENGTH)],
        "all-dynamic": [make, partial(make, OTHER_LENGTH)],
    }[setting]


def error_over_eagers(make, compiled, training):
    """The worst, over the output and the gradients, of our error in bfloat16 divided by eager's."""
    exact, _ = observe(make, lambda fn: fn, training)
    eager, _ = observe(partial(in_bfloat16, make), lambda fn: fn, training)
    ours, _ = observe(partial(in_bfloat16, make), lambda _: compiled, training)
    results = [name for name in exact if name.startswith(("out", "grad"))]
    return max(
        error(ours[name].float(), exact[name]) / error(eager[name].float(), exact[name])
        for name in results
    )


def check(make, setting, training, peer):
    torch.compiler.reset()
    first, *others = builders(make, setting)
    dynamic = True if setting == "all-dynamic" else None
    options = peer.options or None
    compiled = torch.compile(
        own_frame(first()[0]), backend=peer.backend, options=options, dynamic=dynamic
    )
    found = differences(first, lambda _: compiled, training)
    with torch.compiler.set_stance("fail_on_recompile"):
        for other in others:
            found += differences(other, lambda _: compiled, training)
        kernels = count_kernels(partial(Step(*first(), training), compiled))
        fused = kernels["fused_forward"] > 0 and (kernels["fused_backward"] > 0 or not training)
        result = {"fused": fused, "matches": not found, "differences": found}
        if setting == "bfloat16":
            result["error_over_eagers"] = round(error_over_eagers(make, compiled, training), 2)
    return result


def totals(rows):
    counts = collections.defaultdict(collections.Counter)
    for row in rows:
        fused, matches = row.get("fused", False), row.get("matches", False)
        counts[row["setting"], row["mode"]].update(
            spellings=1, fused=fused, match=matches, both=fused and matches, crash="error" in row
        )
    return [
        {"setting": setting, "mode": mode} | {title: int(n) for title, n in count.items()}
        for (setting, mode), count in counts.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add, modes = parser.add_argument, ["inference", "training"]
    add("--cases", nargs="+", default=list(CASES), choices=CASES, metavar="CASE")
    add("--modes", nargs="+", default=modes, choices=modes)
    add("--settings", nargs="+", default=SETTINGS[:3], choices=SETTINGS)
    add("--backend", default="eqsat", help="any torch.compile backend")
    add("--output", type=Path, help="a JSON file for the rows")
    args = parser.parse_args()
    use_threads(1)
    peer, rows = eqsat() if args.backend == "eqsat" else Peer(args.backend), {}
    for key in itertools.product(args.settings, args.modes, args.cases):
        setting, mode, case = key
        with recording_failure(rows, key):
            rows[key] = check(CASES[case], setting, mode == "training", peer)
        print(f"{setting:11} {mode:9} {case:35}", json.dumps(rows[key]), flush=True)
        rows[key] |= {"setting": setting, "mode": mode, "case": case}
    print(f"\n{markdown(totals(rows.values()))}")
    if args.output:
        args.output.write_text(json.dumps(list(rows.values()), indent=1) + "\n")


if __name__ == "__main__":
    main()
