"""The bodies of checkpoints get the forward stage, and are still computed again."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from eqsat_fx.backend.checkpoints import extents
from eqsat_fx.choose import limits
from eqsat_fx.rewrites.terms.tensors import storages
from tests.checking import NewReports, attend, block_inputs, check
from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.rewrites.liveness import padded
from tests.rewrites.liveness.test_dropout import dropping
from tests.rewrites.rules.test_loss import favouring_blocks

checkpointed = partial(checkpoint, use_reentrant=False)


def saved(rebuilt):
    """The activations that the forward hands to the backward."""
    graph = rebuilt.graphs[0].graph
    outputs = graph.output_node().all_input_nodes[1:]
    given = storages([x.meta["val"] for x in graph.find_nodes(op="placeholder")])
    values = (x.meta["val"] for x in outputs if set(given).isdisjoint(storages(x.meta["val"])))
    return [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim()]


def test_a_stack_runs_packed_and_saves_one_value_for_each_checkpoint(monkeypatch):
    def stack(x, mask, *weights):
        for pair in zip(weights[::2], weights[1::2]):
            x = checkpointed(padded.encoder, x, mask, *pair)
        return (x * mask[..., None]).sum(1)

    monkeypatch.setattr(limits, "FULL_TOLERANCE", 1.5)
    rebuilt = Rebuilt()
    compiled = rebuilt(stack)
    for name, mask in padded.masks().items():
        make = lambda mask=mask: (stack, padded.inputs(mask))  # noqa: E731
        assert not differences(make, lambda _: compiled, grad=True), name
    assert rebuilt.compiles == 1 and all(padded.matmul_rows(rebuilt))
    assert len(saved(rebuilt)) <= 2


def test_dropout_is_fused_and_the_backward_draws_the_same_masks(one_build):
    def body(q, k, v):
        return F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.3), 0.2)

    options = {"strict": True, "fx_graph_cache": False}
    compiled = torch.compile(lambda *x: checkpointed(body, *x), backend="eqsat", options=options)
    q, k, v = (torch.randn(2, 2, 128, 32, requires_grad=True) for _ in range(3))
    reports, kept = NewReports(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        out = compiled(q, k, v)
    incoming = torch.randn_like(out)
    (gradient,) = torch.autograd.grad(out, v, incoming)
    # The result is linear in v, so these agree only under the same masks.
    torch.testing.assert_close((gradient * v).sum(), (out * incoming).sum(), rtol=1e-4, atol=1e-3)
    assert (out == 0).float().mean().item() == pytest.approx(0.2, abs=0.02)
    assert "fuse_attention" in reports.rules
    assert sum(x.numel() >= q.numel() for x in kept) == 3


def test_dropout_on_packed_rows_is_replayed(monkeypatch):
    def layer(x, mask, *weights):
        out = checkpointed(padded.encoder, x, mask, *weights, attend=dropping, dropout=0.2)
        return (out * mask[..., None]).sum(1)

    monkeypatch.setattr(limits, "FULL_TOLERANCE", 1.5)
    rebuilt = Rebuilt(stages=["forward"])
    compiled = rebuilt(layer)
    x, mask, *weights = padded.inputs(padded.masks()["holes"], layers=1)
    x, *weights = (t.detach().double().requires_grad_() for t in (x, *weights))

    def loss(x):
        torch.manual_seed(1)
        return compiled(x, mask, *weights).sin().sum()

    direction = torch.randn_like(x)
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    (gradient,) = torch.autograd.grad(loss(x), x)
    torch.testing.assert_close((gradient * direction).sum(), slope, rtol=1e-5, atol=1e-5)
    assert all(padded.matmul_rows(rebuilt))
    # The zeros that the result is unpacked into lie outside the checkpoint.
    assert all(type(x.size(0)) is int for x in saved(rebuilt))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def writes_to_a_result(x):
    doubled, view, out = checkpointed(lambda y: (z := y * 2, z.mT, attend(y, y, y)), x)
    doubled.add_(1)
    return view + (x * 2).mT, out


def without_gradients(x):
    with torch.no_grad():
        target = checkpointed(attend, x, x, x)
    return checkpointed(attend, x, x, x) - 2 * target


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = checkpointed(torch.matmul, x, x.mT)
    return y, checkpointed(attend, x, x, x)


@pytest.mark.parametrize(
    ("function", "opens"),
    [
        (writes_to_a_result, True),
        (without_gradients, True),
        (under_autocast, True),
        (lambda x: checkpointed(lambda y: (y, y.mT, attend(y, y, y)), x), True),
        (lambda x: checkpointed(lambda y: Reversed.apply(attend(y, y, y)), x), False),
    ],
)
def test_modes_writes_and_aliases_hold_across_the_edge(function, opens):
    reports = NewReports()
    check(function, lambda: block_inputs()[:1], fires=None, stages=["forward"])
    assert ("fuse_attention" in reports.rules) == opens


def test_a_loss_is_not_blocked_where_it_would_run_twice(small_blocks):
    def loss(x, w, labels):
        return F.cross_entropy(x @ w.T, labels)

    given = torch.randn(18, 8), torch.randn(37, 8, requires_grad=True), torch.arange(18)
    for function, calls in ((loss, 1), (lambda *x: checkpointed(loss, *x) / 2, 0)):
        rebuilt = Rebuilt(stages=["forward"], cost=favouring_blocks)
        rebuilt(function)(*given)
        assert rebuilt.operators["blocked_loss"] == calls


def test_the_caches_are_told_where_the_checkpoints_are():
    found = []

    def backend(module, _):
        found.append(extents(module.graph))
        return module

    for function in (lambda x: checkpointed(torch.sin, x).cos(), lambda x: x.sin().cos()):
        torch.compile(function, backend=backend)(torch.ones(2, requires_grad=True))
    assert found[0] and not found[1]


def test_a_constant_may_be_handed_to_a_checkpoint():
    @torch._dynamo.assume_constant_result
    def table():
        return torch.full((4, 4), 2.0)

    def fn(x):
        constant = table()
        return checkpoint(lambda y: y @ constant, x, use_reentrant=False)

    x = torch.randn(4, 4, requires_grad=True)
    torch.testing.assert_close(Rebuilt()(fn)(x), fn(x))
