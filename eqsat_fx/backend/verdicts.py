"""With `EQSAT_FX_VERDICT` set, prints the verdict on each graph when it is first called."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from eqsat_fx.backend.compilation import REPORTS, Compilation
from eqsat_fx.report import Report


def is_wanted() -> bool:
    return os.environ.get("EQSAT_FX_VERDICT", "") not in ("", "0")


class Announcer:
    """Made before the stages change the graph. The first call has the real masks and weights."""

    def __init__(self, compilation: Compilation, *, freezing: bool) -> None:
        from eqsat_fx import internals
        from eqsat_fx.backend.checkpoints import opened
        from eqsat_fx.internals import dynamo

        module = compilation.module
        self.module = fx.GraphModule(module, internals.copy_graph(opened(module.graph)))
        inputs = module.graph.find_nodes(op="placeholder")
        self.weights = frozenset(map(inputs.index, internals.parameters(module.graph)))
        self.options, self.autocast = compilation.options, compilation.autocast
        self.training, self.is_whole = compilation.training, compilation.is_whole
        self.freezing = freezing and not compilation.grad_enabled
        self.ending = dynamo.graph_break(module)

    def around(self, compiled: Callable[..., Any], report: Report) -> Callable[..., Any]:
        pending = [report]

        def run(*inputs: Any) -> Any:
            return self._first(compiled, inputs, pending.pop()) if pending else compiled(*inputs)

        return run

    def _first(self, compiled: Callable[..., Any], inputs: tuple[Any, ...], old: Report) -> Any:
        from eqsat_fx.advice import breaks
        from eqsat_fx.advice.prediction import Assumptions, Call
        from eqsat_fx.advice.unlocks import advised, or_own

        call = Call(self.module, inputs, self.weights, self.training, self.is_whole, self.autocast)
        assumed = Assumptions(call, self.options, self.freezing)
        verdict = or_own(old.verdict, lambda: breaks.with_last_break(advised(assumed), assumed))
        report = replace(old, verdict=verdict)
        for place in [i for i, x in enumerate(REPORTS) if x is old]:
            REPORTS[place] = report
        print(f"eqsat: {report}", file=sys.stderr, flush=True)
        results = compiled(*inputs)
        if self.ending and verdict and not verdict.failure:
            breaks.note(call, verdict, results, *self.ending)
        return results
