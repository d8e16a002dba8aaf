"""What would unlock more: the optimizer is run again under each assumption that a user can lift."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from eqsat_fx import internals
from eqsat_fx.advice.prediction import Assumptions, Prediction, predict
from eqsat_fx.fx.describing import module_path, source_line
from eqsat_fx.fx.values import value_of
from eqsat_fx.options import Options
from eqsat_fx.pipeline import without_collections
from eqsat_fx.report.records import split_source
from eqsat_fx.report.verdict import Unlock, Verdict
from eqsat_fx.rewrites.terms.tensors import is_plain, storages, type_name

LEAST_GAIN = 1.03
_MOST_OUTPUTS = 3
"""Kinds of output that are tried, the largest first."""
_STILL_NEEDED = 0.9
_LOOSER = {
    "rounding": "results are no longer bit for bit those of the program",
    "fast": "results may have far more rounding error than eager's",
}


class _Trial(NamedTuple):
    name: str
    assumed: Assumptions
    change: str
    proviso: str


def advised(assumed: Assumptions) -> Verdict:
    """The backend's verdict on a call, with its unlocks."""
    base = predict(assumed)
    unlocks = []
    for name, other, *advice in _trials(assumed, base):
        verdict = predict(other).verdict
        gain = base.verdict.after / verdict.after if verdict.after else 1
        if gain >= LEAST_GAIN and (name != "output" or _was_in_the_way(base.verdict, verdict)):
            unlocks.append(Unlock(name, gain, *advice))
    return replace(base.verdict, unlocks=sorted(unlocks, key=lambda x: -x.gain))


def _was_in_the_way(returned: Verdict, dropped: Verdict) -> bool:
    """False for an output whose work would simply go unread, under Inductor too."""
    is_needed = dropped.before >= _STILL_NEEDED * returned.before
    return is_needed and dropped.speedup >= LEAST_GAIN * returned.speedup


def _trials(assumed: Assumptions, base: Prediction) -> Iterator[_Trial]:
    call, options = assumed.call, assumed.options

    def setting(name: str, option: str, value: Any, proviso: str) -> _Trial:
        change = f"options={ {option: value} }".replace("'", '"')
        other = replace(assumed, options=replace(options, **{option: value}))
        return _Trial(name, other, change, proviso)

    if not (call.training or assumed.freezing) and call.as_written.weights:
        proviso = "under torch.no_grad(); later changes to the weights are not seen"
        yield _Trial(
            "freezing", replace(assumed, freezing=True), 'options={"freezing": True}', proviso
        )
    if base.verdict.padded and call.is_whole and options.padding != "zero":
        yield setting("padding", "padding", "zero", "outputs may be zero at padded positions")
    if options.numerics != "fast":
        looser = "rounding" if options.numerics == "exact" else "fast"
        yield setting("numerics", "numerics", looser, _LOOSER[looser])
    for budget in dict.fromkeys(x.stopped_by for x in base.reports if x.stopped_by):
        more = max(4 * getattr(options, budget), getattr(Options, budget))
        yield setting("budget", budget, more, "compiling takes longer")
    if call.is_whole:
        yield from _without_outputs(assumed)


def _without_outputs(assumed: Assumptions) -> Iterator[_Trial]:
    """The outputs that one line makes in every layer, such as a cache's, go together."""
    module = assumed.call.forward
    outputs = [x for x in module.graph.output_node().all_input_nodes if is_plain(value_of(x))]
    kinds = defaultdict(list)
    # A loss is in the way of nothing, though the backward is cheaper without it.
    for node in (x for x in outputs if x.op.startswith("call") and value_of(x).numel() > 1):
        layer = re.sub(r"\d+", "", module_path(node))
        kinds[source_line(node), layer, type_name(value_of(node))].append(node)
    largest = sorted(kinds.values(), key=lambda xs: -sum(value_of(x).numel() for x in xs))
    computed = sum(x.op.startswith("call") for x in outputs)
    for nodes in (xs for xs in largest[:_MOST_OUTPUTS] if len(xs) < computed):
        graph = internals.copy_graph(module.graph)
        copies = dict(zip(module.graph.nodes, graph.nodes, strict=True))
        graph.output_node().args = ([copies[x] for x in outputs if x not in nodes],)
        graph.set_codegen(fx.graph.CodeGen())
        call = replace(assumed.call, module=fx.GraphModule(module, graph))
        place, code = split_source(source_line(_maker(nodes[0])))
        count = f"{len(nodes)} outputs" if len(nodes) > 1 else "output"
        change = f"do not return the {count} {type_name(value_of(nodes[0]))}"
        change += f" of {place}: {code}" if place else ""
        proviso = "if the caller does not read it: an output must be computed whole, and stored"
        yield _Trial("output", replace(assumed, call=call), change, proviso)


def _maker(node: fx.Node) -> fx.Node:
    """That of the storage which the node holds."""
    own = set(storages(value_of(node)))
    earlier = (x for x in node.all_input_nodes if own.intersection(storages(value_of(x))))
    return next((_maker(x) for x in earlier if x.op.startswith("call")), node)


def or_own(own: Verdict | None, advice: Callable[[], Verdict]) -> Verdict | None:
    """Advice that fails must not cost the job that asked for it. The verdict then says why."""
    try:
        with without_collections(), internals.without_callers_hooks():
            with warnings.catch_warnings(action="ignore"):  # the run itself has given ours
                return advice()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        return own and replace(own, failure=reason)
