"""Random operands, drawn by calls that can be printed as well as run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from eqsat_fx.checks.program import Call, Program, Value
from eqsat_fx.checks.work import depth, factors

aten = torch.ops.aten
GENERATOR = object()
"""Stands for a generator of the run's own, seeded with 0."""


class Draw(NamedTuple):
    signed: bool
    """Otherwise floats lie between 0 and 1, in the domain of log, rsqrt and their like."""
    integers: tuple[int, int] | None = None
    """The range of integers and booleans. None spreads an index over all that it indexes."""


def draws(program: Program) -> list[Draw]:
    """A later one is for when those before it left the program's domain."""
    if all(x.dtype.is_floating_point for x in program.operands):
        return [Draw(True), Draw(False)]
    return [Draw(True), Draw(False, (0, 2)), Draw(False, (1, 2)), Draw(False, (0, 1))]


def drawing(program: Program, draw: Draw) -> Iterator[Call]:
    """The calls whose results are the operands."""
    depths, limits = _uses(program)
    for x in program.operands:
        raw, options = Value(x.shape, torch.float32), {"generator": GENERATOR}
        if not x.dtype.is_floating_point:
            limit = min(limits.get(x, 2), 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max)
            bounds = draw.integers or (0, max(limit, 1))
            yield Call(
                aten.randint.low_generator, (*bounds, x.shape), options | {"dtype": x.dtype}, [x]
            )
            continue
        # A weight is as small as in a trained model, or a softmax after it would be all 0 and 1.
        scale = 1 / max(depths.get(x, 1), 1)
        filled = Value(x.shape, torch.float32)
        yield Call(aten.empty.memory_format, (x.shape,), {"dtype": torch.float32}, [raw])
        if draw.signed:
            yield Call(aten.normal_.default, (raw, 0.0, math.sqrt(scale)), options, [filled])
        else:
            yield Call(aten.uniform_.default, (raw, 0.1 * scale, 0.9 * scale), options, [filled])
        yield Call(aten._to_copy.default, (filled,), {"dtype": x.dtype}, [x])


def _uses(program: Program) -> tuple[dict[Value, int], dict[Value, int]]:
    """For a weight, how many products it is summed over. For an index, how far it may reach."""
    sources = {x: frozenset([x]) for x in program.operands}
    depths: dict[Value, int] = {}
    limits: dict[Value, int] = {}
    for call in program.old:
        for x in (x for weight in factors(call)[1:] for x in sources[weight]):
            depths[x] = max(depths.get(x, 1), depth(call))
        for index, extent in _indices(call):
            limits |= {x: min(limits.get(x, extent), extent) for x in sources[index]}
        passed = [] if factors(call) else [sources[x] for x in call.inputs]
        sources |= dict.fromkeys(call.results, frozenset().union(*passed))
    return depths, limits


def _indices(call: Call) -> Iterator[tuple[Value, int]]:
    table, *rest = call.args or [None]
    if not isinstance(table, Value) or not table.shape:
        return
    if call.name == "embedding":
        pairs = [(rest[0], table.shape[0])]
    elif call.name in ("index_select", "gather"):
        pairs = [(rest[1], table.shape[rest[0]])]
    else:
        pairs = list(zip(rest[0], table.shape)) if call.name in ("index", "_unsafe_index") else []
    yield from ((index, extent) for index, extent in pairs if isinstance(index, Value))
