"""What a term costs: by a formula, by the clock, or by a function of the user's."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from eqsat_fx.extract.cost.analytic import CostModel, estimate
from eqsat_fx.rewrites.terms.term import Term

__all__ = ["CostModel", "Operation", "custom", "describe", "estimate"]


@dataclass(frozen=True)
class Operation:
    """What a user's cost model is asked to price."""

    name: str
    """Such as "contract", "fused_attention", "softmax", "concat", "view" or "tanh"."""
    dtype: torch.dtype | None
    device: torch.device
    flops: float
    bytes: float
    kernels: float
    seconds: float
    """The built-in estimate."""


def describe(term: Term) -> Operation:
    work = term.op.work(term)
    traffic, kernels = work.read + work.written, work.loops + work.calls
    name = "verbatim" if term.op.name == "original" else term.op.name  # as users know it
    return Operation(name, term.dtype, term.device, work.flops, traffic, kernels, estimate(term))


def custom(price: Callable[[Operation], float]) -> CostModel:
    def cost(term: Term) -> float:
        operation = describe(term)
        seconds = price(operation)
        if not isinstance(seconds, int | float) or not 0 <= seconds < float("inf"):
            raise ValueError(
                f"the cost model gave {seconds!r} for {operation.name}: "
                "a cost must be a finite number of at least 0"
            )
        return seconds

    return cost
