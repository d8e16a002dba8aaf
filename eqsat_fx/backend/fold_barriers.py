"""Keeps Inductor's freezing from folding a step into a convolution, unless that is right.

It takes the weight's first axis for the output channels, which it is not in a transposed
convolution. It overlooks `alpha`, takes a row for a list of channels, and gives all Python numbers
of a graph the value of the last. An alias hides the step from it, and is removed before lowering.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from eqsat_fx import internals
from eqsat_fx.fx.values import attribute, evaluate, value_of
from eqsat_fx.walk import reached

aten = torch.ops.aten
_SCALES = aten.mul.Tensor, aten.div.Tensor
_STEPS = (*_SCALES, aten.add.Tensor, aten.sub.Tensor)
_RANGE = 2.0**60
"""Weights this far from 1, either way, leave about half of float32's exponents to the input."""


def add_fold_barriers(graph: fx.Graph, weights: Sequence[object] | None, *, accurate: bool) -> None:
    """`weights` are the values of the leading inputs, which get frozen, or None if unknown."""
    inputs = graph.find_nodes(op="placeholder")
    frozen = dict(zip(inputs, weights or (), strict=False))
    varying = set(reached([] if weights is None else inputs[len(frozen) :], lambda x: x.users))
    hidden = []
    with internals.real_tensors(), internals.autocast_as({}), torch.no_grad():
        for convolution in graph.find_nodes(op="call_function", target=aten.convolution.default):
            if convolution.args[1] not in varying:
                hidden += _unfoldable(convolution, frozen, varying, accurate)
    for step in hidden:
        x = step.args[0]
        with graph.inserting_before(step):
            alias = graph.call_function(aten.alias.default, (x,))
        alias.meta["val"] = value_of(x)
        step.update_arg(0, alias)


def _unfoldable(
    convolution: fx.Node, frozen: dict[fx.Node, object], varying: set[fx.Node], accurate: bool
) -> list[Any]:
    """The first step that must stay, on each chain of constant steps from `convolution`."""

    @cache
    def constant(node: fx.Node) -> Tensor | None:
        return _constant(node, frozen)

    found = []
    chains: list[list[fx.Node]] = [[convolution]]
    for chain in chains:
        for step in chain[-1].users:
            if step.target in _STEPS and step.args[0] is chain[-1] and step.args[1] not in varying:
                if _is_per_channel(convolution, step) and (
                    not accurate or _keeps_accuracy(convolution, [*chain[1:], step], constant)
                ):
                    chains.append([*chain, step])
                else:
                    found.append(step)
    return found


def _is_per_channel(convolution: fx.Node, step: fx.Node) -> bool:
    transposed, other = convolution.args[6], step.args[1]
    operand = value_of(other) if isinstance(other, fx.Node) else other
    if transposed or step.kwargs or not isinstance(operand, Tensor):
        return False
    spatial = value_of(convolution).dim() - 2
    return all(isinstance(size, int) and size == 1 for size in operand.shape[-spatial:])


def _keeps_accuracy(convolution: Any, steps: Sequence[Any], constant: Any) -> bool:
    """Half precision would round the weights again, where eager rounds only their sum."""
    dtypes = {value_of(x).dtype for x in (convolution, *steps)}
    if dtypes not in ({torch.float32}, {torch.float64}):
        return False
    weight, bias = convolution.args[1:3]
    weight = constant(weight)
    bias = torch.zeros(()) if bias is None else constant(bias)
    operands = [constant(step.args[1]) for step in steps]
    if any(x is None or x.numel() == 0 for x in (weight, bias, *operands)):
        return False
    peaks = weight.abs().flatten(1).amax(1)
    for step, operand in zip(steps, operands, strict=True):
        if operand.numel() not in (1, len(peaks)):
            return False
        bias = step.target(bias, operand.flatten())
        peaks = step.target(peaks, operand.flatten().abs()) if step.target in _SCALES else peaks
    return bool(1 / _RANGE < peaks.max() < _RANGE and bias.abs().max() < _RANGE)


def _constant(node: fx.Node, frozen: dict[fx.Node, object]) -> Tensor | None:
    """The value of `node`, if torch's own operators make it of weights and with no randomness."""
    known: dict[fx.Node, Any] = {}
    for each in sorted(reached([node], lambda x: x.all_input_nodes)):
        if each in frozen or each.op == "get_attr":
            known[each] = frozen[each] if each in frozen else attribute(each)
        elif _is_repeatable(each.target):
            known[each] = evaluate(each, *fx.map_arg((each.args, each.kwargs), known.__getitem__))
        else:
            return None
        if isinstance(known[each], internals.FakeTensor) or known[each] is None:
            return None
    return known[node] if isinstance(known[node], Tensor) and not known[node].is_meta else None


def _is_repeatable(target: object) -> bool:
    return (
        isinstance(target, internals.OpOverload)
        and target.namespace in ("aten", "prims")
        and torch.Tag.nondeterministic_seeded not in target.tags
        and not internals.schema(target).is_mutable
    )
