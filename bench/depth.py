"""What the backend's stages take at two depths, each in a new process, with no Inductor compile.

python -m bench.depth [CASE ...] [--layers 12 120]
"""

import argparse
from unittest import mock

from bench.catalogue import build
from bench.isolated import EAGER_FREE, in_fresh_process, usage
from bench.peers import use_threads
from bench.step import Step
from bench.workloads.deep import CASES
from eqsat_fx.backend.compilation import Compilation
from tests.rebuilt import Rebuilt


def stages(case, layers, training):
    """Their seconds, and the most that any of them adds to the resident memory."""
    use_threads(1)
    program, used = build(case, layers=layers), []

    def measured(stage):
        def run(*arguments):
            with usage() as own:
                stage(*arguments)
            used.append(own)

        return run

    with (
        mock.patch.object(Compilation, "forward_stage", measured(Compilation.forward_stage)),
        mock.patch.object(Compilation, "joint_stage", measured(Compilation.joint_stage)),
    ):
        Step(program.fn, program.args, training)(Rebuilt()(program.fn))
    return sum(x["seconds"] for x in used), max(x["megabytes"] for x in used)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--layers", nargs=2, type=int, default=[12, 120])
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}")
    for case in given.cases or ["deep_llama"]:
        for training in (False, True):
            few, many = (
                in_fresh_process(stages, case, n, training, env=EAGER_FREE) for n in given.layers
            )
            print(
                f"{case}, {'training' if training else 'inference'}: "
                f"{few[0]:.1f} s -> {many[0]:.1f} s ({many[0] / few[0]:.1f}x), "
                f"{few[1]:.0f} MB -> {many[1]:.0f} MB ({many[1] / few[1]:.1f}x)",
                flush=True,
            )


if __name__ == "__main__":
    main()
