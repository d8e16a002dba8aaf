"""Bounds on the elements of a value, from how the graph builds it: the facts behind mask reasoning.

An element is named by a flat index that is linear in some axes. Inputs and buffers are unknown.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch

from eqsat_fx.rewrites.analyses.linear import Linear, Order
from eqsat_fx.rewrites.operators.constants import Constant, Iota, Scalar
from eqsat_fx.rewrites.operators.gather import Gather
from eqsat_fx.rewrites.operators.pointwise import Pointwise
from eqsat_fx.rewrites.operators.slices import Concat, Slice
from eqsat_fx.rewrites.terms.axes import Axes, Axis, Signature, leaves
from eqsat_fx.rewrites.terms.indexed import Copy, Indexed, View
from eqsat_fx.rewrites.terms.sizes import at_most, normal
from eqsat_fx.rewrites.terms.term import Term

INF = math.inf
ABSORBING = -1e30
"""Adding any realistic score to this changes nothing, in float32 or float64."""
_DEPTH = 40


class Range(NamedTuple):
    """Booleans are 0 and 1. Only the widest range includes NaN."""

    low: float
    high: float
    exact: Linear | None = None

    @property
    def value(self) -> float | None:
        return self.low if self.low == self.high else None


ANY, EITHER = Range(-INF, INF), Range(0, 1)


class Region:
    """The elements whose indices satisfy `order`, and lie at `fixed` along some axes."""

    def __init__(self, order: Order | None = None, fixed: dict[Axis, Linear] | None = None) -> None:
        self.order = order
        self.fixed = fixed or {}
        self._known: dict[tuple[Term, Linear], Range] = {}

    def range(self, x: Indexed) -> Range:
        return self._at(x.term, self._index(x.axes), 0)

    def _index(self, axes: Axes) -> Linear:
        axes = leaves(axes)
        digits = [self.fixed.get(axis) or Linear.of(axis) for axis in axes]
        return Linear.flat(digits, [axis.size for axis in axes])

    def _at(self, term: Term, index: Linear, depth: int) -> Range:
        key = (term.eclass, index)
        if key not in self._known:
            self._known[key] = unknown = EITHER if term.dtype == torch.bool else ANY
            if depth < _DEPTH and term.dtype is not None:
                found = self._derive(term.definition, index, depth + 1)
                self._known[key] = _as(term.dtype, found) if found != ANY else unknown
        return self._known[key]

    def _derive(self, term: Term, index: Linear, depth: int) -> Range:
        op = term.op
        if isinstance(op, Constant):
            return self._number(op.value)
        if isinstance(op, Iota):
            return self._exactly(index * op.step + op.start)
        if isinstance(op, Copy):
            return self._at(term.operands[0], index, depth)
        if isinstance(op, Slice):
            row, column = index.digits([op.rows, op.length])
            return self._at(term.operands[0], row * op.width + column + op.start, depth)
        if isinstance(op, Concat):
            return self._piece(term.having(Concat), index, depth)
        if isinstance(op, View | Pointwise):
            place = _places(op.signature, index)
            pairs = zip(term.operands, op.signature.operands, strict=True)
            values = [self._at(x, _flat(op.signature, place, on), depth) for x, on in pairs]
            return (
                values[0]
                if isinstance(op, View)
                else self._pointwise(term.having(Pointwise), values)
            )
        if isinstance(op, Gather) and (read := self._gathered(term.having(Gather), index, depth)):
            return self._at(term.operands[0], read, depth)
        if isinstance(op, Gather) or op.name == "cumsum":
            x = term.operands[0]
            anywhere = self._at(x, Linear.of(Axis(x.numel)), depth)
            return Range(*anywhere[:2]) if isinstance(op, Gather) or anywhere.value == 0 else ANY
        return ANY

    def _gathered(self, term: Term[Gather], index: Linear, depth: int) -> Linear | None:
        """The element that a gather reads, if its indices are known."""
        signature = term.op.signature
        place, (read, *labels) = _places(signature, index), signature.operands
        pairs = zip(term.operands[1:], labels, strict=True)
        found = [self._at(x, _flat(signature, place, on), depth) for x, on in pairs]
        forms = [x.exact for x in found if x.exact and x.low >= 0]
        if len(forms) < len(found):
            return None
        sizes = [signature.sizes[i] for i in signature.coupled]
        place.update(
            zip(signature.coupled, Linear.flat(forms, term.op.extents).digits(sizes), strict=True)
        )
        return _flat(signature, place, read)

    def _piece(self, term: Term[Concat], index: Linear, depth: int) -> Range:
        widths = term.op.widths(term.operands)
        if len(widths) > 4:
            return ANY
        row, column = index.digits([term.op.rows, normal(sum(widths))])
        found = []
        for x, start, width in zip(
            term.operands, accumulate(widths, initial=0), widths, strict=False
        ):
            if at_most(start + width, column.least()) or at_most(column.most() + 1, start):
                continue
            inside = column - start if width != 1 else Linear()
            found.append((self._at(x, row * width + inside, depth), start, width))
        forms = [part.exact for part, _, width in found if width != 1] or [found[0][0].exact]
        if (form := forms[0]) and all(
            part.exact == (form.where(column, start) if width == 1 else form)
            for part, start, width in found
        ):
            return self._exactly(form)
        return _hull([part for part, _, _ in found])

    def _pointwise(self, term: Term[Pointwise], values: list[Range]) -> Range:
        name = term.op.name
        args = [x if isinstance(x, Range) else self._number(x) for x in term.op.filled(values)]
        if name in ("cast", "detach"):
            return args[0]
        if name == "where":
            known = args[0].value
            return _hull(args[1:]) if known is None else args[1 if known else 2]
        if name in ("not", "and", "or"):
            a, b = (_as(torch.bool, x) for x in (args[0], args[-1]))
            pick = min if name == "and" else max
            both = Range(pick(a.low, b.low), pick(a.high, b.high))
            return Range(1 - a.high, 1 - a.low) if name == "not" else both
        if name in ("eq", "ne", "lt", "le", "gt", "ge"):
            dtypes = {x.dtype for x in term.operands}
            if len(dtypes) > 1:
                return EITHER
            (dtype,) = dtypes
            a, b = (_as(dtype, x) if dtype.is_floating_point else x for x in args)
            return self._compare(name, a, b)
        if name == "neg":
            return self._mul(args[0], self._number(-1))
        if name == "add":
            return self._add(*args)
        if name in ("sub", "rsub") and all(x.value == 1 for x in args[2:]) and _unit_alpha(term):
            a, b = args[:2] if name == "sub" else args[1::-1]
            return self._add(a, self._mul(b, self._number(-1)))
        if name == "mul":
            return self._mul(*args)
        if name == "div" and args[1].value:
            return self._mul(Range(*args[0][:2]), self._number(1 / args[1].low))
        if name == "abs" and args[0] != ANY:
            low, high, _ = args[0]
            if low >= 0 or high <= 0:
                return args[0] if low >= 0 else self._mul(args[0], self._number(-1))
            return Range(0, max(-low, high))
        return ANY

    def _number(self, value: Scalar) -> Range:
        if isinstance(value, float):
            return ANY if math.isnan(value) else Range(value, value)
        is_size = isinstance(value, int) or getattr(value, "is_integer", None) is True
        return self._exactly(Linear() + normal(value + 0)) if is_size else ANY

    def _exactly(self, form: Linear) -> Range:
        return Range(form.floor(self.order), -(form * -1).floor(self.order), form)

    def _add(self, a: Range, b: Range) -> Range:
        if a.exact and b.exact:
            return self._exactly(a.exact + b.exact)
        # A score with -inf or nearly that added counts as masked, whatever else is added.
        if (
            (mask := min(a.high, b.high)) <= ABSORBING
            and INF in (a.high, b.high)
            and INF not in (a.low, b.low)
        ):
            return Range(-INF, mask)
        return _hull([Range(x, x) for x in (a.low + b.low, a.high + b.high)])

    def _mul(self, a: Range, b: Range) -> Range:
        for x, y in ((a.exact, b.exact), (b.exact, a.exact)):
            if x and y and not y.terms:
                return self._exactly(x * y.offset)
        if any(x.low <= 0 <= x.high and INF in (-y.low, y.high) for x, y in ((a, b), (b, a))):
            return ANY
        return _hull([Range(x * y, x * y) for x in a[:2] for y in b[:2]])

    def _compare(self, name: str, a: Range, b: Range) -> Range:
        if a.exact and b.exact:
            a, b = self._exactly(a.exact - b.exact), Range(0, 0)
        elif ANY in (a, b):
            return EITHER
        possible = {"<": a.low < b.high, ">": a.high > b.low}
        possible["="] = a.low <= b.high and b.low <= a.high
        true_for = {"eq": "=", "ne": "<>", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}[name]
        answers = [sign in true_for for sign, may in possible.items() if may]
        return Range(min(answers), max(answers))


def _places(signature: Signature, index: Linear) -> dict[int, Linear]:
    digits = index.digits([signature.sizes[i] for i in signature.result])
    return dict(zip(signature.result, digits, strict=True))


def _flat(signature: Signature, place: dict[int, Linear], labels: Sequence[int]) -> Linear:
    return Linear.flat([place[i] for i in labels], [signature.sizes[i] for i in labels])


def _unit_alpha(term: Term[Pointwise]) -> bool:
    return dict(term.op.keywords).get("alpha", 1) == 1


def _hull(ranges: Sequence[Range]) -> Range:
    if any(math.isnan(x.low) for x in ranges):
        return ANY
    return Range(min(x.low for x in ranges), max(x.high for x in ranges))


def _as(dtype: torch.dtype, x: Range) -> Range:
    """The range once its values are stored in `dtype`."""
    if dtype == torch.bool:
        return Range(not x.low <= 0 <= x.high, x.value != 0)
    if dtype.is_floating_point:
        return Range(_rounded(x.low, dtype), _rounded(x.high, dtype))
    if dtype == torch.int64 and x.exact:
        return x
    limits = torch.iinfo(dtype)
    if not limits.min <= x.low <= x.high <= limits.max:
        return ANY
    low, high = math.trunc(x.low), math.trunc(x.high)
    return Range(low, high, x.exact or (Linear() + low if low == high else None))


@lru_cache(maxsize=1024)
def _rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).item()


def bounds(x: Indexed) -> Range:
    return Region().range(x)
