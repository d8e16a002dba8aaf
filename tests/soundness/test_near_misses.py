"""Programs on the edge of an operator's meaning, too rare for the random ones to be relied on."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import eqsat_fx
from tests.checking import NewReports
from tests.oracle import observe
from tests.rebuilt import FUSED, Optimized, Rebuilt, operators
from tests.rewrites.attention.attention_cases import fusing
from tests.soundness.costs import random_costs
from tests.soundness.symbolic import SymbolicTrace, tracer
from tests.soundness.tensors import mismatches

INDEX = torch.tensor([0, 0, 0, 0, 0])


def shuffled(x, parts):
    return x.unflatten(0, (parts, -1)).transpose(0, 1).flatten(0, 1)


def overwritten(x, y):
    z = torch.cat([x])
    return z.copy_(y).sin(), (x * 2).zero_() + y, (x + 0).fill_(3) * y


def reshaped_in_place(x):
    first, second = x.transpose(0, 2).chunk(2, -1)
    y = torch.cat([first, F.gelu(second, approximate="tanh")], 2)
    before = y + 1
    return before, y.unsqueeze_(0) + 1


def coarse_scale(q, k):
    scale = torch.full([], 0.1, dtype=torch.bfloat16)
    return (q @ k.mT * scale).softmax(-1) @ k


def skipped_zero(x):
    divisors = (x > 9).long() + torch.arange(3)[:, None]
    return (100 // divisors[torch.ones(9, dtype=torch.long)]) * x[0]


CASES = {
    "gather along a dimension of one": (
        lambda x: x[:, INDEX] + torch.arange(5)[:, None],
        (3, 1, 4),
    ),
    "sum of a cast constant": (lambda x: x * (1 + torch.zeros(3, 4, dtype=torch.bool).sum()), (3,)),
    "max of shuffled ties": (
        lambda x: shuffled(x - x.detach() + (torch.arange(6) % 3 > 0)[:, None] + 0, 2).max(0)[0],
        (6, 2),
    ),
    "groups of shuffled filters": (
        lambda x, w: F.conv1d(x, shuffled(w, 2), groups=2),
        (2, 4, 5),
        (6, 2, 3),
    ),
    "in-place operators whose twin has no gradient": (overwritten, (3, 4), (3, 4)),
    "constant of a coarser dtype": (coarse_scale, (2, 5, 4), (2, 6, 4)),
    "pieces broadcast along the joined axis": (
        lambda u, x: torch.cat([u.expand(9, 4), x], 1).float(),
        (1, 1),
        (9, 2),
    ),
    "slice across the joined axis": (
        lambda x, y: torch.stack([x, y], 1).split([3, 4])[1].sin(),
        (7, 2),
        (7, 2),
    ),
    "piece that needs a gradient only through its neighbour": (
        lambda x, y: (-torch.stack([x, y.detach() + 1]).unbind()[1],),
        (3, 4),
        (3, 4),
    ),
    "write to overlapping windows": (
        lambda x, y: (x.detach() * 2).unfold(0, 2, 1).copy_(y.detach()).sin() * y,
        (5, 3),
        (2,),
    ),
    "copy of a number": (lambda x: x.detach().clone().copy_(3) * x, (3,)),
    "layout decided by dimensions of one": (
        lambda x, y, z: torch.einsum("ab,bz->zba", x @ y, z),
        (7, 1, 1),
        (1,),
        (1, 2),
    ),
    "masked operand of a sum of weights": (
        lambda x, w, a, b: x.detach().masked_fill(torch.eye(2, 9) > 0, -torch.inf) @ (w + a @ b),
        *((2, 9), (9, 9), (9, 1), (1, 9)),
    ),
    "reshaped in place after it is read": (reshaped_in_place, (7, 1, 4)),
    "transposed index": (lambda x: x[(torch.arange(12).view(3, 4) % 5).T], (5,)),
    "copy after a transposed index": (
        lambda x: x[(torch.arange(12).view(3, 4) % 5).T][:, :-1].clone(),
        (5,),
    ),
    "no-ops after a transposed index": (
        lambda x: torch.cat([y + 0 for y in x[:, (torch.arange(16).view(2, 8) % 2).T].split(2)]),
        (7, 2),
    ),
    "storage read after a transposed index": (
        lambda x: (x[(torch.arange(12).view(3, 4) % 5).T].contiguous() + 0).as_strided((6,), (2,)),
        (5,),
    ),
    "division by a zero that is never gathered": (skipped_zero, (3, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_eager_whichever_terms_are_chosen(name):
    function, *shapes = CASES[name]

    def make():
        return function, [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]

    want = observe(make, lambda f: f, True)
    for seed, favoured in enumerate([None, None, "absorb_view", "gather_later", "fuse_attention"]):
        with random_costs(seed, favoured):
            got = observe(make, Optimized(extraction="greedy"), True)
        assert not mismatches(want, got, 1e-6)


def test_a_loss_on_images_gets_the_layout_that_its_backward_needs():
    def function(x, w):
        return F.cross_entropy((x @ w).movedim(-1, 1), INDEX[:3].expand(4, 3), label_smoothing=0.1)

    args = [torch.randn(shape, requires_grad=True) for shape in ((4, 3, 3), (3, 11))]
    traced, want = tracer(function)(*args), torch.autograd.grad(function(*args), args)
    for seed in range(12):
        with random_costs(seed):
            result = eqsat_fx.optimize(traced, args, extraction="greedy", strict=True)
        torch.testing.assert_close(torch.autograd.grad(result.module(*args), args), want)


def test_a_detached_bias_gets_no_gradient_at_symbolic_sizes():
    def function(q, k, v, bias):
        return (q @ k.mT + bias.detach()).softmax(-1) @ v

    def gradients(f):
        return torch.autograd.grad(f(*args).square().sum(), args, materialize_grads=True)

    shapes = (2, 5, 4), (2, 6, 4), (2, 6, 4), (5, 6)
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    result = eqsat_fx.optimize(SymbolicTrace(function, args).module, args, strict=True, cost=fusing)
    rebuilt = Rebuilt(dynamic=True, cost=fusing)
    for got in map(gradients, (result.module, rebuilt(function))):
        assert not got[3].any()
        torch.testing.assert_close(got, gradients(function))
    assert operators(result.module)[FUSED] and rebuilt.operators[FUSED]


def test_a_row_of_nan_spoils_no_gradient_of_its_query_or_a_key():
    def function(q, k, v):
        hidden = torch.ones(5, 5, dtype=torch.bool).triu() | (v[..., 1:2] > 9)
        return ((q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v).square().sum()

    args, wrap = [torch.randn(2, 5, 4, requires_grad=True) for _ in "qkv"], Optimized(cost=fusing)
    got, want = (torch.autograd.grad(f(*args), args[:2]) for f in (wrap(function), function))
    assert wrap.operators[FUSED]
    torch.testing.assert_close(got, want)
    args[2].data[0, 0, 0] = torch.inf
    assert not torch.autograd.grad(wrap.result.module(*args), args[0])[0][:, 0].any()


class Leaves(nn.Module):
    """`symbolic_trace` does not look inside torch's own modules."""

    def __init__(self):
        super().__init__()
        self.relu, self.flatten = nn.ReLU(inplace=True), nn.Flatten()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return self.relu(x * 1) + x, self.flatten(x + 0), x.sin() * 1, self.norm(x.clone())


STEPS = {
    "none": lambda x: x,
    "slice": lambda x: x.contiguous()[:],
    "view": lambda x: x.contiguous()[:].view(x.shape),
    "sin": lambda x: x.sin(),
    "slice and sin": lambda x: x.contiguous()[:].sin(),
    "no-op": lambda x: x * 1,
    "clone": lambda x: x.clone(),
}


@pytest.mark.parametrize("numerics", ["exact", "rounding"])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
@pytest.mark.parametrize("step", STEPS)
def test_a_single_channel_decides_the_layout_as_in_eager(step, convolve, numerics):
    def make():
        weight = torch.randn((4, 1, 3, 3) if convolve is F.conv2d else (1, 4, 3, 3))
        args = torch.randn(2, 8, 8, 1), weight
        return lambda x, w: convolve(STEPS[step]((x * 1).permute(0, 3, 1, 2)), w), args

    got = observe(make, Optimized(numerics=numerics), False)
    assert not mismatches(observe(make, lambda f: f, False), got, 1e-5 * (numerics != "exact"))


def test_modules_that_write_to_their_input_or_give_a_view_of_it():
    def optimized(module):
        example = torch.randn(2, 3, 4)
        return eqsat_fx.optimize(fx.symbolic_trace(module), [example], strict=True).module

    def make():
        return Leaves(), [torch.randn(2, 3, 4)]

    assert not mismatches(observe(make, lambda f: f, False), observe(make, optimized, False), 1e-5)


@pytest.mark.parametrize("grad", [False, True])
def test_symbolic_floats(grad):
    def scaled(x, w, s):
        y = torch.addmm(x, x, w, alpha=s) + torch.add(x, w, alpha=s) * s
        return (y.masked_fill(x > 1, s) @ w.mT / s).softmax(-1) @ w + torch.full_like(x, s)

    x, w = (torch.randn(5, 5, requires_grad=grad) for _ in range(2))
    compiled = Rebuilt(dynamic=True, extraction="greedy")(scaled)
    with random_costs(0, "fuse_attention"):
        for s in (0.5, 1.5):
            torch.testing.assert_close(compiled(x, w, s), scaled(x, w, s))


@pytest.mark.parametrize("stages", [("forward", "joint"), ("joint",), "with Inductor"], ids=str)
def test_caller_may_overwrite_a_result_that_the_fused_kernel_saves(stages):
    def gradients(wrap):
        result = wrap(lambda x, w: (x @ w.mT).softmax(-1) @ w)(*inputs)
        return torch.autograd.grad(result.add_(inputs[0]).square().sum(), inputs)

    inputs = [torch.randn(6, 8, requires_grad=True) for _ in range(2)]
    uncached = {"strict": True, "cost": lambda operation: operation.seconds}
    inductor = partial(torch.compile, backend="eqsat", options=uncached)
    reports = NewReports()
    with random_costs(0, "fuse_attention"):
        got = gradients(inductor if stages == "with Inductor" else Rebuilt(stages))
    torch.testing.assert_close(got, gradients(lambda f: f), rtol=1e-4, atol=1e-4)
    assert "fuse_attention" in reports.rules


def test_batch_norm_keeps_a_contiguous_weight():
    def norm(x, table, mean):
        return F.batch_norm(x, mean, mean.square() + 1, table[:, 0].contiguous())

    def make():
        x, table = torch.randn(4, 3, requires_grad=True), torch.randn(3, 2, requires_grad=True)
        return norm, (x, table, torch.randn(3))

    got = observe(make, Optimized(), True)
    assert not mismatches(observe(make, lambda f: f, True), got, 1e-5)


def test_a_size_that_is_one_by_guards_alone():
    def fn(x):
        *_, b, c, d = x.split(2)
        return torch.cat([c, d, d, d, b])

    traced = SymbolicTrace(fn, [torch.randn(7)]).module
    module = eqsat_fx.optimize(traced, [torch.randn(7)], strict=True).module
    x = torch.randn(7)
    assert torch.equal(module(x), fn(x))
