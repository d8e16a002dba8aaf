"""The rules, with no Triton: the operator then computes its results in plain PyTorch."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx import optimize, pipeline
from eqsat_fx.inputs.graph import job_for
from eqsat_fx.kernels.triton import autotune
from eqsat_fx.options import Options
from eqsat_fx.rewrites.target import local
from tests.kernels.programs import (
    PROGRAMS,
    SUBSETS,
    B,
    W,
    X,
    case,
    gelu_keeping,
    kernels,
    matmuls,
)
from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt

ALONE = ["noop", "epilogue"]
"""At these sizes a gated pair would otherwise be merged, to save a launch in the backward."""


@pytest.fixture
def offered(monkeypatch, triton_offered):
    """Every kernel passes its trial. Gives the problems that were put to one."""
    tried = []
    monkeypatch.setattr(autotune, "pays", lambda problem: tried.append(problem) or True)
    return tried


@pytest.fixture
def withheld(monkeypatch):
    monkeypatch.setattr(local, "_triton_runs", lambda device, dtype: False)


def on_fake_gpu(fn, *shapes, dtype=torch.bfloat16):
    """The inference graph that the backend would hand to Inductor."""
    with FakeTensorMode():
        args = [torch.empty(shape, device="cuda", dtype=dtype) for shape in shapes]
    traced = make_fx(lambda *inputs: fn(*inputs), select_decomp_table())(*args)
    job = replace(job_for(traced, args), stage="inference", for_inductor=True, portable=False)
    return fx.GraphModule(job.module, pipeline.run(job, Options(strict=True))[0])


@pytest.mark.parametrize("stage", ["inference", "forward", "joint"])
@pytest.mark.parametrize("kept", SUBSETS, ids="+".join)
def test_any_subset_of_the_values_comes_from_one_matmul(offered, kept, stage):
    rebuilt = Rebuilt(["forward" if stage == "forward" else "joint"])
    assert not differences(case(gelu_keeping(kept), X, W, B), rebuilt, stage != "inference")
    assert matmuls(rebuilt.graphs[0]) == 1
    assert len(kernels(rebuilt.graphs)) == (kept != ("product",))
    if stage == "inference":
        assert all(len(kernel.stores) == len(kept) for kernel in kernels(rebuilt.graphs))
    else:
        assert matmuls(rebuilt.graphs[1]) == 2


@pytest.mark.parametrize("grad", [True, False], ids=["whole", "decomposed"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_epilogue_is_fused(offered, name, grad):
    rebuilt = Rebuilt(rules=ALONE)
    assert not differences(case(*PROGRAMS[name]), rebuilt, grad)
    (kernel,) = kernels(rebuilt.graphs[:1])
    assert matmuls(rebuilt.graphs[0]) == len(kernel.operands & {"p0", "p1"})


@pytest.mark.parametrize("name", ["relu", "gelu_tanh", "swiglu"])
def test_joint_graph_stores_only_what_its_backward_cannot_recompute(offered, name):
    rebuilt = Rebuilt(["joint"], rules=ALONE)
    assert not differences(case(*PROGRAMS[name]), rebuilt, True)
    (kernel,) = kernels(rebuilt.graphs[:1])
    assert len(kernel.stores) == {"relu": 1, "gelu_tanh": 2, "swiglu": 3}[name]


HOSTILE = {
    "own_transpose": lambda x, w: ((y := x @ w) + y.t()).relu(),
    "own_reduction": lambda x, w: ((y := (x @ w).tanh()) - y.mean(0)).relu(),
    "own_matmul": lambda x, w: (y := (x @ w).relu()) * (y @ w).sigmoid(),
    "broadcast_up": lambda x, w: (x @ w + torch.stack([x, w])).relu(),
    "gate_transposed": lambda x, w: (x @ w).relu() * (x @ w.t()).t(),
    "detached": lambda x, w: (y := x @ w).detach().tanh() * y,
    "written_after": lambda x, w: ((y := (x @ w).tanh() * 2).add_(1), y * 3),
    "masked": lambda x, w: (x @ w).masked_fill(x > 0, -torch.inf).exp(),
    "widened": lambda x, w: (x @ w).relu().double() * 2,
    "compared": lambda x, w: ((y := x @ w) > 0, y.relu()),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", HOSTILE)
def test_near_miss_equals_eager(offered, name, grad):
    assert not differences(case(HOSTILE[name], (6, 6), (6, 6)), Rebuilt(), grad)


def test_one_compile_serves_every_size(offered):
    rebuilt = Rebuilt(dynamic=True)
    compiled = rebuilt(gelu_keeping(("sum", "result")))
    for shapes in [((2, 9, 20), W, B), ((3, 4, 5), (5, 7), (7,))]:
        make = case(gelu_keeping(("sum", "result")), *shapes)
        assert not differences(make, lambda _: compiled, True)
    assert rebuilt.compiles == 1 and kernels(rebuilt.graphs)


def test_autocast(offered):
    def fn(x, w, b):
        with torch.autocast("cpu", torch.bfloat16):
            return F.gelu(F.linear(x, w, b))

    rebuilt = Rebuilt()
    assert not differences(case(fn, (9, 20), W[::-1], B), rebuilt, True)
    assert kernels(rebuilt.graphs)


def test_measured_cost_prices_the_kernel(offered, monkeypatch, tmp_path):
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))
    assert not differences(case(*PROGRAMS["relu"]), Rebuilt(cost="measured"), True)
    assert offered


def test_inductor_compiles_the_operator(offered):
    def compiled(fn):
        options = {"strict": True, "fx_graph_cache": False}
        return torch.compile(fn, backend="eqsat", options=options)

    with torch.profiler.profile() as profile:
        assert not differences(case(gelu_keeping(("sum", "result")), X, W, B), compiled, False)
    assert offered and any("matmul_epilogue" in event.name for event in profile.events())


def gated_mlp(x, a, b, c):
    return F.linear(F.silu(F.linear(x, a)) * F.linear(x, b), c)


@pytest.mark.parametrize("tokens,width,hidden", [(4096, 4096, 14336), (16, 8192, 28672)])
def test_gpu_prices_prefer_a_gated_kernel_that_is_no_slower(offered, tokens, width, hidden):
    up = (hidden, width)
    module = on_fake_gpu(gated_mlp, (tokens, width), up, up, up[::-1])
    (kernel,) = kernels([module])
    assert kernel.operands == {"p0", "p1"} and len(kernel.stores) == 1 and matmuls(module) == 3
    assert {(p.sizes, p.transposed) for p in offered} == {
        ((1, tokens, hidden, width), (False, True, True))
    }


def test_values_that_other_rules_propose_are_not_stored(offered):
    make = case(lambda x, a, b, c: ((x @ a).relu() * (x @ b)) @ c, (9, 20), W, W, W[::-1])
    assert not differences(make, Rebuilt(), False)
    assert {p.epilogue for p in offered} == {"t0=relu.float32(p0) t1=mul.float32(t0,p1) -> t1"}


@pytest.mark.parametrize("kept", SUBSETS[1:], ids="+".join)
def test_gpu_prices_prefer_the_extra_stores(offered, kept):
    module = on_fake_gpu(gelu_keeping(kept), (8192, 768), (768, 3072), (3072,))
    (kernel,) = kernels([module])
    assert len(kernel.stores) == len(kept) and matmuls(module) == 1


def test_steps_that_inductor_does_in_a_later_loop_are_not_even_tried(offered):
    def fn(x, w, r):
        return F.layer_norm(x @ w + r, (768,))

    assert not kernels([on_fake_gpu(fn, (512, 768), (768, 768), (512, 768))]) and not offered


def test_slower_kernel_leaves_the_library(offered, monkeypatch):
    monkeypatch.setattr(autotune, "pays", lambda problem: False)
    shapes = (8192, 768), (768, 3072), (3072,)
    assert not kernels([on_fake_gpu(gelu_keeping(("result",)), *shapes)])
    assert "addmm" in on_fake_gpu(gelu_keeping(("sum",)), *shapes).code


def test_portable_result_has_no_operator_of_ours(offered):
    optimized = Optimized()
    assert not differences(case(gelu_keeping(("result",)), X, W, B), optimized, True)
    assert not kernels([optimized.result.module]) and not offered


@pytest.mark.parametrize(
    "fn,shapes,call",
    [
        (lambda x, w, b: x @ w + b, (X, W, B), "addmm"),
        (lambda x, w, r: r + x @ w * -0.5, ((9, 20), W, (9, 35)), "addmm"),
        (lambda x, w, b: x @ w + b, (X, (2, *W), (2, 9, 1)), "baddbmm"),
    ],
)
@pytest.mark.parametrize(("seconds", "fast"), [(0.0, True), (1.0, True), (0.0, False)])
def test_with_fast_numerics_cost_decides_on_addmm(withheld, fn, shapes, call, seconds, fast):
    options = {"numerics": "fast"} if fast else {}
    optimized = Optimized(cost=lambda op: seconds if op.name == "addmm" else op.seconds, **options)
    assert not differences(case(fn, *shapes), optimized, True)
    assert optimized.operators[call] == (fast and seconds == 0)


def test_the_programs_own_bias_goes_back_into_addmm(withheld):
    optimized = Optimized(cost=lambda op: 0 if op.name == "addmm" else op.seconds + 1e-6)
    assert not differences(case(lambda x, w, b: F.linear(x, w.T, b)[:1], X, W, B), optimized, True)
    assert optimized.operators["addmm"] == 1 and not optimized.operators["linear"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda h, x, w, u, v, b: (h + x @ w, torch.addmm(h, u, v)),
        lambda h, x, w, u, v, b: (h + x @ w, torch.addmm(h, x.flip(1), w)),
        lambda h, x, w, u, v, b: (h * b + x @ w, torch.addmm(b, x.flip(1), w)),
        lambda h, x, w, u, v, b: (torch.cat([h[0, :40], b[:8]]) + x @ w, torch.addmm(b, u, v)),
        lambda h, x, w, u, v, b: (torch.addmm(h, u, v) + x @ w,),
    ],
    ids=["bias_of_a_short_sum", "bias_of_a_long_sum", "times_a_bias", "beside_a_bias", "chained"],
)
def test_what_is_added_after_a_long_sum_stays_out_of_addmm(withheld, fn):
    torch.manual_seed(0)
    h, x, w, u, v, b = map(torch.randn, [(1, 48), (1, 1024), (1024, 48), (1, 8), (8, 48), (48,)])
    inputs = h + 1e4, x, w / 32, u, v, b
    options = {"cost": lambda op: 0 if op.name == "addmm" else op.seconds + 1e-6, "strict": True}
    optimized = optimize(fn, inputs, **options).module
    exact = fn(*(x.double() for x in inputs))[0]
    ours, eagers = ((run(*inputs)[0] - exact).abs().max() for run in (optimized, fn))
    assert ours <= 4 * eagers


@pytest.mark.parametrize("grad", [False, True])
def test_addmm_as_written_gets_no_rival(withheld, grad):
    optimized = Optimized()
    assert not differences(case(*PROGRAMS["relu"]), optimized, grad)
    assert not {"add_in_matmul", "start_epilogue"} & optimized.result.report.applied.keys()


def test_a_cpu_compile_imports_no_kernel():
    script = """
import sys, torch
from tests.rebuilt import Optimized
from eqsat_fx.kernels.triton.source import module
before = {name for name in sys.modules if name.startswith("triton")}
Optimized()(lambda x: (x @ x + x).relu())(torch.ones(3, 3))
torch.ops.eqsat.matmul_epilogue(x := torch.ones(3, 3), [x], [], "t0=relu.float32(p0) -> t0")
assert before == {name for name in sys.modules if name.startswith("triton")}
assert module.cache_info().misses == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
