"""Matmuls and attention on oneDNN: where they are chosen, and that they equal torch's own."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils import checkpoint

from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt
from tests.soundness.tensors import LAYOUTS, laid_out

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def mlp(x, a, b, bias):
    return F.linear(F.linear(x, a, bias).tanh(), b) / 16


def mlp_inputs(rows=256, dtype=torch.float32):
    shapes = (2, rows, 256), (320, 256), (256, 320), (320,)
    return [(torch.randn(shape, dtype=dtype) / 16).requires_grad_() for shape in shapes]


def attention(q, k, v, keep):
    future = torch.ones(q.size(2), k.size(2), dtype=torch.bool).triu(1)
    return (q @ k.mT / 8).masked_fill(future | ~keep, -math.inf).softmax(-1) @ v


def attention_inputs(length=600):
    keep = torch.arange(length) >= torch.tensor([0, 37]).view(2, 1, 1, 1)
    return [*(torch.randn(2, 2, length, 64) for _ in range(3)), keep]


def calls_onednn(call):
    with torch.profiler.profile() as profile:
        result = call()
    return result, any(x.name == "mkldnn::_linear_pointwise" for x in profile.events())


@pytest.mark.parametrize(("training", "count"), [(False, 2), (True, 6)])
def test_large_matmuls_run_on_onednn(onednn, training, count):
    rebuilt = Rebuilt()
    assert differences(lambda: (mlp, mlp_inputs()), rebuilt, training) == []
    assert rebuilt.operators["onednn_matmul"] == count


@pytest.mark.parametrize(
    ("wrap", "given"),
    [
        (Rebuilt(), {"rows": 8}),
        (Rebuilt(), {"dtype": torch.float64}),
        (Rebuilt(skip=["onednn"]), {}),
        (Rebuilt(numerics="exact"), {}),
        (Optimized(), {}),
        (Optimized(custom_ops=True), {}),
    ],
)
def test_other_matmuls_stay(onednn, wrap, given):
    assert differences(lambda: (mlp, mlp_inputs(**given)), wrap, False) == []
    assert not wrap.operators["onednn_matmul"]


def test_matmuls_stay_on_other_cpus():
    rebuilt = Rebuilt()
    rebuilt(mlp)(*mlp_inputs())
    assert rebuilt.graphs and not rebuilt.operators["onednn_matmul"]


@pytest.mark.parametrize("cost", ["model", "measured"])
def test_both_through_inductor_at_any_length(onednn, without_native, cost, tmp_path, monkeypatch):
    def block(q, k, v, keep, w):
        return attention(q, k, v, keep).transpose(1, 2).flatten(2) @ w

    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))
    compiled = torch.compile(block, backend="eqsat", options={"strict": True, "cost": cost})
    for length in (600, 5, 530)[: 3 if cost == "model" else 1]:
        args = *attention_inputs(length), torch.randn(128, 256) / 8
        for x, dim in zip(args, (2, 2, 2, 3) if cost == "model" else ()):
            torch._dynamo.mark_dynamic(x, dim)
        with torch.compiler.set_stance("default" if length == 600 else "fail_on_recompile"):
            compiled(*args)
            got, called = calls_onednn(lambda args=args: compiled(*args))
        torch.testing.assert_close(got, block(*args), equal_nan=True)
        assert called == (length > 5) or cost == "measured"


def test_attention_keeps_wholly_masked_rows(onednn, without_native):
    rebuilt = Rebuilt()
    assert differences(lambda: (attention, attention_inputs()), rebuilt, False) == []
    assert rebuilt.operators["onednn_attention"] == 1


def test_training_keeps_the_kernel_that_has_a_backward(onednn):
    def make():
        args = [x.requires_grad_() for x in attention_inputs()[:3]]
        return F.scaled_dot_product_attention, args

    rebuilt = Rebuilt()
    assert differences(make, rebuilt, True) == []
    assert not rebuilt.operators["onednn_attention"]


@pytest.mark.parametrize("saved", [None, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]])
def test_checkpointing_saves_what_it_did(onednn, saved):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts(saved)

    def layers(x, *weights):
        policy = {"context_fn": contexts} if saved else {}
        for _ in range(2):
            x = checkpoint.checkpoint(mlp, x, *weights, use_reentrant=False, **policy)
        return x

    def activations(rebuilt):
        assert differences(lambda: (layers, mlp_inputs()), rebuilt, True) == []
        values = [x.meta["val"] for x in rebuilt.graphs[0].graph.output_node().all_input_nodes]
        return sum({x.untyped_storage()._cdata: x.numel() for x in values}.values())

    ours = Rebuilt()
    assert activations(ours) == activations(Rebuilt(skip=["onednn"]))
    assert ours.operators["onednn_matmul"]


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_matmul_takes_any_strides(batch):
    shapes = (*batch, 200, 130), (*batch, 130, 210), (210,)
    for layouts in itertools.product(LAYOUTS, repeat=3):
        x, w, bias = (laid_out(torch.randn(s) / 8, layout) for s, layout in zip(shapes, layouts))
        torch.testing.assert_close(torch.ops.eqsat.onednn_matmul(x, w, bias), x @ w + bias)


@pytest.mark.parametrize("sizes", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (256, 256, 256)])
def test_the_matmul_takes_any_sizes_and_ignores_autocast(sizes):
    x, w = torch.randn(sizes[:2]) / 8, torch.randn(sizes[1:]) / 8
    with torch.autocast("cpu"):
        got, called = calls_onednn(lambda: torch.ops.eqsat.onednn_matmul(x, w, None))
    torch.testing.assert_close(got, x @ w)
    assert called == (sizes[0] == 256)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(513, 513), (300, 700), (770, 280), (257, 257), (7, 20)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_attention_is_the_fused_kernel(causal, lengths, layout):
    rows, keys = lengths
    q, k, v = torch.randn(2, 4, rows, 64), *torch.randn(2, 2, 2, keys, 64)
    mask = torch.randn(2, 1, rows, keys)
    mask[0, 0, 3], mask[1, 0, 5] = -math.inf, torch.finfo().min
    q[0, 1, -1, 0] = math.nan
    args = [laid_out(x, layout) for x in (q, k, v, mask)]
    got, called = calls_onednn(lambda: torch.ops.eqsat.onednn_attention(*args, causal, 0.1))
    *dense, mask = (x.contiguous() for x in args)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    want, _ = kernel(*dense, 0.0, causal, attn_mask=mask, scale=0.1)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert called == (rows > 7)
