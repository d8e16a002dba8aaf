"""Activations, in terms of the functions that a CPU computes fastest."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.laws.equations import rule
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Family

# In half precision the steps would round differently, and only a CPU's tanh is slower than its exp.
activation = partial(
    rule,
    when=lambda x: x.dtype.itemsize >= 4,
    pays=lambda x: x.device.type == "cpu",
    family=Family("activation", phase="algebra", loses=Loss.NONE),
)


@activation(lambda x: 1 + x.tanh())
def tanh_as_sigmoid(x: Tensor) -> Tensor:
    return 2 * (2 * x).sigmoid()


# Inductor takes a GELU apart. Our matmul's epilogue does it whole in half the time. ATen's
# own kernel is less exact and overflows, but under Inductor that never runs.
@activation(
    lambda x: x * 0.5 * (1 + (x * math.sqrt(0.5)).erf()),
    when=lambda x: x.dtype == torch.float32 and setting.current().for_inductor,
)
def whole_gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


# For a backward graph. Its own gradient would cancel near 0, where the left side's does not.
@activation(
    lambda x: 1 - x.tanh() * x.tanh(), when=lambda x: x.dtype.itemsize >= 4 and not x.requires_grad
)
def tanh_slope(x: Tensor) -> Tensor:
    s = (2 * x).sigmoid()
    return 4 * (s * (1 - s))
