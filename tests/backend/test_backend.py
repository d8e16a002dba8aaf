"""`torch.compile(backend="eqsat")` as users call it."""

import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass

import eqsat_fx

SCRIPT = """
import sys, torch
assert "eqsat_fx" not in sys.modules
def attention(q, k, v):
    return (q @ k.mT / 3).softmax(-1) @ v
args = [torch.randn(2, 3, 16, 8, requires_grad=True) for _ in range(3)]
out = torch.compile(attention, backend="eqsat", options={"strict": True})(*args)
out.sum().backward()
torch.testing.assert_close(out, attention(*args))
import eqsat_fx
print([report.cached for report in eqsat_fx.reports()], "egglog" in sys.modules)
assert torch.ops.eqsat.masked_rows and torch.ops.eqsat.blocked_attention_backward
assert torch.ops.eqsat.opaque_copy and torch.ops.eqsat_fx.matmul_epilogue
"""


def attention(q, k, v):
    return (q @ k.mT / 3).softmax(-1) @ v


def qkv():
    return [torch.randn(2, 3, 16, 8) for _ in range(3)]


def fused_calls(compiled, args):
    compiled(*args)
    with torch.profiler.profile() as profile:
        compiled(*args)
    return sum("aten::_scaled_dot_product_flash" in event.name for event in profile.events())


def test_needs_no_import_traces_once_and_hits_the_cache_in_a_second_process(tmp_path):
    (tmp_path / "extract.py").write_text("raise SystemExit('shadowed')")
    env = os.environ | {
        "TORCH_LOGS": "dynamo,aot",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    runs = [
        subprocess.run(
            [sys.executable, "-c", SCRIPT],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            check=True,
        )
        for _ in range(2)
    ]
    # torch 2.11 runs the forward stage before it looks in its cache.
    warm = {"[True] False"} | ({"[False, True] True"} if torch.__version__ < "2.13" else set())
    assert runs[0].stdout.strip() == "[False, False] True" and runs[1].stdout.strip() in warm
    assert runs[0].stderr.count("torchdynamo start tracing") == 1
    assert runs[0].stderr.count("===== Joint graph") == 1


def test_inductors_attention_patterns_run_in_its_own_compiles_only():
    fresh = {"fx_graph_cache": False}
    counters.clear()
    ours = torch.compile(
        attention, backend="eqsat", options={"skip": ["attention"], "strict": True} | fresh
    )
    assert fused_calls(ours, qkv()) == 0
    assert counters["inductor"]["fuse_attention"] == 0
    torch.compiler.reset()
    assert fused_calls(torch.compile(attention, options=fresh), qkv()) == 1
    assert counters["inductor"]["fuse_attention"] == 1


def test_upsampling_is_seen_whole_before_autograd():
    def fn(x, w):
        return torch.conv2d(torch.nn.functional.interpolate(x, scale_factor=2.0), w)

    args = torch.randn(2, 64, 16, 16), torch.randn(8, 64, 1, 1, requires_grad=True)
    options = {"strict": True, "fx_graph_cache": False}
    out = torch.compile(fn, backend="eqsat", options=options)(*args)
    torch.testing.assert_close(out, fn(*args), rtol=1e-4, atol=1e-4)
    forward = eqsat_fx.reports()[-2]
    assert forward.stage == "forward" and forward.after.flops < forward.before.flops / 3


def test_a_changed_option_never_meets_a_stale_cache_entry():
    for options, calls in (({}, 1), ({"numerics": "exact"}, 0), ({"rules": ["noop"]}, 0), ({}, 1)):
        torch.compiler.reset()
        compiled = torch.compile(attention, backend="eqsat", options={"strict": True, **options})
        assert fused_calls(compiled, qkv()) == calls


def test_mode_and_inductors_options_pass_through_and_users_passes_still_run():
    seen = []

    class Spy(CustomGraphPass):
        def __call__(self, graph):
            config = torch._inductor.config
            seen.append((config.coordinate_descent_tuning, config.epilogue_fusion))

        def uuid(self):
            return None

    options = {"strict": True, "epilogue_fusion": False}
    with torch._inductor.config.patch(joint_custom_pre_pass=Spy(), coordinate_descent_tuning=True):
        assert fused_calls(torch.compile(attention, backend="eqsat", options=options), qkv()) == 1
    assert seen == [(True, False)]
    torch.compiler.reset()
    assert (
        fused_calls(torch.compile(attention, backend="eqsat", mode="reduce-overhead"), qkv()) == 1
    )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.11 has no such passes")
def test_a_users_pass_is_told_whether_the_graph_is_for_inference():
    seen = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return None

    passes = [Aware(), lambda graph: seen.append("plain")]
    options = {"post_grad_custom_pre_pass": passes, "post_grad_custom_post_pass": Aware()}
    compiled = torch.compile(torch.mm, backend="eqsat", options={"strict": True, **options})
    for training in (False, True):
        compiled(torch.randn(32, 32), torch.randn(32, 32, requires_grad=training))
    assert seen == [True, "plain", True, False, "plain", False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strickt": True}, "Did you mean 'strict'"),
        ({"max_autotun": True}, "Did you mean 'max_autotune'"),
        ({"skip": ["atention"]}, "Did you mean 'attention'"),
        ({"numerics": "loose"}, "'exact' or 'rounding' or 'fast'"),
        ({"time_limit": -1}, "at least 0"),
    ],
)
def test_a_bad_option_names_its_cause(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(attention, backend="eqsat", options=options)(*qkv())


@pytest.mark.parametrize("budget", ["node_limit", "time_limit"])
def test_a_spent_budget_gives_the_best_graph_so_far(budget):
    args = qkv()
    result = eqsat_fx.optimize(torch.fx.symbolic_trace(attention), args, strict=True, **{budget: 0})
    assert result.report.stopped_by == budget
    torch.testing.assert_close(result.module(*args), attention(*args))
