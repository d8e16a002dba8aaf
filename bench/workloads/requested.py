"""Slow spellings that people have asked other optimizers to mend, in public threads.

The format is that of `fragments`: each entry returns (as_written, rewritten, args).
"""

import torch
import torch.nn.functional as F

from bench.workloads.fragments import activation, weight

CASES = {}


def case(make):
    CASES[make.__name__] = make
    return make


@case
def one_hot_times_table():
    table = weight(2000, 256)
    return (
        lambda ids: (F.one_hot(ids, 2000).float() @ table).relu(),
        lambda ids: F.embedding(ids, table).relu(),
        (torch.randint(2000, (1024,)),),
    )


@case
def diagonal_matrix_scaling():
    """A graph's adjacency, normalised by its degrees."""

    def as_written(a, x):
        d = torch.diag(a.sum(1).rsqrt())
        return d @ a @ d @ x

    def rewritten(a, x):
        d = a.sum(1, keepdim=True).rsqrt()
        return d * (a @ (d * x))

    return as_written, rewritten, (torch.rand(768, 768), activation(768, 256))


@case
def inverse_times_vectors():
    a = torch.randn(640, 640) / 50 + torch.eye(640)
    return (lambda a, b: torch.linalg.inv(a) @ b), torch.linalg.solve, (a, activation(640, 8))


@case
def sort_then_first_few():
    return (
        lambda x: x.sort(-1, descending=True).values[:, :10].softmax(-1),
        lambda x: x.topk(10).values.softmax(-1),
        (activation(16, 16000),),
    )


@case
def patches_by_conv3d():
    """The kernel covers the whole of each input, so the convolution is a linear layer."""
    w = torch.nn.Parameter(torch.randn(768, 3, 2, 14, 14) / 34)
    return (
        lambda x: F.conv3d(x.view(-1, 3, 2, 14, 14), w, stride=(2, 14, 14)).view(-1, 768),
        lambda x: F.linear(x, w.flatten(1)),
        (activation(256, 1176),),
    )


@case
def latent_cache_decode():
    """One query against a compressed cache: the projections can move onto it and the result."""
    heads, width, rope, rank, length = 8, 64, 32, 256, 2048
    up = weight(heads * 2 * width, rank)

    def as_written(q, latent, k_rope):
        k, v = F.linear(latent, up).view(1, length, heads, -1).transpose(1, 2).split(width, -1)
        k = torch.cat([k, k_rope.expand(1, heads, length, rope)], -1)
        return (q @ k.mT * 0.1).softmax(-1) @ v

    def rewritten(q, latent, k_rope):
        up_k, up_v = up.view(heads, 2 * width, rank).split(width, 1)
        absorbed = (q[..., :width] @ up_k).view(heads, rank)
        scores = absorbed @ latent[0].T + q[0, :, 0, width:] @ k_rope[0, 0].T
        return ((scores * 0.1).softmax(-1) @ latent[0]).view(1, heads, 1, rank) @ up_v.mT

    args = (
        activation(1, heads, 1, width + rope),
        activation(1, length, rank),
        activation(1, 1, length, rope),
    )
    return as_written, rewritten, args


@case
def pair_features():
    w = weight(32, 128)

    def as_written(x):
        n = x.size(0)
        return F.linear(
            torch.cat([x[:, None].expand(n, n, 64), x[None].expand(n, n, 64)], -1), w
        ).tanh()

    def rewritten(x):
        return (F.linear(x, w[:, :64])[:, None] + F.linear(x, w[:, 64:])[None]).tanh()

    return as_written, rewritten, (activation(192, 64),)
