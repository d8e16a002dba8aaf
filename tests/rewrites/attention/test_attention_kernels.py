"""Each device's attention kernel gets only calls that it computes as well as eager does."""

from contextlib import nullcontext

import pytest
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx import pipeline
from eqsat_fx.choose.forecast import Difference
from eqsat_fx.options import Options
from eqsat_fx.rewrites.attention import cuda
from eqsat_fx.rewrites.conditions import Refusal
from eqsat_fx.rewrites.operators import native
from tests.oracle import differences
from tests.rebuilt import FUSED, Optimized, Rebuilt, operators
from tests.rewrites.attention import attention_cases as cases
from tests.rewrites.attention.attention_cases import ALLOWED, BF16, CASES, F32, excess, fusing, leaf
from tests.rewrites.attention.cuda_stand_in import standing_in
from tests.rewrites.rules.test_flex import favouring_flex, flex_calls

EFFICIENT, FLASH = (f"_scaled_dot_product_{name}_attention" for name in ("efficient", "flash"))
DEVICES = {"cpu": nullcontext, "cuda": standing_in}


OF_LAYOUT = ("many_windows", "views", "grouped")
"""Only CUDA's kernels are fussy about these."""
RUNS = [(name, "cuda") for name in CASES]
RUNS += [(name, "cpu") for name in CASES if not name.startswith(OF_LAYOUT)]


@pytest.mark.parametrize("name, device", RUNS)
def test_as_accurate_as_eager(name, device, monkeypatch):
    """Half precision is kept on torch's kernel, which needs the care."""
    monkeypatch.setattr(native, "builds", lambda kernel, dtype: dtype.itemsize >= 4)
    for training in (False, True):
        wrap = Rebuilt(cost=fusing, skip=["rows"])
        with DEVICES[device]():
            assert excess(CASES[name], wrap, training) <= ALLOWED
        assert any(name.endswith(("attention", FUSED)) for name in wrap.operators)
        assert device == "cpu" or not wrap.operators["masked_rows"]


def test_torchs_cpu_kernel_trains_a_filled_row_beside_an_added_mask():
    wrap = Optimized(cost=fusing, skip=["rows"])
    assert excess(CASES["an_empty_item_filled_after_an_added_mask"], wrap, True) <= ALLOWED
    assert wrap.operators[FUSED]


@pytest.mark.parametrize("dtype", [BF16, cases.F16], ids=str)
def test_torchs_cpu_kernel_trains_half_precision_on_rows_that_are_nearly_one_hot(dtype):
    """Its backward would take a row's mean gradient from the rounded result."""

    def make():
        k = torch.eye(16).repeat(2, 1, 1)
        q = 36 * k + torch.randn_like(k)
        args = [x.to(dtype).requires_grad_() for x in (q, k, torch.randn_like(k))]
        return lambda q, k, v: cases.wide(q @ k.mT / 4).softmax(-1).to(v.dtype) @ v, args

    wrap = Optimized(cost=fusing)
    assert excess(make, wrap, True) <= ALLOWED
    assert wrap.operators[FUSED]


@pytest.mark.parametrize("name", [x for x in CASES if x.startswith(("empty_rows", "alibi"))])
def test_as_accurate_on_live_keys_alone(name, without_native):
    def by_sequence(operation):
        return operation.flops * operation.name.endswith(("contract", "attention"))

    assert excess(CASES[name], Rebuilt(cost=by_sequence), True) <= ALLOWED


def test_keys_are_centred_alike_for_both_halves_of_a_joint_graph():
    wrap = Rebuilt(["joint"], cost=fusing)
    assert excess(CASES["keys_and_values_far_from_zero"], wrap, True) <= ALLOWED
    assert (wrap.operators[FUSED], wrap.operators[f"{FUSED}_backward"]) == (1, 1)


@pytest.mark.parametrize("training", [False, True])
def test_lengths_that_are_equal_only_in_the_example(training):
    wrap = Rebuilt(cost=fusing)
    compiled = wrap(cases.grouped_causal)
    with standing_in():
        for lengths in cases.LATER_LENGTHS:
            assert excess(cases.causal_at(*lengths), lambda _: compiled, training) <= ALLOWED
    assert (wrap.compiles, wrap.operators[EFFICIENT]) == (1, 1)


def test_the_backward_of_a_choice_by_size_keeps_its_lengths_apart(monkeypatch):
    monkeypatch.setattr(Difference, "fused", set())
    wrap = Rebuilt(cost=fusing)
    compiled = wrap(cases.grouped_causal)
    with standing_in():
        for lengths in cases.LATER_LENGTHS:
            assert excess(cases.causal_at(*lengths), lambda _: compiled, True) <= ALLOWED
    assert wrap.compiles == 1 and "higher_order.cond" in wrap.graphs[0].code


def test_one_symbolic_length_keeps_flash_and_its_shared_key_heads():
    def fn(x):
        return cases.grouped_causal(*x.split([4, 2, 2], 1))

    def make(length):
        torch._dynamo.mark_dynamic(x := leaf(2, 8, length, 16), 2)
        return fn, [x]

    wrap = Rebuilt(cost=fusing)
    compiled = wrap(fn)
    with standing_in():
        assert all(
            excess(lambda n=n: make(n), lambda _: compiled, True) <= ALLOWED for n in (9, 20)
        )
    assert (wrap.compiles, wrap.operators[FLASH]) == (1, 1)


def test_unequal_head_sizes_at_a_symbolic_length():
    wrap = Rebuilt(cost=fusing)

    def make():
        q, k, v = *cases.qkv(dtype=F32)[:2], leaf(3, 2, 64, 24, dtype=F32)
        for x in (q, k, v):
            torch._dynamo.mark_dynamic(x, 2)
        return cases.plain, (q, k, v)

    assert not differences(make, wrap, True)
    assert wrap.operators[FUSED] == 1


def test_a_mask_stays_aligned_at_every_length():
    def make(n):
        args = [*cases.qkv(n), torch.randn(n, n).to(BF16)]
        for x, dims in zip(args, (2, 2, 2, (0, 1)), strict=True):
            torch._dynamo.mark_dynamic(x, dims)
        return cases.biased, args

    wrap = Rebuilt(cost=fusing)
    compiled = wrap(cases.biased)
    with standing_in():
        assert all(
            excess(lambda n=n: make(n), lambda _: compiled, True) <= ALLOWED for n in (24, 13)
        )
    assert (wrap.compiles, wrap.operators[EFFICIENT]) == (1, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_portable_result_takes_other_views_than_its_examples(device):
    wrap, (q, k, v) = Optimized(cost=fusing), cases.qkv(dtype=F32)
    with DEVICES[device]():
        wrap(cases.plain)(q, k, v)
        q, k = leaf(q.numel() + 1, dtype=F32)[1:].view(q.shape), k.mT.contiguous().mT
        torch.testing.assert_close(wrap.result.module(q, k, v), cases.plain(q, k, v))
    assert not wrap.operators["matmul"]


@pytest.mark.parametrize("training", [False, True])
def test_a_row_that_is_filled_and_added_is_fused_only_where_the_kernel_can_follow(training):
    def fn(q, k, v, hide):
        scores = (q @ k.mT).masked_fill(cases.future(q, k), -1e30) + hide * -1e30
        return scores.softmax(-1) @ v

    wrap = Rebuilt(["forward" if training else "joint"], cost=fusing, skip=["rows"])
    with standing_in():
        assert not differences(
            lambda: (fn, [*cases.qkv(dtype=F32), cases.padding()]), wrap, training
        )
    assert (wrap.operators[EFFICIENT], wrap.operators["masked_rows"]) == (not training, 0)


@pytest.mark.parametrize("name", ["empty_rows_added_in_bfloat16", "alibi_in_float32"])
def test_flex_attention_takes_the_same_masks(name, monkeypatch):
    def make():
        _, (q, k, v, bias) = CASES[name]()
        q, k, v = (x.detach().repeat(1, 1, 2, 1)[..., :128, :].requires_grad_() for x in (q, k, v))
        return windowed, [q, k, v, bias.tile(1, 1, 1, 2)[..., -1:, :128].contiguous()]

    def windowed(q, k, v, bias):
        outside = torch.ones(128, 128, dtype=torch.bool).tril().triu(-39).logical_not()
        return (q @ k.mT / 4 + bias).masked_fill(outside, -torch.inf).softmax(-1).to(v.dtype) @ v

    monkeypatch.setattr("eqsat_fx.rewrites.rules.flex._require_device", lambda *_: None)
    wrap = Rebuilt(cost=favouring_flex)
    with standing_in():
        assert excess(make, wrap, True) <= ALLOWED
    assert flex_calls(*wrap.graphs)


def on_fake_gpu(fn, *shapes, dtype=BF16):
    """The inference graph that Inductor would get."""
    with FakeTensorMode():
        args = [torch.empty(shape, device="cuda", dtype=dtype) for shape in shapes]
        module = make_fx(fn, pre_dispatch=True)(*args)
    job = pipeline.Job(module, "inference", for_inductor=True, portable=False)
    return fx.GraphModule(module, pipeline.run(job, Options(strict=True, cost=fusing))[0])


def kernel_operands(module):
    (call,) = (node for node in module.graph.nodes if EFFICIENT in str(node.target))
    return [x.meta["val"] for x in call.all_input_nodes]


def test_fake_gpu_batch_and_heads_fit_the_grid():
    q, _, _ = kernel_operands(on_fake_gpu(cases.plain, *[(20000, 4, 49, 32)] * 3, dtype=F32))
    assert q.is_cuda and max(q.shape[:2]) <= 65535


def test_fake_gpu_causal_grouped_queries_with_more_keys_get_a_key_head_each():
    module = on_fake_gpu(cases.grouped_causal, (2, 4, 48, 16), *[(2, 2, 80, 16)] * 2)
    q, k, _ = kernel_operands(module)
    assert q.shape[:2] == k.shape[:2] and not operators(module)["bmm"]


def test_fake_gpu_operands_are_aligned():
    fn, (x,) = cases.views_at_odd_offsets()
    operands = kernel_operands(on_fake_gpu(fn, x.shape, dtype=F32))
    assert [x.storage_offset() for x in operands] == [0, 0, 0]


def test_fake_gpu_mask_is_shifted_and_waits_for_no_host(monkeypatch):
    # A stored mask's strides come from `copy_`, which a build without CUDA refuses.
    monkeypatch.setattr(torch.Tensor, "copy_", lambda self, other: self)

    def fn(q, k, v, bias):
        return (q @ k.mT + bias).masked_fill(cases.future(q, k), -1e30).softmax(-1) @ v

    found = operators(on_fake_gpu(fn, *[(2, 4, 64, 16)] * 3, (2, 1, 1, 64), dtype=F32))
    # One amax finds the mask's peaks, and two bound the scores that an unknown mask may keep.
    assert (found[EFFICIENT], found["amax"], found["masked_rows"]) == (1, 3, 0)


@pytest.mark.parametrize(
    "changes, kernel",
    [
        ({}, "any"),
        ({"training": True}, "any"),
        ({"masked": True}, "any"),
        ({"masked": True, "training": True}, "efficient"),
        ({"dtype": F32}, "efficient"),
        ({"causal": True, "keys": 80}, "efficient"),
        ({"batch": 65537}, "efficient"),
        ({"batch": 65000, "heads": 8, "training": True}, "efficient"),
        ({"batch": 65537, "dropout": True}, None),
        ({"heads": 65537}, None),
    ],
)
def test_choice_of_kernel(changes, kernel, monkeypatch):
    monkeypatch.setattr(cuda.Demand, "_device_has", lambda *_: True)
    usual = cuda.Demand(torch.device("cuda"), BF16, 2, 4, *[64] * 4, *[False] * 4)
    with nullcontext() if kernel else pytest.raises(Refusal):
        assert usual._replace(**changes).kernel() == kernel
