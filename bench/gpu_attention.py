"""The `attention` section of `bench.gpu`: calls that CUDA's kernels are known to get wrong."""

from functools import partial

import torch
import torch.nn.functional as F

from bench.kernels import count_kernels
from bench.peers import own_frame
from eqsat_fx.backend import backend
from eqsat_fx.kernels.triton import autotune
from tests.rewrites.attention import attention_cases as cases


def compiled(fn, **options):
    options = {"strict": True, "fx_graph_cache": False, **options}
    return torch.compile(own_frame(fn), backend=backend, options=options)


def compared(makes, fn, training, **options):
    """One compiled function against eager, on the arguments of each of `makes` in turn."""
    ours = compiled(fn, cost=cases.fusing, **options)

    def step(_):
        torch.compiler.cudagraph_mark_step_begin()
        return ours

    excess = max(cases.excess(make, step, training) for make in makes)
    counts = count_kernels(partial(cases.results, makes[0], step, training))
    return {
        "excess": min(excess, 1e30),
        "fused": counts["fused_forward"] > 0,
        "differences": ["values"] * (excess > cases.ALLOWED),
    }


def hard_case(make, training, device):
    return compared([make], make()[0], training)


def later_lengths(training, device):
    makes = [cases.causal_at(*lengths) for lengths in cases.LATER_LENGTHS]
    return compared(makes, cases.grouped_causal, training)


def batch_beyond_the_grid(training, device):
    def make(batch):
        args = [cases.leaf(batch, 2, 3, 8) for _ in "qkv"]
        for x in args:
            torch._dynamo.mark_dynamic(x, 0)
        return cases.plain, args

    return compared([partial(make, 5), partial(make, 70001)], cases.plain, training)


def cuda_graph(training, device):
    """The third call replays. Inductor is told to raise where it would go without a graph."""
    options = {"triton.cudagraphs": True, "triton.cudagraph_or_error": True}
    options = options | {"graph_partition": False} if device.type == "cuda" else {}
    make = cases.CASES["empty_rows_added_in_bfloat16"]
    return compared([make] * 3, cases.biased, training, **options)


def deterministic(training, device):
    def layer(x, w, b):
        return F.gelu(x @ w + b)

    def make():
        return layer, [cases.leaf(*shape) for shape in ((256, 64), (64, 128), (128,))]

    known, ours = len(autotune.tunings()), compiled(layer)
    torch.use_deterministic_algorithms(True)
    try:
        excess = cases.excess(make, lambda _: ours, training)
    finally:
        torch.use_deterministic_algorithms(False)
    faults = {"values": excess > cases.ALLOWED, "timed": len(autotune.tunings()) > known}
    return {"excess": min(excess, 1e30), "differences": [x for x in faults if faults[x]]}


CASES = {name: partial(hard_case, make) for name, make in cases.CASES.items()}
CASES |= {f.__name__: f for f in (later_lengths, batch_beyond_the_grid, cuda_graph, deterministic)}


def check(name, mode, device):
    return CASES[name](mode == "training", device)
