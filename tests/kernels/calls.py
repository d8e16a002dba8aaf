"""Arguments for the operator, and what PyTorch's own functions make of them."""

import pytest
import torch
import torch.nn.functional as F

from eqsat_fx.kernels.triton import launch
from tests.kernels.programs import DEVICE

needs_kernels = [
    pytest.mark.triton,
    pytest.mark.skipif(
        not launch.can_run(DEVICE, torch.float32), reason="needs a GPU or Triton's interpreter"
    ),
]
DTYPES = [d for d in (torch.float32, torch.float16, torch.bfloat16) if launch.can_run(DEVICE, d)]
SMALL = [16, 16, 16, 4, 2]

# Each function of an epilogue: its arguments, and its meaning for a product y and an extra e.
MEANINGS = {
    "neg": ("p0", lambda y, e: -y),
    "reciprocal": ("p0", lambda y, e: 1 / y),
    "exp": ("p0", lambda y, e: y.exp()),
    "erf": ("p0", lambda y, e: y.erf()),
    "tanh": ("p0", lambda y, e: y.tanh()),
    "sigmoid": ("p0", lambda y, e: y.sigmoid()),
    "relu": ("p0", lambda y, e: y.relu()),
    "silu": ("p0", lambda y, e: F.silu(y)),
    "gelu": ("p0", lambda y, e: F.gelu(y)),
    "gelu_tanh": ("p0", lambda y, e: F.gelu(y, approximate="tanh")),
    "square": ("p0", lambda y, e: y**2),
    "cube": ("p0", lambda y, e: y**3),
    "positive": ("p0", lambda y, e: (y > 0).float()),
    "cast": ("p0", lambda y, e: y),
    "add": ("p0,e0", lambda y, e: y + e),
    "sub": ("e0,p0", lambda y, e: e - y),
    "mul": ("p0,e0", lambda y, e: y * e),
    "div": ("p0,e0", lambda y, e: y / e),
    "clamp_min": ("p0,-0.5", lambda y, e: y.clamp(min=-0.5)),
    "clamp_max": ("p0,0.5", lambda y, e: y.clamp(max=0.5)),
    "leaky_relu": ("p0,0.1", lambda y, e: F.leaky_relu(y, 0.1)),
    "hardtanh": ("p0,-1.0,0.5", lambda y, e: F.hardtanh(y, -1.0, 0.5)),
    "where": ("p0,e0,2.0", lambda y, e: torch.where(y != 0, e, 2.0)),
}


def one_step(function, extra):
    """The extras and the epilogue that apply one function."""
    arguments = MEANINGS[function][0]
    return [extra] * ("e0" in arguments), f"t0={function}.float32({arguments}) -> t0"


def gelu_of_sum(dtype):
    name = str(dtype).removeprefix("torch.")
    return f"t0=add.{name}(p0,e0) t1=gelu.{name}(t0) -> p0,t0,t1"


def gated(dtype):
    name = str(dtype).removeprefix("torch.")
    return f"t0=silu.{name}(p0) t1=mul.{name}(t0,p1) -> t1,p1"


def rand(*shape, dtype=torch.float32):
    return (torch.randn(shape) / 2).to(DEVICE, dtype)
