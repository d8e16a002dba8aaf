"""Real values for terms, from which the masks of one call can be computed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.rewrites.terms.term import Term


def example_values(encoded: Encoded, inputs: Mapping[str, object]) -> dict[Term, torch.Tensor]:
    """Those of the inputs, and of torch's untranslated operators on them, as on shifted labels."""
    values: dict[fx.Node, Any] = {}
    for node in encoded.graph.nodes if inputs else ():
        term, read = encoded.terms[node], node.all_input_nodes
        is_unknown = _is_torchs(node) and term.definition is term
        is_index = term.dtype is not None and not term.dtype.is_floating_point
        is_pure = node not in encoded.effects.ordered and not node.is_impure()
        if node.op == "placeholder" and type(inputs.get(node.name)) is torch.Tensor:
            values[node] = inputs[node.name]
        elif is_unknown and is_index and is_pure and read and all(x in values for x in read):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: values[x].clone())
            values[node] = node.target(*args, **kwargs)
    return {encoded.terms[node]: value for node, value in values.items()}


def _is_torchs(node: fx.Node) -> bool:
    """A user's operator may do anything."""
    if hasattr(node.target, "namespace"):
        return node.target.namespace == "aten"
    return getattr(node.target, "__module__", "") in ("torch._C._nn", "torch.nn.functional")
