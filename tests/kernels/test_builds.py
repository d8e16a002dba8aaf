"""Compiles the kernels for Ampere and Hopper, which takes Triton but no GPU."""

import pytest
import torch

from eqsat_fx.kernels.epilogues import parse
from eqsat_fx.kernels.triton import launch
from eqsat_fx.kernels.triton.reference import Call
from tests.kernels.calls import MEANINGS, gated, gelu_of_sum

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(launch.interpreting(), reason="the interpreter replaces the compiler"),
]
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async"}
each_gpu = pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)


def call_of(text, dtype, m=4096, n=4096, k=1024):
    def blank(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    epilogue = parse(text)
    weights = [blank(n, k).t() for name in epilogue.operands if name.startswith("p")]
    extras = [blank(n)] * ("e0" in epilogue.operands)
    return Call(blank(m, k), weights, extras, epilogue)


def outputs(call):
    return [call.blank(name) for name in call.epilogue.stores]


def built(planned, capability):
    """What the launch would compile, specialised on its arguments by Triton's own binder."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target, kernel = GPUTarget("cuda", capability, 32), planned.kernel
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound = bind(*planned.arguments, **planned.constants)
    options, *specialised = kernel._pack_args(backend, planned.constants, *bound)
    return triton.compile(ASTSource(kernel, *specialised), target, vars(options))


def build(call, capability, choice=0):
    tile = launch.tiles(launch.problem_of(call))[choice]
    return built(launch.fused_launch(call, outputs(call), tile), capability)


@each_gpu
@pytest.mark.parametrize(
    "epilogue,dtype",
    [(gated, torch.bfloat16), (gelu_of_sum, torch.float16), (gated, torch.float32)],
    ids=["gated-bfloat16", "gelu-float16", "gated-tf32"],
)
def test_largest_tile_is_pipelined_on_tensor_cores(allow_tf32, capability, epilogue, dtype):
    allow_tf32()
    kernel = build(call_of(epilogue(dtype), dtype), capability)
    assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY[capability]
    assert TENSOR_CORES[capability] in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"]


@each_gpu
def test_float32_without_tf32_stays_off_tensor_cores(capability):
    call = call_of(gelu_of_sum(torch.float32), torch.float32, 32, 32, 32)
    assert "mma" not in build(call, capability).asm["ptx"].split(".file")[0]


@each_gpu
def test_ragged_kernel_with_64_bit_offsets(capability):
    call = call_of(gelu_of_sum(torch.bfloat16), torch.bfloat16, 2**26 + 1, 33, 31)
    assert launch.fused_launch(call, outputs(call), launch.Tile(64, 64, 32, 4, 3)).constants["WIDE"]
    assert TENSOR_CORES[capability] in build(call, capability, -1).asm["ptx"]


@each_gpu
def test_every_function_in_the_kernel_and_in_the_loop(capability):
    steps = [f"t{i}={name}.bfloat16({x})" for i, (name, (x, _)) in enumerate(MEANINGS.items())]
    stores = ",".join(f"t{i}" for i in range(len(steps)))
    call = call_of(f"{' '.join(steps)} -> {stores}", torch.bfloat16, 1, 16, 1)
    assert build(call, capability).asm["cubin"]
    assert built(launch.loop_launch(call, [call.blank("p0")], outputs(call)), capability).asm[
        "cubin"
    ]
