"""Seeded inputs in awkward layouts, and the comparison of two runs."""

import torch

LAYOUTS = ("contiguous", "reversed", "spaced", "offset", "broadcast")


def laid_out(x, layout):
    """The values of `x` with other strides. A broadcast repeats its first row."""
    if layout == "contiguous" or not x.dim() or not x.numel():
        return x
    if layout == "reversed":
        backwards = list(range(x.dim()))[::-1]
        return x.permute(backwards).contiguous().permute(backwards)
    if layout == "spaced":
        return torch.stack([x, x], -1)[..., 0]
    if layout == "offset":
        return torch.cat([x, x], -1)[..., x.shape[-1] :]
    return x[:1].clone().expand(x.shape)


def doubled(x):
    """A float in float64, with the same strides."""
    if not x.is_floating_point():
        return x
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).double()
    wide = storage.as_strided(x.shape, x.stride(), x.storage_offset())
    return wide.detach().requires_grad_(x.requires_grad)


def nudge_all(tensors, roundings, autocast=None):
    """Moves each float by about so many roundings, in place."""
    rng = torch.Generator().manual_seed(int(100 * roundings))
    for x in (x for x in tensors if roundings and x.is_floating_point() and x.numel()):
        x = x.data[:1] if 0 in x.stride() else x.data
        eps = max(torch.finfo(dtype).eps for dtype in (x.dtype, autocast or x.dtype))
        x *= 1 + roundings * eps * torch.randn(x.shape, generator=rng, dtype=torch.float64)


def mismatches(want, got, tolerance):
    """How two results of `oracle.observe` differ. At a tolerance of 0, every bit counts."""
    (want, want_facts), (got, got_facts) = want, got
    found = [key for key in want_facts if want_facts[key] != got_facts[key]]
    for name, expected in want.items():
        actual = got.get(name)
        if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            found.append(f"{name}: shape or dtype")
        elif not _agree(name, expected, actual, tolerance):
            found.append(f"{name}: values")
    return found


def _agree(name, expected, actual, tolerance):
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    if name.startswith("grad"):
        # A gradient is a sum, whose order even a move of data may change.
        tolerance = tolerance or 64 * torch.finfo(expected.dtype).eps
        actual, expected = actual[expected.isfinite()], expected[expected.isfinite()]
    numbers = ~expected.isnan()
    signs = tolerance or torch.equal(actual[numbers].signbit(), expected[numbers].signbit())
    return signs and torch.allclose(actual, expected, tolerance, tolerance, equal_nan=True)
