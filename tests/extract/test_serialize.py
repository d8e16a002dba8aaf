"""The egraph-serialize format: round trips, solving a file, and what a bad file is told."""

import json
import math

import pytest

from eqsat_fx.extract.graph import CostGraph, ENode, NoAcyclicChoiceError
from eqsat_fx.extract.serialize import extract_file, read, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.json"


def one_node(**fields):
    return {"nodes": {"a": {"op": "x", "eclass": "A", **fields}}, "root_eclasses": ["A"]}


def test_a_child_stands_for_its_class_and_cost_defaults_to_one(path):
    nodes = {
        "add": {"op": "+", "eclass": "sum", "children": ["dear", "dear"], "cost": 2},
        "dear": {"op": "x", "eclass": "term", "cost": 9},
        "cheap": {"op": "y", "eclass": "term"},
    }
    path.write_text(json.dumps({"nodes": nodes, "root_eclasses": ["sum"], "class_data": {}}))
    assert extract_file(path, 60) == {"cost": 3, "choices": {"sum": "add", "term": "cheap"}}


def test_round_trip(path):
    nodes = [ENode(0, (), 1e-10, "x"), ENode(1, (0, 0), 0.5, "×"), ENode(0, (1,), 0.0, "slice")]
    write(CostGraph(nodes, [1]), path)
    assert read(path).graph == CostGraph(nodes, [1])


def test_a_class_with_no_node_stays_unusable(path):
    write(CostGraph([ENode(5, (9,), 1), ENode(5, (), 4)], [5]), path)
    assert extract_file(path, 60) == {"cost": 4, "choices": {"5": "1"}}


def test_no_acyclic_choice_names_the_files_class(path):
    path.write_text(json.dumps(one_node(children=["a"])))
    with pytest.raises(NoAcyclicChoiceError, match="root e-class 'A'"):
        extract_file(path, 60)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b"", "not valid JSON"),
        (b"\x80\x81", "not valid JSON"),
        ([], '"nodes"'),
        ({"nodes": []}, '"nodes"'),
        ({"nodes": {"a": 3}}, "node 'a' must be an object"),
        (one_node(eclass=None), '"eclass"'),
        (one_node(children="a"), "must be a list"),
        (one_node(children=["b"]), "child 'b' of node 'a'"),
        (one_node(children=[[]]), r"child \[\] of node 'a'"),
        *[(one_node(cost=c), "node 'a' costs") for c in (-1, "1", None, True, math.nan, 10**400)],
        ({**one_node(), "root_eclasses": []}, "root_eclasses"),
        ({**one_node(), "root_eclasses": ["B"]}, "root 'B'"),
    ],
)
def test_a_malformed_file_is_told_why(path, document, message):
    path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
    with pytest.raises(ValueError, match=message) as caught:
        read(path)
    assert str(path) in str(caught.value)
