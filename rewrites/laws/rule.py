"""How a rule is declared. The catalogue, the report and the soundness test all read this."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.terms.patterns import Pattern
from eqsat_fx.rewrites.terms.term import Term

T = TypeVar("T")
Equalities = Iterable[tuple[Term, Term]]
"""What a rule yields when it has more to say than one term for the root of its pattern."""


class Example:
    """A function that the rule fires on, and the shape of each of its float arguments."""

    def __init__(
        self,
        function: Callable[..., object],
        *shapes: Sequence[int],
        graph: Literal["forward", "joint", "decomposed joint"] = "forward",
        frozen: Sequence[int] = (),
        device: str = "cpu",
    ) -> None:
        self.function = function
        self.shapes = shapes
        self.graph = graph
        self.frozen = frozen
        """The positions of the arguments that are frozen weights."""
        self.device = device


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    family: str
    phase: str
    law: str
    example: Example
    patterns: tuple[Pattern, ...]
    apply: Callable[..., Term | Equalities]
    """Takes the matched terms in preorder. Gives a term equal to the first, or `Equalities`, or
    raises `Refusal`."""
    exact: bool = False
    """Only moves data, so the result is bit-identical."""
    keeps_gradients: bool = True
    replaces: bool = False
    """The result is a normal form, which takes the place of the matched term."""
    defines: bool = False
    """The matched term stays, but readers are to see the result in its place."""
    defines_new: bool = False
    """The same, but only for a value that the program does not have."""
    batches: bool = False
    """Its terms, and those that follow from them, are batches, which are not batched again."""
    prominence: int = 0
    """Of the rules behind one rewrite, a report names the most prominent first."""
    together: Callable[..., Hashable] | None = None
    """Groups matches by a key, and hands `apply` each group as one list: an n-ary step."""
    facts: Callable[[], Iterable[object]] | None = None
    """Yields the egglog rules that derive the relations which the patterns are `given`."""
    variants: tuple["Rule", ...] = ()
    """The same law for other spellings of its pattern. They run whenever this rule does."""
    loses: Loss = Loss.NONE
    """How it can lose accuracy. The engine then widens its result, or refuses it."""
    is_harmless: Callable[..., bool] | None = None
    """Takes the matched terms, and is true where those losses cannot occur."""
    foreign: frozenset[object] = frozenset()
    """The operators in its pattern that the optimizer does not look inside."""
    tolerance: float = 0
    """For a deliberate approximation: how far its sides may differ."""


class Match:
    """The terms of one match, under the names that the pattern gives them."""

    def __init__(self, names: Sequence[str | None], terms: Sequence[Term]) -> None:
        self._terms = dict(zip(names, terms, strict=True))

    def __getattr__(self, name: str) -> Term[Any]:
        return self._terms[name]


class Traits(TypedDict, total=False):
    """The fields of `Rule` that a family may set for all its rules, and a rule for itself."""

    phase: str
    exact: bool
    loses: Loss
    keeps_gradients: bool
    replaces: bool
    defines: bool
    defines_new: bool
    batches: bool
    prominence: int
    facts: Callable[[], Iterable[object]]


class Family:
    """Declares the rules of one module."""

    def __init__(self, name: str, **traits: Unpack[Traits]) -> None:
        self.name, self.traits = name, traits

    def rule(
        self,
        patterns: tuple[Pattern, ...],
        *,
        law: str,
        example: Example,
        together: Callable[..., Hashable] | None = None,
        is_harmless: Callable[..., bool] | None = None,
        **traits: Unpack[Traits],
    ) -> Callable[[Callable[..., Term | Equalities]], Rule]:
        """Each of the functions takes those terms of the match that its parameters name."""
        names = [node.name for pattern in patterns for node in pattern.walk()]

        def declare(function: Callable[..., Term | Equalities]) -> Rule:
            @wraps(function)
            def on_group(group: Sequence[Sequence[Term]]) -> Term | Equalities:
                return function([Match(names, terms) for terms in group])

            return Rule(
                name=function.__name__,
                family=self.name,
                law=law,
                example=example,
                patterns=patterns,
                apply=on_group if together else _by_name(function, names),
                together=together and _by_name(together, names),
                is_harmless=is_harmless and _by_name(is_harmless, names),
                **self.with_traits(traits),
            )

        return declare

    def with_traits(self, own: Traits) -> Traits:
        """A rule that says nothing is taken to lose accuracy in every way, unless it is exact."""
        traits = self.traits | own
        traits.setdefault("loses", Loss.NONE if traits.get("exact") else Loss.ANY)
        return traits


def _by_name(function: Callable[..., T], names: Sequence[str | None]) -> Callable[..., T]:
    wanted = list(inspect.signature(function).parameters)
    if unbound := [name for name in wanted if name not in names]:
        bound = ", ".join(filter(None, names))
        raise TypeError(f"{function.__name__} takes {unbound[0]}, but its pattern binds {bound}")
    places = [names.index(name) for name in wanted]
    return wraps(function)(lambda *terms: function(*(terms[i] for i in places)))
