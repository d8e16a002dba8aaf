"""Says why a second derivative fails, where the result of `optimize` has fused attention.

torch's fused kernels have no derivative of their backward, and a result that needs torch alone
cannot bring one. torch's own error names a kernel that the user never called.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from eqsat_fx import internals
from eqsat_fx.report import Report
from eqsat_fx.walk import reached

MESSAGE = (
    "eqsat_fx.optimize fused attention in this module, and the fused kernel has no double "
    'backward. Optimize with skip=["attention"] to differentiate twice.'
)
_KERNELS = ("ScaledDotProduct", "eqsat_with_attention_gradient", "eqsat_masked_rows")
"""Parts of the names of their nodes in autograd's graph."""


def explain_double_backward(module: nn.Module, report: Report) -> None:
    if any("attention" in node for rewrite in report.rewrites for node in rewrite.added):
        module.register_forward_hook(_Watch(), with_kwargs=True)


class _Watch:
    """A forward hook. It leaves all else to a backward that records a graph."""

    def __call__(self, module: nn.Module, args: object, kwargs: object, result: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            given = {x.grad_fn for x in _computed((args, kwargs))}
            for x in _computed(result):
                x.register_hook(partial(_mark_kernels, given))

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled module needs torch alone, so it gets a hook that does nothing."""
        return getattr, (nullcontext(), "__exit__")


def _computed(tree: object) -> list[Tensor]:
    leaves = internals.pytree.tree_leaves(tree)
    return [x for x in leaves if isinstance(x, Tensor) and x.grad_fn is not None]


def _mark_kernels(given: set[torch.autograd.graph.Node | None], gradient: Tensor) -> None:
    def sources(node: torch.autograd.graph.Node) -> list[torch.autograd.graph.Node]:
        return [x for x, _ in node.next_functions if x is not None and x not in given]

    if torch.is_grad_enabled() and (output := internals.running_autograd_node()) not in given:
        for node in reached([output], sources):
            if any(part in node.name() for part in _KERNELS):
                node.register_hook(_mark_gradients)


def _mark_gradients(gradients: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
    for x in _computed(gradients):
        x.grad_fn.register_prehook(_refuse)  # type: ignore[union-attr]


def _refuse(gradients: Sequence[Tensor | None]) -> None:
    raise RuntimeError(MESSAGE)
