"""Finds the rule that made a rewrite wrong: the first to state an equality that is false.

Later ones may state more, but only because they build on it. The e-graph keeps no record of what
was equal when, so saturation is run again with every rule watched.
"""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from eqsat_fx.checks.examiner import Examiner
from eqsat_fx.checks.sizes import Sizes
from eqsat_fx.encode.original import Original
from eqsat_fx.engine import Engine
from eqsat_fx.fx.emit import Emitted, Emitter
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.attention.partial import Attention, Parts, Scores, Weights
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.laws.rule import Rule
from eqsat_fx.rewrites.operators.contraction import contract
from eqsat_fx.rewrites.operators.pointwise import add, aten, cast, if_else, mul, pointwise
from eqsat_fx.rewrites.operators.reductions import rowwise
from eqsat_fx.rewrites.terms.indexed import Copy, opened
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.rewrites.tracing import TRACING_ERRORS
from eqsat_fx.walk import reached

MOST_TESTS = 1000


def false_rule(
    failed: Engine, thread: ThreadPoolExecutor, nodes: Collection[str], sizes: Sizes
) -> str | None:
    """The name of a rule that is false at `sizes`, where it matched one of `nodes`."""
    watch = _Watch()
    options = replace(failed.options, rules=[*map(watch.over, failed.options.selected())], skip=())
    with closing(Engine(failed.job, options)) as engine, engine.active("check"):
        engine.encode()
        for _ in engine.saturation:
            pass
        origins = engine.egraph.origins
        claims = [x for x in watch.claims if origins[x.place.number].name in nodes and x.old.dtype]
        values, examiner = _Values(engine, watch.operands), Examiner(engine, thread)
        for claim in claims[:MOST_TESTS]:
            try:
                old, new = values.of(claim.old).node, values.of(claim.new).node
            except (Refusal, *TRACING_ERRORS):
                continue
            if examiner.differs([(values.anchors.get(old, old), new)], values.anchors, sizes):
                return claim.rule
    return None


class _Claim(NamedTuple):
    rule: str
    old: Term
    new: Term
    place: Term


class _Watch:
    def __init__(self) -> None:
        self.claims: list[_Claim] = []
        self.operands: dict[Term, list[Term]] = {}
        """Of each term when a claim first involved it, before later claims merged them."""

    def over(self, rule: Rule) -> Rule:
        def apply(*matched: Any) -> Any:
            result, root = rule.apply(*matched), matched[0][0][0] if rule.together else matched[0]
            equalities = [(root, result)] if isinstance(result, Term) else list(result)
            for old, new in equalities:
                reached([old, new], self._unseen_operands)
                self.claims.append(_Claim(rule.name, old, new, old if old.number >= 0 else root))
            return equalities

        return replace(rule, apply=apply, variants=tuple(map(self.over, rule.variants)))

    def _unseen_operands(self, term: Term) -> Iterator[Term]:
        if term not in self.operands and not isinstance(term.op, Original):
            self.operands[term] = term.operands
            yield from term.operands


class _Values:
    """Emits terms into a graph of their own."""

    def __init__(self, engine: Engine, operands: dict[Term, list[Term]]) -> None:
        self.emitter = Emitter(engine.graph, engine.encoded.symbols, engine.fake_mode, {}, None)
        self.operands = operands
        self.anchors = {new: old for old, new in self.emitter.inputs.items()}
        self.emitted: dict[Term, Emitted] = {}

    def of(self, term: Term) -> Emitted:
        if term not in self.emitted:
            self.emitted[term] = self._emit(term)
        return self.emitted[term]

    def _emit(self, term: Term) -> Emitted:
        if isinstance(term.op, Original):
            node = self.emitter.graph.call_function(id)
            node.meta["val"] = value_of(term.op.node)
            self.anchors[node] = term.op.node
            return Emitted(node, value_of(node))
        operands = self.operands.get(term, term.operands)
        if term.op.runnable:
            return self.emitter.record(term.op.run, *map(self.of, operands))
        # The operands are wrapped, so that their e-classes as they are now have no say.
        return self.of(_spelled_out(Term(term.op, [self._alone(x) for x in operands])))

    def _alone(self, term: Term) -> Term:
        alone = Term(Copy(), [term])
        self.emitted[alone] = self.of(term)
        return alone


def _spelled_out(partial: Term) -> Term:
    """What a partial attention stands for."""
    require(isinstance(partial.op, Scores | Weights | Attention), "it has no plain form")
    f = opened(partial)
    parts, dtype = Parts.of(f), partial.dtype
    recipe = parts.recipe
    x = mul(cast(contract(parts.q, parts.k, parts.depth), dtype), recipe.scale)
    if recipe.cap is not None:
        x = mul(pointwise(aten.tanh.default, x), recipe.cap)
    x = add(if_else(parts.keep, x, 0), cast(parts.bias, dtype))
    if not isinstance(partial.op, Scores):
        x = rowwise("softmax" if recipe.dead_rows == "nan" else "safe_softmax", x, parts.keys)
        x = mul(x, 1 / (1 - recipe.dropout))
    if isinstance(partial.op, Attention):
        x = contract(x, cast(parts.v, dtype), parts.keys)
    return x.arranged(f.result)
