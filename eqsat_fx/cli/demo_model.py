"""The model of `eqsat-fx demo`: a reranker, written as one would from a paper."""

import torch
from torch import Tensor, nn

from eqsat_fx.cli.model import Model


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        scores = torch.einsum("bhid,bhjd->bhij", q * q.shape[-1] ** -0.5, k)
        weights = (scores + padding[:, None, None, :]).softmax(-1)
        mixed = torch.einsum("bhij,bhjd->bihd", weights, v).flatten(2)
        x = self.norm1(x + self.out(mixed))
        return self.norm2(x + self.mlp(x))


class Reranker(nn.Module):
    """Scores each sequence of tokens from the state of its first one."""

    def __init__(self, words: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.score = nn.Linear(width, 1)

    def forward(self, tokens: Tensor, padding: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, padding)
        return self.score(x[:, 0])


def reranker() -> Model:
    torch.manual_seed(0)
    tokens = torch.randint(30_000, (2, 512))
    padding = torch.zeros(2, 512)
    padding[1, 400:] = -1e4
    name = "a 2-layer reranker with random weights, on 2 x 512 tokens"
    return Model(name, Reranker(30_000, 128, 4, 2).eval(), ((tokens, padding), {}))
