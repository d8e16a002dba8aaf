"""Our CPU attention kernel beside torch's, alone: `python -m bench.attention`."""

import argparse
from functools import partial

import torch
import torch.nn.functional as F

import eqsat_fx.kernels  # noqa: F401
from bench.peers import use_threads
from bench.results import markdown
from bench.timing import interleave, speedup

# Batch, heads, rows, keys, head size, and whether it is causal.
CASES = {
    "8 x 128, 12 heads of 32": (8, 12, 128, 128, 32, False),
    "1 x 32, 12 heads of 64": (1, 12, 32, 32, 64, False),
    "1 x 1,500, 6 heads of 64": (1, 6, 1500, 1500, 64, False),
    "Causal, 1 x 256, 12 heads of 64": (1, 12, 256, 256, 64, True),
    "Causal, 1 x 2,048, 8 heads of 128": (1, 8, 2048, 2048, 128, True),
    "One query, 4,096 keys, 8 heads of 128": (1, 8, 1, 4096, 128, False),
}


def measured(batch, heads, rows, keys, width, causal, dtype, rounds):
    lengths = rows, keys, keys, rows
    *operands, incoming = (
        torch.randn(batch, n, heads, width, dtype=dtype).transpose(1, 2) for n in lengths
    )
    tolerance = max(1e-4, 8 * torch.finfo(dtype).eps)
    absent, seed = [None] * 6, torch.rand(3)

    def ours(dropout, training):
        kernel = torch.ops.eqsat.trained_attention if training else torch.ops.eqsat.attention
        style = width**-0.5, 0.0, dropout, causal, "zero"
        return kernel(*operands, *absent, seed if dropout else None, *style).transpose(1, 2)

    def theirs(dropout, training):
        return F.scaled_dot_product_attention(*operands, dropout_p=dropout, is_causal=causal)

    def step(kernel, dropout, training):
        out = kernel(dropout, training)
        return torch.autograd.grad(out, operands, incoming) if training else out

    found = {}
    for mode, dropout in (("inference", 0.0), ("training", 0.0), ("with dropout", 0.1)):
        for x in operands:
            x.requires_grad_(training := mode != "inference")
        calls = {f.__name__: partial(step, f, dropout, training) for f in (ours, theirs)}
        if not dropout:
            results = (call() for call in calls.values())
            torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
        samples = interleave(calls, rounds)
        found[mode] = f"{speedup(samples['ours'], samples['theirs'])['median']:.2f}"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    args = parser.parse_args()
    use_threads(args.threads)
    given = getattr(torch, args.dtype), args.rounds
    print(markdown([{"case": name, **measured(*x, *given)} for name, x in CASES.items()]))


if __name__ == "__main__":
    main()
