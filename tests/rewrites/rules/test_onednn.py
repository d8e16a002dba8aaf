"""Matmuls on oneDNN: where they are chosen, and that they equal torch's own."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils import checkpoint

from eqsat_fx.options import Options
from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt
from tests.soundness.tensors import LAYOUTS, laid_out

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def mlp(x, a, b, bias):
    return F.linear(F.linear(x, a, bias).tanh(), b) / 16


def mlp_inputs(rows=256, dtype=torch.float32):
    shapes = (2, rows, 256), (320, 256), (256, 320), (320,)
    return [(torch.randn(shape, dtype=dtype) / 16).requires_grad_() for shape in shapes]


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


def test_through_inductor_at_any_length(onednn, without_native):
    compiled = torch.compile(torch.matmul, backend="eqsat", options={"strict": True})
    for length in (600, 5, 530):
        args = torch.randn(length, 128), torch.randn(128, 256) / 8
        torch._dynamo.mark_dynamic(args[0], 0)
        with torch.compiler.set_stance("default" if length == 600 else "fail_on_recompile"):
            compiled(*args)
            got, called = calls_onednn(lambda args=args: compiled(*args))
        torch.testing.assert_close(got, torch.matmul(*args))
        assert called == (length > 5)


def test_it_can_be_timed(onednn, tmp_path, monkeypatch):
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))
    assert differences(lambda: (mlp, mlp_inputs()), Rebuilt(cost="measured"), False) == []


def test_the_name_of_the_retired_attention_changes_nothing():
    assert Options(skip=["onednn_attention"]).selected() == Options().selected()
    assert Options(rules=["onednn_attention"]).selected() == []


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


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stored_call_of_the_attention_still_runs(layout):
    shapes = (2, 4, 7, 8), (2, 2, 20, 8), (2, 2, 20, 8), (2, 1, 7, 20)
    args = [laid_out(torch.randn(shape), layout) for shape in shapes]
    got = torch.ops.eqsat.onednn_attention(*args, False, 0.1)
    want = F.scaled_dot_product_attention(*args, scale=0.1, enable_gqa=True)
    torch.testing.assert_close(got, want)
