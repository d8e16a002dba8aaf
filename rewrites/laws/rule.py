"""How a rule is declared. The catalogue, the report and the soundness test all read this."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.terms.patterns import Pattern, as_pattern
from eqsat_fx.rewrites.terms.term import Term

Equalities = Iterable[tuple[Term, Term]]
"""What a rule yields when it has more to say than one term for the root of its pattern."""


class Example:
    """A function that the rule fires on, and the shape of each of its float arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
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
    apply: Callable[..., Any]
    """Takes the matched terms in preorder. Gives a term equal to the first, or `Equalities`, or
    raises `Refusal`."""
    exact: bool = False
    """Only moves data, so the result is bit-identical."""
    keeps_gradients: bool = True
    replaces: bool = False
    """The result is a normal form, which takes the place of the matched term."""
    defines: bool = False
    """The matched term stays, but readers are to see the result in its place."""
    is_minor: bool = False
    """Only tidies the results of other rules, which a report therefore names first."""
    together: Callable[..., Hashable] | None = None
    """Groups matches by a key, and hands `apply` each group as one list: an n-ary step."""
    facts: Callable[[], Iterable[Any]] | None = None
    """Yields the egglog rules that derive the relations which the patterns are `given`."""
    variants: tuple["Rule", ...] = ()
    """The same law for other spellings of its pattern. They run whenever this rule does."""
    loses: Loss = Loss.NONE
    """How it can lose accuracy. The engine then widens its result, or refuses it."""
    is_harmless: Callable[..., bool] | None = None
    """Takes the matched terms, and is true where those losses cannot occur."""


@dataclass(frozen=True)
class Family:
    """Declares the rules of one module."""

    name: str
    phase: str
    exact: bool = False
    loses: Loss = Loss.ANY
    """A rule that says nothing is taken to lose accuracy in every way, unless it is exact."""

    def __call__(
        self, *patterns: Any, law: str, example: Example, **traits: Any
    ) -> Callable[[Callable[..., Any]], Rule]:
        def declare(apply: Callable[..., Any]) -> Rule:
            loses = Loss.NONE if traits.get("exact", self.exact) else self.loses
            return Rule(
                name=apply.__name__,
                family=self.name,
                law=law,
                example=example,
                patterns=tuple(map(as_pattern, patterns)),
                apply=apply,
                **{"phase": self.phase, "exact": self.exact, "loses": loses, **traits},
            )

        return declare


def by_root(root: Term, *_: Term) -> Hashable:
    """For `together`: one step for all the operands of an n-ary term."""
    return root.number
