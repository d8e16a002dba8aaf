"""A small encoder on a padded batch, large enough that packing pays, and the masks to try it on."""

import math

import torch
import torch.nn.functional as F

BATCH, LENGTH, WIDTH, HEADS = 3, 96, 128, 2
LEAST = torch.finfo(torch.float32).min


def _scores(q, k):
    return q @ k.mT / 8


ATTENTIONS = {
    "sdpa": lambda q, k, v, seen: F.scaled_dot_product_attention(q, k, v, seen),
    "filled": lambda q, k, v, seen: _scores(q, k).masked_fill(~seen, -1e9).softmax(-1) @ v,
    "added": lambda q, k, v, seen: (_scores(q, k) + (1 - seen.float()) * LEAST).softmax(-1) @ v,
    "infinite": lambda q, k, v, seen: _scores(q, k).where(seen, -math.inf).softmax(-1) @ v,
}


def encoder(x, mask, *weights, attend=ATTENTIONS["sdpa"], causal=False, dropout=0.0):
    seen = mask.bool()[:, None, None]
    if causal:
        seen = seen & torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).tril()
    for qkv, out in zip(weights[::2], weights[1::2]):
        heads = F.linear(x, qkv).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        context = attend(*heads.unbind(), seen).transpose(1, 2).flatten(2)
        x = F.layer_norm(x + F.dropout(F.linear(context, out).tanh(), dropout), [WIDTH])
    return x


def pooled(x, mask, *weights, **how):
    return (encoder(x, mask, *weights, **how) * mask[..., None]).sum(1)


def masks(batch=BATCH, length=LENGTH):
    places, rng = torch.arange(length), torch.Generator().manual_seed(0)
    right = places < torch.linspace(1, length, batch)[:, None]
    found = {
        "full": torch.ones_like(right),
        "right": right,
        "left": right.flip(1),
        "holes": torch.rand(batch, length, generator=rng) < 0.5,
        "an empty item": right & (torch.arange(batch) != 1)[:, None],
        "none": torch.zeros_like(right),
    }
    return {name: mask.long() for name, mask in found.items()}


def inputs(mask, grad=True, layers=2):
    shapes = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH)] * layers
    weights = [torch.randn(shape) * WIDTH**-0.5 for shape in shapes]
    x, *weights = (t.requires_grad_(grad) for t in (torch.randn(*mask.shape, WIDTH), *weights))
    return x, mask, *weights


def matmul_rows(rebuilt):
    """For each matmul of the forward pass, whether the data decide how many rows it has."""
    nodes = rebuilt.graphs[0].graph.nodes
    products = [
        x.meta["val"] for x in nodes if str(x.target).endswith(("mm.default", "matmul.default"))
    ]
    return [isinstance(n := x.size(0), torch.SymInt) and not n.node.has_hint() for x in products]
