import time

import networkx as nx
import pytest
import torch

import eqsat_fx


def chain(a, b, c):
    return (a @ b @ c).sin() + (a @ (b @ c)).cos()


@pytest.fixture
def inputs():
    return [torch.randn(shape, dtype=torch.float64) for shape in [(64, 4), (4, 64), (64, 4)]]


@pytest.fixture
def egraph(inputs):
    with eqsat_fx.explore(chain, *inputs, options={"numerics": "fast"}) as egraph:
        yield egraph


def test_steps_prove_two_nodes_equal_and_lower_the_cost(egraph, inputs):
    written = egraph.extract()
    assert not egraph.equal("matmul_1", "matmul_3") and not egraph.rebuild().report.rewrites
    first = egraph.step()
    iterations = [first, *egraph.saturate()]
    assert egraph.step() is None
    assert egraph.equal("matmul_1", "matmul_3") and not egraph.equal("sin", "cos")
    assert egraph.extract() < written

    result = egraph.rebuild()
    torch.testing.assert_close(result.module(*inputs), chain(*inputs))
    at_once = eqsat_fx.optimize(chain, inputs, strict=True, numerics="fast").report
    assert result.report.after == at_once.after and list(at_once.iterations) == iterations


def test_alternatives_have_costs_and_lead_to_their_operands(egraph):
    egraph.saturate()
    assert not any(x.chosen for x in egraph.alternatives("matmul_1"))
    egraph.extract()
    written = {x.node: x for x in egraph.alternatives("matmul_1") if x.node}
    assert written["matmul_1"].cost > written["matmul_3"].cost > 0
    assert written["matmul_3"].chosen and not written["matmul_1"].chosen
    assert egraph.alternatives(written["matmul_3"].operands[1])[0].node == "matmul_2"
    (sin,) = egraph.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    assert egraph.alternatives(sin) == egraph.alternatives("sin")


def test_a_picture_goes_as_deep_as_asked(egraph):
    near, far = (egraph.draw("sin", depth)._repr_svg_() for depth in (1, 2))
    assert near.startswith("<svg") and "%matmul_1" in near and "%c<" not in near
    assert "%c<" in far and "%cos" not in far


def test_networkx_gets_the_whole_egraph(egraph):
    egraph.saturate()
    graph = egraph.to_networkx()
    assert nx.is_bipartite(graph)
    members = list(graph.successors(("eclass", egraph.eclass("matmul_1"))))
    assert [graph.nodes[x] for x in members] == [
        x._asdict() for x in egraph.alternatives("matmul_1")
    ]
    assert ("eclass", egraph.eclass("a")) in nx.descendants(graph, graph.graph["root"])


def test_why_not_gives_each_rules_reason():
    q = torch.randn(2, 8, 4)
    with eqsat_fx.explore(lambda q: (q @ q.mT).softmax(-2) @ q, q) as egraph:
        egraph.saturate()
        assert "does not sum over" in egraph.why_not("matmul_1")["attend"]


def test_time_between_steps_does_not_count(egraph, monkeypatch):
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 3600)
    assert egraph.saturate() and egraph.rebuild().report.stopped_by is None


def test_an_unknown_node_gets_a_suggestion(egraph):
    with pytest.raises(ValueError, match="Did you mean 'matmul_1'"):
        egraph.alternatives("matmul-1")
    with pytest.raises(ValueError, match="no e-class 999"):
        egraph.draw(999)
