"""With `EQSAT_FX_VERDICT` set, prints the verdict on each graph when it is first called."""

import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import fx

from eqsat_fx.options import Options
from eqsat_fx.report import Report
from eqsat_fx.report.verdict import Unlock, Verdict

VARIABLE = "EQSAT_FX_VERDICT"


def is_wanted() -> bool:
    return os.environ.get(VARIABLE, "") not in ("", "0")


@dataclass(frozen=True)
class _Broken:
    """A call that ended at a graph break."""

    call: Any
    seconds: float
    results: list[weakref.ref[torch.Tensor] | None]
    place: str
    reason: str


class Announcer:
    """Made before the stages change the graph. The first call has the real masks and weights."""

    broken: ClassVar[_Broken | None] = None

    def __init__(self, module: fx.GraphModule, options: Options, **facts: bool) -> None:
        from eqsat_fx import internals
        from eqsat_fx.internals import dynamo

        self.module = fx.GraphModule(module, internals.copy_graph(module.graph))
        self.options, self.freezing, self.facts = options, facts.pop("freezing"), facts
        inputs = module.graph.find_nodes(op="placeholder")
        self.weights = frozenset(map(inputs.index, internals.parameters(module.graph)))
        self.ending = dynamo.graph_break(module)

    def around(self, compiled: Callable[..., Any], report: Report) -> Callable[..., Any]:
        from eqsat_fx.backend.compilation import REPORTS

        pending = [report]

        def run(*inputs: Any) -> Any:
            if not pending:
                return compiled(*inputs)
            old = pending.pop()
            call, verdict = self._advised(inputs)
            new = replace(old, verdict=verdict or old.verdict)
            for place in [i for i, x in enumerate(REPORTS) if x is old]:
                REPORTS[place] = new
            print(f"eqsat: {new}", file=sys.stderr, flush=True)
            results = compiled(*inputs)
            if self.ending and verdict:
                held = [weakref.ref(x) if isinstance(x, torch.Tensor) else None for x in results]
                Announcer.broken = _Broken(call, verdict.after, held, *self.ending)
            return results

        return run

    def _advised(self, inputs: tuple[Any, ...]) -> tuple[Any, Verdict | None]:
        from eqsat_fx import internals
        from eqsat_fx.advice.prediction import Assumptions, Call
        from eqsat_fx.advice.unlocks import advised, or_warning

        call = Call(
            self.module, inputs, self.weights, autocast=internals.autocasting(), **self.facts
        )
        assumed = Assumptions(call, self.options, self.freezing and not call.training)
        earlier, Announcer.broken = Announcer.broken, None
        verdict = None
        with or_warning(self.options):
            verdict = advised(assumed)
            if earlier and (unlock := _mended(earlier, assumed, verdict)):
                unlocks = sorted([*(verdict.unlocks or ()), unlock], key=lambda x: -x.gain)
                verdict = replace(verdict, unlocks=unlocks)
        return call, verdict


def _mended(earlier: _Broken, assumed: Any, verdict: Verdict) -> Unlock | None:
    from eqsat_fx.advice.joining import joined
    from eqsat_fx.advice.prediction import predict
    from eqsat_fx.advice.unlocks import LEAST_GAIN

    results = [held and held() for held in earlier.results]
    places = {id(x): place for place, x in enumerate(results) if x is not None}
    handed = {i: places[id(x)] for i, x in enumerate(assumed.call.inputs) if id(x) in places}
    if not handed:
        return None
    whole = replace(assumed, call=joined(earlier.call, assumed.call, handed))
    gain = (earlier.seconds + verdict.after) / predict(whole).verdict.after
    proviso = f"for this graph and the one before it, which ended for: {earlier.reason}"
    change = f"remove the graph break at {earlier.place}"
    return Unlock("graph break", gain, change, proviso) if gain >= LEAST_GAIN else None
