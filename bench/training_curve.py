"""Trains a small GPT in eager and under the backend, and compares the two loss curves.

python -m bench.training_curve [--steps 200] [--backend inductor]
"""

import argparse
import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

import eqsat_fx

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 64, 128, 64, 4, 2, 8
TOLERANCE = 1e-3
"""On the loss. Training amplifies rounding, so this is wider than for one step."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, text):
        x = self.blocks(F.embedding(text[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(F.linear(x, self.tokens).flatten(0, 1), text[:, 1:].flatten())


def batches(steps):
    """Text from a Markov chain in which a token has four successors: the least loss is ln 4."""
    successors = torch.stack([torch.randperm(VOCABULARY)[:4] for _ in range(VOCABULARY)])
    text = [torch.randint(VOCABULARY, (steps, BATCH))]
    for _ in range(LENGTH):
        text.append(successors[text[-1], torch.randint(4, (steps, BATCH))])
    return torch.stack(text, -1)


def losses(model, data):
    optimizer, curve = torch.optim.AdamW(model.parameters(), 1e-3), []
    for batch in data:
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--backend", choices=["eqsat", "inductor"], default="eqsat")
    given = parser.parse_args()
    torch.manual_seed(0)
    model, data = GPT(), batches(given.steps)
    options = {"strict": True} if given.backend == "eqsat" else None
    ours = losses(torch.compile(copy.deepcopy(model), backend=given.backend, options=options), data)
    eager = losses(model, data)
    print(*eqsat_fx.reports(), sep="\n")
    print(f"{'step':>5} {'eager':>9} {given.backend:>9}")
    for step in torch.linspace(1, given.steps, 9).int().unique().tolist():
        print(f"{step:5} {eager[step - 1]:9.5f} {ours[step - 1]:9.5f}")
    gap = (ours - eager).abs().max().item()
    print(f"largest difference in loss: {gap:.2g}")
    return not gap <= TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
