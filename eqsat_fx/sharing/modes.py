"""Under autocast, has each body switch it on for itself, and each call made with it off.

torch runs a body's trace again, which would cast what the body kept in full precision. And when it
traces the body for the backward, it remembers that autocast was on, but not the dtype.
"""

from collections.abc import Sequence

from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.regions import Mode, modes_before
from eqsat_fx.sharing.calls import calls_in


def move_autocast_inside(graph: fx.Graph) -> None:
    """The last step before AOTAutograd. All calls of a body are in one mode."""
    modes, done = modes_before(graph), set()
    for call in calls_in(graph):
        if (mode := modes[call.node]).autocast:
            _switch([call.node], mode, enabled=False)
            if call.body not in done:
                done.add(call.body)
                nodes = [x for x in call.body.graph.nodes if x.op not in ("placeholder", "output")]
                _switch(nodes, mode, enabled=True)
                call.body.recompile()


def _switch(stretch: Sequence[fx.Node], mode: Mode, *, enabled: bool) -> None:
    graph = stretch[0].graph
    for kind, dtype in mode.autocast:
        with graph.inserting_before(stretch[0]):
            entry = graph.call_function(internals.ENTER_AUTOCAST, (kind, dtype, enabled, None))
        with graph.inserting_after(stretch[-1]):
            graph.call_function(internals.EXIT_AUTOCAST, (entry,))
