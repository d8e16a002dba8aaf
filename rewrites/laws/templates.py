"""Compiles a PyTorch function to an egglog pattern, and reads its arguments off a match.

The function is translated and normalised as a program would be. egglog finds the terms that have
those operators. A match is then exact if the function, translated again on the arguments that it
suggests, gives the very terms that matched. So it holds through reshapes, permutes and broadcasts.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from eqsat_fx.rewrites.conditions import Miss, Refusal, require
from eqsat_fx.rewrites.laws.functions import traced, translated
from eqsat_fx.rewrites.laws.language import MATCH_WIDTH
from eqsat_fx.rewrites.laws.numbers import Given, numbers_in
from eqsat_fx.rewrites.laws.roles import Path, assigned, roles_in
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.foreign import Foreign
from eqsat_fx.rewrites.operators.pointwise import Pointwise, arguments, pointwise, pointwise_in
from eqsat_fx.rewrites.terms.axes import Axes, Axis, extent, leaves, unified
from eqsat_fx.rewrites.terms.indexed import Indexed, Labelled, Opened, Structured
from eqsat_fx.rewrites.terms.patterns import Pattern, Same
from eqsat_fx.rewrites.terms.sizes import product, shape_of
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term
from eqsat_fx.rewrites.terms.translators import Shaped
from eqsat_fx.rewrites.tracing import Decompositions

_ARITHMETIC = ("add", "sub", "mul", "div")
_HALVES = torch.float16, torch.bfloat16
MAX_ORDERS = 64
"""The most orders of the operands of sums and products that one match is tried in."""


@dataclass(eq=False)
class _Variable(Operator):
    known: Facts

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.known


def variables(examples: Sequence[torch.Tensor]) -> list[Shaped]:
    return [
        Shaped(Term(_Variable(Facts(product(shape_of(x)), x.dtype, x.device))), shape_of(x))
        for x in examples
    ]


class Binding(NamedTuple):
    arguments: list[Shaped]
    result: Axes
    """The axes of the function's result, in which `root` gives the matched term."""
    root: Indexed
    numbers: Sequence[float]
    is_wider: bool
    """The arguments and the result are in half precision, but the program computes in float32."""


class _Found(NamedTuple):
    values: dict[Path, Indexed]
    inner: dict[Path, Opened]
    members: dict[Path, Term]

    def miss(self, path: Path, reason: str, further: int = 0) -> Miss:
        return Miss(reason, self.members[path], len(self.inner) + further)


class Template:
    """The terms of a function on its example, and the role that each axis plays in them."""

    def __init__(
        self, function: Given, arguments: list[Shaped], decompositions: Decompositions | None
    ) -> None:
        self.function, self.decompositions = function, decompositions
        self.dtypes = [x.term.dtype for x in arguments]
        value, self.result = self._translated(function, arguments).indexed()
        root = _normalised(value, [x.term for x in arguments])
        require(isinstance(root.term.op, Structured), "it computes nothing but a view")
        self.values: dict[Path, Indexed] = {}
        self.inner: dict[Path, Opened] = {}
        self._open(root, ())
        self.places, self.dims = [], []
        for x in arguments:
            places = [path for path, value in self.values.items() if value.term is x.term]
            require(places, "its result does not depend on all of its arguments")
            whole, dims = x.indexed()
            require(unified(self.values[places[0]].axes, whole.axes), "a reshape cuts across axes")
            self.places.append(places[0])
            self.dims.append(dims)
        self.roles = roles_in(self.values, self.inner)
        self.number_places = list(map(self._place_of, function.numbers))
        self.foreign = frozenset(
            f.op.target for f in self.inner.values() if isinstance(f.op, Foreign)
        )
        self.searched = list(self.inner)[:MATCH_WIDTH]
        """The places that egglog binds. Deeper ones are read as the program wrote them."""
        self.pattern = self._pattern((), defaultdict(Same))

    def bindings(self, matched: Sequence[Term]) -> Iterator[Binding]:
        """Each way in which the matched terms are this function. Refuses if there is none.

        `matched` may hold the root alone.
        """
        swappable = [path for path, f in self.inner.items() if _commutes(f)]
        subsets = (
            subset
            for count in range(len(swappable) + 1)
            for subset in itertools.combinations(swappable, count)
        )
        members, refusals, found = dict(zip(self.searched, matched, strict=False)), [], False
        for swapped in itertools.islice(subsets, MAX_ORDERS):
            try:
                binding = self._bind(members, swapped)
            except Refusal as refusal:
                refusals.append(refusal)
            else:
                found = True
                yield binding
        if not found:
            raise max(refusals, key=lambda refusal: getattr(refusal, "progress", 0))

    def _translated(self, function: Given, arguments: Sequence[Shaped]) -> Shaped:
        return translated(traced(function, arguments, self.decompositions), arguments)

    def _open(self, x: Indexed, path: Path) -> None:
        self.values[path] = x
        if isinstance(x.term.op, Structured):
            self.inner[path] = f = _with_literals(x.open(x.term))
            f.op.split(f)
            for i, operand in enumerate(f.operands):
                self._open(operand, (*path, i))

    def _pattern(self, path: Path, shared: Mapping[Term, Same]) -> Any:
        term = self.values[path].term
        if path not in self.searched:
            return shared[term] if isinstance(term.op, _Variable) else ...
        f = self.inner[path]
        operands = [self._pattern((*path, i), shared) for i in range(len(f.operands))]
        head = Pattern((term.op.name,))
        # A number may stand in the program as a tensor, before or after the operand.
        if _commutes(f) or (f.op.name in _ARITHMETIC and len(operands) == 1):
            return head.using(*operands)
        return head.of(*operands)

    def _numbers_at(
        self, path: Path, values: Mapping[Path, Indexed], inner: Mapping[Path, Opened]
    ) -> list[Any]:
        return numbers_in(inner[path].op) if path in inner else [number(values[path])]

    def _place_of(self, value: float) -> tuple[Path, int]:
        for path in self.values:
            if value in (found := self._numbers_at(path, self.values, self.inner)):
                return path, found.index(value)
        raise Refusal(f"the number {value} reaches no operator as it is")

    def _walk(self, members: Mapping[Path, Term], swapped: Sequence[Path]) -> _Found:
        """The program's terms at the places of the pattern."""
        root = Indexed(members[()], [Axis(members[()].numel)])
        found = _Found({(): root}, {}, {})
        skips_casts = root.dtype in _HALVES and not any(
            f.op.name == "cast" for f in self.inner.values()
        )
        for path, model in self.inner.items():
            x = found.values[path]
            member = members.get(path, x.term.definition)
            while skips_casts and member.op.name == "cast" and _is_rounding(member, root.dtype):
                x = found.values[path] = x.open(member).operands[0].resolved()
                member = x.term.definition
            found.members[path] = member
            if member.op.name != model.op.name or not member.equals(x.term):
                raise found.miss(
                    path, f"the pattern has {model.op.name} where the program has {_called(member)}"
                )
            f = x.open(member)
            f.op.split(f)
            f = _with_literals(f) if len(model.operands) == 1 else f
            if len(f.operands) != len(model.operands):
                raise found.miss(
                    path,
                    f"{model.op.name} has a number where the other side has a tensor",
                )
            found.inner[path] = f._replace(operands=f.operands[::-1]) if path in swapped else f
            found.values.update(((*path, i), x) for i, x in enumerate(found.inner[path].operands))
        return _narrowed(found, root.dtype) if skips_casts else found

    def _numbers(self, found: _Found) -> list[float]:
        """The values of the pattern's variable numbers. Its other numbers must be the program's."""
        for path, model in self.inner.items():
            ours, theirs = numbers_in(model.op), numbers_in(found.inner[path].op)
            fixed = ((a, b) for a, b in zip(ours, theirs) if a not in self.function.numbers)
            if len(ours) != len(theirs) or any(a != b for a, b in fixed):
                raise found.miss(
                    path,
                    f"{model.op.name} is given {ours} in the pattern, and {theirs} in the program",
                )
        numbers = [self._numbers_at(path, *found[:2])[i] for path, i in self.number_places]
        require(None not in numbers, "a tensor stands for one of the pattern's numbers")
        return numbers

    def _bind(self, members: Mapping[Path, Term], swapped: Sequence[Path]) -> Binding:
        found = self._walk(members, swapped)
        try:
            return self._bound(found, self.function.at(self._numbers(found)))
        except Miss:
            raise
        except Refusal as refusal:
            raise found.miss((), str(refusal), further=1) from None

    def _bound(self, found: _Found, function: Given) -> Binding:
        values, inner, members = found
        own = assigned(roles_in(values, inner), self.roles)

        def actual(dim: Axis) -> list[Axis]:
            # One that the pattern only repeats its result along has no role.
            return [axis for leaf in leaves([dim]) for axis in own.get(leaf, ())]

        arguments = []
        for path, dims, dtype in zip(self.places, self.dims, self.dtypes, strict=True):
            x = values[path]
            is_float = x.dtype and x.dtype.is_floating_point and dtype.is_floating_point
            require(is_float or x.dtype == dtype, "an argument has another kind of dtype")
            groups = [actual(dim) for dim in dims]
            term = x.arranged([axis for group in groups for axis in group])
            arguments.append(Shaped(term, tuple(map(extent, groups))))
        result, root = [axis for dim in self.result for axis in actual(dim)], values[()]
        instance = self._translated(function, arguments).term
        require(instance.numel == extent(result), "the result has another size")
        ours, theirs = _normalised(Indexed(instance, result), []), _rebuilt(values, inner, ())
        require(
            _same(ours.arranged(root.axes), theirs.arranged(root.axes)),
            "a setting, a dtype or an axis is not the pattern's, or two of its operands differ",
        )
        is_wider = root.dtype in _HALVES and any(x.dtype == torch.float32 for x in members.values())
        return Binding(
            arguments,
            result,
            root,
            function.numbers,
            is_wider and not any(f.op.name == "cast" for f in inner.values()),
        )


def _called(term: Term) -> str:
    node = getattr(term.op, "node", None)
    if node is None:
        return term.op.name
    return str(getattr(node.target, "__name__", node.target)) if node.args else "an input"


def _is_rounding(cast: Term, half: torch.dtype) -> bool:
    return {cast.dtype, cast.operands[0].dtype} == {half, torch.float32}


def _narrowed(found: _Found, half: torch.dtype) -> _Found:
    """The same operators in half precision, on the values that the program widens for them."""
    for path, x in found.values.items():
        written = x.term.definition
        if path in found.inner:
            op = (f := found.inner[path]).op
            if isinstance(op, Pointwise) and op.dtype == torch.float32:
                found.inner[path] = f._replace(op=replace(op, dtype=half))
        elif x.dtype != half and written.op.name == "cast" and _is_rounding(written, half):
            found.values[path] = x.open(written).operands[0].resolved()
    return found


def _with_literals(f: Opened) -> Opened:
    """A tensor of one known number becomes that number, and comes last in a sum or a product."""
    if f.op.name not in _ARITHMETIC:
        return f
    values = [x if number(x) is None else number(x) for x in arguments(f)]
    operands = [x for x in values if isinstance(x, Indexed)]
    if len(operands) != 1 or operands[0].dtype != pointwise_in(f).dtype:
        return f
    if f.op.name in ("add", "mul") and values[0] is not operands[0]:
        values.reverse()
    return f._replace(
        op=pointwise(pointwise_in(f).target, *values).term.having(Pointwise).op, operands=operands
    )


def _commutes(f: Opened) -> bool:
    return f.op.name in ("add", "mul") and len(f.operands) == 2


def _normalised(x: Indexed, ends: Sequence[Term]) -> Indexed:
    """New terms with their views absorbed, as the rules leave those of a program."""
    term = x.term
    if term.number >= 0 or term in ends or not term.operands:
        return x
    require(isinstance(term.op, Structured), f"{term.op.name} cannot be part of a pattern")
    f = _with_literals(x.open(term))
    return f.on(_normalised(operand, ends) for operand in f.operands)


def absorbed(x: Indexed) -> Indexed:
    """The same for a replacement, which may hold operators of any kind."""
    if x.term.number >= 0 or not isinstance(x.term.op, Labelled) or not x.can_open(x.term):
        return x
    f = x.open(x.term)
    return f.on(map(absorbed, f.operands))


def _rebuilt(values: Mapping[Path, Indexed], inner: Mapping[Path, Opened], path: Path) -> Indexed:
    """The matched terms, in the same normal form."""
    if path not in inner:
        return values[path]
    f = inner[path]
    return f.on(_rebuilt(values, inner, (*path, i)) for i in range(len(f.operands)))


def _same(a: Term, b: Term) -> bool:
    if a.equals(b):
        return True
    if min(a.number, b.number) >= 0:
        return False
    a, b = a.definition, b.definition
    return (
        _plain(a) == _plain(b)
        and len(a.operands) == len(b.operands)
        and all(map(_same, a.operands, b.operands))
    )


def _plain(term: Term) -> Operator:
    """The term's operator, with no difference between 2 and 2.0 where the tensors are floats."""
    op = term.op
    floats = all(x.dtype and x.dtype.is_floating_point for x in term.operands)
    if not (isinstance(op, Pointwise) and floats):
        return op
    numbers = [float(x) if type(x) is int else x for x in op.arguments]
    return replace(op, spelling=repr((numbers, op.keywords)))
