"""Few queries read the keys and values before their projection, and are as exact as in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import eqsat_fx
from tests.oracle import differences
from tests.rebuilt import FUSED, Optimized, Rebuilt
from tests.rewrites.attention.attention_cases import ALLOWED, F32, excess, leaf

HEADS, WIDTH, ROPE, RANK, LENGTH = 4, 32, 16, 128, 512


def spelled_out(q, k, v):
    return (q @ k.mT * 0.1).softmax(-1) @ v


def decoding(attend, queries=1):
    def fn(q, latent, rope, up):
        k, v = F.linear(latent, up).view(1, -1, HEADS, 2 * WIDTH).transpose(1, 2).split(WIDTH, -1)
        return attend(q, torch.cat([k, rope.expand(1, HEADS, -1, ROPE)], -1), v)

    def make():
        shapes = (1, HEADS, queries, WIDTH + ROPE), (1, LENGTH, RANK), (LENGTH, ROPE)
        up = torch.randn(2 * HEADS * WIDTH, RANK) / RANK**0.5
        return fn, [*(leaf(*shape, dtype=F32) for shape in shapes), up.requires_grad_()]

    return make


def projects_every_key(rebuilt):
    nodes = [node for graph in rebuilt.graphs for node in graph.graph.nodes]
    shapes = [getattr(node.meta.get("val"), "shape", ()) for node in nodes]
    return any(LENGTH in shape and shape.numel() > 2 * LENGTH * RANK - 1 for shape in shapes)


@pytest.mark.parametrize(
    ("attend", "training"), [(spelled_out, True), (F.scaled_dot_product_attention, False)]
)
def test_latent_decoding_projects_the_query_and_the_result(attend, training):
    rebuilt = Rebuilt(["forward" if training else "joint"])
    assert not differences(decoding(attend), rebuilt, training)
    assert not projects_every_key(rebuilt) and rebuilt.operators["wide_matmul"] >= 2


def test_one_compile_serves_a_cache_that_grows():
    (fn, (q, _, _, up)), rebuilt = decoding(spelled_out)(), Rebuilt(check=False)
    compiled = rebuilt(fn)
    for length in (LENGTH, 2 * LENGTH + 1):
        latent, rope = torch.randn(1, length, RANK), torch.randn(length, ROPE)
        torch._dynamo.mark_dynamic(latent, 1)
        torch._dynamo.mark_dynamic(rope, 0)
        with torch.no_grad():
            torch.testing.assert_close(compiled(q, latent, rope, up), fn(q, latent, rope, up))
    rules = {rule for rewrite in eqsat_fx.reports()[-1].rewrites for rule in rewrite.rules}
    assert rebuilt.compiles == 1 and "reassociate" in rules


def test_many_queries_keep_the_projection():
    rebuilt = Rebuilt()
    assert not differences(decoding(spelled_out, queries=WIDTH), rebuilt, False)
    assert projects_every_key(rebuilt) and rebuilt.operators[FUSED] == 1


def test_a_portable_result_does_a_fraction_of_the_arithmetic():
    (fn, args), optimized = decoding(spelled_out)(), Optimized()
    assert not differences(lambda: (fn, args), optimized, True)
    with FlopCounterMode(display=False) as counter:
        optimized.result.module(*args)
    assert counter.get_total_flops() < 0.1 * 4 * LENGTH * RANK * HEADS * WIDTH


@pytest.mark.parametrize(("bias", "training"), [(False, False), (True, True)])
def test_pooling_by_learned_queries(bias, training):
    def make():
        attention = nn.MultiheadAttention(RANK, 2, bias=bias, batch_first=True)
        if bias:
            nn.init.normal_(attention.in_proj_bias)

        def fn(probe, x, hidden, *weights):
            return attention(probe, x, x, key_padding_mask=hidden, need_weights=False)[0]

        inputs = leaf(1, 2, RANK, dtype=F32), leaf(1, LENGTH, RANK, dtype=F32)
        return fn, [*inputs, torch.rand(1, LENGTH) < 0.1, *attention.parameters()]

    rebuilt = Rebuilt(["forward" if training else "joint"], check=False)
    assert not differences(make, rebuilt, training)
    assert not projects_every_key(rebuilt) and not rebuilt.operators[FUSED]


@pytest.mark.parametrize(("numerics", "is_accurate"), [("rounding", True), ("fast", False)])
def test_projections_that_cancel_a_large_offset(numerics, is_accurate):
    """Each takes the difference of two coordinates, which eager does exactly."""

    def make():
        fn, (q, latent, rope, up) = decoding(spelled_out)()
        pairs = F.one_hot(torch.randint(RANK, (2, len(up))), RANK).float()
        latent.data += 1e4 * torch.randn(LENGTH, 1)
        return fn, [q, latent, rope, (pairs[0] - pairs[1]).requires_grad_()]

    rebuilt = Rebuilt(["forward" if is_accurate else "joint"], numerics=numerics, check=False)
    assert (excess(make, rebuilt, is_accurate) <= ALLOWED) == is_accurate
    assert not projects_every_key(rebuilt)
