"""An epilogue as the data that epilogue.h reads."""

import ctypes
import struct
from functools import lru_cache
from typing import NamedTuple

import torch

from eqsat_fx.kernels.epilogues import parse

FUNCTIONS = """cast neg reciprocal exp erf tanh sigmoid relu silu gelu gelu_tanh square cube
    positive add sub mul div clamp_min clamp_max leaky_relu hardtanh where""".split()
_STEP = struct.Struct("2q" + 3 * "qd")
_ROUND = len(FUNCTIONS)


class Program(NamedTuple):
    """Each value has a block: products, extras, then steps."""

    dtype: torch.dtype
    """Of the factors. Any other value has that dtype or is float32."""
    steps: ctypes.Array[ctypes.c_char]
    length: int
    products: int
    stores: tuple[tuple[int, torch.dtype], ...]


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"eqsat::fused_matmul: {fault}")


@lru_cache(maxsize=1024)
def program_of(
    text: str, dtype: torch.dtype, products: int, extras: tuple[torch.dtype, ...]
) -> Program:
    epilogue = parse(text)
    dtypes = {f"p{i}": dtype for i in range(products)} | {f"e{i}": x for i, x in enumerate(extras)}
    require(epilogue.operands == set(dtypes), f"the epilogue reads {sorted(epilogue.operands)}")
    blocks = {name: i for i, name in enumerate([*dtypes, *epilogue.steps])}
    code = b""
    for name, step in epilogue.steps.items():
        allowed = [torch.bool] if step.function == "positive" else [dtype, torch.float32]
        require(step.dtype in allowed, f"a step is {step.dtype}")
        dtypes[name], function = step.dtype, FUNCTIONS.index(step.function)
        if step.function == "cast" and any(dtypes[x].itemsize == 2 for x in (name, *step.reads)):
            function = _ROUND
        arguments = (*step.arguments, 0, 0)[:3]
        places = [(blocks[x], 0) if isinstance(x, str) else (-1, x) for x in arguments]
        code += _STEP.pack(function, blocks[name], *sum(places, ()))
    stores = tuple((blocks[name], dtypes[name]) for name in epilogue.stores)
    require(all(kind.is_floating_point for _, kind in stores), "a store is no float")
    return Program(dtype, ctypes.create_string_buffer(code), len(epilogue.steps), products, stores)
