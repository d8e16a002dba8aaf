"""Tensors in egglog's DSL, for `eqsat_fx.rule(egglog.rewrite(...).to(...), name=...)`.

Each method means what the `torch.Tensor` method of its name does.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import egglog
import torch
from egglog import Expr, declarations, f64, f64Like, i64, i64Like

__all__ = ["Tensor"]


class Tensor(Expr):
    def __init__(self, number: f64Like) -> None:
        """A Python number, which is converted wherever a tensor is expected."""

    def __add__(self, other: Tensor) -> Tensor: ...
    def __sub__(self, other: Tensor) -> Tensor: ...
    def __mul__(self, other: Tensor) -> Tensor: ...
    def __truediv__(self, other: Tensor) -> Tensor: ...
    def __pow__(self, other: Tensor) -> Tensor: ...
    def __matmul__(self, other: Tensor) -> Tensor: ...
    def __neg__(self) -> Tensor: ...
    def abs(self) -> Tensor: ...
    def exp(self) -> Tensor: ...
    def log(self) -> Tensor: ...
    def sqrt(self) -> Tensor: ...
    def rsqrt(self) -> Tensor: ...
    def sin(self) -> Tensor: ...
    def cos(self) -> Tensor: ...
    def tanh(self) -> Tensor: ...
    def sigmoid(self) -> Tensor: ...
    def relu(self) -> Tensor: ...
    def maximum(self, other: Tensor) -> Tensor: ...
    def minimum(self, other: Tensor) -> Tensor: ...
    def sum(self, dim: i64Like) -> Tensor: ...
    def mean(self, dim: i64Like) -> Tensor: ...
    def amax(self, dim: i64Like) -> Tensor: ...
    def logsumexp(self, dim: i64Like) -> Tensor: ...
    def softmax(self, dim: i64Like) -> Tensor: ...
    def log_softmax(self, dim: i64Like) -> Tensor: ...
    def unsqueeze(self, dim: i64Like) -> Tensor: ...
    def transpose(self, dim0: i64Like, dim1: i64Like) -> Tensor: ...


egglog.converter(f64, Tensor, Tensor)
egglog.converter(i64, Tensor, lambda number: Tensor(float(number.value)))


def functions(
    rewrite: egglog.RewriteOrRule,
) -> tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor], str]:
    """The two sides as PyTorch functions of the variables in alphabetical order, and the law."""
    declared = rewrite.decl
    if not isinstance(declared, declarations.RewriteDecl) or declared.conditions:
        raise ValueError(
            "only a one-way egglog.rewrite(...).to(...) is a rule here; give a condition as when="
        )
    names = sorted(_variables(declared.lhs))
    if unbound := _variables(declared.rhs).difference(names):
        raise ValueError(f"the left side does not bind {', '.join(sorted(unbound))}")

    def side(expression: Any) -> Callable[..., torch.Tensor]:
        def function(*tensors: torch.Tensor) -> torch.Tensor:
            return _evaluate(expression, dict(zip(names, tensors, strict=True)))

        kind = inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(f"x{i}", kind) for i in range(len(names))]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return function

    return side(declared.lhs), side(declared.rhs), str(rewrite).splitlines()[-1]


def _variables(expression: Any) -> set[str]:
    if isinstance(expression, declarations.UnboundVarDecl):
        return {expression.name}
    arguments = getattr(expression, "args", ())
    for x in arguments:
        if isinstance(x.expr, declarations.UnboundVarDecl) and x.tp.ident.name != "Tensor":
            raise ValueError(f"the variable {x.expr.name} is no eqsat_fx.dsl.Tensor")
    return {name for x in arguments for name in _variables(x.expr)}


def _evaluate(expression: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(expression, declarations.UnboundVarDecl):
        return tensors[expression.name]
    if isinstance(expression, declarations.LitDecl):
        return expression.value
    callee = getattr(expression, "callable", None)
    if getattr(getattr(callee, "ident", None), "module", None) != __name__:
        raise ValueError(f"only methods of eqsat_fx.dsl.Tensor have a meaning, not {callee}")
    arguments = [_evaluate(x.expr, tensors) for x in expression.args]
    if isinstance(callee, declarations.InitRef):
        return arguments[0]
    name = expression.callable.method_name
    return getattr(operator if name.startswith("__") else torch.Tensor, name)(*arguments)
