"""Checks the kernel and times it against the library, on operands made up for the purpose."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eqsat_fx.kernels.epilogues import Problem, parse
from eqsat_fx.kernels.triton import launch
from eqsat_fx.kernels.triton.launch import Tile
from eqsat_fx.kernels.triton.reference import Call, evaluate

ROUNDS = 5
TURN_SECONDS = 0.004
CHECKED_ROWS = 512
"""At each end of the result, so that the reference needs little memory."""


class Tuning(NamedTuple):
    tile: Tile
    """The fastest."""
    kernel_seconds: float
    library_seconds: float

    @property
    def pays(self) -> bool:
        return self.kernel_seconds <= self.library_seconds


def trial(problem: Problem) -> Tuning:
    """Raises if the kernel cannot be built, or if it disagrees with PyTorch."""
    from triton.runtime.errors import OutOfResources

    call = made_up(problem)
    ways: dict[Tile | None, Callable[[], Any]] = {}
    # Through the operator, because its dispatch is part of what a graph would pay.
    operator = torch.ops.eqsat.matmul_epilogue.default
    for tile in launch.tiles(problem)[: 1 if launch.interpreting() else None]:
        way = partial(operator, call.x, call.weights, call.extras, problem.epilogue, list(tile))
        try:
            check(call, way())
        except OutOfResources:
            continue
        ways[tile] = way
    if not ways:
        raise RuntimeError("no tiling fits the device's shared memory")
    ways[None] = partial(launch.unfused, call)
    check(call, ways[None]())
    seconds = timed(ways, problem.device)
    best = min(filter(None, ways), key=seconds.__getitem__)
    return Tuning(best, seconds[best], seconds[None])


def made_up(problem: Problem) -> Call:
    """Multiples of a power of two, so that every order of summation gives the same product.

    They are not small integers, on which a GPU draws less power and so runs faster.
    """
    batch, m, n, k = problem.sizes
    generator = torch.Generator(problem.device).manual_seed(0)
    lead = [batch] if batch > 1 else []

    def tensor(shape: list[int], dtype: torch.dtype, scale: float) -> Tensor:
        blank = torch.empty(shape, dtype=dtype, device=problem.device)
        if dtype == torch.bool:
            return blank.random_(0, 2, generator=generator)
        return blank.random_(-15, 16, generator=generator).mul_(scale / 8)

    def matrix(rows: int, columns: int, transposed: bool, scale: float) -> Tensor:
        if transposed:
            return tensor([*lead, columns, rows], problem.dtype, scale).mT
        return tensor([*lead, rows, columns], problem.dtype, scale)

    scale = 2.0 ** -(k.bit_length() // 2)
    extras = [
        tensor([size if v else 1 for size, v in zip((batch, m, n), varies)][not lead :], dtype, 1)
        for dtype, varies in problem.extras
    ]
    return Call(
        matrix(m, k, problem.transposed[0], 1),
        [matrix(k, n, transposed, scale) for transposed in problem.transposed[1:]],
        extras,
        parse(problem.epilogue),
    )


def check(call: Call, results: list[Tensor]) -> None:
    """Allows for a product that is rounded to its dtype, as the library's is, or not."""
    m, narrowest = call.x.size(-2), [call.x.dtype, *map(call.dtype_of, call.epilogue.steps)]
    eps = max(torch.finfo(dtype).eps for dtype in narrowest if dtype.is_floating_point)
    tolerance = max(4 * eps, 1e-4)
    for rows in {(0, CHECKED_ROWS), (max(m - CHECKED_ROWS, 0), max(m, CHECKED_ROWS))}:
        cut = (..., slice(*rows), slice(None))
        extras = [e[cut] if e.size(-2) > 1 else e for e in call.extras]
        part = Call(call.x[cut], call.weights, extras, call.epilogue)
        exact = {f"p{i}": part.x.float() @ w.float() for i, w in enumerate(call.weights)}
        references = zip(evaluate(part, exact), evaluate(part), strict=True)
        for name, result, either in zip(call.epilogue.stores, results, references, strict=True):
            a, b = (result[cut].isclose(x, tolerance, tolerance, equal_nan=True) for x in either)
            if wrong := int((~(a | b)).sum()):
                raise ArithmeticError(f"{wrong} elements of {name} differ from PyTorch's")


def timed(ways: Mapping[Any, Callable[[], Any]], device: torch.device) -> dict[Any, float]:
    """Median seconds a call, back to back, so that the slower of host and device counts."""
    if launch.interpreting():
        return dict.fromkeys(ways, 0.0)
    wait = torch.get_device_module(device).synchronize

    def seconds(way: Callable[[], Any], repeats: int) -> float:
        wait(device)
        start = time.perf_counter()
        for _ in range(repeats):
            way()
        wait(device)
        return (time.perf_counter() - start) / repeats

    repeats = {key: math.ceil(TURN_SECONDS / seconds(way, 2)) for key, way in ways.items()}
    rounds = [{key: seconds(way, repeats[key]) for key, way in ways.items()} for _ in range(ROUNDS)]
    return {key: statistics.median(each[key] for each in rounds) for key in ways}
