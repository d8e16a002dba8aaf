"""Soft caps and windows on flex_attention. Uncompiled, that operator ignores its block tables, so
those are checked on their own, and one test goes through Inductor."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import eqsat_fx
from eqsat_fx import pipeline
from eqsat_fx.options import Options
from eqsat_fx.rewrites.analyses.bands import Band
from eqsat_fx.rewrites.attention.flex import BLOCK, _blocks
from eqsat_fx.rewrites.target.local import kernels_of
from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt

FLEX = torch.ops.higher_order.flex_attention
LOWEST = torch.finfo(torch.float32).min
on_cpu = pytest.mark.skipif(
    "flex_attention" not in kernels_of(torch.device("cpu")),
    reason="Inductor has no flex_attention here",
)


def favouring_flex(op):
    return 0 if op.name == "flex_attention" else op.seconds * (1 + 1000 * (op.kernels > 0))


def flex_calls(*modules):
    return [node for module in modules for node in module.graph.nodes if node.target is FLEX]


def kept_by(module, call, rows, keys):
    mask_mod = getattr(module, call.args[4][-1].target)
    return mask_mod(None, None, torch.arange(rows)[:, None], torch.arange(keys))


def distance(q, k):
    rows, keys = q.size(-2), k.size(-2)
    i, j = (torch.arange(n, device=q.device) for n in (rows, keys))
    return i.unsqueeze(1) + (keys - rows) - j


def window(q, k, size=40):
    return (distance(q, k) >= 0) & (distance(q, k) < size)


def outside(q, k):
    return window(q, k).logical_not()


def capped(q, k):
    return (q @ k.mT / 8).tanh() * 2


def plain(q, k):
    return q @ k.mT / 4


def triangles(q, k):
    return torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device).tril().triu(-39)


def case(scores, rows=150, keys=150, key_heads=2, dtype=torch.float32, grad=False):
    """The second batch item of `padded` has no key at all, and the first is padded on the left."""

    def fn(q, k, v, padded):
        k, v = (x.repeat_interleave(2 // key_heads, 1) for x in (k, v))
        return scores(q, k, padded).softmax(-1) @ v

    def make():
        shapes = (2, 2, rows, 16), (2, key_heads, keys, 16), (2, key_heads, keys, 32)
        padded = torch.arange(keys) < torch.tensor([60, keys]).view(2, 1, 1, 1)
        return fn, [*(torch.randn(s, dtype=dtype, requires_grad=grad) for s in shapes), padded]

    return make


def filled(scores, hidden, value=-math.inf):
    return scores.masked_fill(hidden, value)


VARIANTS = {
    "cap": lambda q, k, p: capped(q, k),
    "cap, causal": lambda q, k, p: filled(capped(q, k), distance(q, k) < 0),
    "cap, window": lambda q, k, p: filled(capped(q, k), outside(q, k), LOWEST),
    "cap, rows of -inf": lambda q, k, p: filled(capped(q, k), p | outside(q, k)),
    "cap, rows of finfo.min": lambda q, k, p: filled(capped(q, k), p | outside(q, k), LOWEST),
    "cap, rows of added -1e9": lambda q, k, p: capped(q, k) + (p | outside(q, k)) * -1e9,
    "cap, rows filled with -1e4": lambda q, k, p: filled(capped(q, k), p, -1e4),
    "window": lambda q, k, p: filled(plain(q, k), outside(q, k)),
    "window, added": lambda q, k, p: plain(q, k) + torch.where(window(q, k), 0, -1e4),
    "window, triangles": lambda q, k, p: filled(plain(q, k), ~triangles(q, k)),
    "window, both sides": lambda q, k, p: filled(plain(q, k), distance(q, k).abs() > 20),
    "window, bias": lambda q, k, p: filled(plain(q, k) - distance(q, k) / 8, outside(q, k), -1e9),
    "window, rows of -inf": lambda q, k, p: filled(filled(plain(q, k), p), outside(q, k)),
}


@on_cpu
@pytest.mark.parametrize("name", VARIANTS)
def test_variant_runs_on_flex_attention_and_equals_eager(name):
    backend = Rebuilt(cost=favouring_flex)
    assert not differences(case(VARIANTS[name]), backend, grad=False)
    assert len(flex_calls(*backend.graphs)) == 1


@on_cpu
@pytest.mark.parametrize("name", ["window", "window, added", "window, both sides"])
def test_a_proved_window_needs_no_mask_in_memory(name):
    backend = Rebuilt(cost=favouring_flex)
    assert not differences(case(VARIANTS[name], 130, 190, key_heads=1), backend, grad=False)
    (call,) = flex_calls(*backend.graphs)
    q, k = torch.zeros(130, 1), torch.zeros(190, 1)
    kept = VARIANTS[name](q, k, None) == 0
    assert torch.equal(kept_by(backend.graphs[0], call, 130, 190), kept)
    assert not call.args[7]
    assert call.args[1].meta["val"].numel() == 2 * 190 * 16, "the shared keys were copied"


@on_cpu
def test_a_window_given_to_the_fused_kernel():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, window(q, k))

    backend = Rebuilt(cost=favouring_flex)
    assert not differences(lambda: (fn, list(torch.randn(3, 1, 2, 150, 16))), backend, grad=False)
    assert flex_calls(*backend.graphs)


REFUSED = {
    "causal": case(lambda q, k, p: filled(plain(q, k), distance(q, k) < 0)),
    "mask is an input": case(lambda q, k, p: filled(plain(q, k), p)),
    "fill has weight": case(lambda q, k, p: filled(capped(q, k), outside(q, k), -3.0)),
    "row beyond the window": case(VARIANTS["window"], rows=190),
    "float64": case(VARIANTS["cap"], dtype=torch.float64),
    "short": case(VARIANTS["cap"], 20, 20),
    "training": case(VARIANTS["cap"], grad=True),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    backend = Rebuilt(cost=favouring_flex)
    assert not differences(REFUSED[name], backend, grad=name == "training")
    assert not flex_calls(*backend.graphs)


def test_refused_for_symbolic_sizes():
    backend = Rebuilt(dynamic=True, cost=favouring_flex)
    assert not differences(case(VARIANTS["cap"]), backend, grad=False)
    assert not flex_calls(*backend.graphs)


def test_refused_without_inductor():
    optimized = Optimized(cost=favouring_flex)
    assert not differences(case(VARIANTS["cap"]), optimized, grad=False)
    assert not flex_calls(optimized.result.module)


def test_block_tables_cover_the_band_and_nothing_else():
    edges = (-400, -257, -128, -127, -1, 0, 1, 127, 128, 255, 400)
    for rows, keys, low, high in product((128, 300), (256, 390), edges, edges):
        if low > high:
            continue
        band = Band(rows, keys, low, high)
        offset = torch.arange(keys) - torch.arange(rows)[:, None]
        kept = (low <= offset) & (offset <= high)
        visited = 0
        tables = zip(*(x[0, 0].tolist() for x in _blocks(band, kept.device)))
        for strip, (count, partial, whole_count, whole) in zip(kept.split(BLOCK), tables):
            blocks, listed = strip.split(BLOCK, 1), partial[:count] + whole[:whole_count]
            assert count >= 0 and len(listed) == len(set(listed)), band
            assert set(listed) >= {n for n, block in enumerate(blocks) if block.any()}, band
            assert all(blocks[n].all() for n in whole[:whole_count]), band
            visited += sum(blocks[n].numel() for n in listed)
        if band.reaches_every_row:
            assert kept.any(1).all() and visited == band.visited(BLOCK), band


def chosen(name, length, device, dtype=torch.float32):
    """What the analytic model makes of a variant, on fake tensors."""

    def fn(q, k, v):
        return VARIANTS[name](q, k, None).softmax(-1) @ v

    with FakeTensorMode():
        shape = (1, 8, length, 64)
        args = [torch.empty(shape, device=device, dtype=dtype) for _ in "qkv"]
        module = make_fx(fn, pre_dispatch=True)(*args)
    job = pipeline.Job(module, "inference", for_inductor=True, portable=False)
    return fx.GraphModule(module, pipeline.run(job, Options(strict=True))[0])


@on_cpu
@pytest.mark.parametrize(
    "name, length, wins",
    [
        ("window", 256, False),
        ("window", 4096, True),
        ("cap", 1024, False),
        ("cap, causal", 2048, True),
    ],
)
def test_cost_decides(name, length, wins, without_native):
    assert bool(flex_calls(chosen(name, length, "cpu"))) == wins


@pytest.mark.parametrize("name", ["cap", "window"])
def test_on_cuda(name, monkeypatch):
    # torch's rule for the result's strides calls `copy_`, which a build without CUDA refuses.
    monkeypatch.setattr(torch.Tensor, "copy_", lambda self, other: self)
    assert flex_calls(chosen(name, 8192, "cuda", torch.bfloat16))


@pytest.mark.parametrize("name", ["cap, window", "window, bias", "cap, rows of finfo.min"])
def test_gradients(name, monkeypatch):
    """Only CUDA has a compiled backward. A CPU stands in for it, on the uncompiled operator."""
    monkeypatch.setattr("eqsat_fx.rewrites.rules.flex._require_device", lambda *_: None)
    backend = Rebuilt(cost=favouring_flex)
    assert not differences(case(VARIANTS[name], grad=True), backend, grad=True)
    (call,) = flex_calls(*backend.graphs)
    assert call.args[6]["OUTPUT_LOGSUMEXP"]


def test_training_applies_a_scale_that_is_no_power_of_two_once(monkeypatch):
    monkeypatch.setattr("eqsat_fx.rewrites.rules.flex._require_device", lambda *_: None)
    make, backend = (
        case(lambda q, k, _: (q @ k.mT / 7).tanh(), grad=True),
        Rebuilt(cost=favouring_flex),
    )
    assert not differences(make, backend, grad=True)
    assert flex_calls(*backend.graphs)


@on_cpu
def test_through_inductor():
    """Packed projections, ragged blocks, a mask built in the graph, rows with no key, NaNs."""

    def fn(packed, padded):
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        return VARIANTS["cap, rows of -inf"](q, k, padded).softmax(-1) @ v

    def make():
        padded = torch.arange(420) < torch.tensor([0, 200]).view(2, 1, 1, 1)
        packed = torch.randn(2, 420, 3, 2, 16)
        packed[0, 300, 0, 0, 0] = packed[0, 150, 1, 1, 0] = math.nan
        return fn, [packed, padded]

    def compiled(fn):
        options = {"strict": True, "cost": favouring_flex}
        return torch.compile(fn, backend="eqsat", options=options)

    assert not differences(make, compiled, grad=False)
    assert any("flex_attention" in rewrite.rules for rewrite in eqsat_fx.reports()[-1].rewrites)
