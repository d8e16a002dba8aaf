"""The Triton kernels against PyTorch: on a GPU, or on the CPU under `TRITON_INTERPRET=1`."""

import math

import pytest
import torch
import torch.nn.functional as F

from eqsat_fx.kernels.epilogues import parse
from eqsat_fx.kernels.triton import launch
from eqsat_fx.kernels.triton.reference import Call
from tests.kernels.calls import (
    DTYPES,
    MEANINGS,
    SMALL,
    gated,
    gelu_of_sum,
    needs_kernels,
    one_step,
    rand,
)
from tests.kernels.programs import DEVICE, OPERATOR

pytestmark = [*needs_kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
on_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
HALF = torch.float16


def assert_gelu_of_sum(x, w, b, tile=SMALL):
    product = x.double() @ w.double()
    want = [y.to(x.dtype) for y in (product, product + b, F.gelu(product + b))]
    torch.testing.assert_close(OPERATOR(x, [w], [b], gelu_of_sum(x.dtype), tile), want)


@pytest.mark.parametrize("function", MEANINGS)
def test_each_function_on_ordinary_and_extreme_values(function):
    extreme = [0, 1e-6, -1e-3, 0.249, 0.251, 8, -30, 100, -200, 1e4, math.nan]
    x = torch.cat([torch.linspace(-4, 4, 22), torch.tensor(extreme)]).to(DEVICE)[:, None]
    w, e = torch.ones(1, 3, device=DEVICE), rand(3)
    (ours,) = OPERATOR(x, [w], *one_step(function, e), SMALL)
    torch.testing.assert_close(ours, MEANINGS[function][1](x * w, e), equal_nan=True)


def test_tanh_keeps_its_relative_accuracy_near_zero():
    x = torch.logspace(-12, 1, 64, device=DEVICE)[:, None]
    (ours,) = OPERATOR(x, [torch.ones_like(x[:1])], *one_step("tanh", None), SMALL)
    torch.testing.assert_close(ours, x.tanh(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "m,n,k", [(1, 1, 1), (32, 16, 32), (17, 33, 15), (150, 19, 50), (3, 70, 16)]
)
def test_ragged_sizes(dtype, m, n, k):
    assert_gelu_of_sum(rand(m, k, dtype=dtype), rand(k, n, dtype=dtype), rand(n, dtype=dtype))


LAYOUTS = {
    "transposed": lambda *shape: rand(*shape[::-1], dtype=HALF).t(),
    "sliced": lambda r, c: rand(2 * r + 1, 3 * c + 1, dtype=HALF)[1::2, 1::3],
    "expanded": lambda r, c: rand(1, c, dtype=HALF).expand(r, c),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides(layout):
    assert_gelu_of_sum(layout(19, 21), layout(21, 18), layout(19, 18))


@pytest.mark.parametrize("shape", [(), (18,), (19, 1), (3, 1, 1), (3, 1, 18), (3, 19, 18)], ids=str)
def test_batches_and_broadcast_extras(shape):
    assert_gelu_of_sum(rand(3, 19, 21), rand(3, 21, 18), rand(*shape))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gated_pair_at_every_tiling(dtype):
    x, a, b = rand(133, 70, dtype=dtype), rand(70, 131, dtype=dtype), rand(131, 70, dtype=dtype).t()
    gate, up = x.double() @ a.double(), x.double() @ b.double()
    want = [(F.silu(gate) * up).to(dtype), up.to(dtype)]
    call = Call(x, [a, b], [], parse(gated(dtype)))
    for tile in launch.tiles(launch.problem_of(call)):
        torch.testing.assert_close(launch.fused(call, tile), want)


def test_mask_and_mixed_dtypes():
    x, w, r = rand(9, 7, dtype=HALF), rand(7, 5, dtype=HALF), rand(9, 5)
    text = "t0=where.float16(e0,p0,0.0) t1=cast.float32(t0) t2=add.float32(t1,e1) -> t0,t2"
    masked, total = OPERATOR(x, [w], [r > 0, r], text, SMALL)
    torch.testing.assert_close(masked, torch.where(r > 0, x @ w, 0))
    assert torch.equal(total, masked.float() + r), "a cast must round"


def test_accumulates_in_float32():
    x = torch.ones(1, 4100, dtype=HALF, device=DEVICE)
    (total,) = OPERATOR(x, [x.t()], [], "t0=sub.float16(p0,4099.0) -> t0", [16, 16, 128, 4, 2])
    assert total.item() == 1


def test_library_path():
    x, w, b = rand(19, 21), rand(21, 300), rand(300)
    results = launch.unfused(Call(x, [w], [b], parse(gelu_of_sum(x.dtype))))
    torch.testing.assert_close(results, [x @ w, x @ w + b, F.gelu(x @ w + b)])


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_beyond_32_bits(transposed):
    """Only the elements that are read are ever touched, so the rest takes no memory on a CPU."""
    storage = torch.empty(2**31 + 2**27 + 32, dtype=HALF, device=DEVICE)
    far = storage.as_strided((18, 18), (1, 2**27) if transposed else (2**27, 1))
    far.copy_(rand(18, 18))
    assert_gelu_of_sum(far, far, far)


@on_gpu
def test_result_beyond_32_bits():
    x, w = rand(2**16 + 1, 16, dtype=HALF), rand(16, 2**15 + 16, dtype=HALF)
    (y,) = OPERATOR(x, [w], [], "t0=relu.float16(p0) -> t0", [128, 128, 16, 4, 2])
    torch.testing.assert_close(y[-3:], (x[-3:].double() @ w.double()).relu().half())


@on_gpu
def test_float32_follows_torchs_tf32_setting(allow_tf32):
    x, one = torch.full((64, 64), 1 + 2**-20, device=DEVICE), torch.eye(64, device=DEVICE)
    arguments = x, [one], [], "t0=relu.float32(p0) -> t0", [64, 64, 32, 4, 2]
    assert torch.equal(OPERATOR(*arguments)[0], x)
    allow_tf32()
    assert torch.equal(OPERATOR(*arguments)[0], x.round())


@on_gpu
def test_cuda_graph_replays_the_operator():
    x, w, b = rand(64, 32), rand(32, 48), rand(48)
    for tile in (None, SMALL):
        OPERATOR(x, [w], [b], gelu_of_sum(x.dtype), tile)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            *_, y = OPERATOR(x, [w], [b], gelu_of_sum(x.dtype), tile)
        x.copy_(rand(64, 32))
        graph.replay()
        torch.testing.assert_close(y, F.gelu(x @ w + b))
