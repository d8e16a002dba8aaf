"""The ATen kernels behind a library term."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx.rewrites.attention.partial import Attention
from eqsat_fx.rewrites.target.stopwatch import Blank, Kernel
from eqsat_fx.rewrites.terms.indexed import View
from eqsat_fx.rewrites.terms.sizes import hint, product
from eqsat_fx.rewrites.terms.term import Term

aten = torch.ops.aten
_FREE = (
    operator.getitem,
    aten.empty.memory_format,
    aten.empty_like.default,
    aten._unsafe_view.default,
)


class Making(NamedTuple):
    """How to make a value at the size hints: `op` on `operands`, or with no `op`, a flat tensor."""

    op: Any
    operands: tuple["Making", ...] = ()
    flat: tuple[int, torch.dtype, torch.device, bool] | None = None

    @staticmethod
    def of(term: Term) -> "Making":
        op, operands = term.op, list(map(Making._laid_out, term.operands))
        if isinstance(op, Attention):
            assert op.as_written is not None
            q, k, _, _, v = operands
            op, facts = op.as_written, (term.dtype, term.device, False)
            masks = [Making(None, (), (hint(product(shape)), *facts)) for shape in op.shapes[3:]]
            operands = [q, k, v, *masks]
        return Making(_at_hints(op), tuple(operands))

    @staticmethod
    def _laid_out(term: Term, views: int = 8) -> "Making":
        """An operand has the strides that its views give it. Any other value is row-major."""
        definition = term.definition
        if term.dtype is None:
            return Making.of(definition)
        if views and isinstance(definition.op, View):
            behind = Making._laid_out(definition.operands[0], views - 1)
            return Making(_at_hints(definition.op), (behind,))
        return Making(None, (), (hint(term.numel), term.dtype, term.device, term.requires_grad))

    def made(self, leaves: list[torch.Tensor]) -> Any:
        if self.flat is None:
            return self.op.run(*(x.made(leaves) for x in self.operands))
        numel, dtype, device, requires_grad = self.flat
        leaves.append(torch.empty(numel, dtype=dtype, device=device, requires_grad=requires_grad))
        return leaves[-1]

    def kernels(self, device: torch.device) -> Counter[Kernel]:
        """What `op` runs, forward and backward, without views and without its operands' work."""

        def step() -> None:
            leaves: list[torch.Tensor] = []
            operands = [x.made(leaves) for x in self.operands]
            aten.empty_like.default(leaves[0])  # marks where the operands end
            result = self.op.run(*operands)
            result = result[0] if isinstance(result, tuple) else result
            if result.requires_grad:
                wanted = [x for x in operands if x.requires_grad]
                seed = torch.empty(result.shape, dtype=result.dtype, device=result.device)
                torch.autograd.grad(result, wanted, seed, allow_unused=True)

        with torch.autocast(device.type, enabled=False):
            calls = [
                n for n in make_fx(step, tracing_mode="fake")().graph.nodes if n.op != "output"
            ]
        start = [node.target for node in calls].index(aten.empty_like.default)
        return Counter(
            Kernel(node.target, _blank(node.args), _blank(tuple(node.kwargs.items())))
            for node in calls[start:]
            if node.target not in _FREE and not node.target.is_view
        )


def _blank(value: object) -> Any:
    if isinstance(value, fx.Node):
        return Blank.like(value.meta["val"])
    return tuple(map(_blank, value)) if isinstance(value, list | tuple) else value


def _at_hints(value: Any) -> Any:
    """An operator, or a part of one, with each symbolic size replaced by its hint."""
    if isinstance(value, sympy.Expr):
        return hint(value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _at_hints(getattr(value, f.name)) for f in fields(value)})
    if isinstance(value, tuple):
        make: Callable[..., Any] = getattr(value, "_make", tuple)
        return make(map(_at_hints, value))
    return value
