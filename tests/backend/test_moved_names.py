"""A later torch may move any private name. The program still runs, with one warning."""

import subprocess
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import compile_fx, config
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.pattern_matcher import CallFunction, Ignored, register_graph_pattern

from eqsat_fx import internals
from eqsat_fx.warning import OptimizationWarning

FRESH = {"fx_graph_cache": False}


def program(x, w, total):
    before = total.clone()
    total.add_(1)
    return (x @ w).half().float(), before


def warnings_of(function, **options):
    torch.compiler.reset()
    x, w = torch.randn(2, 32, 32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = torch.compile(function, backend="eqsat", options=FRESH | options)
        got = compiled(x, w, torch.zeros(4))
    torch.testing.assert_close(got, function(x, w, torch.zeros(4)))
    return [str(w.message) for w in caught if w.category is OptimizationWarning]


def without_hook(patch):
    patch.delitem(config._config, "joint_custom_pre_pass")


def without_registry(patch):
    """Inductor's own uses of it would have moved along."""
    patch.setattr(internals, "inductor_no_ops", lambda: post_grad.noop_registry_before)


def with_other_arguments(patch):
    patch.setattr(compile_fx, "compile_fx", lambda module, inputs, settings=None: module)


def with_another_wrapper(patch):
    patch.setattr(torch, "_TorchCompileInductorWrapper", type("Wrapper", (), {}))


def with_a_renamed_pattern(patch):
    patch.setattr(joint_graph.pointless_convert, "__name__", "needless_convert")


@pytest.mark.parametrize(
    ("move", "outcome", "name"),
    [
        (lambda p: p.delattr(joint_graph, "early_patterns"), "without Inductor's", "early_patt"),
        (with_a_renamed_pattern, "without Inductor's", "needless_convert"),
        (lambda p: p.setitem(sys.modules, "eqsat_fx.pipeline", None), "its rewrites", "pipeline"),
        (with_another_wrapper, "uncompiled", "Wrapper"),
        (without_hook, "uncompiled", "joint_custom_pre_pass"),
        (without_registry, "uncompiled", "noop_registry"),
        (with_other_arguments, "uncompiled", "config_patches"),
    ],
)
def test_a_moved_name_warns_or_raises(monkeypatch, move, outcome, name):
    move(monkeypatch)
    (message,) = warnings_of(program)
    assert outcome in message and name in message
    with pytest.raises(BackendCompilerFailed, match=name):
        warnings_of(program, strict=True)


AT_IMPORT = """
import warnings, torch, torch._dynamo.backends.common, torch._dispatch.python as home
del home.no_python_dispatcher
x = torch.randn(4)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert torch.equal(torch.compile(lambda x: x + 1, backend="eqsat")(x), x + 1)
print([(w.category.__name__, str(w.message)) for w in caught])
"""


def test_a_name_that_is_missing_at_import():
    root = Path(__file__).parents[2]
    run = subprocess.run(
        [sys.executable, "-c", AT_IMPORT], cwd=root, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "OptimizationWarning" in run.stdout and "no_python_dispatcher" in run.stdout


@pytest.mark.parametrize(("home", "runs"), [("mine", True), (joint_graph.__name__, False)])
def test_an_unknown_pattern_runs_only_if_it_is_the_users(monkeypatch, home, runs):
    assert not warnings_of(program)  # Inductor registers its patterns on first use
    seen, patterns = [], joint_graph.early_patterns

    def handler(match):
        seen.append(match)

    handler.__module__ = home
    copies = {key: list(entries) for key, entries in patterns.patterns.items()}
    monkeypatch.setattr(patterns, "patterns", defaultdict(list, copies))
    product = CallFunction(torch.ops.aten.mm.default, Ignored(), Ignored())
    register_graph_pattern(product, pass_dict=patterns)(handler)
    assert not warnings_of(program) and bool(seen) == runs


def test_a_fault_in_a_users_pass_is_not_taken_for_a_moved_name():
    with pytest.raises(BackendCompilerFailed, match="no_such_thing"):
        warnings_of(program, joint_custom_pre_pass=lambda graph: graph.no_such_thing)
