"""Runs the code blocks of docs/recipes.md on published checkpoints, beside stock Inductor."""

import argparse
import ast
import contextlib
import re
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers as hf

import eqsat_fx
from bench.peers import use_threads
from bench.results import markdown
from bench.timing import interleave, seconds, speedup
from bench.workloads import recipes as jobs

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
BLOCKS = dict(
    re.findall(r"^## (.+)\n(?:(?!## ).*\n)*?```python\n((?s:.*?))```", PAGE.read_text(), re.M)
)


class Recipe(NamedTuple):
    job: Callable[..., dict]
    needs: str
    """A package."""


RECIPES = {
    "Trainer": Recipe(jobs.fine_tuning, "peft"),
    "generate": Recipe(jobs.generation, "transformers"),
    "CompileConfig": Recipe(jobs.generation, "transformers"),
    "pipeline": Recipe(jobs.classification, "transformers"),
    "sentence-transformers": Recipe(jobs.embedding, "sentence_transformers"),
    "diffusers": Recipe(jobs.diffusion, "diffusers"),
    "timm": Recipe(jobs.vision, "timm"),
    "Lightning": Recipe(jobs.classifier_training, "lightning"),
    "AOTInductor": Recipe(jobs.packaging, "transformers"),
}


class Followed:
    """A recipe that has been run, as written or with Inductor in our place."""

    def __init__(self, title, names, backend):
        source = BLOCKS[title].replace('"eqsat"', f'"{backend}"')
        if backend != "eqsat":
            source = re.sub(r", options=\{.*?\}", "", source)
        self.names, self._backend, self._enabled = names, backend, None
        statements = ast.parse(source).body
        self._last = compile(ast.Module(statements[-1:], []), title, "exec")
        self._run(compile(source, title, "exec"))

    def again(self):
        """Its last statement, which does the work."""
        self._run(self._last)

    def _run(self, code):
        """Whatever the recipe sets for the process lasts only as long as this."""
        with contextlib.ExitStack() as stack:

            def enable(real=eqsat_fx.enable, **options):
                self._enabled = options
                is_ours = self._backend == "eqsat"
                return stack.enter_context(real(**options) if is_ours else contextlib.ExitStack())

            stack.enter_context(mock.patch.object(eqsat_fx, "enable", enable))
            # transformers would compile by itself only on an accelerator.
            stack.enter_context(mock.patch.object(hf.CompileConfig, "_compile_all_devices", True))
            if self._enabled is not None:
                enable(**self._enabled)
            exec(code, self.names)


def measure(title, args):
    calls, first, graphs = {}, {}, {}
    stats = torch._dynamo.utils.counters["stats"]
    for backend in ("inductor", "eqsat"):
        torch.manual_seed(0)
        names = RECIPES[title].job(False, *[args.model] * bool(args.model))
        before = stats["unique_graphs"]

        def follow(names=names, backend=backend):
            calls[backend] = Followed(title, names, backend).again

        first[backend] = seconds(follow)
        calls[backend]()  # a second run may compile again
        graphs[backend] = stats["unique_graphs"] - before
    with torch.compiler.set_stance("fail_on_recompile"):
        samples = interleave(calls, args.rounds)
    ratio = speedup(samples["eqsat"], samples["inductor"])
    return {
        "Recipe": title,
        **{name: f"{statistics.median(x):.3f} s" for name, x in samples.items()},
        "Speed": "{median:.2f} ({low:.2f} to {high:.2f})".format(**ratio),
        "First run": " and ".join(f"{x:.0f} s" for x in first.values()),
        "Graphs": " and ".join(map(str, graphs.values())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", choices=RECIPES)
    parser.add_argument("--model", help="another checkpoint of the same kind")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    use_threads(args.threads)
    eqsat_fx.enable().close()  # the first call would drop Inductor's graphs
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for title in args.recipes:
            torch.compiler.reset()
            print(markdown([measure(title, args)]), flush=True)


if __name__ == "__main__":
    main()
