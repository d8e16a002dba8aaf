"""What each function of an epilogue is: in PyTorch, in Triton, and differentiated."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

aten = torch.ops.aten


class Function(NamedTuple):
    """Every value is float32, and a truth value is 0 or 1."""

    run: Callable[..., torch.Tensor]
    triton: str
    derivatives: tuple[Callable[..., torch.Tensor] | None, ...]
    """For each argument, its gradient from the result's gradient and all the arguments."""
    is_linear: bool = False
    """The derivatives take the result's gradient alone."""


def _same(g: Any) -> Any:
    return g


def _unary(run: Any, triton: str, derivative: Any) -> Function:
    return Function(run, triton, (derivative,))


# The comparisons are arranged so that a NaN goes through, as it does in eager.
FUNCTIONS = {
    "cast": Function(_same, "{0}", (_same,), is_linear=True),
    "neg": Function(torch.neg, "{0} * -1.0", (torch.neg,), is_linear=True),
    "add": Function(lambda a, b: a + b, "{0} + {1}", (_same, _same), is_linear=True),
    "sub": Function(lambda a, b: a - b, "{0} - {1}", (_same, torch.neg), is_linear=True),
    "mul": Function(
        lambda a, b: a * b, "{0} * {1}", (lambda g, a, b: g * b, lambda g, a, b: g * a)
    ),
    "div": Function(
        lambda a, b: a / b, "{0} / {1}", (lambda g, a, b: g / b, lambda g, a, b: -g * (a / b / b))
    ),
    "reciprocal": _unary(torch.reciprocal, "1.0 / {0}", lambda g, x: -g / (x * x)),
    "square": _unary(torch.square, "{0} * {0}", lambda g, x: g * 2 * x),
    "cube": _unary(lambda x: x**3, "{0} * {0} * {0}", lambda g, x: g * 3 * x * x),
    "exp": _unary(torch.exp, "tl.exp({0})", lambda g, x: g * x.exp()),
    "erf": _unary(
        torch.erf, "tl.erf({0})", lambda g, x: g * (-x * x).exp() * (2 / math.sqrt(math.pi))
    ),
    "tanh": _unary(torch.tanh, "tanh({0})", lambda g, x: aten.tanh_backward(g, x.tanh())),
    "sigmoid": _unary(
        torch.sigmoid, "sigmoid({0})", lambda g, x: aten.sigmoid_backward(g, x.sigmoid())
    ),
    "relu": _unary(
        torch.relu, "tl.where({0} < 0, 0.0, {0})", lambda g, x: aten.threshold_backward(g, x, 0)
    ),
    "silu": _unary(
        F.silu, "{0} * sigmoid({0})", lambda g, x: g * (s := x.sigmoid()) * (1 + x * (1 - s))
    ),
    "gelu": _unary(
        F.gelu, f"0.5 * {{0}} * (1.0 + tl.erf({{0}} * {math.sqrt(0.5)}))", aten.gelu_backward
    ),
    "gelu_tanh": _unary(
        lambda x: F.gelu(x, approximate="tanh"),
        f"{{0}} * sigmoid({math.sqrt(8 / math.pi)} * {{0}} * (1.0 + 0.044715 * {{0}} * {{0}}))",
        lambda g, x: aten.gelu_backward(g, x, approximate="tanh"),
    ),
    "leaky_relu": Function(
        F.leaky_relu,
        "tl.where({0} > 0, {0}, {0} * {1})",
        (lambda g, x, slope: torch.where(x > 0, g, g * slope), None),
    ),
    "clamp_min": Function(
        torch.clamp_min,
        "tl.where({0} < {1}, {1}, {0})",
        (lambda g, x, low: torch.where(x >= low, g, 0), None),
    ),
    "clamp_max": Function(
        torch.clamp_max,
        "tl.where({0} > {1}, {1}, {0})",
        (lambda g, x, high: torch.where(x <= high, g, 0), None),
    ),
    "hardtanh": Function(
        F.hardtanh,
        "tl.where({0} < {1}, {1}, tl.where({0} > {2}, {2}, {0}))",
        (aten.hardtanh_backward, None, None),
    ),
    "positive": _unary(lambda x: (x > 0).float(), "({0} > 0).to(tl.float32)", None),
    "where": Function(
        lambda c, a, b: torch.where(c != 0, a, b),
        "tl.where({0} != 0, {1}, {2})",
        (
            None,
            lambda g, c, a, b: torch.where(c != 0, g, 0),
            lambda g, c, a, b: torch.where(c != 0, 0, g),
        ),
    ),
}
