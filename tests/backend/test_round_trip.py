"""With no rules, the engine gives back the program and all that its nodes carry."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.utils.checkpoint import checkpoint

from eqsat_fx.pipeline import attempt
from tests.rebuilt import Rebuilt


@torch.library.custom_op("eqsat_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda ctx, gradient: 2 * gradient)


def mutating(x, state):
    before = state + x
    state.add_(1)
    y = x.clone()
    y[0] = 0
    return before + state * y


PROGRAMS = {
    "symbolic sizes": lambda x, _: x.reshape(x.shape[1], -1)[1:] / (x.shape[0] + 1),
    "several results": lambda x, _: (*x.split(2), *x.max(1), *torch.var_mean(x, 0)),
    "unknown": lambda x, _: torch.fft.rfft(x).abs().sort(0).values,
    "custom": lambda x, _: twice(x) + twice(x),
    "higher order": lambda x, s: torch.cond(s.sum() > 0, torch.sin, torch.cos, [x]),
    "checkpointed": lambda x, _: checkpoint(lambda y: y.sin().cos(), x, use_reentrant=False),
    "random": lambda x, _: F.dropout(x) + torch.rand_like(x) - torch.rand_like(x),
    "mutating": mutating,
}


def listing(graph):
    """Every node that runs or is read, with its arguments by name."""
    live = [node for node in graph.nodes if node.users or node.is_impure()]
    return [
        (node.name, node.op, node.target, fx.map_arg((node.args, node.kwargs), str))
        for node in live
    ], {node.name: {key: id(value) for key, value in node.meta.items()} for node in live}


@pytest.mark.parametrize("name", PROGRAMS)
def test_both_stages_keep_nodes_order_and_meta(name, monkeypatch):
    stages = []

    def compared(job, options):
        graph, report = attempt(job, options)
        (calls, meta), (want_calls, want_meta) = listing(graph), listing(job.module.graph)
        assert calls == want_calls
        assert meta == want_meta
        assert not report.rewrites
        stages.append(job.stage)
        return graph, report

    monkeypatch.setattr("eqsat_fx.pipeline.attempt", compared)
    compiled = Rebuilt(rules=[], dynamic=name == "symbolic sizes")(PROGRAMS[name])
    compiled(torch.randn(4, 6, requires_grad=True), torch.randn(4, 6))
    assert stages == ["forward", "joint"]
