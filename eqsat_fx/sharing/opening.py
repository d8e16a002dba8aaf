"""Puts the bodies of marked regions back into the graph that calls them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.effects import writes
from eqsat_fx.fx.regions import UnknownModeError, modes_before
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.terms.tensors import storages, tensors_in
from eqsat_fx.sharing.calls import Call, calls_in, inline
from eqsat_fx.sharing.faking import faking
from eqsat_fx.sharing.finding import needs_token, steps_of


def open_all(regions: Sequence[Call]) -> None:
    modes = modes_before(regions[0].node.graph) if regions else {}
    for region in regions:
        with modes[region.node].entered():
            inline(region)


def open_miscompiled(graph: fx.Graph) -> None:
    """Those to which torch would give other results than eager.

    It drops a write that leaves the version as it was, as batch norm's does. `takes_token` and
    `modes` tell what it does to gradients, and under autocast.
    """
    switches = graph.find_nodes(op="call_function", target=internals.ENTER_AUTOCAST)
    casts = bool(switches or internals.autocasting())
    with faking(graph, gradients=torch.is_grad_enabled(), is_lowered=False) as mode:
        trace = Tracer(mode)

        @cache
        def must_open(body: fx.GraphModule) -> bool:
            if any("unbacked_bindings" in x.meta for x in body.graph.nodes):
                return False  # each copy would need symbols of its own
            steps = steps_of(body.graph)
            given = set(storages([value_of(x) for x in body.graph.find_nodes(op="placeholder")]))
            written = [value_of(y) for x in steps for y in writes(x, trace(x))]
            unseen = [x for x in tensors_in(written) if not internals.was_written(x)]
            has_token = any(needs_token(x, trace(x)) for x in steps)
            return casts or has_token or not given.isdisjoint(storages(unseen))

        wrong = [x for x in calls_in(graph) if must_open(x.body)]
        with mode, suppress(UnknownModeError):
            open_all(wrong)
