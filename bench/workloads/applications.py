"""Models from outside language and vision classification. Each entry returns (module, args)."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


def mlp(*widths):
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


class Recommender(nn.Module):
    """In the style of DLRM: a table for each sparse feature, then all pairwise dot products."""

    def __init__(self, features, rows, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(features))
        self.bottom = mlp(13, 512, 256, width)
        self.register_buffer("pairs", torch.tril_indices(features + 1, features + 1, -1))
        self.top = mlp(width + self.pairs.size(1), 512, 256, 1)

    def forward(self, dense, sparse):
        x = self.bottom(dense).relu()
        pooled = [table(ids).mean(1) for table, ids in zip(self.tables, sparse.unbind(1))]
        features = torch.stack([x, *pooled], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], 1)).sigmoid()


class Attention(nn.Module):
    def __init__(self, width, context_width, heads):
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(context_width, width, bias=False)
        self.v = nn.Linear(context_width, width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, x, context):
        projected = self.q(x), self.k(context), self.v(context)
        q, k, v = (t.unflatten(2, (self.heads, -1)) for t in projected)
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.size(-1) ** -0.5
        return self.out(torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v).flatten(2))


class UpBlock(nn.Module):
    """A diffusion U-Net's decoder stage: upsample, join the skip, convolve, attend to a prompt."""

    def __init__(self, width, prompt_width):
        super().__init__()
        self.norm_in, self.norm_out = nn.GroupNorm(32, 3 * width), nn.GroupNorm(32, width)
        self.conv_in = nn.Conv2d(3 * width, width, 3, padding=1)
        self.conv_out = nn.Conv2d(width, width, 3, padding=1)
        self.shortcut = nn.Conv2d(3 * width, width, 1)
        self.time = nn.Linear(4 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attend_image = Attention(width, width, 4)
        self.attend_prompt = Attention(width, prompt_width, 4)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, coarse, skip, time, prompt):
        x = torch.cat([F.interpolate(coarse, scale_factor=2.0), skip], 1)
        h = self.conv_in(F.silu(self.norm_in(x))) + self.time(F.silu(time))[:, :, None, None]
        x = self.shortcut(x) + self.conv_out(F.silu(self.norm_out(h)))
        tokens = x.flatten(2).mT
        normed = self.norms[0](tokens)
        tokens = tokens + self.attend_image(normed, normed)
        tokens = tokens + self.attend_prompt(self.norms[1](tokens), prompt)
        value, gate = self.up(self.norms[2](tokens)).chunk(2, -1)
        return (tokens + self.down(value * F.gelu(gate))).mT.reshape(x.shape)


class GraphNetwork(nn.Module):
    """Message passing: an MLP on each edge and its two ends, then one on each node and its sum."""

    def __init__(self, width, steps):
        super().__init__()
        self.encode_nodes, self.encode_edges = mlp(16, width, width), mlp(4, width, width)
        self.on_edges = nn.ModuleList(mlp(3 * width, width, width) for _ in range(steps))
        self.on_nodes = nn.ModuleList(mlp(2 * width, width, width) for _ in range(steps))
        self.decode = mlp(width, width, 3)

    def forward(self, nodes, edges, src, dst):
        nodes, edges = self.encode_nodes(nodes), self.encode_edges(edges)
        for on_edges, on_nodes in zip(self.on_edges, self.on_nodes):
            edges = edges + on_edges(torch.cat([nodes[src], nodes[dst], edges], 1))
            received = torch.zeros_like(nodes).index_add(0, dst, edges)
            nodes = nodes + on_nodes(torch.cat([nodes, received], 1))
        return self.decode(nodes)


def dlrm():
    batch, features, rows = 512, 26, 2000
    args = torch.randn(batch, 13), torch.randint(rows, (batch, features, 4))
    return Recommender(features, rows, 32).eval(), args


def unet_block():
    shapes = (2, 256, 16, 16), (2, 128, 32, 32), (2, 512), (2, 77, 256)
    return UpBlock(128, 256).eval(), tuple(map(torch.randn, shapes))


def graph_network():
    nodes, edges = 2000, 12000
    args = torch.randn(nodes, 16), torch.randn(edges, 4), *torch.randint(nodes, (2, edges))
    return GraphNetwork(64, 3).eval(), tuple(t.clone() for t in args)


CASES = {make.__name__: make for make in (dlrm, unet_block, graph_network)}
