"""Random costs, under which extraction picks e-nodes that it otherwise never would."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from eqsat_fx import engine
from eqsat_fx.encode.original import Original
from eqsat_fx.extract.graph import CostGraph


@contextmanager
def random_costs(seed, favoured=None):
    """Prices e-nodes at random, and those from the rule named `favoured` at next to nothing."""
    rng, price, egraphs = random.Random(seed), engine.price, []

    def repriced(egraph, *args, **kwargs):
        priced = price(egraph, *args, **kwargs)
        egraphs.append(egraph)
        written = 1e4 if favoured else rng.choice([1, 30, 1000])
        translated = 1e3 if favoured else rng.choice([1, 30])

        def cost(term):
            step = egraph.steps[term.number]
            if step is None:
                return written if isinstance(term.op, Original) else translated
            return 1e-3 if step.rule.name == favoured else 1

        nodes = [
            node._replace(cost=1e-6 * cost(term) * 10 ** rng.uniform(-1, 1))
            for node, term in zip(priced.graph.nodes, priced.terms, strict=True)
        ]
        return replace(priced, graph=CostGraph(nodes, priced.graph.roots))

    def unchecked(choice, *_):
        return choice

    with mock.patch.multiple(engine, price=repriced, never_much_worse=unchecked):
        yield egraphs
