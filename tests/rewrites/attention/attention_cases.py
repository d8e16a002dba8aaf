"""Attention that a fused kernel gets wrong unless it is called with care.

A case builds `(fn, args)` on the default device. `excess` holds it to eager's own accuracy.
"""

import math

import torch

CASES = {}
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ALLOWED = 4
"""Times eager's error."""


def results(make, wrap, grad, cast=lambda x: x):
    torch.manual_seed(0)
    fn, args = make()
    args = [cast(x) if x.is_floating_point() else x for x in args]
    with torch.set_grad_enabled(grad):
        out = wrap(fn)(*args)
    if not grad:
        return [out]
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    leaves = [x for x in args if x.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, leaves, seed.to(BF16).to(out))]


def excess(make, wrap, grad):
    """The greatest ratio of wrap's error to eager's, against float64, where eager is finite."""
    exact = results(make, lambda fn: fn, grad, torch.Tensor.double)
    both = results(make, lambda fn: fn, grad), results(make, wrap, grad)
    ratios = []
    for truth, eager, ours in zip(exact, *both, strict=True):
        kept = eager.isfinite() & truth.isfinite()
        error, allowed = (float((x.double() - truth)[kept].norm()) for x in (ours, eager))
        allowed += torch.finfo(eager.dtype).eps * float(truth[kept].norm()) + 1e-300
        ratios.append(error / allowed if math.isfinite(error) else math.inf)
    return max(ratios)


def fusing(operation):
    """A cost model under which attention is fused wherever it may be."""
    return float(operation.name == "contract")


def case(make):
    CASES[make.__name__] = make
    return make


def leaf(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype).requires_grad_()


def qkv(length=64, dtype=BF16):
    return [leaf(3, 2, length, 16, dtype=dtype) for _ in "qkv"]


def padding(length=64):
    """The first item is padded on the left, and the last is empty."""
    return torch.arange(length) < torch.tensor([9, 0, length]).view(3, 1, 1, 1)


def future(q, k):
    rows, keys = (torch.arange(x.size(-2), device=x.device) for x in (q, k))
    return rows.unsqueeze(1) < keys


def wide(x):
    return x.to(torch.promote_types(x.dtype, F32))


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def causal(q, k, v):
    return (q @ k.mT / 4).masked_fill(future(q, k), -math.inf).softmax(-1) @ v


def biased(q, k, v, bias):
    return wide(q @ k.mT / 4 + bias).softmax(-1).to(v.dtype) @ v


def grouped_causal(q, k, v):
    return causal(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))


def filled(value):
    return lambda q, k, v, hide: (q @ k.mT / 4).masked_fill(hide, value).softmax(-1) @ v


@case
def alibi_in_float32():
    def fn(q, k, v, alibi):
        scores = (q @ k.mT / 4 + alibi).masked_fill(future(q, k), -math.inf)
        return scores.softmax(-1).to(v.dtype) @ v

    alibi = torch.tensor([0.7, 0.03]).view(2, 1, 1) * torch.arange(1024)
    return fn, [*(leaf(1, 2, 1024, 16) for _ in "qkv"), alibi]


@case
def large_float32_bias_after_a_fill_in_half():
    def fn(q, k, v, bias):
        scores = (q @ k.mT / 4).masked_fill(future(q, k), -math.inf) + bias
        return scores.softmax(-1).to(v.dtype) @ v

    return fn, [*qkv(), 3000 + torch.randn(64)]


@case
def float32_bias_beyond_float16():
    return biased, [*qkv(dtype=F16), 1e5 + torch.randn(64, 64)]


@case
def float64_bias():
    return biased, [*qkv(dtype=F32), 1e7 + torch.randn(64, 64, dtype=torch.float64)]


@case
def large_bias_built_in_the_graph():
    def fn(q, k, v, lift):
        return biased(q * 6, k, v, torch.where(lift, 1e8, 0.0))

    return fn, [*qkv(dtype=F32), padding()]


@case
def keys_and_values_far_from_zero():
    def fn(q, k, v):
        return wide(q @ k.mT / 4).softmax(-1).to(v.dtype) @ v

    q, k, v = qkv()
    k.data -= 40
    v.data += 40
    return fn, [q, k, v]


@case
def many_windows():
    count = 20000 if torch.get_default_device().type == "cuda" else 16400
    length, depth = (49, 32) if count == 20000 else (3, 8)
    return plain, [leaf(count, 4, length, depth) for _ in "qkv"]


@case
def only_the_bias_is_learned():
    return biased, [*(x.detach() for x in qkv(dtype=F32)), leaf(2, 64, 64, dtype=F32)]


@case
def views_at_odd_offsets():
    def fn(x):
        size = 2 * 64 * 16
        return plain(*(x.narrow(0, i, size).view(1, 2, 64, 16) for i in (1, 2, 3)))

    return fn, [leaf(2 * 64 * 16 + 4, dtype=F32)]


@case
def views_with_odd_strides():
    def fn(x, bias):
        return biased(*x.narrow(-1, 0, 48).chunk(3, -1), bias)

    return fn, [leaf(3, 2, 61, 51), torch.randn(61, 61).to(BF16)]


@case
def grouped_causal_with_more_keys():
    return grouped_causal, [leaf(2, 4, 48, 16), leaf(2, 2, 80, 16), leaf(2, 2, 80, 16)]


def _added(value, dtype, mask_dtype):
    def make():
        q, k, v = qkv(dtype=dtype)
        hide = padding() | future(q, k)
        return biased, [q, k, v, torch.zeros(hide.shape, dtype=mask_dtype).masked_fill(hide, value)]

    return make


CASES |= {
    "empty_rows_added_in_bfloat16": _added(torch.finfo(BF16).min, BF16, BF16),
    "empty_rows_added_in_float16": _added(torch.finfo(F16).min, F16, F16),
    "empty_rows_added_in_float32": _added(torch.finfo(F32).min, F32, F32),
    "empty_rows_added_in_float32_to_half": _added(torch.finfo(F32).min, BF16, F32),
    "empty_rows_added_in_float64": _added(-1e300, F32, torch.float64),
    "empty_rows_that_keep_a_trace_of_their_scores": _added(-1e8, F32, F32),
}


@case
def empty_rows_under_autocast():
    def fn(q, k, v, hide):
        with torch.autocast(q.device.type, BF16):
            return (q @ k.mT / 4 + hide * torch.finfo(F32).min).softmax(-1).to(v.dtype) @ v

    return fn, [*qkv(dtype=F32), padding()]


@case
def empty_rows_filled():
    q, k, v = qkv()
    return filled(torch.finfo(BF16).min), [q, k, v, padding() | future(q, k)]


@case
def empty_rows_of_minus_infinity():
    q, k, v = qkv()
    return filled(-math.inf), [q, k, v, padding() | future(q, k)]


@case
def nan_in_the_queries_and_keys_of_padding():
    q, k, v = qkv(dtype=F32)
    q.data[2] = k.data[2] = k.data[0, :, :9] = math.nan
    return filled(torch.finfo(F32).min), [q, k, v, padding()]


@case
def an_empty_item_filled_after_an_added_mask():
    """Its filled scores tie exactly, where a logsumexp near -1e4 has three digits."""

    def fn(q, k, v, mask, real):
        return (q @ k.mT / 4 + mask).where(real, -1e4).softmax(-1) @ v

    q, k, v = qkv(dtype=F32)
    mask = torch.zeros(64, 64).masked_fill(future(q, k), -math.inf)
    return fn, [q, k, v, mask, (torch.arange(len(q)) > 0).view(-1, 1, 1, 1)]


@case
def hidden_scores_that_outweigh_their_fill():
    """Two documents in one sequence. The keys and values of the second are huge."""
    q, k, v = qkv(dtype=F32)
    second = torch.arange(64) >= 40
    k.data[..., 40:, :] *= 1e5
    q.data[..., 40:, :] /= 1e5
    return filled(-1e4), [q, k, v, second.unsqueeze(1) != second]


@case
def huge_values_in_padding():
    q, k, v = qkv(dtype=F32)
    v.data[0, :, :9] = 1e30
    return filled(-1e9), [q, k, v, padding()]


LATER_LENGTHS = (64, 64), (48, 80), (80, 48)


def causal_at(rows, keys):
    """One compile must serve each of `LATER_LENGTHS`, though the first has equal lengths."""

    def make():
        args = leaf(2, 4, rows, 16), leaf(2, 2, keys, 16), leaf(2, 2, keys, 16)
        for x in args:
            torch._dynamo.mark_dynamic(x, 2)
        return grouped_causal, args

    return make
