"""Keeps dropout as written in a function that is run twice on one random state.

A reentrant checkpoint runs its function without gradients, and later again with them. Those are two
graphs, and only the second could draw its dropouts in a way of its own. So once a function has
drawn random numbers without gradients, its training graphs keep Inductor's generator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx


@dataclass
class Draws:
    """Of one function that Dynamo compiles."""

    are_replayed: bool = False


_KNOWN: WeakKeyDictionary[CodeType, Draws] = WeakKeyDictionary()


def draws_of(code: CodeType | None) -> Draws:
    return Draws() if code is None else _KNOWN.setdefault(code, Draws())


def bodies(graph: fx.Graph) -> list[fx.Graph]:
    """Those of its higher-order operators, such as checkpoints."""
    from eqsat_fx.fx.values import attribute  # late, as in `backend`

    named = map(attribute, graph.find_nodes(op="get_attr"))
    return list({x.graph: None for x in named if isinstance(x, fx.GraphModule)})


def may_drop(graph: fx.Graph) -> bool:
    names = (getattr(node.target, "__name__", "") for node in graph.nodes)
    has_modules = bool(graph.find_nodes(op="call_module"))
    drops = has_modules or any("dropout" in name or "attention" in name for name in names)
    return drops or any(map(may_drop, bodies(graph)))


def watched(compiled: Callable[..., Any], draws: Draws, device: torch.device) -> Callable[..., Any]:
    """A graph without gradients, whose first call shows whether it draws."""
    is_first = True

    def state() -> torch.Tensor:
        is_gpu = device.type == "cuda"
        return torch.cuda.get_rng_state(device) if is_gpu else torch.get_rng_state()

    @wraps(compiled)
    def call(*arguments: Any) -> Any:
        nonlocal is_first
        if not is_first or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return compiled(*arguments)
        before = state()
        results = compiled(*arguments)
        is_first = False
        draws.are_replayed |= not before.equal(state())
        return results

    return call
