"""Programs that a rewrite chosen at one size makes far slower or larger at another.

Each entry returns (fn, calls): the arguments of successive calls, under torch.compile's defaults.
The last call is the one that counts. Where the result requires a gradient, a call has its backward.
"""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

CASES, MORE = {}, {}


def entry(group):
    def register(make):
        group[make.__name__] = make
        return make

    return register


def weight(*shape):
    return (torch.randn(*shape) / shape[-1] ** 0.5).requires_grad_()


@entry(CASES)
def linear_attention_warmed_up_short():
    calls = [tuple(torch.randn(3, 8, n, 64)) for n in (12, 16, 4096)]
    return (lambda q, k, v: q @ (k.mT @ v)), calls


@entry(CASES)
def projected_embedding_warmed_up_long():
    table, w = torch.randn(30000, 128), torch.randn(128, 512)
    calls = [(torch.randint(30000, (n,)),) for n in (60000, 65536, 8)]
    return (lambda ids: F.embedding(ids, table) @ w), calls


@entry(CASES)
def two_layers_warmed_up_on_a_batch():
    a, b = torch.randn(2, 1024, 1024)
    return (lambda x: x @ a @ b), [(torch.randn(n, 1024),) for n in (2000, 2048, 2)]


def chunked_loss(w, wrap=lambda loss, *args: loss(*args)):
    def loss(x, labels):
        return F.cross_entropy(x @ w.T, labels, reduction="sum")

    def fn(x, labels):
        return sum(wrap(loss, *chunk) for chunk in zip(x.split(512), labels.split(512)))

    return fn, [(torch.randn(8192, 64), torch.randint(16384, (8192,)))]


@entry(CASES)
def loss_in_chunks_to_save_memory():
    return chunked_loss(torch.randn(16384, 64))


@entry(CASES)
def product_and_sum_in_float16():
    return (lambda a, b: (a[:, None] * b).sum(-1)), [tuple(torch.randn(2, 512, 256).half())]


@entry(MORE)
def deep_products_summed_on_a_growing_batch():
    weights = torch.randn(10, 1056, 1024) / 32
    calls = [tuple(torch.randn(n, 1056) for _ in weights) for n in (100, 120, 4096)]
    return (lambda *xs: sum(x @ w for x, w in zip(xs, weights))), calls


@entry(MORE)
def loss_in_chunks_trained():
    return chunked_loss(weight(16384, 64))


@entry(MORE)
def loss_in_checkpointed_chunks():
    return chunked_loss(weight(16384, 64), lambda *args: checkpoint(*args, use_reentrant=False))


@entry(MORE)
def heads_trained_on_one_input():
    heads = [weight(512, 128) for _ in range(8)]
    x = torch.randn(32768, 512, requires_grad=True)
    return (lambda x: sum((x @ w).tanh().square().sum() for w in heads)), [(x,)]


@entry(MORE)
def mlp_in_chunks():
    up, down = torch.randn(32, 8192), torch.randn(8192, 32)

    def fn(x):
        return torch.cat([(chunk @ up).relu() @ down for chunk in x.split(256)])

    return fn, [(torch.randn(8192, 32),)]


@entry(MORE)
def unnormalised_attention_in_chunks():
    def fn(q, k, v):
        return torch.cat([(rows @ k.mT).sigmoid() @ v for rows in q.split(256, 1)], 1)

    return fn, [tuple(torch.randn(4, 4096, 16) for _ in range(3))]


@entry(MORE)
def adapter_trained_on_a_growing_batch():
    base, a, b = torch.randn(1024, 1024) / 32, weight(128, 1024), weight(1024, 128)
    calls = [(torch.randn(n, 1024),) for n in (4000, 4096, 4)]
    return (lambda x: F.linear(x, base) + F.linear(F.linear(x, a), b)), calls


@entry(MORE)
def two_layers_trained_on_a_shrinking_batch():
    a, b = weight(1024, 1024), weight(1024, 1024)
    return (lambda x: x @ a @ b), [(torch.randn(n, 1024),) for n in (4000, 4096, 4)]


@entry(MORE)
def linear_attention_layers_trained_short():
    weights = [weight(64, 3 * 64) for _ in range(3)]

    def fn(x):
        for w in weights:
            q, k, v = (F.layer_norm(x, (64,)) @ w).chunk(3, -1)
            x = x + q @ (k.mT @ v) / 4096
        return x

    return fn, [(torch.randn(*size, 64),) for size in ((64, 6), (80, 8), (2, 4096))]


@entry(MORE)
def messages_on_a_graph_that_thins_out():
    w = torch.randn(128, 256)

    def fn(h, src, dst):
        messages = F.linear(torch.cat([h[src], h[dst]], 1), w)
        return torch.zeros_like(h).index_add(0, dst, messages.relu())

    sizes = (1000, 20000), (1200, 30000), (50000, 100)
    return fn, [(torch.randn(n, 128), *torch.randint(n, (2, edges))) for n, edges in sizes]


@entry(MORE)
def sibling_projections_warmed_up_long():
    weights = [torch.randn(4096, 16) for _ in range(12)]
    calls = [(torch.randn(n, 4096),) for n in (2000, 2048, 2)]
    return (lambda x: sum((x @ w).sin() for w in weights)), calls
