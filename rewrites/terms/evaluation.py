"""The real value of a term that depends on known inputs alone."""

from collections.abc import Iterable, Iterator

import torch

from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.walk import reached


def each_copy(terms: Iterable[Term]) -> Iterator[dict[Term, torch.Tensor]]:
    """A start for `known` for each copy of the layer whose frozen weights the terms read."""

    def operands(term: Term) -> list[Term]:
        return [x if x.number < 0 else x.definition for x in term.operands]

    weights = {x: getattr(x.op, "weight", None) for x in reached(terms, operands)}
    own = {x: values for x, values in weights.items() if isinstance(values, tuple)}
    require(len(set(map(len, own.values()))) < 2, "the weights are of different layers")
    for values in zip(*own.values(), strict=True) if own else [()]:
        yield dict(zip(own, values, strict=True))


def evaluated(term: Term, known: dict[Term, torch.Tensor], depth: int = 32) -> torch.Tensor:
    """From frozen weights, and from the values in `known`, to which it adds."""
    term = term if term.number < 0 else term.definition
    if term.op.name == "original":
        given = known.get(term, getattr(term.op, "weight", None))
        require(type(given) in (torch.Tensor, torch.nn.Parameter), "the value is not known")
        assert given is not None
        require(not given.is_meta, "the value is not known")
        return given.detach()
    require(depth and term.op.runnable, "the value is not known")
    if term not in known:
        known[term] = term.op.run(*(evaluated(x, known, depth - 1) for x in term.operands))
    return known[term]
