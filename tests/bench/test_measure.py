"""The harness must time the right program and catch a wrong one. No test here reads a clock."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from bench import isolated
from bench.catalogue import Program, build
from bench.kernels import count_kernels
from bench.measure import measure_compile, measure_time
from bench.peers import PEERS, Peer
from bench.step import Step
from bench.timing import speedup


def linear_program():
    weight = torch.nn.Parameter(torch.randn(8, 8))
    return Program(lambda x: (x @ weight).tanh(), (torch.randn(4, 8),))


def test_each_peer_runs_its_own_graph_and_a_crash_stops_no_other():
    def doubling(module, _):
        return lambda *args: [2 * out for out in module(*args)]

    def crashing(*_):
        raise RuntimeError("no compiler today")

    peers = {"inductor": Peer("aot_eager"), "wrong": Peer(doubling), "broken": Peer(crashing)}
    results = measure_time(linear_program(), peers | {"eager": PEERS["eager"]}, True, 2, 1e9)
    assert results["inductor"]["matches"] and results["eager"]["matches"]
    assert not results["wrong"]["matches"]
    assert "no compiler today" in results["broken"]["error"]
    assert results["inductor"]["over"]["inductor"]["median"] == 1


def test_compiles_take_turns_and_give_their_median(monkeypatch):
    order, seconds = [], {"a": [1, 9, 2], "b": [5, 4, 6], "broken": []}

    def compile_seconds(peer, *_):
        order.append(peer.backend)
        return {"cold": seconds[peer.backend].pop()}

    monkeypatch.setattr(isolated, "compile_seconds", compile_seconds)
    results = measure_compile("", {name: Peer(name) for name in seconds}, True, 1, ["cold"], 3)
    assert order == ["a", "b", "broken", "b", "a", "a", "b"]
    assert (results["a"]["cold"], results["b"]["cold"]) == (2, 5) and "error" in results["broken"]


def test_a_wrong_gradient_of_a_closed_over_weight_is_caught():
    program = linear_program()
    step = Step(program.fn, program.args, training=True)
    (weight,) = step.leaves
    assert step.compare(step(program.fn))["matches"]
    verdict = step.compare(step(lambda x: (x @ weight.detach()).tanh() + 0 * weight.sum()))
    assert verdict["output_error"] == 0 and not verdict["matches"]


@pytest.mark.parametrize("spoil", [lambda y: y * math.nan, lambda y: y[:1], lambda y: y.double()])
def test_a_nan_or_another_shape_or_dtype_is_a_mismatch(spoil):
    program = linear_program()
    step = Step(program.fn, program.args, training=False)
    assert not step.compare(step(lambda x: spoil(program.fn(x))))["matches"]


def test_only_the_fused_kernel_counts_as_fused():
    args = [torch.randn(1, 2, 16, 8, requires_grad=True) for _ in range(3)]
    fused = F.scaled_dot_product_attention
    step = Step(fused, args, training=True)
    product = 2 * 2 * 16 * 16 * 8
    assert count_kernels(partial(step, fused)) == {
        "fused_forward": 1,
        "fused_backward": 1,
        "flops": 7 * product,
    }
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        slow = count_kernels(partial(step, fused))
    assert slow == {"fused_forward": 0, "fused_backward": 0, "flops": 6 * product}


@pytest.mark.parametrize("layer", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
def test_convolution_flops_agree_with_torchs_counter(layer):
    conv, image = layer(4, 6, 3, stride=2), torch.randn(2, 4, 9, 9, requires_grad=True)

    def call():
        conv(image).sum().backward()

    with FlopCounterMode(display=False) as counter:
        call()
    assert count_kernels(call)["flops"] == counter.get_total_flops()


def test_ratios_are_taken_round_by_round():
    assert speedup([1, 10, 100], [2, 20, 200]) == {"median": 2, "low": 2, "high": 2}


def test_the_sdpa_variant_has_the_models_own_weights():
    program = build("bert")
    pairs = zip(program.fn.parameters(), program.reference.parameters(), strict=True)
    assert all(a is b for a, b in pairs)
    assert program.reference.model.config._attn_implementation == "sdpa"
