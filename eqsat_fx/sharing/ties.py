"""Dynamo gives each input that has changed in size a symbol of its own, such as each layer's cache.

Copies that differ in nothing else are alike under a guard that those sizes stay equal. If they
part, as a sliding window's do from a full cache's, Dynamo compiles again.
"""

from collections.abc import Iterator, Sequence

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_bool

from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.terms.sizes import normal
from eqsat_fx.sharing.finding import LEAST_COPIES, steps_of
from eqsat_fx.sharing.periods import stretches
from eqsat_fx.sharing.sizes import example
from eqsat_fx.walk import reached


def tie_sizes(graph: fx.Graph, least: int) -> None:
    """In each stretch that repeats `least` nodes in the example, and hands a value on."""
    inputs = (value_of(x) for x in graph.find_nodes(op="placeholder"))
    symbols = {normal(x): x for x in inputs if isinstance(x, torch.SymInt) and x.node.has_hint()}
    if len(symbols) < LEAST_COPIES:
        return
    steps, taken = steps_of(graph), set[fx.Node]()
    tokens = [(x.op, x.target, *map(example, _sizes(x))) for x in steps]
    for stretch in stretches(tokens, LEAST_COPIES):
        nodes, period = steps[stretch.start : stretch.stop], stretch.period
        if stretch.repeated >= least and taken.isdisjoint(nodes) and _hands_on(nodes, period):
            taken.update(nodes)
            for earlier, later in zip(nodes, nodes[period:], strict=False):
                for a, b in _renamed(earlier, later):
                    if a in symbols and b in symbols and example(symbols[a]) == example(symbols[b]):
                        guard_bool(symbols[a] == symbols[b])


def _hands_on(nodes: Sequence[fx.Node], period: int) -> bool:
    """True if half of the last copy waits for the first. Towers that are only added up do not."""
    waiting = reached(nodes[:period], lambda x: x.users)
    return 2 * len(set(nodes[-period:]).intersection(waiting)) >= period


def _sizes(node: fx.Node) -> list[int | torch.SymInt]:
    value = value_of(node)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return [*value.shape, *value.stride()]
    return [value] if isinstance(value, torch.SymInt) else []


def _renamed(earlier: fx.Node, later: fx.Node) -> Iterator[tuple[sympy.Symbol, sympy.Symbol]]:
    """Pairs of symbols that stand at one place in what the two read."""
    for x, y in zip(earlier.all_input_nodes, later.all_input_nodes, strict=False):
        for sizes in zip(_sizes(x), _sizes(y), strict=False):
            if all(isinstance(size, torch.SymInt) for size in sizes):
                m, n = (sympy.sympify(normal(size)) for size in sizes)
                old, new = m.free_symbols - n.free_symbols, n.free_symbols - m.free_symbols
                if len(old) == len(new) == 1 and m.xreplace(dict(zip(old, new, strict=True))) == n:
                    yield old.pop(), new.pop()
