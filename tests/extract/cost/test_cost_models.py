"""The measured cost model and the user's own. No test depends on what a real clock says."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import eqsat_fx
from eqsat_fx.extract.cost.analytic import estimate
from eqsat_fx.extract.cost.measured import measured
from eqsat_fx.rewrites.operators.constants import positions
from eqsat_fx.rewrites.operators.pointwise import add
from eqsat_fx.rewrites.target.stopwatch import Blank, Kernel
from eqsat_fx.rewrites.terms.axes import fresh
from tests.oracle import differences
from tests.rebuilt import FUSED, Optimized, Rebuilt


@pytest.fixture(autouse=True)
def timed(tmp_path, monkeypatch):
    """The kernels that have been run for their time."""
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))
    kernels, seconds = [], Kernel.seconds
    monkeypatch.setattr(Kernel, "seconds", lambda k, d: kernels.append(k) or seconds(k, d))
    return kernels


def case(fn, *shapes, grad=False):
    return lambda: (fn, [(torch.randn(shape) / 4).requires_grad_(grad) for shape in shapes])


def chain(grad=False):
    return case(lambda a, b, c: a @ b.T @ c, (96, 8), (80, 8), (80, 6), grad=grad)


def attention(grad=False):
    return case(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *[(2, 2, 48, 16)] * 3, grad=grad)


def operands(kernel):
    return [x for x in kernel.args if isinstance(x, Blank)]


def products(kernels):
    """The shapes of each timed matmul, without the square one that sets the scale."""
    shapes = [[x.shape for x in operands(k)] for k in kernels if "mm" in str(k.target)]
    return [pair for pair in shapes if pair[0] != pair[1] or pair[0][-1] != pair[0][-2]]


def sizes_in(module):
    nodes = [node for node in module.graph.nodes if re.search("mm|matmul", str(node.target))]
    return {node.meta["val"].numel() for node in nodes}


@pytest.mark.parametrize("slow, kept", [(96 * 80, 8 * 6), (8 * 6, 96 * 80)])
def test_the_clock_decides(monkeypatch, slow, kept):
    def seconds(kernel, device):
        return 1e-3 if slow in [math.prod(x.shape) for x in operands(kernel)] else 1e-5

    monkeypatch.setattr(Kernel, "seconds", seconds)
    optimized = Optimized(cost="measured")
    assert not differences(chain(), optimized, grad=False)
    assert sizes_in(optimized.result.module) == {kept, 96 * 6}


def test_operands_have_the_strides_that_they_will_have(timed):
    assert not differences(chain(), Optimized(cost="measured"), grad=False)
    layouts = [[(x.shape, x.strides) for x in operands(kernel)] for kernel in timed]
    assert [((96, 8), (8, 1)), ((8, 80), (1, 8))] in layouts


@pytest.mark.parametrize("grad", [False, True])
def test_the_backward_is_timed_where_there_is_one(timed, grad):
    backend = Rebuilt(["forward" if grad else "joint"], cost="measured")
    assert not differences(attention(grad), backend, grad)
    names = {kernel.target.overloadpacket.__name__ for kernel in timed}
    assert ({"trained_attention", "bmm"} if grad else {FUSED, "attention", "bmm"}) <= names
    assert ("attention_backward" in names) == grad


@pytest.mark.parametrize("backward", ["attention_backward", f"{FUSED}_backward"])
def test_a_joint_graph_times_the_kernels_own_backward(timed, backward, request):
    if FUSED in backward:
        request.getfixturevalue("without_native")
    assert not differences(attention(True), Rebuilt(["joint"], cost="measured"), grad=True)
    assert backward in {kernel.target.overloadpacket.__name__ for kernel in timed}


def test_calls_of_library_kernels_as_written(timed):
    def fn(x, w, mask):
        y = F.conv2d(x, w, padding=1)
        return F.scaled_dot_product_attention(y, y, y, mask, is_causal=False)[:1]

    make = case(fn, (3, 2, 12, 8), (4, 2, 3, 3), (12, 12))
    assert not differences(make, Rebuilt(cost="measured"), grad=False)
    assert {FUSED, "convolution"} <= {kernel.target.overloadpacket.__name__ for kernel in timed}


def test_symbolic_sizes_are_timed_at_their_hints_and_stay_symbolic(timed):
    backend = Rebuilt(dynamic=True, cost="measured")
    fn, (a, b, c) = chain()()
    compiled = backend(fn)
    for rows in (a, a[:50].clone()):
        torch.testing.assert_close(compiled(rows, b, c), fn(rows, b, c), atol=1e-4, rtol=1e-4)
    assert backend.compiles == 1
    assert [(96, 8), (8, 80)] in products(timed)


def test_a_kernel_with_no_rival_is_not_timed(timed):
    def fn(a, b, c, w):
        return F.linear((a @ b @ c).relu(), w)

    make = case(fn, (96, 8), (8, 80), (80, 6), (37, 6))
    assert not differences(make, Optimized(cost="measured"), grad=False)
    assert products(timed)
    assert not any(37 in shape for pair in products(timed) for shape in pair)


def test_each_kernel_is_timed_once_for_each_number_of_threads(timed, monkeypatch):
    fn, args = chain()()
    Optimized(cost="measured")(fn)(*args)
    count = len(timed)
    assert count == len(set(timed)) > 0
    Optimized(cost="measured")(fn)(*args)
    assert len(timed) == count
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    Optimized(cost="measured")(fn)(*args)
    assert len(timed) == 2 * count


def test_timing_draws_no_random_numbers():
    fn, args = chain()()
    before = torch.get_rng_state()
    Optimized(cost="measured")(fn)(*args)
    x = Blank((64,), (1,), torch.float32, torch.device("cpu"))
    Kernel(torch.ops.aten.rand_like.default, (x,)).seconds(x.device)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_unusable_cache_folder_is_not_fatal(tmp_path, monkeypatch, timed):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path / "file"))
    assert not differences(chain(), Optimized(cost="measured"), grad=False)
    assert products(timed)


def test_nothing_is_timed_under_deterministic_algorithms(timed):
    torch.use_deterministic_algorithms(True)
    try:
        assert not differences(chain(), Optimized(cost="measured"), grad=False)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not timed


def test_fused_work_keeps_its_estimate(timed):
    term = add(positions(fresh([2**20]), torch.device("cpu")), 1).term
    assert measured()(term) == estimate(term) > 0
    assert not timed


def test_a_device_that_is_not_there_is_named():
    function, args = chain()()
    args = [x.to("meta") for x in args]
    with pytest.raises(ValueError, match="on meta, which this machine lacks"):
        eqsat_fx.optimize(function, args, cost="measured", strict=True)


@pytest.mark.parametrize("banned, fused", [("fused_attention", False), ("softmax", True)])
def test_the_users_model_decides(banned, fused):
    backend = Rebuilt(cost=lambda op: op.seconds + (op.name == banned))
    assert not differences(attention(), backend, grad=False)
    assert (FUSED in backend.operators) == fused


def test_the_users_model_is_told_the_work():
    seen = []
    make = case(torch.mm, (5, 7), (7, 3))
    assert not differences(make, Optimized(cost=lambda op: seen.append(op) or 0), grad=False)
    op = next(op for op in seen if op.name == "contract")
    assert (op.flops, op.bytes, op.kernels) == (2 * 5 * 7 * 3, 4 * (35 + 21 + 15), 1)
    assert (op.dtype, op.device.type) == (torch.float32, "cpu") and op.seconds > 0


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, None, "1"])
def test_a_bad_cost_is_an_error_that_names_it(bad):
    with pytest.raises(ValueError, match=f"the cost model gave {bad!r} for"):
        differences(chain(), Optimized(cost=lambda op: bad), grad=False)


def test_without_strict_a_failing_model_leaves_the_graph_alone():
    fn, args = chain()()
    with pytest.warns(eqsat_fx.OptimizationWarning, match="ZeroDivisionError"):
        result = eqsat_fx.optimize(torch.fx.symbolic_trace(fn), args, cost=lambda op: 1 / 0)
    assert torch.equal(result.module(*args), fn(*args))
