"""The operator as torch sees it. With no Triton it computes in PyTorch, so these always run."""

import io

import pytest
import torch
import torch.nn.functional as F

import eqsat_fx
from eqsat_fx.kernels.epilogues import ARITY, parse
from eqsat_fx.kernels.triton.functions import FUNCTIONS
from tests.kernels.calls import MEANINGS, gated, gelu_of_sum, one_step, rand
from tests.kernels.programs import DEVICE, OPERATOR

pytestmark = pytest.mark.filterwarnings("error::eqsat_fx.kernels.KernelWarning")
GELU = gelu_of_sum(torch.float32)


def leaves(*shapes):
    return [rand(*shape).requires_grad_() for shape in shapes]


def test_every_function_is_defined_and_tested():
    assert ARITY.keys() == FUNCTIONS.keys() == MEANINGS.keys()


@pytest.mark.parametrize("function", sorted(MEANINGS.keys() - {"positive", "where"}))
def test_gradient_of_each_function(function):
    x, w, e = inputs = leaves((5, 3), (3, 4), (4,))
    (ours,) = OPERATOR(x, [w], *one_step(function, e))
    eager, seed = MEANINGS[function][1](x @ w, e), rand(5, 4)
    got, want = (torch.autograd.grad(y, inputs, seed, allow_unused=True) for y in (ours, eager))
    torch.testing.assert_close((ours, *got), (eager, *want), rtol=1e-4, atol=1e-4)


def test_second_derivatives():
    x, w, b = inputs = leaves((5, 3), (3, 4), (4,))

    def curvature(y):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    ours = curvature(OPERATOR(x, [w], [b], GELU)[2])
    torch.testing.assert_close(ours, curvature(F.gelu(x @ w + b)))


@pytest.mark.parametrize("lead", [(), (2,)])
def test_opcheck(lead):
    x, a, b, bias = leaves((*lead, 5, 3), (*lead, 3, 4), (*lead, 3, 4), (4,))
    arguments = (x, [a, b], [], gated(x.dtype)) if lead else (x, [a], [bias], GELU)
    assert set(torch.library.opcheck(OPERATOR, arguments).values()) == {"SUCCESS"}


def test_export_keeps_a_dynamic_size():
    class Layer(torch.nn.Module):
        def forward(self, x, w, b):
            return OPERATOR(x, [w], [b], GELU)[2]

    x, w, b = rand(5, 3), rand(3, 4), rand(4)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Layer(), (x, w, b), dynamic_shapes=(rows, None, None))
    torch.export.save(program, file := io.BytesIO())
    x = rand(9, 3)
    torch.testing.assert_close(torch.export.load(file).module()(x, w, b), F.gelu(x @ w + b))


@pytest.mark.parametrize("m,n,k", [(0, 4, 3), (5, 0, 3), (5, 4, 0)])
def test_empty_sizes(m, n, k):
    x, w, b = rand(m, k), rand(k, n), rand(n)
    torch.testing.assert_close(OPERATOR(x, [w], [b], GELU)[2], F.gelu(x @ w + b))


@pytest.mark.parametrize(
    "text,cause",
    [
        ("t0=relu.float32(p0)", "'->' must be followed"),
        ("t0=relu.float32(p0) -> t1", "'->' must be followed"),
        ("t0=sin.float32(p0) -> t0", "no function sin"),
        ("t0=add.float32(p0) -> t0", "no function add of 1"),
        ("t0=relu.int8(p0) -> t0", "dtype int8"),
        ("t0=add.float32(p0,t1) -> t0", "'t1'"),
        ("t0=add.float32(p0,inf) -> t0", "finite"),
        ("t0=relu.float32(e0) -> t0", "does not depend on a product"),
        ("t0=leaky_relu.float32(p0,e0) -> t0", "then numbers"),
        ("relu(p0) -> p0", "not a new step"),
    ],
)
def test_invalid_epilogue_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


@pytest.mark.parametrize(
    "change,cause",
    [
        ({"extras": []}, "0 extras"),
        ({"extras": [torch.ones(3)]}, "cannot broadcast"),
        ({"extras": [torch.ones(4, dtype=torch.long)]}, "must be bool"),
        ({"weights": [torch.ones(4, 4)]}, "cannot multiply"),
        ({"weights": [torch.ones(1, 3, 4)]}, "all be matrices"),
        ({"weights": [torch.ones(3, 4).half()]}, "same dtype"),
    ],
)
def test_mismatched_operands_name_the_cause(change, cause):
    given = {"weights": [torch.ones(3, 4)], "extras": [torch.ones(4)]} | change
    weights, extras = ([x.to(DEVICE) for x in tensors] for tensors in given.values())
    with pytest.raises((ValueError, TypeError), match=cause):
        OPERATOR(rand(5, 3), weights, extras, GELU)


def test_a_saved_program_may_call_it_by_its_earlier_name(tmp_path):
    class Earlier(torch.nn.Module):
        def forward(self, x, w):
            return torch.ops.eqsat_fx.matmul_epilogue(x, [w], [], "t0=relu.float32(p0) -> t0")[0]

    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5)
    torch.export.save(torch.export.export(Earlier(), (x, w)), tmp_path / "earlier.pt2")
    program = torch.export.load(tmp_path / "earlier.pt2")
    assert "eqsat_fx.matmul_epilogue" in program.graph_module.code
    for module in (program.module(), eqsat_fx.optimize(program, strict=True).module):
        got, want = module(x, w), (x @ w).relu()
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
