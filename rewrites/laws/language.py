"""The term language as egglog sees it, and the patterns that rules search it with.

egglog holds every term, keeps the e-classes closed under congruence and finds the matches. An
operator's attributes are interned as one integer, and sizes stay in Python, where they may be
symbolic. So a rule is an egglog query whose matches a Python function turns into new terms.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import egglog
from egglog import Expr, String, delete, eq, function, i64, i64Like, method, ne, relation, set_

from eqsat_fx.rewrites.terms.patterns import Pattern, Same

MATCH_WIDTH = 8
"""The most e-nodes that one rule's patterns may bind."""
MERGED = -1
"""Stands for a rule in the match that reports two terms equal by congruence."""


class EClass(Expr, egg_sort="EClass"):
    @method(egg_fn="class_of")
    def __init__(self, term: i64Like) -> None:
        """The e-class of the term with this number."""


class Operands(Expr, egg_sort="Operands"):
    @method(egg_fn="operands_from")
    def __init__(self, term: i64Like, position: i64Like) -> None:
        """The operands of the term with this number, from `position` on."""

    @method(egg_fn="no_operands")
    @classmethod
    def none(cls) -> Operands: ...

    @method(egg_fn="preceded_by")
    def preceded_by(self, first: EClass) -> Operands: ...


@function(egg_fn="apply")
def apply(operator: i64Like, operands: Operands) -> EClass: ...


@function(egg_fn="oldest", merge=lambda old, new: old.min(new))
def oldest(eclass: EClass) -> i64: ...


def _relation(name: str, *sorts: type[egglog.BaseExpr]) -> Callable[..., Any]:
    return relation(name, *sorts, egg_fn=name)


# What patterns read. A term is known by its number.
member = _relation("member", i64, EClass)
tagged = _relation("tagged", i64, String)
operand = _relation("operand", i64, i64, EClass)
# What Python writes in bulk, and what it reads back.
new_term = _relation("new_term", i64, i64, i64)
new_operand = _relation("new_operand", i64, i64, i64)
new_union = _relation("new_union", i64, i64)
new_retired = _relation("new_retired", i64)
matched = _relation("matched", *[i64] * (1 + MATCH_WIDTH))


def _report(rule: int, terms: list[i64]) -> egglog.Unit:
    return matched(i64(rule), *terms, *[i64(-1)] * (MATCH_WIDTH - len(terms)))


def loading_rules() -> Iterator[egglog.RewriteOrRule]:
    """Turn rows of numbers into terms and unions."""
    n, op, i, other = egglog.vars_("n op i other", i64)
    yield egglog.rule(new_term(n, op, i)).then(
        egglog.union(EClass(n)).with_(apply(op, Operands(n, 0))),
        egglog.union(Operands(n, i)).with_(Operands.none()),
        set_(oldest(EClass(n))).to(n),
        member(n, EClass(n)),
    )
    yield egglog.rule(new_operand(n, i, other)).then(
        egglog.union(Operands(n, i)).with_(Operands(n, i + 1).preceded_by(EClass(other))),
        operand(n, i, EClass(other)),
    )
    yield egglog.rule(new_union(n, other)).then(egglog.union(EClass(n)).with_(EClass(other)))


def retiring_rules() -> Iterator[egglog.RewriteOrRule]:
    """Hide a term that a normal form has replaced from all later searches."""
    n, eclass = egglog.var("n", i64), egglog.var("eclass", EClass)
    yield egglog.rule(new_retired(n), member(n, eclass)).then(delete(member(n, eclass)))


def merging_rules() -> Iterator[egglog.RewriteOrRule]:
    n, other = egglog.vars_("n other", i64)
    facts = eq(oldest(EClass(n))).to(other), ne(n).to(other)
    yield egglog.rule(*facts).then(_report(MERGED, [n, other]))


def clearing_rules() -> Iterator[egglog.RewriteOrRule]:
    row = matched(*(egglog.var(f"column{i}", i64) for i in range(1 + MATCH_WIDTH)))
    yield egglog.rule(row).then(delete(row))


def searching_rules(number: int, patterns: tuple[Pattern, ...], ruleset: str) -> Iterator[str]:
    """The egglog rules that report each match of all `patterns`, its terms in preorder.

    They are text, since egglog's Python classes would take a second to build them all.
    """
    choices = [node.tags for pattern in patterns for node in pattern.walk()]
    for variant, tags in enumerate(itertools.product(*choices)):
        query = _Query(iter(tags))
        for pattern in patterns:
            query.add(pattern, query.variable())
        row = " ".join([*query.terms, *["-1"] * (MATCH_WIDTH - len(query.terms))])
        options = f':ruleset {ruleset} :name "{number}/{variant}"'
        yield f"(rule ({' '.join(query.facts)}) ((matched {number} {row})) {options})"


class _Query:
    def __init__(self, tags: Iterator[str]) -> None:
        self.tags = tags
        self.facts: list[str] = []
        self.terms: list[str] = []
        self.shared: dict[Same, str] = {}
        self.count = itertools.count()

    def variable(self) -> str:
        return f"v{next(self.count)}"

    def add(self, pattern: Pattern, eclass: str) -> None:
        term = self.variable()
        self.terms.append(term)
        self.facts += [
            f"(member {term} {eclass})",
            f"(tagged {term} {json.dumps(next(self.tags))})",
        ]
        self.facts += [f"({relation} {eclass})" for relation in pattern.conditions]
        for position, child in pattern.operands:
            value = self.variable()
            if isinstance(child, Same) and self.shared.setdefault(child, value) != value:
                # A filter. With one variable in both places, egglog may try all pairs of e-classes.
                self.facts.append(f"(value-eq {self.shared[child]} {value})")
            place = self.variable() if position is None else position
            self.facts.append(f"(operand {term} {place} {value})")
            if isinstance(child, Pattern):
                self.add(child, value)
