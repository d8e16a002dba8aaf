"""Makes a program smaller, by cutting short each axis that nothing ties to its length.

This is a guess: a literal may depend on a size in ways that no call shows. So a shrunk program can
clear a rewrite, but a difference there has to be confirmed.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import fx

from eqsat_fx import internals
from eqsat_fx.checks.program import Call, Program, Value
from eqsat_fx.checks.work import Meter
from eqsat_fx.rewrites.conditions import Refusal
from eqsat_fx.rewrites.terms.axes import Axis, fresh, leaves, unified

_CAPS = (256, 128, 64, 32, 16, 9, 5, 3, 2)
_SHAPES = ("size", "shape", "normalized_shape", "input_sizes")
_COUNTING = ("sum", "mean", "var", "var_mean")
"""A rewrite of these may hold the number of elements as a literal."""
_NEAR = 16
"""A place so near to an end of a long axis stays as near."""

Length = Callable[[Axis], int]


def shrunk(program: Program, steps: int, *, cautious: bool) -> Program | None:
    """The largest version that takes at most `steps`, or else the smallest.

    A `cautious` one keeps the axes along which positions and counts are taken.
    """
    try:
        axes = _Axes(program, cautious)
    except Refusal:
        return None
    meter, (least, longer) = Meter(program), axes.bounds()
    for cap in _CAPS:

        @cache
        def length(axis: Axis, cap: int = cap) -> int:
            if axis in longer:
                return length(longer[axis]) + axis.size - longer[axis].size
            if axis.parts is None:
                return min(axis.size, max(cap, least.get(axis, 0)))
            return math.prod(map(length, axis.parts))

        if meter.steps(lambda x: [length(axis) for axis in axes.dims[x]]) <= steps:
            break
    return axes.resized(length)


class _Axes:
    """Gives every dimension an axis. Within a call, dimensions of equal size get the same one."""

    def __init__(self, program: Program, cautious: bool) -> None:
        self.program, self.cautious = program, cautious
        self.dims = {x: fresh(x.shape) for x in program.operands}
        self.fixed: list[Axis] = []
        self.reaches: list[tuple[Axis, int]] = []
        """Axes, and how far from an end they are read."""
        self.margins: list[tuple[Axis, Axis]] = []
        """Axes, each with one that is a little shorter."""
        self.unpacked: dict[Value, Value] = {}
        self.edits = {id(call): self._link(call) for call in program.calls}
        for pair in zip(program.expected, program.found, strict=True):
            self._alike(pair)

    def bounds(self) -> tuple[dict[Axis, int], dict[Axis, Axis]]:
        """Of the finest axes: their least lengths, and the axis that some stay just longer than."""
        fixed, longer = set(leaves(self.fixed)), dict[Axis, Axis]()
        for long, short in self.margins:
            leaf, *others = leaves([long])
            is_bound = leaves([longer.setdefault(leaf, short)]) != leaves([short])
            if (others or is_bound or leaf in fixed) and not fixed >= set(leaves([long, short])):
                self.fixed += [long, short]
                return self.bounds()
        least = {axis: axis.size for axis in fixed}
        for whole, reach in self.reaches:
            for axis in reversed(leaves([whole])):
                least[axis] = max(least.get(axis, 0), reach)
                reach = -(-reach // axis.size)
        return least, {long: short for long, short in longer.items() if long not in fixed}

    def resized(self, length: Length) -> Program:
        new = {
            x: Value(tuple(map(length, dims)), x.dtype, x.requires_grad)
            for x, dims in self.dims.items()
        }

        def moved(tree: Any) -> Any:
            return fx.node.map_aggregate(tree, lambda x: new[x] if isinstance(x, Value) else x)

        def edited(call: Call) -> Call:
            args, kwargs = list(call.args), dict(call.kwargs)
            places = {name: i for i, name in enumerate(_parameters(call)[: len(args)])}
            for name, value in self.edits[id(call)](length).items():
                if name in places:
                    args[places[name]] = value
                else:
                    kwargs[name] = value
            return Call(call.target, *moved((args, kwargs, call.results)))

        program = self.program
        old, new_side = ([edited(x) for x in calls] for calls in (program.old, program.new))
        operands, expected, found = moved((program.operands, program.expected, program.found))
        return Program(operands, old, new_side, expected, found)

    def _alike(self, values: Sequence[Value]) -> dict[int, Axis]:
        by_size: dict[int, Axis] = {}
        for axis in (axis for x in values for axis in self.dims[x]):
            self._unify([by_size.setdefault(axis.size, axis)], [axis])
        return by_size

    def _unify(self, a: Sequence[Axis], b: Sequence[Axis]) -> None:
        if a != b and (any(x.size == 0 for x in (*a, *b)) or not unified(a, b)):
            self.fixed += [*a, *b]

    def _set_margin(self, long: Axis, short: Axis) -> None:
        if _is_little(long.size - short.size, long) and not self.cautious:
            self.margins.append((long, short))
        else:
            self.fixed += [long, short]

    def _link(self, call: Call) -> Callable[[Length], dict[str, object]]:
        """Ties the call's axes together, and gives the way to its arguments at other lengths."""
        self.dims |= {x: fresh(x.shape) for x in call.results}
        given = dict(zip(_parameters(call), call.args, strict=False)) | dict(call.kwargs)
        inputs, out = [self.unpacked.get(x, x) for x in call.inputs], self.dims[call.results[0]]
        if call.name == "reshape" and inputs:
            self._unify(self.dims[inputs[0]], out)
            pairs = list(zip(given["shape"], out, strict=True))
            return lambda length: {"shape": [-1 if n == -1 else length(axis) for n, axis in pairs]}
        if call.name == "nonzero":
            return lambda length: {}
        if call.name in ("slice", "select", "cat", "split", "split_with_sizes"):
            if inputs and all(x.numel for x in (*inputs, *call.results)):
                return self._link_pieces(call, given)
        if call.name == "constant_pad_nd" and min(given["pad"], default=0) >= 0:
            for long, short in zip(out, self.dims[inputs[0]], strict=True):
                if long.size == short.size:
                    self._unify([long], [short])
                else:
                    self._set_margin(long, short)
            return lambda length: {}
        if call.name == "repeat" and call.results[0].numel:
            given_dims = [*fresh([1] * len(out)), *self.dims[inputs[0]]][len(inputs[0].shape) :]
            for axis, part, count in zip(out, given_dims, fresh(given["repeats"]), strict=True):
                self.fixed.append(count)
                self._unify([axis], [count, part])
            return lambda length: {}
        if call.name in ("packed_weight", "packed_filters"):
            self._link_panels(inputs[0], call.results[0])
            return lambda length: {}
        is_packed = inputs != list(call.inputs)
        if call.name == "fused_convolution":
            filters = self._link_window(call, inputs)
            return lambda length: {"columns": length(filters)} if is_packed else {}
        by_size = self._alike([*inputs, *call.results])
        if is_packed:
            return lambda length: {"columns": length(out[-1])}
        if call.name in ("arange", "iota"):
            self.fixed += out * (self.cautious or call.results[0].numel == 0)
            start, step = given.get("start", 0), given.get("step", 1)
            if call.name == "iota":
                return lambda length: {"length": length(out[0])}
            return lambda length: {"end": start + step * length(out[0])}
        read = {n for x in inputs for n in x.shape}
        made = {n for x in call.results for n in x.shape}
        shapes = {
            name: given[name] for name in _SHAPES if isinstance(given.get(name), list | tuple)
        }
        if made - read - {1} and not shapes and call.name not in ("index", "_unsafe_index"):
            self.fixed += [by_size[n] for n in made ^ read]
        if call.name in _COUNTING and self.cautious:
            self.fixed += [by_size[n] for n in read - made]
        if call.name == "convolution":
            self.fixed += self.dims[inputs[1]][2 * (given["groups"] == 1) :]
        if call.name == "unbind":
            self.fixed.append(self.dims[inputs[0]][given.get("dim", 0)])
        return lambda length: {
            name: [length(by_size[n]) if n in by_size else n for n in shape]
            for name, shape in shapes.items()
        }

    def _link_panels(self, matrix: Value, packed: Value) -> None:
        (depth, columns), (panels, own_depth, width) = self.dims[matrix], self.dims[packed]
        self.unpacked[packed] = matrix
        self._unify([depth], [own_depth])
        if columns.size == panels.size * width.size:
            self._unify([columns], [panels, width])
        else:
            self.fixed += [columns, panels]
        self.fixed.append(width)

    def _link_window(self, call: Call, inputs: Sequence[Value]) -> Axis:
        """Gives the axis of filters. Pixels shrink only if the window keeps their number."""
        (batch, channels, *sides), (depth, filters) = (self.dims[x] for x in inputs[:2])
        self.fixed.append(taps := Axis(math.prod(call.args[4][:2])))
        self._unify([depth], [channels, taps])
        pixels = self.dims[call.results[0]][1]
        if pixels.size == math.prod(side.size for side in sides):
            self._unify([pixels], sides)
        else:
            self.fixed += [pixels, *sides]
        for x in (*call.inputs[2:], *call.results):
            for own, whole in zip(self.dims[x], (batch, pixels, filters), strict=True):
                self._unify([own], [whole if own.size == whole.size else own])
        return filters

    def _link_pieces(
        self, call: Call, given: dict[str, Any]
    ) -> Callable[[Length], dict[str, object]]:
        """Along the axis that is cut or joined, all is measured in a common unit, which shrinks."""
        whole, *pieces = [self.dims[x] for x in (*call.inputs, *call.results)]
        if call.name == "cat":
            whole, pieces = pieces[-1], [whole, *pieces[:-1]]
        dim = given.get("dim", 0) % len(whole)
        along = whole[dim]
        if call.name == "select":
            pieces = [[*pieces[0][:dim], Axis(1), *pieces[0][dim:]]]
        for piece in pieces:
            for i in (i for i in range(len(whole)) if i != dim):
                self._unify([whole[i]], [piece[i]])
        parts, start = [piece[dim] for piece in pieces], 0
        if call.name in ("slice", "select"):
            first = given["index"] if call.name == "select" else given.get("start")
            start = slice(first, None).indices(along.size)[0]
        stop, step = start + parts[0].size, given.get("step", 1)
        reach, count = min(stop, along.size - start), parts[0].size
        is_near = _is_little(reach, along) and count < along.size
        if call.name in ("slice", "select") and step == 1 and is_near:
            self.fixed += [parts[0], along] if self.cautious else [parts[0]]
            self.reaches.append((along, reach))
            return lambda length: _bounds(
                call, start if reach == stop else length(along) - reach, count
            )
        longest = max(parts, key=lambda part: part.size)
        if call.name in ("slice", "cat") and step == 1 and along.size > 4 * _NEAR:
            if _is_little(along.size - longest.size, along):
                self._set_margin(along, longest)
                self.fixed += [part for part in parts if part is not longest]
                return lambda length: _bounds(call, start, length(longest))
        if step != 1:
            self.fixed += [along, *parts]
            return lambda length: {}
        unit = Axis(math.gcd(start, along.size, *(part.size for part in parts)))
        for axis in (along, *parts):
            self.fixed.append(units := Axis(axis.size // unit.size))
            self._unify([axis], [units, unit])

        def edit(length: Length) -> dict[str, object]:
            if call.name in ("slice", "select", "cat"):
                return _bounds(call, start // unit.size * length(unit), length(parts[0]))
            if call.name == "split":
                return {"split_size": length(parts[0])}
            return {"split_sizes": list(map(length, parts))}

        return edit


def _is_little(distance: int, along: Axis) -> bool:
    return 0 < distance <= min(_NEAR, max(along.size // 4, 1)) < along.size - 1


def _bounds(call: Call, start: int, count: int) -> dict[str, object]:
    if call.name == "cat":
        return {}
    return {"index": start} if call.name == "select" else {"start": start, "end": start + count}


def _parameters(call: Call) -> list[str]:
    return _names(call.target) if isinstance(call.target, internals.OpOverload) else []


@cache
def _names(target: internals.OpOverload) -> list[str]:
    return [parameter.name for parameter in internals.schema(target).arguments]
