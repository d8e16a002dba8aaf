"""Each copy draws numbers of its own, and its backward sees the same ones."""

from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.checking import NewReports
from tests.rebuilt import Rebuilt
from tests.sharing.stacks import copies, whole

DEPTH = 4
DRAWS = {
    "dropout": lambda w, common: F.dropout(w, 0.5),
    "of a common value": lambda w, common: w * F.dropout(common, 0.5),
    "from nothing": lambda w, common: w * (torch.rand(common.shape) < 0.5) * 2,
}


def drawn(compiler, draw, checkpoints):
    def layer(x, w, common):
        noise = DRAWS[draw](w.abs(), common)
        return (x.sin() * x).tanh() + noise, noise * 1

    def fn(x, common, *ws):
        noises = []
        for w in ws:
            given = layer, x, w, common
            x, noise = checkpoint(*given, use_reentrant=False) if checkpoints else layer(*given[1:])
            noises.append(noise)
        return x, noises

    ws = [torch.ones(128, 256, requires_grad=True) for _ in range(DEPTH)]
    x, common = torch.randn(128, 256, requires_grad=True), torch.ones(128, 256)
    reports, compiled = NewReports(), compiler(fn)
    _, noises = compiled(x, common, *ws)
    assert copies(reports) == [DEPTH]
    torch.testing.assert_close(list(torch.autograd.grad(sum(noises).sum(), ws)), noises)
    for a, b in combinations([*noises, *compiled(x, common, *ws)[1]], 2):
        assert 0.45 < (a == b).float().mean() < 0.55


@pytest.mark.parametrize("draw", DRAWS)
def test_each_copy_draws_afresh(draw):
    drawn(Rebuilt(share_layers=True), draw, checkpoints=False)


@pytest.mark.long
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("draw", DRAWS)
def test_each_copy_draws_afresh_through_inductor(draw, checkpoints):
    drawn(whole, draw, checkpoints)


def test_a_mask_that_is_drawn_once_stays_the_same_for_all():
    def fn(x, common, *ws):
        mask = F.dropout(common, 0.5)
        return [x := (x.sin() * x + w).exp() * mask for w in ws]

    ws = [torch.zeros(128, 256, requires_grad=True) for _ in range(DEPTH)]
    x, reports = torch.rand(128, 256, requires_grad=True), NewReports()
    first, *others = Rebuilt(share_layers=True)(fn)(x, torch.full((128, 256), 0.1), *ws)
    assert copies(reports) == [DEPTH] and all((y == 0).equal(first == 0) for y in others)
