"""Each row of docs/split-cat.md: the operators that remain, and the same results as eager."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.fx_passes import group_batch_fusion, split_cat

from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt

N = 8
X, Y, PIECE, WEIGHT = (4, N, 6), (4, 6), (4, 6), (5, 6)
CUTS = ("split", "split_with_sizes", "slice", "select", "unbind")


def each(f):
    return lambda x: torch.cat([f(t) for t in x.split(1, 1)], 1), [X]


def pairwise(f):
    return lambda x, y: torch.stack([f(a, b) for a, b in zip(x.unbind(1), y.unbind(1))], 1), [X, X]


def towers(x, *parameters):
    weights, biases = parameters[:N], parameters[N:]
    return torch.cat([F.linear(*tower) for tower in zip(x.unbind(1), weights, biases)], 1)


def norms(x, *parameters):
    pieces = zip(x.unbind(1), parameters[:N], parameters[N:])
    return torch.stack([F.layer_norm(t, (6,), w, b) for t, w, b in pieces], 1)


def separate(*operands):
    return sum((x @ w.T).sin() * i for i, (x, w) in enumerate(zip(operands[:N], operands[N:]), 2))


# name: (function, shapes, the most that may remain of each kind of operator)
ROWS = {
    "normalization_pass": (
        lambda x: torch.concat(torch.chunk(x, 4, dim=-2), axis=1).sin(),
        [X],
        {"cut": 0, "cat": 0},
    ),
    "normalization_aten_pass": (
        lambda x: torch.cat(x.split([3, 5], -2), -2).sin(),
        [X],
        {"cut": 0, "cat": 0},
    ),
    "remove_split_with_size_one_pass": (lambda x: x.split([N], 1)[0].sin(), [X], {"cut": 0}),
    "merge_splits_pass": (lambda x: x.split([2, 6], 1)[1].split(3, 1)[1].sin(), [X], {"cut": 1}),
    "merge_getitem_cat_pass": (
        lambda x: torch.cat(x.split(1, 1)[2:6], 1).sin(),
        [X],
        {"cut": 1, "cat": 0},
    ),
    "mutate_cat_pass": (
        lambda x: torch.cat((p := x.split(2, 1))[:3], 1).sin().sum(1) + p[1].sum(1),
        [X],
        {"cut": 2, "cat": 0},
    ),
    "split_cat_pass": (
        lambda x: torch.stack([t.squeeze(1) for t in x.split(1, 1)], 1).sin(),
        [X],
        {"cut": 0, "cat": 0},
    ),
    "split_cat_aten_pass": (
        lambda x, y: torch.cat([x, y], 1).split(N, 1)[1].sin() + x,
        [X, X],
        {"cut": 0, "cat": 0},
    ),
    "unbind_stack_pass": (lambda x: torch.stack(x.unbind(1), 2).sin(), [X], {"cut": 0, "cat": 0}),
    "unbind_stack_aten_pass": (
        lambda x: torch.cat([x[:, i].unsqueeze(1) for i in range(N)], 1).sin(),
        [X],
        {"cut": 0, "cat": 0},
    ),
    "select_cat_aten_pass": (
        lambda x: torch.cat([x[:, i] for i in range(N)], 1).sin(),
        [X],
        {"cut": 0, "cat": 0},
    ),
    "split_cat_to_slices_pass": (
        lambda x, y: torch.cat([y, *x.split(1, 1)[1:6], y], 1),
        [X, X],
        {"cut": 1, "cat": 1},
    ),
    "unbind_cat_to_view_pass": (
        lambda x, y: torch.cat([y, *x.unbind(1)], 1),
        [X, Y],
        {"cut": 0, "cat": 1},
    ),
    "split_stack_to_cats_pass": (
        lambda x, y: torch.stack([*x.flatten(1).split(6, 1), y], 1),
        [X, Y],
        {"cut": 0, "cat": 1},
    ),
    "unbind_stack_to_slices_pass": (
        lambda x, y: torch.stack([y, *x.unbind(1)[2:]], 1),
        [X, Y],
        {"cut": 1, "cat": 1},
    ),
    "move_reshape_out_of_split_stack_pass": (
        lambda x: torch.stack([t.reshape(4, 2, 3) for t in x.split(1, 1)]).sin(),
        [X],
        {"cut": 0, "cat": 0},
    ),
    "move_view_after_cat_aten_pass": (
        lambda x: torch.cat([t.reshape(4, 12) for t in x.split(2, 1)], 1).sin(),
        [X],
        {"cut": 0, "cat": 0},
    ),
    "merge_stack_tahn_unbind_pass": (
        lambda x: sum(torch.stack(x.flatten(1).split(6, 1), 1).tanh().unbind(1)),
        [X],
        {"cat": 0, "tanh": 1},
    ),
    "batch_linear_lhs": (
        lambda x, *ws: sum(F.linear(x, w).sin() * i for i, w in enumerate(ws, 2)),
        [Y, *[WEIGHT] * N],
        {"product": 1},
    ),
    "batch_linear": (towers, [X, *[WEIGHT] * N, *[(5,)] * N], {"product": 1, "cut": 0}),
    "batch_linear_post_grad": (separate, [*[PIECE] * N, *[WEIGHT] * N], {"product": 1}),
    "batch_layernorm": (norms, [X, *[(6,)] * (2 * N)], {"norm": 1, "cut": 0}),
    "batch_tanh": (*each(torch.tanh), {"tanh": 1, "cat": 0}),
    "batch_sigmoid": (*each(torch.sigmoid), {"sigmoid": 1, "cat": 0}),
    "batch_relu": (*each(torch.relu), {"relu": 1, "cat": 0}),
    "batch_detach": (*each(lambda t: t.detach() * t), {"detach": 1, "mul": 1, "cat": 0}),
    "batch_nan_to_num": (*each(torch.nan_to_num), {"nan_to_num": 1, "cat": 0}),
    "batch_clamp": (*each(lambda t: t.clamp(-0.5, 0.5)), {"clamp": 1, "cat": 0}),
    "batch_aten_tanh": (lambda x: sum(t.tanh() for t in x.unbind(1)), [X], {"tanh": 1}),
    "batch_aten_sigmoid": (lambda x: sum(t.sigmoid() for t in x.unbind(1)), [X], {"sigmoid": 1}),
    "batch_aten_relu": (lambda x: sum(t.relu() for t in x.unbind(1)), [X], {"relu": 1}),
    "batch_aten_add": (*pairwise(torch.add), {"add": 1, "cat": 0}),
    "batch_aten_sub": (*pairwise(torch.sub), {"sub": 1, "cat": 0}),
    "batch_aten_mul": (*pairwise(torch.mul), {"mul": 1, "cat": 0}),
    "batch_aten_div": (*pairwise(lambda a, b: a / b.exp()), {"div": 1, "cat": 0}),
    "cat of cat": (lambda x, y: torch.cat([x, torch.cat([y, x], 1)], 1), [X, X], {"cat": 1}),
    "empty piece": (lambda x: torch.cat([x[:, :0], x], 1).sin(), [X], {"cut": 0, "cat": 0}),
    "unequal pieces": (
        lambda x: torch.cat([t.tanh() for t in x.split([1, 3, 4], 1)], 1),
        [X],
        {"tanh": 1, "cat": 0},
    ),
    "a run among other pieces": (
        lambda x, y: torch.cat([y.cos(), *(t.tanh() for t in x.unbind(1))], 1),
        [X, Y],
        {"tanh": 1, "cat": 1},
    ),
    "a piece that is an output": (
        lambda x: (torch.cat(p := [t.tanh() for t in x.unbind(1)], 1), p[2]),
        [X],
        {"tanh": 2, "cat": 0},
    ),
    "a sibling that depends on another": (
        lambda x, w: (y := x @ w) + x @ y.tanh(),
        [(6, 6), (6, 6)],
        {"product": 2, "cat": 0},
    ),
}
KINDS = {
    "cut": CUTS,
    "cat": ("cat", "stack", "concat"),
    "product": ("mm", "bmm", "addmm", "baddbmm", "linear", "matmul"),
    "norm": ("layer_norm", "native_layer_norm", "var_mean", "var"),
}


def remaining(wrap, kinds):
    return {kind: sum(wrap.operators[name] for name in KINDS.get(kind, [kind])) for kind in kinds}


def maker(fn, shapes):
    return lambda: (fn, [torch.randn(shape, requires_grad=True) for shape in shapes])


@pytest.mark.parametrize("row", ROWS)
def test_row(row):
    fn, shapes, most = ROWS[row]
    wrap = Optimized()
    assert differences(maker(fn, shapes), wrap, grad=True) == []
    left = remaining(wrap, most)
    assert all(left[kind] <= most[kind] for kind in most), left


@pytest.mark.parametrize("row", ["batch_linear", "batch_layernorm", "unbind_stack_to_slices_pass"])
def test_row_after_inductors_decompositions(row):
    fn, shapes, most = ROWS[row]
    # At these sizes a loop for each piece is as cheap as stacking the pieces' weights.
    wrap = Rebuilt(cost=lambda op: op.seconds + 1e-6 * (op.name == "slice"))
    assert differences(maker(fn, shapes), wrap, grad=False) == []
    left = remaining(wrap, most)
    assert all(left[kind] <= most[kind] for kind in most), left


def test_docs_name_every_pass_of_inductor():
    names = {*split_cat.pre_grad_pass_names, *split_cat.post_grad_pass_names}
    names |= {*group_batch_fusion.PRE_GRAD_FUSIONS, *group_batch_fusion.POST_GRAD_FUSIONS}
    page = (Path(__file__).parents[3] / "docs" / "split-cat.md").read_text()
    covered, _, uncovered = (
        set(re.findall(r"`(\w+)`", part)) for part in page.partition("## Not covered")
    )
    assert names - uncovered <= covered & set(ROWS) or not torch.__version__.startswith("2.13")


def test_weights_are_joined_only_if_that_pays_or_they_are_frozen():
    import eqsat_fx

    class Siblings(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(3))

        def forward(self, x):
            a, b, c = (layer(x) for layer in self.layers)
            return a * b + c

    model, x = Siblings().requires_grad_(False), torch.randn(2, 512)
    for freeze, products in ((False, 3), (True, 1)):
        result = eqsat_fx.optimize(model, (x,), freeze=freeze, strict=True)
        torch.testing.assert_close(result.module(x), model(x))
        assert len(re.findall(r"aten\.(linear|mm|addmm)\.", result.module.code)) == products
