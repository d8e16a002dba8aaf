"""From the rule, through extraction and the rebuilt graph, to the kernel and the gradients."""

import pytest
import torch

from eqsat_fx.kernels.triton import launch, trial
from tests.kernels.calls import DTYPES, needs_kernels
from tests.kernels.programs import (
    DEVICE,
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
from tests.rebuilt import Rebuilt

pytestmark = [*needs_kernels, pytest.mark.filterwarnings("error::eqsat_fx.kernels.KernelWarning")]


@pytest.fixture(autouse=True)
def launches(monkeypatch, no_tunings):
    """Lets the kernel win its trial, as it would not at these sizes. Gives the kernel's calls."""
    calls, fused, tiles = [], launch.fused, launch.tiles
    monkeypatch.setattr(trial, "timed", lambda ways, device: dict.fromkeys(ways, 1.0))
    monkeypatch.setattr(launch, "tiles", lambda problem: tiles(problem)[:1])
    monkeypatch.setattr(launch, "fused", lambda call, tile: calls.append(call) or fused(call, tile))
    return calls


def ran_in_the_graph(rebuilt, launches):
    (kernel,) = kernels(rebuilt.graphs[:1])
    return str(kernel) in {str(call.epilogue) for call in launches}


@pytest.mark.parametrize("stage", ["inference", "forward", "joint"])
@pytest.mark.parametrize("kept", SUBSETS[1:], ids="+".join)
def test_every_subset_of_outputs(launches, kept, stage):
    rebuilt = Rebuilt(["forward" if stage == "forward" else "joint"])
    make = case(gelu_keeping(kept), X, W, B, device=DEVICE)
    assert not differences(make, rebuilt, stage != "inference")
    assert ran_in_the_graph(rebuilt, launches) and matmuls(rebuilt.graphs[0]) == 1


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_epilogue(launches, name, grad):
    rebuilt = Rebuilt(rules=["noop", "epilogue"])
    assert not differences(case(*PROGRAMS[name], device=DEVICE), rebuilt, grad)
    assert ran_in_the_graph(rebuilt, launches)


@pytest.mark.parametrize("stage", ["forward", "joint"])
@pytest.mark.parametrize("name", ["gelu_tanh", "swiglu"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_precision(launches, dtype, name, stage):
    rebuilt = Rebuilt([stage], rules=["noop", "epilogue"])
    make = case(*PROGRAMS[name], dtype=dtype, device=DEVICE)
    assert not differences(make, rebuilt, stage == "forward")
    assert ran_in_the_graph(rebuilt, launches)


def test_symbolic_sizes(launches):
    fn, rebuilt = gelu_keeping(("sum", "result")), Rebuilt(dynamic=True)
    compiled = rebuilt(fn)
    for shapes in [(X, W, B), ((3, 50, 5), (5, 7), (7,))]:
        assert not differences(case(fn, *shapes, device=DEVICE), lambda _: compiled, True)
    assert rebuilt.compiles == 1 and {(18, 35), (150, 7)} <= {call.shape for call in launches}


@pytest.mark.parametrize("mode", ["default", *["reduce-overhead"] * (DEVICE.type == "cuda")])
def test_through_inductor(launches, mode):
    make = case(gelu_keeping(("sum", "result")), X, W, B, device=DEVICE)
    options = {"strict": True, "fx_graph_cache": False, "triton.cudagraphs": mode != "default"}
    compiled = torch.compile(make()[0], backend="eqsat", options=options)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert not differences(make, lambda _: compiled, True)
    assert launches
