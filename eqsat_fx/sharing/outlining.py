"""Turns the copies of each layer into calls of one body, before AOTAutograd traces them."""

from collections.abc import Hashable, Sequence

from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.emit import INHERITED
from eqsat_fx.fx.in_place import make_pure
from eqsat_fx.fx.regions import UnknownModeError, modes_before
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.tensors import tensors_in
from eqsat_fx.sharing.calls import Call, Mark, Unshared, add_call, attached, calls_in, mark
from eqsat_fx.sharing.faking import faking
from eqsat_fx.sharing.finding import Copy, Finder, repeats, steps_of
from eqsat_fx.sharing.floats import fix_floats, guard
from eqsat_fx.sharing.opening import open_all
from eqsat_fx.sharing.sizes import drop_unread, loosened
from eqsat_fx.sharing.ties import tie_sizes

LEAST_SAVED = 100
"""Nodes. Fewer are compiled in less time than sharing them takes."""


def outlined(
    module: fx.GraphModule, graph: fx.Graph, *, training: bool, is_wanted: bool
) -> fx.Graph | str | None:
    """A copy of `graph` that calls new bodies of `module`, or why not. None if little repeats.

    Regions that are there already are opened first, so that facts reach into them too.
    """
    least = 1 if is_wanted else LEAST_SAVED
    regions = calls_in(graph)
    if not regions and len(graph.nodes) < least:
        return None
    graph = internals.copy_graph(graph)
    graph.owning_module = module
    with faking(graph, gradients=training, is_lowered=False) as mode:
        try:
            if any(map(_is_special, regions)):
                raise Unshared("a region has options or regions of its own")
            with mode:
                open_all(calls_in(graph))
            tie_sizes(graph, least)
            floats, symbols = fix_floats(graph), loosened(graph)
            if sum(x.repeated for x in repeats(steps_of(graph))) < least:
                return None
            _make_pure(graph, Tracer(mode))
            finder = Finder(graph, symbols, mode, training)
            runs = finder.runs()
        except (UnknownModeError, Unshared) as reason:
            return str(reason)
    sizes = {x.key: len(x.members) for run in runs for x in run}
    saved = sum(len(x.members) for run in runs for x in run) - sum(sizes.values())
    # The regions that were marked may save more. A copy at either end may differ from the rest.
    marked = sum(map(_size, regions)) - sum({x.name: _size(x) for x in regions}.values())
    if saved < max(least, marked - 2 * max(sizes.values(), default=0)):
        return finder.refusal
    guard(floats)
    _replace(module, graph, runs)
    drop_unread(graph)
    graph.lint()
    return graph


def _make_pure(graph: fx.Graph, tracer: Tracer) -> None:
    """After `x += f(x)` a layer would give back its operand, which no call can."""
    steps, modes = steps_of(graph), modes_before(graph)
    if any(map(internals.was_written, tensors_in([value_of(x) for x in steps]))):
        outside = next(iter(modes.values()))
        with setting.applied(setting.Setting(tracer.fake_mode.shape_env)):
            make_pure(graph, {x: tracer(x) for x in steps if modes[x] == outside}, tracer)


def _size(region: Call) -> int:
    return len(steps_of(region.body.graph))


def _is_special(region: Call) -> bool:
    has_options = "nested_region_config" in region.node.meta.get("custom", {})
    return has_options or bool(region.body.graph.find_nodes(op="get_attr"))


def _replace(module: fx.GraphModule, graph: fx.Graph, runs: Sequence[Sequence[Copy]]) -> None:
    copies = [x for run in runs for x in run]
    names: dict[Hashable, str] = {}
    for copy in copies:
        if copy.key not in names:
            mark(body := copy.part.body(), Mark(0, 0))
            names[copy.key] = attached(module, body)
    swapped: dict[fx.Node, fx.Node] = {}
    for copy in sorted(copies, key=lambda x: x.last):
        part, last = copy.part, copy.members[-1]
        operands = [swapped.get(x, x) for x in part.operands]
        with graph.inserting_before(copy.last.next):
            results = add_call(graph, names[copy.key], operands, list(map(value_of, part.results)))
        (call,) = results[0].all_input_nodes
        kept = (key for key in INHERITED if key.endswith(("stack", "trace")) and key in last.meta)
        call.meta |= {key: last.meta[key] for key in kept}
        for old, new in zip(part.results, results, strict=True):
            old.replace_all_uses_with(new)
            swapped[old] = new
        for node in reversed(copy.members):
            graph.erase_node(node)
