"""Hostile programs through the whole backend: our error against float64, over eager's.

python -m bench.accuracy [NAME ...] [--backend inductor]

Exits with 1 if any is above 4.
"""

import argparse
import sys

import torch
from torch._inductor import config

from tests.rewrites.laws.hostile import CASES, excess

MODES = ("inference", "training", "frozen")


def measured(name, mode, backend):
    options = {"strict": True} if backend == "eqsat" else None
    torch.compiler.reset()
    with config.patch(freezing=mode == "frozen"):
        return excess(
            CASES[name],
            lambda program: torch.compile(program, backend=backend, options=options),
            mode == "training",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--backend", default="eqsat", choices=["eqsat", "inductor"])
    given = parser.parse_args()
    if unknown := set(given.names) - set(CASES):
        parser.error(f"unknown programs {sorted(unknown)}. Choose from {', '.join(CASES)}")
    print(f"| Program | {' | '.join(MODES)} |\n| --- | --- | --- | --- |")
    worst = 0
    for name in given.names or CASES:
        ratios = [measured(name, mode, given.backend) for mode in MODES]
        print(f"| `{name}` | {' | '.join(f'{x:.2f}' for x in ratios)} |", flush=True)
        worst = max(worst, *ratios)
    return worst > 4


if __name__ == "__main__":
    sys.exit(main())
