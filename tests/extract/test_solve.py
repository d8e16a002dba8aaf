"""The contract of `extract`, on graphs whose best choice is known."""

import itertools
import math
import multiprocessing
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import highspy
import pytest

from eqsat_fx.extract.graph import CostGraph, ENode, NoAcyclicChoiceError, SolverError
from eqsat_fx.extract.solve import extract
from eqsat_fx.extract.solvers import ilp, search

VIEW = 1e-10


def siblings(count, batched_cost, first=0, below=()):
    """Classes that cost 1 each, or are slices of one batched class; and one that joins them."""
    batched, top = first + count, first + count + 1
    members = range(first, batched)
    nodes = [ENode(eclass, below, 1.0) for eclass in members]
    nodes += [ENode(eclass, (batched,), VIEW) for eclass in members]
    return [*nodes, ENode(batched, below, batched_cost), ENode(top, tuple(members), 0.0)], top


def layers(count):
    nodes, below = [], ()
    for layer in range(count):
        more, top = siblings(30, 20.0, first=1 + 32 * layer, below=below)
        nodes, below = nodes + more, (top,)
    return CostGraph(nodes, [top])


def pairings(count, seed=0):
    """Roots of which any two can be computed together. The relaxation takes halves."""
    rng = random.Random(seed)
    nodes = [ENode(eclass, (), 1.0) for eclass in range(count)]
    for pair, members in enumerate(itertools.combinations(range(count), 2), count):
        nodes.append(ENode(pair, (), rng.uniform(1.2, 1.9)))
        nodes += [ENode(eclass, (pair,), 0.0) for eclass in members]
    return CostGraph(nodes, range(count))


@pytest.fixture
def programs(monkeypatch):
    """The problems that reach HiGHS."""
    seen = []

    def record(problem, *args):
        seen.append(problem)
        return ilp.IntegerProgram(problem, *args)

    monkeypatch.setattr(search, "IntegerProgram", record)
    return seen


@pytest.mark.parametrize(("batched_cost", "expected"), [(499.0, 499 + 500 * VIEW), (501.0, 500)])
def test_siblings_switch_together_only_if_that_pays(batched_cost, expected):
    nodes, top = siblings(500, batched_cost)
    found = extract(CostGraph(nodes, [top]), time_limit=60)
    assert found.optimal
    assert found.cost == pytest.approx(expected, rel=1e-14)


def test_a_tiny_gain_is_found_beside_a_large_one(programs):
    """Each slice reads the batched class directly or through a view; all are one part."""
    count, batched = 40, 100
    nodes = [ENode(batched, (), 0.1)]
    for eclass in range(count):
        view = 200 + eclass
        nodes += [ENode(eclass, (), 0.01), ENode(eclass, (view,), VIEW)]
        nodes += [ENode(eclass, (batched,), 1.5 * VIEW), ENode(view, (batched,), VIEW)]
    found = extract(CostGraph(nodes, range(count)), time_limit=60)
    assert programs
    assert found.optimal
    assert set(found.choices) == {*range(count), batched}


def test_a_slice_of_its_own_concat_is_not_free():
    nodes = [ENode(0, (), 5), ENode(1, (), 7), ENode(2, (0, 1), 1)]
    nodes += [ENode(0, (2,), 0), ENode(1, (2,), 0)]
    assert extract(CostGraph(nodes, [2, 0]), time_limit=60).choices == {0: 0, 1: 1, 2: 2}


def test_a_tie_keeps_the_start_beside_a_gain():
    nodes = [ENode(0, (2,), 1), ENode(2, (), 1), ENode(0, (), 2), ENode(1, (), 2), ENode(1, (), 1)]
    for tied in {0: 0, 2: 1}, {0: 2}:
        found = extract(CostGraph(nodes, [0, 1]), start={2: 1, 1: 3, **tied}, time_limit=60)
        assert found.choices == {**tied, 1: 4}


def test_rounding_is_no_gain():
    nodes = [ENode(0, (1,), 0.1), ENode(1, (), 0.2), ENode(0, (), 0.3)]
    start = {0: 0, 1: 1}
    assert extract(CostGraph(nodes, [0]), start=start, time_limit=60).choices == start


def test_a_deep_chain_comes_back_children_first():
    depth = 35_000
    nodes = [ENode(0, (), 1)] + [ENode(c, (c - 1, c - 1), 1) for c in range(1, depth)]
    found = extract(CostGraph(nodes[::-1], [depth - 1]), time_limit=60)
    assert (list(found.choices), found.cost) == (list(range(depth)), depth)


def test_equal_layers_are_solved_once(programs):
    found = extract(layers(50), time_limit=60)
    assert found.cost == pytest.approx(50 * 20)
    assert len(programs) == 1


def test_greedy_never_calls_highs(programs):
    found = extract(pairings(9), time_limit=60, exact=False)
    assert not programs
    assert not found.optimal


def test_with_no_time_the_start_comes_back():
    graph = pairings(9)
    start = {eclass: eclass for eclass in range(9)}
    found = extract(graph, start=start, time_limit=0)
    assert (found.choices, found.optimal) == (start, False)


def test_random_windows_improve_an_unfinished_part_repeatably(monkeypatch):
    def nothing_new(problem, choice, *_):
        return problem._replace(options=[[option] for option in choice])

    monkeypatch.setattr(search, "supported", nothing_new)
    monkeypatch.setattr(search, "pinned", lambda *_: [])
    graph = pairings(31, seed=2)
    found = extract(graph, time_limit=600)
    assert not found.optimal
    assert extract(graph, time_limit=600) == found
    monkeypatch.setattr(search, "MAX_DRAWS", 0)
    assert found.cost < extract(graph, time_limit=600).cost


def test_layers_tied_by_one_optional_class_are_still_solved(monkeypatch):
    monkeypatch.setattr(search, "MAX_DRAWS", 0)
    layer, count, hub = pairings(9, seed=1), 20, 10_000
    nodes, roots = [ENode(hub, (), 0.001)], []
    for shift in range(0, 100 * count, 100):
        roots += [root + shift for root in layer.roots]
        for eclass, children, cost, _ in layer.nodes:
            below = tuple(child + shift for child in children)
            nodes.append(ENode(eclass + shift, below if eclass in layer.roots else (hub,), cost))
    expected = count * extract(layer, time_limit=600).cost + 0.001
    assert extract(CostGraph(nodes, roots), time_limit=600).cost == pytest.approx(expected)


def test_more_effort_follows_when_the_first_is_not_enough(monkeypatch):
    monkeypatch.setattr(search, "BRANCH_OPTIONS", 30)
    assert not extract(pairings(7), time_limit=600).optimal
    assert extract(pairings(7), time_limit=600, effort=math.inf).optimal


def test_no_roots_need_nothing():
    found = extract(CostGraph([ENode(0, (), 1)], []), time_limit=60)
    assert (found.choices, found.cost, found.optimal) == ({}, 0, True)


@pytest.mark.parametrize("nodes", [[], [ENode(7, (8,), 1)], [ENode(7, (7,), 1)]])
def test_a_root_that_cannot_be_computed_is_named(nodes):
    with pytest.raises(NoAcyclicChoiceError, match="root e-class 7"):
        extract(CostGraph(nodes, [7]), time_limit=60)


@pytest.mark.parametrize("cost", [-1, math.inf, math.nan])
def test_a_bad_cost_is_named(cost):
    with pytest.raises(ValueError, match=r"node 0 \('mm'\) costs"):
        extract(CostGraph([ENode(0, (), cost, "mm")], [0]), time_limit=60)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": {0: 0}}, "e-class 1 but names no node"),
        ({"start": {0: 0, 1: 0}}, "e-class 1 but names no node"),
        ({"start": {0: 0, 1: 1}}, "start has a cycle"),
        ({"time_limit": math.nan}, "time_limit"),
        ({"effort": 0}, "effort"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    graph = CostGraph([ENode(0, (1,), 1), ENode(1, (0,), 1), ENode(1, (), 1)], [0])
    with pytest.raises(ValueError, match=message):
        extract(graph, **{"time_limit": 60, **settings})


def test_a_failure_of_highs_is_raised(monkeypatch):
    monkeypatch.setattr(highspy.Highs, "run", lambda self: highspy.HighsStatus.kError)
    with pytest.raises(SolverError, match="HiGHS failed"):
        extract(pairings(7), time_limit=60)


def test_the_callers_own_highs_threads_are_undisturbed():
    def own_solve():
        highs = highspy.Highs()
        highs.silent()
        highs.setOptionValue("threads", 2)
        highs.addVar(0, 1)
        return highs.run()

    def interleave():
        return own_solve(), extract(pairings(7), time_limit=60).optimal, own_solve()

    with ThreadPoolExecutor(1) as thread:
        ok = highspy.HighsStatus.kOk
        assert thread.submit(interleave).result() == (ok, True, ok)


def solve_pairings(count):
    return extract(pairings(count), time_limit=60)


def test_threads_and_forked_children_agree():
    expected = solve_pairings(7)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(solve_pairings, [7] * 4)) == [expected] * 4
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(solve_pairings, [7]).get(timeout=120) == expected


def test_the_solvers_do_not_import_torch():
    check = "import sys, eqsat_fx.extract.serialize; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
