"""Every solver path against an enumeration of all choices, on random small e-graphs."""

import itertools
import math
import random

import networkx as nx
import pytest

from eqsat_fx.extract.graph import CostGraph, ENode, NoAcyclicChoiceError
from eqsat_fx.extract.solve import extract
from eqsat_fx.extract.solvers import branch, search
from eqsat_fx.extract.solvers.parts import Part
from eqsat_fx.extract.solvers.problem import Problem

SEEDS = 150
COSTS = {
    "ties": lambda rng: rng.choice([0, 0, 1, 1, 2, 3]),
    "spread": lambda rng: rng.random(),
    "seconds": lambda rng: rng.choice([1e-10, 2e-10, 1e-6, 1e-3, 1e-1]),
}


def random_graph(rng, cost):
    """Mostly forward edges, with cycles, repeated children and classes that have no node."""
    ids = rng.sample(range(1000), rng.randint(2, 8))
    nodes = []
    for place, eclass in enumerate(ids):
        for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3])):
            pool = ids if rng.random() < 0.4 else ids[place + 1 :]
            children = rng.choices(pool, k=rng.choice([0, 1, 1, 1, 2, 2, 3])) if pool else []
            nodes.append(ENode(eclass, tuple(children), cost(rng)))
    rng.shuffle(nodes)
    return CostGraph(nodes, rng.choices(ids[:4], k=rng.randint(1, 4)))


def all_choices(graph):
    """Each acyclic choice with its cost."""
    partial = [{}]
    while partial:
        choices = partial.pop()
        children = {c: graph.nodes[index].children for c, index in choices.items()}
        missing = set(itertools.chain(graph.roots, *children.values())).difference(choices)
        if missing:
            eclass = min(missing)
            own = [i for i, node in enumerate(graph.nodes) if node.eclass == eclass]
            partial += [{**choices, eclass: index} for index in own]
        elif nx.is_directed_acyclic_graph(nx.DiGraph(children)):
            yield choices, math.fsum(graph.nodes[index].cost for index in choices.values())


def one_part(problem, choice):
    """In place of `split`, which would leave HiGHS almost nothing of so small a graph."""
    classes = [eclass for eclass, options in enumerate(problem.options) if options]
    origins = [
        {(o[0], tuple(map(classes.index, o[1]))): o for o in (choice[c], *problem.options[c])}
        for c in classes
    ]
    whole = Problem(tuple(map(tuple, origins)), tuple(map(classes.index, problem.roots)))
    return [Part(whole, [next(iter(own)) for own in origins], classes, origins)], list(choice)


@pytest.mark.parametrize("solver", ["default", "highs", "highs alone", "no landmarks", "greedy"])
@pytest.mark.parametrize("costs", COSTS)
def test_random_graphs(costs, solver, monkeypatch):
    if solver != "default":
        monkeypatch.setattr(branch, "MAX_OPTIONS", 0)
    if solver in ("highs alone", "no landmarks"):
        monkeypatch.setattr(search, "prune", lambda *unchanged: unchanged)
        monkeypatch.setattr(search, "split", one_part)
    if solver == "no landmarks":
        monkeypatch.setattr(search, "LANDMARK_WORK", 0)
    for seed in range(SEEDS):
        rng = random.Random(seed)
        graph = random_graph(rng, COSTS[costs])
        valid = list(all_choices(graph))
        if not valid:
            with pytest.raises(NoAcyclicChoiceError):
                extract(graph, time_limit=60)
            continue
        least = min(cost for _, cost in valid)
        for start, start_cost in (
            (None, math.inf),
            rng.choice(valid),
            min(valid, key=lambda v: v[1]),
        ):
            found = extract(graph, start=start, time_limit=60, exact=solver != "greedy")
            assert (found.choices, found.cost) in valid, seed
            assert found.cost <= start_cost, seed
            assert found.optimal or solver == "greedy", seed
            if found.optimal:
                assert found.cost == pytest.approx(least, rel=1e-13, abs=0), seed
            if found.cost == start_cost:
                assert found.choices == start, seed
