"""Computes symbolic sizes from the inputs of a graph."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import sympy
import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.setting import Count
from eqsat_fx.rewrites.terms.sizes import Size, normal
from eqsat_fx.rewrites.terms.tensors import is_plain

T = TypeVar("T")
_OPERATORS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    internals.size_functions.FloorDiv: operator.floordiv,
    internals.size_functions.CleanDiv: operator.floordiv,
    internals.size_functions.Mod: operator.mod,
    internals.size_functions.PythonMod: operator.mod,
    internals.size_functions.Max: torch.sym_max,
    internals.size_functions.Min: torch.sym_min,
}


LIVE_SHARE = "eqsat_live_share"
"""Among the annotations of a `nonzero` of our own making, which outlast AOTAutograd's tracing."""


def counted(node: fx.Node) -> dict[Size, Count]:
    """The count of live rows that the node finds, if it is one that an earlier stage emitted."""
    if node.target is not torch.ops.aten.nonzero.default:
        return {}
    shares, count = node.meta.get("custom", {}).get(LIVE_SHARE), normal(value_of(node).size(0))
    if shares is None or not isinstance(count, sympy.Symbol):
        return {}
    return {count: Count(normal(value_of(node.all_input_nodes[0]).numel()), *shares)}


def counts_of(graph: fx.Graph) -> dict[Size, Count]:
    return {s: n for node in graph.nodes for s, n in counted(node).items()}


class Symbols:
    def __init__(self, graph: fx.Graph) -> None:
        self.sources: dict[Size, tuple[fx.Node, int | None]] = {}
        """The input that is each size, or that has it as a dimension."""
        self._computable: dict[Size, bool] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = value_of(node)
            if isinstance(value, torch.SymInt) and value.node.has_hint():
                self.sources[normal(value)] = (node, None)
            elif is_plain(value) and not node.name.startswith("tangents"):
                for dim, size in enumerate(value.shape):
                    self.sources.setdefault(normal(size), (node, dim))

    def can_compute(self, size: Size) -> bool:
        if type(size) is int or size in self.sources or size in setting.current().counts:
            return True
        if size not in self._computable:
            function, parts = parts_of(size)
            self._computable[size] = bool(function) and all(map(self.can_compute, parts))
        return self._computable[size]

    def compute(self, size: Size, read: Callable[[Size], T], call: Callable[..., T]) -> T | int:
        """Builds `size` with `call(function, a, b)`, from counts and sources, which it `read`s."""
        if type(size) is int:
            return size
        if size in self.sources or size in setting.current().counts:
            return read(size)
        function, parts = parts_of(size)
        if function is None:
            raise NotImplementedError(f"cannot compute the size {size} from the inputs")
        return reduce(
            lambda a, b: call(function, a, b), [self.compute(x, read, call) for x in parts]
        )


def parts_of(size: sympy.Expr) -> tuple[Callable[..., Any] | None, list[Size]]:
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return operator.mul, [normal(size.base)] * int(size.exp)
    return _OPERATORS.get(type(size)), [normal(part) for part in size.args]
