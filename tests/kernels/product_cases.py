"""Random calls of the C++ matmul and convolution. As a script, runs them on the given library."""

import ctypes
import random
import sys
from unittest import mock

import torch
import torch.nn.functional as F

from eqsat_fx.kernels.cpu.native import product

ours = torch.ops.eqsat
GATED = "t0=add.float32(p0,e0) t1=where.float32(e1,t0,0.5) t2=mul.float32(t1,p1) -> t2,t0"
RESIDUAL = "t0=add.float32(p0,e0) t1=relu.float32(t0) -> t1"


def laid_out(rng, dtype, *shape):
    """In any order of dimensions, at times with gaps. It ends where its storage does."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    whole = torch.randn([shape[i] * steps[i] for i in order]).to(dtype)
    whole = whole.permute([order.index(i) for i in range(len(shape))])
    return whole[tuple(slice(step - 1, None, step) for step in steps)]


def broadcast(rng, dtype, shape):
    return laid_out(
        rng, rng.choice([dtype, torch.float32]), *(rng.choice([1, n, n]) for n in shape)
    )


def assert_near(found, exact, depth):
    """A result in half precision is rounded once."""
    rtol = 1e-5 + (found.itemsize == 2) * torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(found.double(), exact, atol=3e-6 * (depth + 1), rtol=rtol)


def ending_in(epilogue, dtype):
    """Its first step stays in float32."""
    first, rest = epilogue.split(" ", 1)
    return f"{first} {rest.replace('float32', str(dtype).removeprefix('torch.'))}"


def check_matmul(seed, dtype=torch.float32):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [0, 1, 2, 3, 5, 7, 16, 17, 33, 64, 65, 130]
    m, n, k = (rng.choice(sizes) for _ in range(3))
    m, n, k = rng.choice([(m, n, k), (m, n, k), (1100, n, k), (m, 850, k), (m, n, 1601)])
    m, n, k = (7, 850, 801) if seed % 50 == 0 else (m, n, k)
    m = seed // 8 % 3 + 1 if seed % 8 == 1 else m  # so few rows have kernels of their own
    lead = rng.choice([(), (), (2,), (0,)][: 3 + (seed % 10 == 0)])
    x, weights = (
        laid_out(rng, dtype, *lead, m, k),
        [laid_out(rng, dtype, *lead, k, n) for _ in range(2)],
    )
    bias, flags = broadcast(rng, dtype, (*lead, m, n)), broadcast(rng, dtype, (*lead, m, n)) > 0
    first, second = (x.double() @ w.double() for w in weights)
    columns = n if not lead and rng.random() < 0.3 and dtype == torch.float32 else None
    weights = weights if columns is None else list(map(ours.packed_weight, weights))
    (plain,) = ours.fused_matmul(x, weights[:1], [], "-> p0", columns)
    gated, summed = ours.fused_matmul(x, weights, [bias, flags], ending_in(GATED, dtype), columns)
    assert_near(plain, first, k)
    assert_near(summed, first + bias, k)
    assert_near(gated, torch.where(flags, first + bias, 0.5) * second, 10 * k)


def check_convolution(seed, dtype=torch.float32):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, channels = rng.choice([0, 1, 1, 1, 2, 3]), rng.choice([1, 3, 8, 17, 100, 170])
    taps, stride, padding, dilation = (
        [rng.choice(values) for _ in range(2)]
        for values in ([1, 1, 2, 3, 7], [1, 1, 2, 3], [0, 0, 1, 3], [1, 1, 2, 5])
    )
    sides = [(n - 1) * gap + rng.choice([1, 2, 9, 24, 47]) for n, gap in zip(taps, dilation)]
    if seed % 4 == 0:  # as a 1x1 convolution comes
        taps, stride, padding, sides = [1, 1], [1, 1], [0, 0], [sides[0], 1]
    winograd = seed % 4 == 1
    if winograd:
        taps, stride, dilation, sides = [3, 3], [1, 1], [1, 1], [max(n, 3) for n in sides]
    images = laid_out(rng, dtype, batch, channels, *sides)
    if rng.random() < 0.5:
        images = images.contiguous(memory_format=torch.channels_last)
    filters = laid_out(rng, dtype, rng.choice([1, 5, 16, 70, 140]), channels, *taps)
    exact = F.conv2d(images.double(), filters.double(), None, stride, padding, dilation)
    exact = exact.flatten(2).mT
    extra, window = broadcast(rng, dtype, exact.shape), [*taps, *stride, *padding, *dilation]
    matrix, columns = filters.flatten(1).T, None
    if dtype == torch.float32 and rng.random() < 0.4:
        matrix, columns = ours.packed_filters(matrix, taps[0] * taps[1]), len(filters)
    epilogue = ending_in(RESIDUAL, dtype)
    (found,) = ours.fused_convolution(images, matrix, [extra], epilogue, window, columns, winograd)
    assert_near(found, (exact + extra).relu(), filters[0].numel())


if __name__ == "__main__":
    with mock.patch.object(product, "library", lambda *_: ctypes.CDLL(sys.argv[1])):
        for seed in range(60):
            check_matmul(seed, getattr(torch, sys.argv[2]))
            check_convolution(seed, getattr(torch, sys.argv[2]))
