"""An epilogue: the elementwise steps that a kernel takes on a product before it stores anything.

It travels through graphs as text, such as `t0=add.float16(p0,e0) t1=gelu.float16(t0) -> t0,t1`.
`p0` and `p1` are the products, `e0`, `e1`... the extra operands. The stores follow `->`.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
ARITY = {
    **dict.fromkeys(("neg", "reciprocal", "exp", "erf", "tanh", "sigmoid", "relu", "silu"), 1),
    **dict.fromkeys(("gelu", "gelu_tanh", "square", "cube", "positive", "cast"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "clamp_min", "clamp_max", "leaky_relu"), 2),
    **dict.fromkeys(("hardtanh", "where"), 3),
}
"""The functions that a step may apply."""
PARAMETRIC = ("clamp_min", "clamp_max", "leaky_relu", "hardtanh")
"""Functions whose arguments, after the first, are numbers."""

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*FLOATS, torch.bool)}
_STEP = re.compile(r"(t\d+)=(\w+)\.(\w+)\((.*)\)")
_OPERAND = re.compile(r"p[01]|e(0|[1-9]\d*)")


def fits_float32(number: float) -> bool:
    limits = torch.finfo(torch.float32)
    return number == 0 or limits.tiny <= abs(number) <= limits.max


class Step(NamedTuple):
    function: str
    dtype: torch.dtype
    arguments: tuple[str | float, ...]

    @property
    def reads(self) -> list[str]:
        return [x for x in self.arguments if isinstance(x, str)]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.function}.{dtype}({','.join(map(str, self.arguments))})"


@dataclass(frozen=True, eq=False)
class Epilogue:
    steps: dict[str, Step]
    """By the name of its result, each after those that it reads."""
    stores: tuple[str, ...]

    def __str__(self) -> str:
        steps = [f"{name}={step}" for name, step in self.steps.items()]
        return " ".join([*steps, "->", ",".join(self.stores)])

    @cached_property
    def operands(self) -> frozenset[str]:
        read = {name for step in self.steps.values() for name in step.reads}
        return frozenset({*read, *self.stores} - self.steps.keys())

    @cached_property
    def checkpoints(self) -> tuple[str, ...]:
        """The values from which the backward pass can do without a second matmul.

        Each is a product, or the sum that it goes into: a sum's derivative reads nothing.
        """
        found = []
        for name in sorted(x for x in self.operands if x.startswith("p")):
            while len(readers := self._readers(name)) == 1:
                if self.steps[readers[0]].function not in ("add", "sub"):
                    break
                (name,) = readers
            found += [name] * bool(readers)
        return tuple(dict.fromkeys(found))

    @property
    def is_bias(self) -> bool:
        """It computes what `addmm` does."""
        steps = [(step.function, set(step.arguments)) for step in self.steps.values()]
        return steps == [("add", {"p0", "e0"})] and self.stores == tuple(self.steps)

    def dtype_of(self, name: str, product: torch.dtype) -> torch.dtype:
        return self.steps[name].dtype if name in self.steps else product

    def storing(self, *names: str) -> "Epilogue":
        return replace(self, stores=tuple(dict.fromkeys(names)))

    def _readers(self, name: str) -> list[str]:
        return [reader for reader, step in self.steps.items() if name in step.reads]


@lru_cache(maxsize=1024)
def parse(text: str) -> Epilogue:
    """The text becomes source code, so only known functions, names and numbers get through."""
    body, arrow, tail = text.partition("->")
    steps: dict[str, Step] = {}
    try:
        for word in body.split():
            if not (match := _STEP.fullmatch(word)) or match[1] in steps:
                raise ValueError(f"{word!r} is not a new step like t0=relu.float16(p0)")
            name, function, dtype, arguments = match.groups()
            steps[name] = _step(function, dtype, arguments.split(","), steps)
        stores = tuple(tail.strip().split(","))
        storable = {"p0", "p1", *(name for name, x in steps.items() if x.dtype in FLOATS)}
        if not arrow or not storable.issuperset(stores) or len(set(stores)) < len(stores):
            raise ValueError("'->' must be followed by distinct products or floating-point steps")
    except ValueError as error:
        raise ValueError(f"invalid epilogue {text!r}: {error}") from None
    return Epilogue(steps, stores)


def _step(function: str, dtype: str, words: list[str], earlier: dict[str, Step]) -> Step:
    if ARITY.get(function) != len(words):
        raise ValueError(f"there is no function {function} of {len(words)} arguments")
    if dtype not in _DTYPES:
        raise ValueError(f"the dtype {dtype} is not one of {', '.join(_DTYPES)}")
    arguments = [x if x in earlier or _OPERAND.fullmatch(x) else float(x) for x in words]
    step = Step(function, _DTYPES[dtype], tuple(arguments))
    if not all(isinstance(x, str) or fits_float32(x) for x in arguments):
        raise ValueError(f"{step} has a number that is not a finite float32")
    if not any(x in earlier or x.startswith("p") for x in step.reads):
        raise ValueError(f"{step} does not depend on a product")
    if function in PARAMETRIC and step.reads != arguments[:1]:
        raise ValueError(f"{function} takes one value and then numbers")
    if function == "where" and not isinstance(arguments[0], str):
        raise ValueError("the condition of where is a number")
    return step


class Problem(NamedTuple):
    """All that decides how fast the kernel is."""

    epilogue: str
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    """batch, m, n and k."""
    transposed: tuple[bool, ...]
    """For x and each weight: its last dimension is not the dense one."""
    extras: tuple[tuple[torch.dtype, tuple[bool, ...]], ...]
    """The dtype of each, and whether it varies along batch, m and n."""
