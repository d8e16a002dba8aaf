"""Arithmetic on sizes that may be symbolic. Every answer holds for all values of the symbols."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from eqsat_fx.internals import size_functions
from eqsat_fx.rewrites import setting

Size: TypeAlias = int | sympy.Expr
"""An `int`, or an expanded sympy expression, so that `==` means equal for all sizes."""
Shape: TypeAlias = tuple[Size, ...]

_SUPPOSED: ContextVar[Callable[[Size], int] | None] = ContextVar("eqsat_fx_sizes", default=None)


def normal(size: Size) -> Size:
    if type(size) is int:
        return size
    return _expanded(size.node.expr if isinstance(size, torch.SymInt) else size)


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(normal, tensor.shape))


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if `b` always divides `a`."""
    if type(a) is int and type(b) is int:
        return None if a % b else a // b
    return _cancelled(a, b)


def gcd(*sizes: Size) -> Size:
    if all(type(size) is int for size in sizes):
        return math.gcd(*sizes)
    return reduce(_common_factor, dict.fromkeys(sizes))


def at_most(a: Size, b: Size) -> bool:
    """True if `a <= b` can be proved."""
    gap = normal(b - a)
    return gap >= 0 if type(gap) is int else statically_known_true(runtime(gap) >= 0)


def are_equal(a: Size, b: Size) -> bool:
    """True if that can be proved, by the guards too."""
    factors = sympy.Mul.make_args(sympy.factor(a - b)) if a != b else [0]
    if any(at_most(x, 0) and at_most(0, x) for x in factors):
        return True
    return statically_known_true(runtime(a) == runtime(b))


def hint(size: Size) -> int:
    """The size in the example inputs, or as supposed. It may steer cost, never legality."""
    if type(size) is int:
        return size
    return (_SUPPOSED.get() or _in_example)(size)


@contextmanager
def supposing(sizes: Callable[[Size], int]) -> Iterator[None]:
    """Has `hint` answer by `sizes`, so that terms are priced for other inputs."""
    token = _SUPPOSED.set(sizes)
    try:
        yield
    finally:
        _SUPPOSED.reset(token)


def symbols_in(sizes: Iterable[Size]) -> list[sympy.Symbol]:
    found = {s for size in set(sizes) if not isinstance(size, int) for s in size.free_symbols}
    return sorted(found, key=str)


def counts_in(sizes: Iterable[Size]) -> list[sympy.Symbol]:
    """The symbols that count live rows."""
    counts = setting.current().counts
    return [symbol for symbol in symbols_in(sizes) if symbol in counts] if counts else []


def evaluated(size: sympy.Expr, values: Mapping[sympy.Symbol, int], *, full: bool = False) -> int:
    """With the example's value for any other symbol. With `full`, the fewest rows are dead."""
    known = setting.current()
    assert known.shape_env is not None
    given = {symbol: sympy.Integer(n) for symbol, n in values.items()}
    for symbol in counts_in([size]):
        rows, share, most = known.counts[symbol]
        rows = evaluated(sympy.sympify(rows), values, full=full)
        given[symbol] = sympy.Integer(max(round((most if full else share) * rows), 2))
    return int(size.xreplace(given).xreplace(known.shape_env.backed_var_to_val))


def _in_example(size: sympy.Expr) -> int:
    hints = setting.current().hints
    if size not in hints:
        hints[size] = evaluated(size, {})
    return hints[size]


def runtime(size: Size) -> Any:
    """The `int` or `SymInt` to hand to a torch operator."""
    size = normal(size)
    if type(size) is int:
        return size
    shape_env = setting.current().shape_env
    assert shape_env is not None
    return shape_env.create_symintnode(size, hint=_in_example(size))


@lru_cache(maxsize=8192)
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size.replace(size_functions.FloorDiv, _floor_division))
    return int(size) if size.is_Integer else size


def _floor_division(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    """torch leaves some exact divisions standing, such as `n**2 // n`."""
    exact = _cancelled(a, b)
    return size_functions.FloorDiv(a, b) if exact is None else sympy.sympify(exact)


@lru_cache(maxsize=8192)
def _cancelled(a: Size, b: Size) -> Size | None:
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(sympy.sympify(a) / b)))
    return normal(numerator) if denominator == 1 else None


@lru_cache(maxsize=8192)
def _common_factor(a: Size, b: Size) -> Size:
    return normal(sympy.gcd(a, b))
