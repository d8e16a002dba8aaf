"""Both sides of a rewrite as one list of ATen calls on fixed sizes, which can be run on a CPU."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from eqsat_fx import internals
from eqsat_fx.checks.sides import Sides, is_number
from eqsat_fx.checks.sizes import Sizes, UncheckableError
from eqsat_fx.encode.returned import is_marker
from eqsat_fx.fx.symbols import counted
from eqsat_fx.fx.values import attribute, evaluate, value_of
from eqsat_fx.rebuild.branches import COND, trained_cond
from eqsat_fx.rewrites.terms.tensors import is_plain, tensors_in
from eqsat_fx.rewrites.tracing import Recorded, Recorder

aten = torch.ops.aten
CPU = torch.device("cpu")
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


@dataclass(frozen=True, eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Call(NamedTuple):
    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: list[Value]

    @property
    def name(self) -> str:
        return self.target.__name__.split(".")[0]

    @property
    def inputs(self) -> list[Value]:
        return values_in((self.args, self.kwargs))


@dataclass(frozen=True)
class Program:
    operands: list[Value]
    old: list[Call]
    new: list[Call]
    """These may read results of `old`."""
    expected: list[Value]
    found: list[Value]

    @property
    def calls(self) -> list[Call]:
        return [*self.old, *self.new]


class NewSideError(Exception):
    """The new side raises where the old one runs. `program` ends in the call that does."""

    def __init__(self, what: str, program: Program | None = None) -> None:
        super().__init__(what)
        self.program = program


def values_in(tree: Any) -> list[Value]:
    found: list[Value] = []
    fx.node.map_aggregate(tree, lambda x: found.append(x) if isinstance(x, Value) else None)
    return found


def traced(
    sides: Sides, sizes: Sizes, autocast: Mapping[str, torch.dtype], differentiable: bool
) -> Program:
    """Runs the sides on fake tensors, on the devices that they are for."""
    likes = [value_of(node) for node in sides.operands]
    if not all(map(is_plain, likes)):
        raise UncheckableError("an operand is no plain tensor")
    recorder, failure = Recorder(), None
    side = _Interpreter(sides, sizes, recorder.calls)
    with internals.FakeTensorMode(allow_non_fake_inputs=True), recorder:
        operands = [_stored(like, sizes, differentiable) for like in likes]
        recorder.calls.clear()
        held = side.held
        for node, like, operand in zip(sides.operands, likes, operands, strict=True):
            held[node] = _unpermuted(operand, _order(like, sizes))
            if held[node].shape != sizes.all(like.shape):
                held[node] = held[node].expand(sizes.all(like.shape))
        with internals.autocast_as(autocast):
            side.run(sides.old)
        side.run(sides.reference)
        expected, count = [held[old] for old, _ in sides.pairs], len(recorder.calls)
        try:
            side.run(sides.new)
            found = [side.shaped(held[new], held[old].shape) for old, new in sides.pairs]
            for i in (i for i, (old, _) in enumerate(sides.pairs) if is_marker(old)):
                found[i] = torch.where(found[i] == 0, expected[i], found[i])
        except (RuntimeError, IndexError) as error:
            found, failure = expected, f"raises {error!r}"

    known = {id(x): Value(tuple(x.shape), x.dtype, x.requires_grad) for x in operands}
    inputs = list(known.values())
    for i, call in enumerate(recorder.calls):
        if call.target in _RESHAPES and id(call.result) in side.open_shapes:
            recorder.calls[i] = call._replace(
                args=(call.args[0], side.open_shapes[id(call.result)])
            )
    old = _calls(recorder.calls[:count], known)
    wanted = [known[id(x)] for x in expected]
    new = _calls(recorder.calls[count:], known)
    if failure is None:
        return _without_idle(Program(inputs, old, new, wanted, [known[id(x)] for x in found]))
    if not isinstance(side.last.target, internals.OpOverload):
        raise NewSideError(failure)
    last = _call(side.last, known)
    raise NewSideError(failure, Program(inputs, old, [*new, last], wanted, wanted))


class _Interpreter:
    def __init__(self, sides: Sides, sizes: Sizes, calls: list[Recorded]) -> None:
        self.anchors, self.sizes, self.calls = sides.anchors, sizes, calls
        self.counts = {count for node in sides.new for count in counted(node)}
        """Those that the sides find themselves, and so may differ from run to run."""
        self.open_shapes: dict[int, list[int]] = {}
        """By its `id`, the shape of a reshaped tensor, with -1 for such a size."""
        self.held: dict[fx.Node, Any] = {}
        self.last = Recorded(None, (), {}, None)
        """The call that was begun last."""

    def run(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            if node in self.anchors:
                self.held[node] = self._laid_out(self.held[self.anchors[node]], value_of(node))
            elif node.op == "get_attr":
                self.held[node] = attribute(node)
            else:
                self.held[node] = self._called(node)

    def _called(self, node: fx.Node) -> Any:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._given)
        self.last = Recorded(node.target, args, kwargs, None)
        if node.target in (COND, trained_cond):
            test, *bodies, operands = args
            fast, safe, *_ = bodies if node.target is COND else bodies[0]
            body = fast if test else safe
            return _Reshaping(body).run(*operands)
        if counted(node):
            found = torch.empty(self.sizes.all(value_of(node).shape), dtype=torch.int64)
            self.calls[-1] = Recorded(node.target, args, kwargs, found)
            return found
        if any(map(self._is_counted, node.all_input_nodes)):
            return self._at_any_count(node, *args)
        return self.shaped(*args) if node.target in _RESHAPES else evaluate(node, args, kwargs)

    def _is_counted(self, x: object) -> bool:
        size = value_of(x) if isinstance(x, fx.Node) else x
        return isinstance(size, torch.SymInt) and bool(self.counts & size.node.expr.free_symbols)

    def _at_any_count(self, node: fx.Node, x: Tensor, shape: Any = None, *_: object) -> Tensor:
        if node.target not in (*_RESHAPES, aten.reshape.default, aten.expand.default):
            raise UncheckableError("a size depends on data")
        given: Any = node.args[1]
        free = [-1 if self._is_counted(n) else size for n, size in zip(given, shape, strict=True)]
        if node.target is not aten.expand.default:
            result = self.shaped(x, shape)
            self.open_shapes.setdefault(id(result), free)
            return result
        if x.dim() != len(free) or any(n == -1 and m == 1 for n, m in zip(free, x.shape)):
            raise UncheckableError("a size depends on data")
        return x.expand(free)

    def shaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        self.last = Recorded(aten.reshape.default, (x, shape), {}, None)
        return x if x.shape == tuple(shape) else x.reshape(shape)

    def _given(self, node: fx.Node) -> Any:
        return self.sizes(value_of(node)) if is_number(node) else self.held[node]

    def _laid_out(self, x: Any, like: object) -> Any:
        """The new side was made for the strides of `like`, and a raw kernel may rely on them."""
        if not isinstance(like, Tensor):
            return x
        x, order = self.shaped(x, self.sizes.all(like.shape)), _order(like, self.sizes)
        if x.stride() == self.sizes.all(like.stride()):
            return x
        return _unpermuted((x if order == sorted(order) else x.permute(order)).contiguous(), order)


class _Reshaping(fx.Interpreter):
    """Only Inductor makes a view of any strides."""

    def call_function(
        self, target: Any, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        return (aten.reshape.default if target in _RESHAPES else target)(*args, **kwargs)


def _order(like: Tensor, sizes: Sizes) -> list[int]:
    """The dimensions from the outermost in memory. One that is broadcast counts as such."""
    strides = sizes.all(like.stride())
    if all(a >= b > 0 for a, b in zip(strides, (*strides[1:], 1), strict=False)):
        return list(range(like.dim()))
    return sorted(range(like.dim()), key=lambda dim: -(strides[dim] or math.inf))


def _unpermuted(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else x.permute([order.index(i) for i in sorted(order)])


def _stored(like: Tensor, sizes: Sizes, differentiable: bool) -> Tensor:
    shape, strides = sizes.all(like.shape), sizes.all(like.stride())
    dims = [shape[dim] if strides[dim] else min(shape[dim], 1) for dim in _order(like, sizes)]
    needs_gradient = differentiable and like.requires_grad
    return torch.empty(dims, dtype=like.dtype, device=like.device, requires_grad=needs_gradient)


def _calls(recorded: Sequence[Recorded], known: dict[int, Value]) -> list[Call]:
    return [_call(call, known) for call in recorded if tensors_in(call.result)]


def _call(recorded: Recorded, known: dict[int, Value]) -> Call:
    """`known` has the value of each tensor so far, by its `id`, and gets those of the results."""

    def argument(x: Any) -> Any:
        if isinstance(x, Tensor) and id(x) in known:
            return known[id(x)]
        if isinstance(x, internals.FakeTensor):
            raise UncheckableError("it reads a tensor from outside the graph")
        return x.to(CPU) if isinstance(x, Tensor) else CPU if isinstance(x, torch.device) else x

    target, args, kwargs, result = recorded
    args, kwargs = fx.node.map_aggregate((args, kwargs), argument)  # type: ignore[misc]
    results = [Value(tuple(x.shape), x.dtype) for x in tensors_in(result)]
    known.update(zip(map(id, tensors_in(result)), results, strict=True))
    return Call(aten.reshape.default if target in _RESHAPES else target, args, kwargs, results)


def _without_idle(program: Program) -> Program:
    """Leaves out what no result depends on, such as autograd's own bookkeeping."""
    wanted = {*program.expected, *program.found}

    def kept(calls: list[Call]) -> Iterator[Call]:
        for call in reversed(calls):
            if call.name.endswith("_") or not wanted.isdisjoint(call.results):
                wanted.update(call.inputs)
                yield call

    new, old = (list(kept(calls))[::-1] for calls in (program.new, program.old))
    return Program(program.operands, old, new, program.expected, program.found)
