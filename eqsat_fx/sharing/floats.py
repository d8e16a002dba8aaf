"""Under `dynamic=True` Dynamo passes each layer's floats, such as a norm's epsilon, as inputs.

torch can hand no symbolic float to a region, so they become constants until one of them changes.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_float

from eqsat_fx.fx.values import replace_reads, value_of
from eqsat_fx.internals import dynamo
from eqsat_fx.sharing.calls import described


@dataclass
class _Past:
    """Of one function that Dynamo compiles."""

    values: dict[str, float | None] = field(default_factory=dict)
    """By the name of the input. None for one that has changed."""
    symbols: set[str] = field(default_factory=set)
    """Those that were fixed. Dynamo makes constants of them in all later graphs."""
    graphs: set[Hashable] = field(default_factory=set)


_PAST: WeakKeyDictionary[CodeType, _Past] = WeakKeyDictionary()


def fix_floats(graph: fx.Graph) -> list[torch.SymFloat]:
    """Gives those that the graph now takes for granted, which `guard` must be told."""
    code = dynamo.compiling_code()
    if code is None or not dynamo.makes_all_dynamic():
        return []
    past, fixed = _PAST.setdefault(code, _Past()), []
    seen, outline = past.values, tuple((x.target, described(value_of(x))) for x in graph.nodes)
    if hash(outline) in past.graphs:  # only a number differs
        dynamo.let_floats_vary(past.symbols)
    past.graphs.add(hash(outline))
    for node in graph.find_nodes(op="call_method", target="item"):
        (source,), value = node.all_input_nodes, value_of(node)
        if dynamo.is_of_submodule(source) and isinstance(value, torch.SymFloat):
            if (
                value.node.has_hint()
                and seen.setdefault(source.name, value.node.hint) == value.node.hint
            ):
                fixed.append(value)
            else:
                seen[source.name] = None
    symbols = {s for value in fixed for s in value.node.expr.free_symbols}
    past.symbols.update(map(str, symbols))
    for node in list(graph.nodes) if fixed else ():
        value = value_of(node)
        if isinstance(value, torch.SymFloat) and value.node.expr.free_symbols <= symbols:
            if node.op != "placeholder" and all(x.op != "output" for x in node.users):
                replace_reads(node, value.node.hint)
                graph.erase_node(node)
    return fixed


def guard(fixed: list[torch.SymFloat]) -> None:
    for value in fixed:
        guard_float(value)
