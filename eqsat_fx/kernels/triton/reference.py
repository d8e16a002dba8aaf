"""The kernel's meaning in plain PyTorch, and its gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eqsat_fx.kernels.epilogues import Epilogue
from eqsat_fx.kernels.triton.functions import FUNCTIONS


@dataclass(frozen=True)
class Call:
    """The arguments of the operator."""

    x: Tensor
    weights: Sequence[Tensor]
    extras: Sequence[Tensor]
    epilogue: Epilogue

    @property
    def shape(self) -> tuple[Any, ...]:
        return (*self.x.shape[:-1], self.weights[0].size(-1))

    def dtype_of(self, name: str) -> torch.dtype:
        return self.epilogue.dtype_of(name, self.x.dtype)

    def blank(self, name: str) -> Tensor:
        return self.x.new_empty(self.shape, dtype=self.dtype_of(name))


class Values(dict[str, Tensor]):
    """Each value of a call in float32, computed when it is first read unless it was `given`."""

    def __init__(self, call: Call, given: Mapping[str, Tensor]) -> None:
        super().__init__({name: value.float() for name, value in given.items()})
        self.call = call

    def __missing__(self, name: str) -> Tensor:
        call = self.call
        if name.startswith("p"):
            value = call.x @ call.weights[int(name[1:])]
        elif name.startswith("e"):
            value = call.extras[int(name[1:])]
        elif (step := call.epilogue.steps[name]).function == "cast":
            (source,) = step.reads
            value = self[source].to(call.dtype_of(source)).to(step.dtype)
        else:
            value = FUNCTIONS[step.function].run(*self.arguments(name))
        self[name] = value.float()
        return self[name]

    def arguments(self, name: str) -> list[Any]:
        step = self.call.epilogue.steps[name]
        return [self[x] if isinstance(x, str) else x for x in step.arguments]


def evaluate(call: Call, given: Mapping[str, Tensor] | None = None) -> list[Tensor]:
    values = Values(call, given or {})
    return [call.blank(name).copy_(values[name]) for name in call.epilogue.stores]


def gradients(
    call: Call, saved: Mapping[str, Tensor], incoming: Sequence[Tensor | None], wanted: set[str]
) -> dict[str, Tensor]:
    """The gradients of those of "x", "w0", "w1", "e0"... that are `wanted` and get any."""
    values, stores = Values(call, saved), call.epilogue.stores
    sums = {name: g.float() for name, g in zip(stores, incoming, strict=True) if g is not None}

    def add(name: str, gradient: Tensor) -> None:
        sums[name] = sums[name] + gradient if name in sums else gradient

    for name, step in reversed(call.epilogue.steps.items()):
        if name in sums:
            function = FUNCTIONS[step.function]
            arguments = [] if function.is_linear else values.arguments(name)
            for x, derivative in zip(step.arguments, function.derivatives, strict=True):
                if derivative and isinstance(x, str) and (x[0] != "e" or x in wanted):
                    add(x, derivative(sums[name], *arguments))
    for i, w in enumerate(call.weights):
        if f"p{i}" in sums:
            g = sums[f"p{i}"].to(w.dtype)
            if "x" in wanted:
                add("x", g @ w.mT)
            if f"w{i}" in wanted:
                # Autograd copies a weight's gradient unless it has the weight's layout.
                add(f"w{i}", (g.mT @ call.x).mT if w.stride(-2) == 1 else call.x.mT @ g)
    for i, extra in enumerate(call.extras):
        if f"e{i}" in sums:
            sums[f"e{i}"] = sums[f"e{i}"].sum_to_size(extra.shape).to(extra.dtype)
    return {name: g for name, g in sums.items() if name in wanted}
