"""Writes the Triton module for one epilogue, and loads it."""

import hashlib
import linecache
from functools import cache
from types import ModuleType

import jinja2
import torch

from eqsat_fx.kernels.epilogues import Epilogue, Step, parse
from eqsat_fx.kernels.triton.functions import FUNCTIONS

Varies = tuple[bool, ...]
"""Whether an extra operand varies along batch, m and n."""

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def source(text: str, dtype: torch.dtype, products: int, extras: tuple[Varies, ...]) -> str:
    epilogue = parse(text)
    return _TEMPLATES.get_template("matmul_epilogue.py.jinja").render(
        products=products,
        extras={f"e{i}": varies for i, varies in enumerate(extras)},
        steps={name: _expression(step, epilogue, dtype) for name, step in epilogue.steps.items()},
        stores=epilogue.stores,
    )


def _expression(step: Step, epilogue: Epilogue, product: torch.dtype) -> str:
    """Values stay in float32, and round only where the program casts them."""
    expression = FUNCTIONS[step.function].triton.format(*step.arguments)
    if step.function == "cast":
        for dtype in (epilogue.dtype_of(step.reads[0], product), step.dtype):
            if dtype.itemsize == 2:
                expression += f".to({str(dtype).replace('torch', 'tl')}).to(tl.float32)"
    return expression


@cache
def module(text: str, dtype: torch.dtype, products: int, extras: tuple[Varies, ...]) -> ModuleType:
    code = source(text, dtype, products, extras)
    loaded = ModuleType(f"eqsat_fx_kernel_{hashlib.sha256(code.encode()).hexdigest()[:16]}")
    # Triton reads a kernel's source through `inspect`, which looks here before the disk.
    filename = f"{loaded.__name__}.py"
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    exec(compile(code, filename, "exec"), vars(loaded))
    return loaded
