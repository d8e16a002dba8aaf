"""Grad-mode and autocast regions of a graph that has not been through autograd yet.

Rules work in one mode, the graph's home. A stretch in any other mode is kept whole and in place.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.terms.tensors import SYMBOLIC, tensors_in


class UnknownModeError(Exception):
    """The graph switches a mode that is not understood, such as vmap's."""


@dataclass(frozen=True)
class Regions:
    autocast: dict[str, torch.dtype]
    """The autocast state at home."""
    away: set[fx.Node]
    """Nodes in another mode, and the switches themselves."""
    entries: dict[fx.Node, list[fx.Node]]
    """For each switch that leaves home, the values that the stretch after it reads."""


class Mode(NamedTuple):
    grad: bool
    """False once the graph has switched gradients off."""
    autocast: tuple[tuple[str, torch.dtype], ...]

    @contextmanager
    def entered(self) -> Iterator[None]:
        grad = self.grad and torch.is_grad_enabled()
        with torch.set_grad_enabled(grad), internals.autocast_as(dict(self.autocast)):
            yield


def modes_before(graph: fx.Graph) -> dict[fx.Node, Mode]:
    grad, stack = True, [internals.autocasting()]
    modes: dict[fx.Node, Mode] = {}
    for node in graph.nodes:
        modes[node] = Mode(grad, tuple(stack[-1].items()))
        if node.target is internals.SET_GRAD:
            grad = bool(node.args[0])
        elif node.target is internals.ENTER_AUTOCAST:
            stack.append(_entered(stack[-1], *node.args))
        elif node.target is internals.EXIT_AUTOCAST and len(stack) > 1:
            stack.pop()
        elif _may_switch_mode(node):
            raise UnknownModeError(
                f"the graph calls {getattr(node.target, '__name__', node.target)}"
            )
    return modes


def find_regions(graph: fx.Graph) -> Regions:
    modes = {
        node: mode
        for node, mode in modes_before(graph).items()
        if node.op != "placeholder" and node.target not in internals.SWITCHES
    }
    if not modes[graph.output_node()].grad:
        raise UnknownModeError("the graph leaves gradients switched off")
    home = Counter(mode for mode in modes.values() if mode.grad).most_common(1)[0][0]
    away: set[fx.Node] = set()
    entries: dict[fx.Node, list[fx.Node]] = {}
    reads: list[fx.Node] | None = None
    for node in graph.nodes:
        if modes.get(node) == home:
            reads = None
        elif node.op != "placeholder":
            reads = entries.setdefault(node, []) if reads is None else reads
            reads += [x for x in node.all_input_nodes if x not in away]
            away.add(node)
    return Regions(dict(home.autocast), away, entries)


def _entered(
    state: dict[str, torch.dtype], kind: Any, dtype: Any = None, enabled: Any = True, *_: Any
) -> dict[str, torch.dtype]:
    others = {other: state[other] for other in state if other != kind}
    dtype = dtype or state.get(kind) or torch.get_autocast_dtype(kind)
    return dict(sorted((others | {kind: dtype}).items())) if enabled else others


def _may_switch_mode(node: fx.Node) -> bool:
    """True for a call that gives no data and is not known to leave torch's modes alone."""
    target, value = node.target, value_of(node)
    module = getattr(target, "__module__", None) or ""
    if node.op != "call_function" or target in internals.HARMLESS_CALLS:
        return False
    if target in internals.SWITCHES or "functorch" in module or "forward_ad" in module:
        return True
    operator = internals.OpOverload | internals.OpOverloadPacket | internals.HigherOrderOperator
    gives_data = tensors_in(value) or isinstance(value, (*SYMBOLIC, tuple, list))
    return not (
        gives_data or isinstance(target, operator) or module in ("_operator", "math", "builtins")
    )
