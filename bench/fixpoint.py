"""How far each workload is from a fixpoint, by predicted cost. Exits with 1 if any is over 2%.

python -m bench.fixpoint [CASE ...] [--shuffles N]
"""

import argparse
import sys

import torch

from bench.catalogue import GROUP_OF, build
from bench.results import markdown
from eqsat_fx.api.optimizing import prepare
from tests.saturate.properties import MOST, found_again, moved_by_shuffling, run


def measured(case, training, shuffles):
    program = build(case)
    job = prepare(program.fn, program.args, freeze=not training, custom_ops=True).job
    graph, report = run(job)
    return {
        "case": case,
        "stage": job.stage,
        "search": report.stopped_by or "saturated",
        "e-nodes": report.enodes,
        "iterations": len(report.iterations),
        "found again": round(found_again(job, graph)[0], 4),
        "moved by shuffling": round(
            max(moved_by_shuffling(job, report, seed)[0] for seed in range(shuffles)), 4
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help="by default, all that need no download")
    parser.add_argument("--shuffles", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.cases) - set(GROUP_OF):
        parser.error(f"unknown cases {sorted(unknown)}. Choose from {', '.join(GROUP_OF)}")
    torch.set_num_threads(1)
    rows = []
    downloaded = "published", "served", "trained"
    for case in given.cases or [x for x in GROUP_OF if not GROUP_OF[x].startswith(downloaded)]:
        for training in (False, True):
            rows.append(measured(case, training, given.shuffles))
            print(*rows[-1].values(), flush=True)
    print(f"\n{markdown(rows)}")
    return any(max(row["found again"], row["moved by shuffling"]) >= MOST for row in rows)


if __name__ == "__main__":
    sys.exit(main())
