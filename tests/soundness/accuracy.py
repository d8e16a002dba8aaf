"""The contract's accuracy: finite where eager is, with at most four times its error."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.soundness.tensors import mismatches

NUDGES = 12
aten = torch.ops.aten


class NotingOverflow(TorchDispatchMode):
    """Notes an infinity or a NaN that an exponential, or else a matmul, makes of finite numbers."""

    in_exponential = in_matmul = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is aten.exp.default:
            self.in_exponential |= bool((result.isinf() & args[0].isfinite()).any())
        if func in (aten.mm.default, aten.bmm.default) and not result.isfinite().all():
            self.in_matmul |= all(x.isfinite().all() for x in args)
        return result


class RoundingOneHotRows(TorchDispatchMode):
    """Softmax's backward subtracts a number from itself in a one-hot row. A fused kernel computes
    that number twice, so the contract allows it the one rounding that any other row has."""

    def __init__(self, dtype):
        super().__init__()
        self.eps = torch.finfo(dtype).eps

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is not aten._softmax_backward_data.default:
            return result
        gradient, weights = args[:2]
        return result + gradient.where(weights == 1, 0) * self.eps


class RoundingTanhDown(TorchDispatchMode):
    """Even float64 rounds a saturated tanh to 1, which makes its slope 0. Rounded the other way, it
    shows how far the reference may be from the truth."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is aten.tanh.default and result.dtype == torch.float64:
            return result.where(result.abs() != 1, result * (1 - 2**-53))
        return result


class MultiplyingAtFullSize(TorchDispatchMode):
    """We offer our matmuls only at sizes where eager's fuse each product with its sum. The random
    programs meet them on tiny ones, where eager's round both, so that `g * w - g * w` is 0."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not aten.mm.default:
            return func(*args, **kwargs or {})
        a, b = (torch.nn.functional.pad(x, (0, 64, 0, 64)) for x in args)
        return func(a, b)[:-64, :-64].contiguous()


def error(truth, actual, kept):
    """The norm of the difference at the places `kept`. Infinite if `actual` is not finite there."""
    off = (actual.double() - truth.double())[kept]
    peak = off.abs().max().item() if off.numel() else 0
    return math.inf if not math.isfinite(peak) else peak and peak * (off / peak).norm().item()


def allowance(truth, eager):
    """Eager's error against float64, and a little for sums that are added in another order."""
    kept = eager.isfinite() & truth.isfinite()
    limits = torch.finfo(eager.dtype)
    noise = (2 * limits.eps + 2e-6) * error(truth, torch.zeros_like(truth), kept)
    spacing = limits.tiny * limits.eps * math.sqrt(eager.numel())  # of subnormal numbers
    return error(truth, eager, kept) + noise + spacing


def inaccuracies(eager, want, got, coarsest):
    """Like `mismatches`, by the contract: finite where eager is, with at most 4 times its error.

    `eager(nudge=, exactly=)` observes it again, on nudged inputs or in float64. The error of a few
    elements is luck, so eager's is taken to be its greatest on inputs that are a rounding away.
    """
    truth = eager(exactly=True)
    if truth[0].keys() != want[0].keys():  # in float64 a cast is no copy, so it is another program
        return _inaccuracies(want, want, got, [], digits=False)
    if not _inaccuracies(truth, want, got, []):
        return []
    with NotingOverflow() as overflow:
        eager(exactly=True)
    if overflow.in_exponential:  # even in float64, so there is nothing to measure an error against
        return _inaccuracies(want, want, got, [], digits=False)
    nudges = [1 + i / NUDGES for i in range(NUDGES)]
    truths = [eager(nudge=x, exactly=True) for x in nudges]
    with RoundingOneHotRows(coarsest):
        others = list(zip(truths, [eager(nudge=x) for x in nudges]))
    with RoundingTanhDown():
        others.append((eager(exactly=True), want))
    with MultiplyingAtFullSize():
        others.append((truth, eager()))
    return _inaccuracies(truth, want, got, others)


def _inaccuracies(truth, want, got, others, digits=True):
    found = [x for x in mismatches(want, got, 0) if "values" not in x]
    for name, eager in want[0].items():
        exact, ours = truth[0][name], got[0].get(name)
        if f"{name}: shape or dtype" in found:
            continue
        if not eager.is_floating_point():
            found += [f"{name}: values"] * (torch.equal(exact, eager) > torch.equal(ours, eager))
            continue
        kept = eager.isfinite() & exact.isfinite()
        for _, nearby in others:
            kept &= nearby[0][name].isfinite()
        allowed = max(allowance(a[0][name], b[0][name]) for a, b in [(truth, want), *others])
        if (off := error(exact, ours, kept)) > (4 * allowed if digits else 1e308):
            found.append(f"{name}: values are off by {off:.3g}, where eager's are by {allowed:.3g}")
    return found
