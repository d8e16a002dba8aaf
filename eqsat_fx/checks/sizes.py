"""Values for symbolic sizes: the example's, and others that the guards allow."""

from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.tensors import SYMBOLIC

_SMALL = (3, 5, 7, 11, 13, 17, 19, 23)
_ROUND = (4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
"""For a size that a guard wants divisible."""


NOMINAL = 101
"""Stands for each count of live rows while the sides are traced. The run finds the true one."""


class UncheckableError(Exception):
    """A rewrite cannot be run. The message is the reason that the report gives."""


class Sizes:
    """One value for each symbol."""

    def __init__(
        self, values: dict[sympy.Symbol, sympy.Integer], branch: bool | None = None
    ) -> None:
        self.values = values
        self.branch = branch
        """The outcome of every test on sizes, since either form that it picks must be right."""
        self._known: dict[sympy.Expr, sympy.Basic] = {}

    def __call__(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        if isinstance(size, torch.SymBool) and self.branch is not None:
            return self.branch
        expr = size.node.expr
        if expr not in self._known:
            self._known[expr] = sympy.sympify(expr.xreplace(self.values))
        if self._known[expr].free_symbols:
            raise UncheckableError("a size depends on data")
        return size.node.pytype(self._known[expr])

    def all(self, sizes: Iterable[int | torch.SymInt]) -> tuple[int, ...]:
        return tuple(map(self, sizes))


def assignments(shape_env: ShapeEnv | None, symbols: Iterable[sympy.Symbol]) -> list[Sizes]:
    """The example's sizes, then others in rising and in falling order, all unlike."""
    if shape_env is None:
        return [Sizes({})]
    # The ragged dimension of a nested tensor has no number.
    hints = {x: n for x, n in shape_env.backed_var_to_val.items() if n.is_Number}
    counts = dict.fromkeys(setting.current().counts, sympy.Integer(NOMINAL))
    free = sorted((x for x in set(symbols) if x in hints and x.is_integer), key=str)
    stated = _conditions(shape_env) if free else []
    conditions = [x for x in stated if x.free_symbols <= hints.keys()]
    found = [hints]
    for order, skipped in ((free, 0), (free[::-1], 1)):
        values = dict(hints)
        for symbol in order:
            hint, allowed = int(hints[symbol]), shape_env.var_to_range[symbol]
            taken = {hint, *(values[x] for x in free), *(x[symbol] for x in found)}
            binding = [x for x in conditions if symbol in x.free_symbols]
            for n in (*_SMALL[skipped:], *_ROUND, hint + 1, hint - 1, hint * 2, hint // 2):
                tried = values | {symbol: sympy.Integer(n)}
                if n not in taken and n > 1 and n in allowed and _hold(binding, tried):
                    values = tried
                    break
        found.append(values)
    return list(map(Sizes, [x | counts for x in found], (None, True, False)))[: 3 if free else 1]


def _conditions(shape_env: ShapeEnv) -> list[sympy.Basic]:
    asserted = [x for group in shape_env.deferred_runtime_asserts.values() for x in group]
    stated = [shape_env.replace(x.expr) for group in (shape_env.guards, asserted) for x in group]
    # A symbol that was solved for keeps its range, which then binds those that replaced it.
    for symbol, value in shape_env.replacements.items():
        if value.free_symbols and symbol.is_integer:
            allowed, value = shape_env.var_to_range[symbol], shape_env.replace(value)
            stated += [value >= allowed.lower] if allowed.lower.is_Integer else []
            stated += [value <= allowed.upper] if allowed.upper.is_Integer else []
    return stated


def _hold(conditions: Sequence[sympy.Basic], values: dict[sympy.Symbol, sympy.Integer]) -> bool:
    try:
        return all(bool(x.xreplace(values)) for x in conditions)
    except ZeroDivisionError:
        return False
