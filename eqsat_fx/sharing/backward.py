"""The way back for a backward, which is compiled when its forward has run already."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import fx

from eqsat_fx.sharing.calls import calls_in, inline
from eqsat_fx.sharing.faking import faking


def flat_on_failure(lower: Callable[..., Any]) -> Callable[..., Any]:
    """If `lower` fails on a backward that calls bodies, it gets one with a copy for each call."""

    @wraps(lower)
    def run(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("is_backward") and calls_in(module.graph)):
            return lower(module, *args, **kwargs)
        spare = copy.deepcopy(module)  # Inductor's passes change the graph and its bodies
        try:
            return lower(module, *args, **kwargs)
        except Exception:
            with faking(spare.graph, gradients=False, is_lowered=True) as mode, mode:
                for call in calls_in(spare.graph):
                    inline(call)
            spare.delete_all_unused_submodules()
            spare.recompile()
            return lower(spare, *args, **kwargs)

    return run
