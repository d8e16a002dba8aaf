"""Programs for each form that live rows take on CUDA. A case builds `(fn, args)` for a mask."""

import torch
import torch.nn.functional as F

from tests.rewrites.attention.attention_cases import F32, leaf
from tests.rewrites.liveness.padded import ATTENTIONS, inputs, masks, pooled
from tests.rewrites.liveness.test_experts import EXPERTS, batched, scattered


def by_products(operation):
    """A cost model under which rows are skipped wherever they may be."""
    return operation.flops * operation.name.endswith(("contract", "attention", "grouped"))


def _stack(dtype, **how):
    def fn(*args):
        return pooled(*args, **how)

    def make(mask):
        x, mask, *weights = inputs(mask, grad=False, layers=1)
        x, *weights = (t.to(dtype).requires_grad_() for t in (x, *weights))
        return fn, [x, mask, *weights]

    return make


def _step(q, k, v, position):
    filled = torch.arange(k.size(2), device=k.device) <= position
    return F.scaled_dot_product_attention(q, k, v, filled[None])


def _cache(mask):
    k, v = (leaf(2, 4, 512, 64).detach() for _ in "kv")
    return _step, [leaf(2, 4, 1, 64), k, v, mask.sum()]


def _mixture(scores, x, w):
    return batched(scattered(scores), x, w)


def _experts(mask):
    torch.manual_seed(int(mask.sum()))
    shapes = (96, EXPERTS), (96, 64), (EXPERTS, 64, 64)
    return _mixture, [leaf(*shape, dtype=F32) for shape in shapes]


CASES = {
    "variable_length": (_stack(torch.bfloat16), "sequence_attention"),
    "variable_length_causal": (_stack(torch.bfloat16, causal=True), "sequence_attention"),
    "added_mask": (_stack(torch.bfloat16, attend=ATTENTIONS["filled"]), "sequence_attention"),
    "padded_again": (_stack(F32), "nonzero"),
    "static_cache": (_cache, "sequence_attention"),
    "grouped_experts": (_experts, "grouped_matmul"),
}
"""Each with an operator that its result must call."""


def given():
    """Masks on the default device."""
    with torch.device("cpu"):
        found = masks()
    return [mask.to(torch.get_default_device()) for mask in found.values()]
