"""Work is removed where sizes make that pay, and the program stays as written where they do not."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import eqsat_fx
from eqsat_fx.rewrites.laws import accuracy
from tests.oracle import differences
from tests.rebuilt import Optimized


def index(x, n):
    return (torch.arange(n) * 7) % x.size(0)


def block(x, wq, wk, wv, up, down):
    h = F.layer_norm(x, (32,))
    x = x + (h @ wq @ (h @ wk).mT / 6).softmax(-1) @ (h @ wv)
    return x + F.gelu(F.layer_norm(x, (32,)) @ up) @ down


# name: (function, shapes, the most that may remain of the matmul FLOPs)
SAVINGS = {
    "chain": (lambda a, b, c: a @ b @ c, [(128, 8), (8, 128), (128, 8)], 0.1),
    "long chain": (lambda a, b, c, v: a @ b @ c @ v, [(96, 96), (96, 96), (96, 96), (96,)], 0.05),
    "adapter": (
        lambda x, w, a, b: x @ (w + 2 * (a @ b)),
        [(2, 256), (256, 256), (256, 8), (8, 256)],
        0.3,
    ),
    "common factor": (lambda x, a, b: x @ a - x @ b, [(256, 64), (64, 64), (64, 64)], 0.5),
    "two linear layers": (
        lambda x, a, b, c: F.linear(F.linear(x, a, b), c),
        [(512, 16), (256, 16), (256,), (8, 256)],
        0.1,
    ),
    "concat of a broadcast": (
        lambda u, x, w: torch.cat([u.expand(256, 128), x], 1) @ w,
        [(1, 128), (256, 16), (144, 32)],
        0.2,
    ),
    "sum of two broadcasts": (
        lambda a, b, w: (a[:, None] + b[None]) @ w,
        [(32, 64), (32, 64), (64, 64)],
        0.1,
    ),
    "repeat": (lambda x, w: x.repeat(8, 1) @ w, [(32, 64), (64, 64)], 0.13),
    "gather first": (lambda x, w: x[index(x, 1024)] @ w, [(32, 128), (128, 128)], 0.04),
    "embedding first": (
        lambda x, w: F.embedding(index(x, 1024), x) @ w,
        [(32, 128), (128, 128)],
        0.04,
    ),
    "gather last": (lambda x, w: (x @ w).tanh()[index(x, 8)], [(512, 64), (64, 64)], 0.02),
    "upsampling": (
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w),
        [(2, 64, 8, 8), (16, 64, 1, 1)],
        0.25,
    ),
    "row": (lambda x, w: F.linear(x, w).relu()[:, -1] * 2, [(2, 64, 64), (64, 64)], 0.02),
    "columns": (
        lambda x, w, b: F.linear(x, w, b)[:, 8:16].exp(),
        [(64, 64), (128, 64), (128,)],
        0.07,
    ),
    "diagonal": (lambda a, b: (a @ b).tanh().diagonal() * 2, [(128, 64), (64, 128)], 0.01),
    "residual block": (
        lambda *args: block(*args)[:, 0] * 2,
        [(2, 64, 32), *[(32, 32)] * 3, (32, 128), (128, 32)],
        0.21 if torch.__version__ < "2.14" else 0.22,  # later ones count more of its operators
    ),
    "mean": (lambda x, w, b: F.linear(x, w, b).mean(1), [(4, 128, 64), (64, 64), (64,)], 0.01),
    "weighted sum": (
        lambda x, w, b, m: (F.linear(x, w, b) * m).sum(1),
        [(4, 128, 64), (64, 64), (64,), (4, 128, 1)],
        0.05,
    ),
}
MIRRORS = {
    "chain": (SAVINGS["chain"][0], [(8, 128), (128, 8), (8, 128)]),
    "adapter": (SAVINGS["adapter"][0], [(4096, 64), (64, 64), (64, 8), (8, 64)]),
    "few indices": (lambda x, w: x[index(x, 8)] @ w, [(512, 64), (64, 64)]),
    "product that is also an output": (lambda x, w: (y := x @ w, y.sum(0)), [(256, 64), (64, 64)]),
    "slice along a normalised axis": (
        lambda x, w: (x @ w).softmax(1)[:, :2] * 2,
        [(64, 64), (64, 64)],
    ),
    "mean of a nonlinear map": (lambda x, w: (x @ w).relu().mean(0), [(256, 64), (64, 64)]),
}


def maker(fn, shapes):
    return lambda: (fn, [(torch.randn(s) / s[-1] ** 0.5).requires_grad_() for s in shapes])


def flops(fn, args):
    with FlopCounterMode(display=False) as counter:
        fn(*args)
    return counter.get_total_flops()


def remaining_share(fn, shapes, training, **options):
    wrap, make = Optimized(**options), maker(fn, shapes)
    assert differences(make, wrap, training) == []
    args = make()[1]
    return flops(wrap.result.module, args) / flops(fn, args)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", SAVINGS)
def test_work_is_removed(name, training):
    fn, shapes, most = SAVINGS[name]
    # Widening the whole weight would cost as much as the adapter saves.
    numerics = "fast" if name == "adapter" else "rounding"
    assert remaining_share(fn, shapes, training, numerics=numerics) <= most


@pytest.mark.parametrize("name", MIRRORS)
def test_the_faster_form_stays(name):
    assert remaining_share(*MIRRORS[name], training=True) == 1


def test_a_row_that_is_never_gathered_cannot_spoil_a_gradient():
    def make():
        x = torch.randn(32, 128)
        x[1] = torch.nan
        args = x.requires_grad_(), (torch.randn(128, 128) / 300).requires_grad_()
        return lambda x, w: x[torch.arange(1024) % 16 * 2] @ w / 8, args

    wrap = Optimized()
    assert differences(make, wrap, grad=True) == []
    assert "gather_later" in {rule for r in wrap.result.report.rewrites for rule in r.rules}


@pytest.mark.parametrize("kernel", [1, 3])
def test_batch_norm_folds_into_frozen_weights(kernel):
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, kernel), torch.nn.BatchNorm2d(16)).eval()
    for tensor in (model[1].weight, model[1].bias, model[1].running_mean, model[1].running_var):
        tensor.data.uniform_(0.5, 2)
    x = torch.randn(2, 8, 32, 32)
    result = eqsat_fx.optimize(model, (x,), freeze=True, strict=True)
    torch.testing.assert_close(result.module(x), model(x))
    assert "aten.mul" not in result.module.code
    assert "batch_norm" not in result.module.code


def test_two_frozen_matrices_are_not_multiplied_out(monkeypatch):
    """Frozen work is free, and it is carried out to see if it stays in range."""
    model = torch.nn.Sequential(*(torch.nn.Linear(n, 64, bias=False) for n in (48, 64)))
    model.forward = lambda x: model[1](x[:, None] * model[0].weight.T)
    x, sizes, value = torch.randn(4, 64), [0], accuracy.evaluated
    monkeypatch.setattr(accuracy, "evaluated", lambda t, *a: sizes.append(t.numel) or value(t, *a))
    result = eqsat_fx.optimize(model, (x,), freeze=True, strict=True)
    torch.testing.assert_close(result.module(x), model(x))
    assert max(sizes) <= 4 * 48 * 64


def test_projected_rows_are_gathered_whole():
    def messages(h, w, src, dst):
        return F.linear(torch.cat([h[src], h[dst]], 1), w).relu()

    args = torch.randn(2000, 64), torch.randn(64, 128), *torch.randint(2000, (2, 30000))
    graph = eqsat_fx.optimize(messages, args, strict=True, freeze=True).module.graph
    gathers = graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor)
    assert [x.args[0].meta["val"].stride(-1) for x in gathers] == [1, 1]
    assert sum(x.args[0].meta["val"].numel() for x in gathers) == 2 * 2000 * 64
