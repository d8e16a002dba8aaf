"""A PyTorch function as terms: translated like a node of a program, or else one opaque call."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch

from eqsat_fx import internals
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.sizes import Shape, Size, hint, product, runtime, shape_of
from eqsat_fx.rewrites.terms.tensors import tensors_in
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work
from eqsat_fx.rewrites.terms.translators import Shaped
from eqsat_fx.rewrites.tracing import TRACING_ERRORS, Decompositions, Recorder, Trace, written
from eqsat_fx.rewrites.translate import translate
from eqsat_fx.walk import reached

T = TypeVar("T")
Function = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class UserCall(Operator):
    """A function that the cost model cannot see into, such as a call of a custom operator."""

    kind: ClassVar[str] = "other operators"
    library: ClassVar[bool] = True
    function: Function
    label: str
    shapes: tuple[Shape, ...]
    numel: Size
    dtype: torch.dtype
    cost: Work

    @property
    def name(self) -> str:
        return self.label

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.numel, self.dtype)

    def run(self, *tensors: torch.Tensor) -> torch.Tensor:
        """The rule was tested on contiguous arguments, and a custom kernel may take no others."""
        return self.function(*(x.contiguous() for x in map(layout.reshaped, tensors, self.shapes)))

    def work(self, term: Term) -> Work:
        return self.cost + self.cost if term.requires_grad else self.cost


@dataclass(frozen=True)
class InFloat32:
    """A function on arguments in half precision, which rounds only its result."""

    function: Function
    half: torch.dtype

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        wide = (x.float() if x.dtype == self.half else x for x in tensors)
        return self.function(*wide).to(self.half)


def once(what: Hashable, arguments: Sequence[Shaped], compute: Callable[[], T]) -> T:
    """Remembers the result for this graph, by the types of the arguments."""
    known = setting.current().traces
    key = what, *((x.shape, x.term.dtype, x.term.device) for x in arguments)
    if key not in known:
        known[key] = compute()
    return known[key]


def traced(
    function: Function, arguments: Sequence[Shaped], decompositions: Decompositions | None = None
) -> Trace:
    """The operators that `function` runs. Refuses if it cannot run on such arguments."""
    key = function, decompositions is None
    return once(key, arguments, lambda: _traced(function, arguments, decompositions))


def _traced(
    function: Function, arguments: Sequence[Shaped], decompositions: Decompositions | None
) -> Trace:
    mode = internals.FakeTensorMode(shape_env=setting.current().shape_env)
    with mode, torch.no_grad(), internals.autocast_as({}):
        inputs = [blank(x.term, [runtime(size) for size in x.shape]) for x in arguments]
        try:
            with Recorder(decompositions) as recorder:
                result = function(*inputs)
        except TRACING_ERRORS as error:
            shapes = ", ".join(str(list(x.shape)) for x in arguments)
            reason = str(error).partition("\n")[0]
            raise Refusal(f"it cannot be traced on {shapes}: {reason}") from error
    return Trace(inputs, recorder.calls, result)


def blank(like: Term, shape: Sequence[int | torch.SymInt]) -> torch.Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def translated(trace: Trace, arguments: Sequence[Shaped]) -> Shaped:
    term = translate(trace, [x.term for x in arguments], lambda size: True)
    assert isinstance(term, Term)
    return Shaped(term, shape_of(trace.result))


def replacement(function: Function, arguments: Sequence[Shaped], name: str, free: bool) -> Shaped:
    """The terms of `function`. One `UserCall` if it is `free` or calls an unknown operator."""
    trace = traced(function, arguments)
    if not free:
        with suppress(Refusal):
            found = translated(trace, arguments)
            made = reached([found.term], lambda term: term.operands * (term.number < 0))
            if not any(term.op.is_opaque and term.number < 0 for term in made):
                return found
    require(not any(map(written, trace.calls)), "it writes to a tensor in place")
    literals = [call for call in trace.calls if "lift_fresh" in call.target.name()]
    require(not literals, "it makes a tensor of a literal; use the Python number")
    kernels = [] if free else [call for call in trace.calls if not call.target.is_view]
    cost = Work(
        read=sum(_bytes([*call.args, *call.kwargs.values()]) for call in kernels),
        written=sum(_bytes(call.result) for call in kernels),
        calls=len(kernels),
    )
    shapes, shape = tuple(x.shape for x in arguments), shape_of(trace.result)
    op = UserCall(function, name, shapes, product(shape), trace.result.dtype, cost)
    return Shaped(Term(op, [x.term for x in arguments]), shape)


def is_one_kernel(function: Function, arguments: Sequence[Shaped]) -> bool:
    """Such a call computes half precision in float32, and rounds only its result."""
    return sum(not call.target.is_view for call in traced(function, arguments).calls) == 1


def _bytes(value: object) -> int:
    return sum(hint(product(shape_of(x))) * x.dtype.itemsize for x in tensors_in(value))
