"""What a trial costs, counted in steps. A step is one element that a loop reads or writes."""

import math
from collections.abc import Callable, Sequence

from eqsat_fx.checks.program import Call, Program, Value

CUT, TRACE, CALL = 20_000, 400_000, 30_000
"""To cut a node out, to trace a call, and to run one, whatever their sizes."""
_DRAW, _COMPARE = 10, 30
_PRODUCTS_A_STEP = 16
_PRODUCTS = ["mm", "bmm", "convolution", "fused_convolution", "onednn_matmul", "grouped_matmul"]
_PRODUCTS += ["wide_matmul", "trained_wide_matmul"]

Shapes = Callable[[Value], Sequence[int]]


def factors(call: Call) -> list[Value]:
    """For a matmul or a convolution: its data, then its weights."""
    if call.name in ("addmm", "baddbmm"):
        return call.inputs[1:]
    if call.name in ("matmul_epilogue", "fused_matmul"):
        return [call.args[0], *call.args[1]]
    return call.inputs[:2] if call.name in _PRODUCTS else []


def depth(call: Call, shape: Shapes = lambda x: x.shape) -> int:
    """How many products each element of the result sums."""
    x, w, *_ = factors(call)
    if call.name == "fused_convolution":
        return shape(w)[-2]
    return math.prod(shape(w)[1:]) if call.name == "convolution" else shape(x)[-1]


class Meter:
    """Counts the steps of one run of a program, for any shapes that its values may be given."""

    def __init__(self, program: Program) -> None:
        self.passes = 3 if any(x.requires_grad for x in program.operands) else 1
        self.calls = [x for x in program.calls if not _is_view(x)]
        self.fixed = CALL * self.passes * len(program.calls)
        self.weights = [(x, self.passes) for c in self.calls for x in (*c.inputs, *c.results)]
        self.weights += [(x, _DRAW + _COMPARE * x.requires_grad) for x in program.operands]
        self.weights += [(x, _COMPARE) for x in program.expected]

    def steps(self, shape: Shapes = lambda x: x.shape) -> int:
        """Without `fixed`."""
        total = sum(weight * math.prod(shape(x)) for x, weight in self.weights)
        for call in self.calls:
            if factors(call):
                products = math.prod(shape(call.results[0])) * depth(call, shape)
                total += self.passes * products // _PRODUCTS_A_STEP
            elif call.name == "sequence_attention":
                q, (_, keys) = shape(call.inputs[0]), shape(call.args[3][3])
                total += math.prod(q[:-1]) * keys * (8 + q[-1] // 8) * self.passes
            elif call.name in ("attention", "trained_attention"):
                q, k, flags = call.args[0], call.args[1], call.args[6]
                keys = shape(flags)[1] if flags else shape(k)[2]
                total += math.prod(shape(q)[:-1]) * keys * (8 + shape(q)[-1] // 8) * self.passes
            elif "attention" in call.name or call.name.startswith("masked_rows"):
                is_backward = call.name.endswith("backward")
                q, k = map(shape, call.inputs[is_backward:][:2])
                each = (8 + 2 * q[-1] // _PRODUCTS_A_STEP) * (3 if is_backward else self.passes)
                total += math.prod(q[:-1]) * k[-2] * each
        return total

    def elements(self) -> int:
        return sum(x.numel for x in dict(self.weights))


def _is_view(call: Call) -> bool:
    return getattr(call.target, "is_view", False) and call.name != "reshape"
