"""Computes symbolic sizes from the inputs of a graph."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.terms.sizes import Size, normal
from eqsat_fx.rewrites.terms.tensors import is_plain

_OPERATORS: dict[Any, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    internals.size_functions.FloorDiv: operator.floordiv,
    internals.size_functions.CleanDiv: operator.floordiv,
    internals.size_functions.Mod: operator.mod,
    internals.size_functions.PythonMod: operator.mod,
    internals.size_functions.Max: torch.sym_max,
    internals.size_functions.Min: torch.sym_min,
}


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
        if type(size) is int or size in self.sources:
            return True
        if size not in self._computable:
            function, parts = _parts(size)
            self._computable[size] = bool(function) and all(map(self.can_compute, parts))
        return self._computable[size]

    def compute(
        self, size: Size, read: Callable[[fx.Node, int | None], Any], call: Callable[..., Any]
    ) -> Any:
        """Builds `size` from `read(input, dimension)` with `call(function, a, b)`."""
        if type(size) is int:
            return size
        if size in self.sources:
            return read(*self.sources[size])
        function, parts = _parts(size)
        if function is None:
            raise NotImplementedError(f"cannot compute the size {size} from the inputs")
        return reduce(
            lambda a, b: call(function, a, b), [self.compute(x, read, call) for x in parts]
        )


def _parts(size: sympy.Expr) -> tuple[Callable[..., Any] | None, list[Size]]:
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return operator.mul, [normal(size.base)] * int(size.exp)
    return _OPERATORS.get(type(size)), [normal(part) for part in size.args]
