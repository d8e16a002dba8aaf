"""Activations are computed again only beside a loss that runs in blocks."""

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx.backend.recomputation import recomputing_pays
from eqsat_fx.kernels.cpu.blocked_loss import blocked_loss


def pays(layers, classes, blocked=True):
    def model(x, w, head, labels, shares):
        for _ in range(layers):
            x = F.gelu(x @ w)
        if not blocked:
            return F.cross_entropy(x @ head.T, labels)
        return blocked_loss(x, head, None, labels, shares, *[None] * 3, True, [False] * 3, False)

    x, w, head = torch.randn(4, 8), torch.randn(8, 8), torch.randn(classes, 8)
    labels = torch.zeros(4, dtype=torch.int64)
    return recomputing_pays(make_fx(model)(x, w, head, labels, torch.ones(4)).graph)


def test_only_where_the_logits_outweigh_the_activations():
    assert pays(layers=2, classes=50)
    assert not pays(layers=20, classes=50)
    assert not pays(layers=2, classes=50, blocked=False)
