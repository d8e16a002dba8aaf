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

from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.laws.functions import Function, traced, translated
from eqsat_fx.rewrites.laws.language import MATCH_WIDTH
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.pointwise import Pointwise, arguments, pointwise, pointwise_in
from eqsat_fx.rewrites.terms.axes import Axes, Axis, extent, leaves, unified
from eqsat_fx.rewrites.terms.indexed import Indexed, Labelled, Opened, Structured
from eqsat_fx.rewrites.terms.patterns import Pattern, Same
from eqsat_fx.rewrites.terms.sizes import product, shape_of
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term
from eqsat_fx.rewrites.terms.translators import Shaped
from eqsat_fx.rewrites.tracing import Decompositions

Path = tuple[int, ...]
"""The operand positions that lead from the root of a pattern to one of its places."""
Role = frozenset[tuple[Path, bool]]
"""The places whose value has an axis (False), and those whose operator couples it (True)."""

_ARITHMETIC = ("add", "sub", "mul", "div")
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


class Template:
    """The terms of a function on its example, and the role that each axis plays in them."""

    def __init__(
        self, function: Function, arguments: list[Shaped], decompositions: Decompositions | None
    ) -> None:
        self.function, self.decompositions = function, decompositions
        self.dtypes = [x.term.dtype for x in arguments]
        value, self.result = self._translated(arguments).indexed()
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
        self.roles = _roles(self.values, self.inner)
        self.searched = list(self.inner)[:MATCH_WIDTH]
        """The places that egglog binds. Deeper ones are read as the program wrote them."""
        self.pattern = self._pattern((), defaultdict(Same))

    def bindings(self, matched: Sequence[Term]) -> Iterator[Binding]:
        """Each way in which the matched terms are this function. Refuses if there is none."""
        swappable = [path for path, f in self.inner.items() if _commutes(f)]
        subsets = (
            subset
            for count in range(len(swappable) + 1)
            for subset in itertools.combinations(swappable, count)
        )
        members, refusals, found = dict(zip(self.searched, matched, strict=True)), [], False
        for swapped in itertools.islice(subsets, MAX_ORDERS):
            try:
                binding = self._bind(members, swapped)
            except Refusal as refusal:
                refusals.append(refusal)
            else:
                found = True
                yield binding
        if not found:
            raise refusals[0]

    def _translated(self, arguments: Sequence[Shaped]) -> Shaped:
        return translated(traced(self.function, arguments, self.decompositions), arguments)

    def _open(self, x: Indexed, path: Path) -> None:
        self.values[path] = x
        if isinstance(x.term.op, Structured):
            self.inner[path] = f = _with_literals(x.open(x.term))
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

    def _bind(self, members: Mapping[Path, Term], swapped: Sequence[Path]) -> Binding:
        root = Indexed(members[()], [Axis(members[()].numel)])
        values: dict[Path, Indexed] = {(): root}
        inner: dict[Path, Opened] = {}
        for path, model in self.inner.items():
            member = members.get(path, values[path].term.definition)
            is_alike = member.op.name == model.op.name and member.equals(values[path].term)
            require(is_alike, "the operators differ")
            f = values[path].open(member)
            f = _with_literals(f) if len(model.operands) == 1 else f
            require(len(f.operands) == len(model.operands), "the operators differ")
            inner[path] = f._replace(operands=f.operands[::-1]) if path in swapped else f
            values.update(((*path, i), x) for i, x in enumerate(inner[path].operands))
        own = _assigned(_roles(values, inner), self.roles)

        def actual(dim: Axis) -> list[Axis]:
            return [axis for leaf in leaves([dim]) for axis in own[leaf]]

        arguments = []
        for path, dims, dtype in zip(self.places, self.dims, self.dtypes, strict=True):
            x = values[path]
            is_float = x.dtype and x.dtype.is_floating_point and dtype.is_floating_point
            require(is_float or x.dtype == dtype, "an argument has another kind of dtype")
            groups = [actual(dim) for dim in dims]
            term = x.arranged([axis for group in groups for axis in group])
            arguments.append(Shaped(term, tuple(map(extent, groups))))
        result = [axis for dim in self.result for axis in actual(dim)]
        instance = self._translated(arguments).term
        require(instance.numel == extent(result), "the result has another size")
        ours, theirs = _normalised(Indexed(instance, result), []), _rebuilt(values, inner, ())
        require(
            _same(ours.arranged(root.axes), theirs.arranged(root.axes)),
            "a number, a dtype or an axis is not the pattern's",
        )
        return Binding(arguments, result, root)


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


def _roles(values: Mapping[Path, Indexed], inner: Mapping[Path, Opened]) -> dict[Axis, Role]:
    roles = defaultdict(set)
    for path in sorted(values):
        for axis in values[path].axes:
            roles[axis].add((path, False))
        for axis in leaves(inner[path].coupled) if path in inner else ():
            roles[axis].add((path, True))
    return {axis: frozenset(role) for axis, role in roles.items()}


def _assigned(actual: Mapping[Axis, Role], model: Mapping[Axis, Role]) -> dict[Axis, list[Axis]]:
    """For each axis of the example, the axes of the match that play its role."""
    by_role: dict[Role, list[Axis]] = {role: [] for role in model.values()}
    for axis, role in actual.items():
        # An axis that fewer values have is one along which the others are broadcast.
        fitting = [r for r in by_role if role <= r and not any(couples for _, couples in r - role)]
        require(fitting, "the program has an axis that the example lacks")
        by_role[min(fitting, key=len)].append(axis)
    own: dict[Axis, list[Axis]] = {}
    for role, axes in by_role.items():
        first, *others = (axis for axis in model if model[axis] == role)
        own |= {axis: [axes.pop()] if axes else [] for axis in reversed(others)}
        own[first] = axes
    return own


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
