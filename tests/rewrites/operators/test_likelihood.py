"""The loss's own terms, run in place of the call that they translate."""

import pytest
import torch
import torch.nn.functional as F

from eqsat_fx import engine
from eqsat_fx.encode.original import Original
from tests.oracle import differences
from tests.rebuilt import Optimized


@pytest.fixture(autouse=True)
def translations_win(monkeypatch):
    def price(egraph, *args, price=engine.price, **kwargs):
        priced = price(egraph, *args, **kwargs)
        for i, (node, term) in enumerate(zip(priced.graph.nodes, priced.terms, strict=True)):
            priced.graph.nodes[i] = node._replace(cost=node.cost + isinstance(term.op, Original))
        return priced

    monkeypatch.setattr(engine, "price", price)
    monkeypatch.setattr(engine, "never_much_worse", lambda choice, *_: choice)


def assert_translated(shape, ignored=0.3, weighted=False, dtype=torch.float32, **keywords):
    def loss(x, labels, weight):
        return F.cross_entropy(x, labels, weight if weighted else None, **keywords)

    def make():
        classes, rows = shape[len(shape) > 1], shape[:-1][:1] + shape[2:]
        labels = torch.randint(classes, rows).masked_fill(torch.rand(rows) < ignored, -100)
        x = torch.randn(shape, dtype=dtype, requires_grad=True)
        return loss, [x, labels, torch.rand(classes, dtype=dtype)]

    optimized = Optimized()
    assert differences(make, optimized, True) == []
    assert optimized.operators["gather"] and not optimized.operators["cross_entropy_loss"]


@pytest.mark.parametrize(
    ("shape", "reduction", "weighted"),
    [
        ((9, 5), "mean", False),
        ((9, 5), "none", True),
        ((3, 5, 4), "none", False),
        ((2, 5, 3, 4), "mean", True),
        ((5,), "sum", False),
    ],
)
def test_cross_entropy(shape, reduction, weighted):
    assert_translated(shape, weighted=weighted, reduction=reduction)


@pytest.mark.parametrize(("reduction", "ignored"), [("none", 0.3), ("mean", 0.3), ("mean", 1)])
def test_label_smoothing(reduction, ignored):
    assert_translated((9, 5), ignored, reduction=reduction, label_smoothing=0.1)


def test_half_precision():
    assert_translated((9, 5), dtype=torch.bfloat16)


@pytest.mark.parametrize("label", [5, -1])
def test_a_label_out_of_range_raises(label):
    x, labels = torch.randn(3, 5, requires_grad=True), torch.tensor([0, 1, 2])
    optimized = Optimized()
    optimized(lambda x, labels: F.cross_entropy(x, labels))(x, labels)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        optimized.result.module(x, torch.tensor([0, label, 2]))
