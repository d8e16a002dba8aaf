"""Small models, each with something that a careless round trip would lose."""

import torch
from torch import nn


def attention(x, mask, project):
    q, k, v = project(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT * 0.3 + mask).softmax(-1, dtype=torch.float32).to(q.dtype)
    return (weights @ v).transpose(1, 2).flatten(2)


class Tagger(nn.Module):
    """Keyword and nested inputs and outputs, tied weights, and a buffer that it writes to."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.project = nn.Linear(16, 48)
        self.head = nn.Linear(16, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, *, extra):
        self.calls += 1
        x = attention(self.embedding(tokens) + extra["shift"][0], extra["mask"], self.project)
        return {"logits": self.head(x) + self.calls, "states": (x, None)}


def tagger_inputs(batch=2, length=128):
    extra = {"shift": [torch.randn(16)], "mask": torch.randn(length, length)}
    return (torch.randint(20, (batch, length)),), {"extra": extra}


FREE = torch.export.Dim.DYNAMIC
TAGGER_SIZES = {
    "tokens": {0: FREE, 1: FREE},
    "extra": {"shift": [None], "mask": {0: FREE, 1: FREE}},
}


class Chain(nn.Module):
    """Two linear layers that are one, once the weights are frozen."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 256), nn.Linear(256, 32)
        self.norm = nn.LayerNorm(32)

    def forward(self, x):
        return self.norm(self.second(self.first(x)))


class Around(nn.Module):
    """`forward(self, *args)` as a module that has a weight, a projection and a buffer."""

    def __init__(self, forward):
        super().__init__()
        self.function = forward
        self.weight = nn.Parameter(torch.randn(16, 16))
        self.project = nn.Linear(16, 48)
        self.register_buffer("state", torch.ones(16))

    def forward(self, *args):
        return self.function(self, *args)


def calls(module, name):
    return sum(name in str(node.target) for node in module.graph.nodes if node.op != "get_attr")


def assert_same(module, original, args, kwargs=None):
    """Outputs, buffers and gradients. `original` shares no state with `module`."""
    seen = []
    for each in (module, original):
        each.zero_grad()
        result = each(*args, **(kwargs or {}))
        leaves = torch.utils._pytree.tree_leaves(result)
        roots = [x for x in leaves if getattr(x, "requires_grad", False)]
        rng = torch.Generator().manual_seed(0)
        seeds = [torch.randn(x.shape, generator=rng) / max(x.numel(), 1) ** 0.5 for x in roots]
        torch.autograd.backward(roots, seeds)
        gradients = {name: x.grad for name, x in each.named_parameters(remove_duplicate=False)}
        seen.append((result, len(roots), gradients, dict(each.named_buffers())))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
