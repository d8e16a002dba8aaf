"""The e-graph: numbered terms, where each came from, and the egglog database that mirrors them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from torch import fx

from eqsat_fx.rewrites.laws.language import MERGED
from eqsat_fx.rewrites.laws.rule import Rule
from eqsat_fx.rewrites.operators.dropout import Drawn, draws
from eqsat_fx.rewrites.terms.indexed import View
from eqsat_fx.rewrites.terms.term import Operator, Term
from eqsat_fx.saturate.matcher import Matcher


@dataclass(frozen=True, eq=False)
class Step:
    """One application of a rule. egglog keeps no proofs, so these are the record."""

    rule: Rule
    matched: tuple[Term, ...]


@cache
def _class_names(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__]


class EGraph:
    def __init__(self, rules: Sequence[Rule], *, differentiable: bool = False) -> None:
        self.rules = [rule for rule in rules if rule.keeps_gradients or not differentiable]
        # Both stages declare the same rules to egglog, so that only the first pays for it.
        self._declared = [rule if rule in self.rules else None for rule in rules]
        self.terms: list[Term] = []
        self.origins: list[fx.Node] = []
        """For each term, the node of the program that it was made for."""
        self.steps: list[Step | None] = []
        """For each term, the step that made it."""
        self.identities: list[tuple[Term, Step]] = []
        """Terms that a step proved equal to one that was already there."""
        self.retired: set[Term] = set()
        self.size = 0
        """In e-nodes. One with many operands counts as one for every two of them."""
        self._operators: dict[Operator, int] = {}
        self._heads: list[int] = []
        self._known: dict[tuple[int, ...], Term] = {}
        self._draws: dict[object, tuple[Term, Sequence[Term]]] = {}
        self._matcher = Matcher(rules)

    def close(self) -> None:
        self._matcher.close()

    def add(
        self,
        term: Term,
        origin: fx.Node,
        step: Step | None = None,
        built: dict[Term, Term] | None = None,
    ) -> Term:
        """The e-graph's own copy of `term`. `built` collects those of its subterms."""
        if term.number >= 0:
            return term
        built = {} if built is None else built
        if term in built:
            return built[term]
        operands = [self.add(x, origin, step, built).eclass for x in term.operands]
        head = self._operators.setdefault(term.op, len(self._operators))
        key = (head, *[x.number for x in operands])
        earlier = self._known.setdefault(key, term)
        # Once its operands are proved equal to others, a retired term can be the normal form again.
        revived = earlier in self.retired and step is not None and step.rule.replaces
        known = built[term] = self._known[key] = term if revived else earlier
        if known is term:
            term.number = len(self.terms)
            term.adopt(operands)
            if step:
                term.is_batched = step.rule.batches or any(x.is_batched for x in step.matched)
            self.terms.append(term)
            self.size += max(len(operands) // 2, 1)
            self.origins.append(origin)
            self.steps.append(step)
            self._heads.append(head)
            kind: type = type(term.op)
            tags = {term.op.name, *_class_names(kind)}
            self._matcher.add(term.number, head, sorted(tags), key[1:])
            self.union(earlier, term)
            for draw in draws(term) if step and term.op.runnable else ():
                done, before = self._draws[draw]
                self.union(done, self.add(Term(Drawn(), [term, *before]), origin, step))
        return known

    def drawn(self, draw: object, term: Term, before: Sequence[Term]) -> Term:
        """The e-class that says a dropout has run: by `term`, or by any that takes its place."""
        done = self.add(Term(Drawn(), [term, *before]), self.origins[term.number])
        self._draws[draw] = done, before
        return done

    def union(self, a: Term, b: Term) -> bool:
        """Records that two terms are equal, and says whether that is news."""
        if merged := self._merge(a, b):
            self._matcher.union(a.number, b.number)
        return merged

    def replace(self, old: Term, new: Term) -> None:
        """Like `union`, and `new` takes the place of `old` in searches, facts and extraction."""
        defines, definition = old.definition is old, new.definition
        self.union(old, new)
        if defines:
            self.define(old, new if definition is old else definition)
        self.retired.add(old)
        self._matcher.retire(old.number)

    @staticmethod
    def define(old: Term, new: Term) -> None:
        """Unless each would be a view of the other, which would hide both from analyses."""
        term, seen = new, set()
        while isinstance(term.op, View) and term not in seen:
            seen.add(term)
            if term.operands[0] is old.eclass:
                return
            term = term.operands[0].definition
        old.definition = new

    def search(self, phases: Iterable[str]) -> list[tuple[Rule, tuple[Term, ...]]]:
        """The new matches of the rules of `phases`, in the order of the program."""
        rows = self._matcher.search(phases)
        for _, a, b, *_ in (row for row in rows if row[0] == MERGED):
            self._merge(self.terms[a], self.terms[b])
        rows = sorted((row for row in rows if row[0] != MERGED), key=lambda row: (row[1], row))
        matches = [
            (rule, tuple(self.terms[n] for n in row if n >= 0))
            for number, *row in rows
            if (rule := self._declared[number])
        ]
        for term in dict.fromkeys(term for _, terms in matches for term in terms):
            self._retire_if_duplicate(term)
        return [(rule, terms) for rule, terms in matches if self.retired.isdisjoint(terms)]

    def _retire_if_duplicate(self, term: Term) -> None:
        """Two terms whose operands have been proved equal would double every later match."""
        key = (self._heads[term.number], *[x.number for x in term.operands])
        twin = self._known.setdefault(key, term)
        if twin is not term and twin not in self.retired and term not in self.retired:
            self.replace(term, twin)

    @staticmethod
    def _merge(a: Term, b: Term) -> bool:
        older, newer = sorted((a.eclass, b.eclass), key=lambda term: term.number)
        if older is newer:
            return False
        if older.facts[:3] != newer.facts[:3]:
            raise AssertionError(f"{a} and {b} cannot be equal: {a.facts[:3]} and {b.facts[:3]}")
        newer.parent = older
        older.marks += tuple(mark for mark in newer.marks if mark not in older.marks)
        return True
