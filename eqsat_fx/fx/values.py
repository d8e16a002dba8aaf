"""The example value that each FX node carries, and what can be read from it."""

from operator import attrgetter
from typing import Any

import torch
from torch import fx

from eqsat_fx.rewrites.terms.tensors import tensors_in


def value_key(node: fx.Node) -> str:
    """Dynamo keeps example values under another name than ATen graphs do."""
    return "example_value" if "example_value" in node.meta and "val" not in node.meta else "val"


def value_of(node: fx.Node) -> Any:
    return node.meta.get(value_key(node))


def attribute(node: fx.Node) -> Any:
    """What a `get_attr` node names."""
    return attrgetter(str(node.target))(node.graph.owning_module)


def evaluate(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Runs the call that `node` stands for on other arguments."""
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def replace_reads(node: fx.Node, new: Any) -> None:
    """`new` may be a number or a tuple too."""
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda x: new if x is node else x
        )


def drop_dtype_checks(graph: fx.Graph) -> None:
    """Export checks the dtype before every cast. A check of an intermediate would keep it alive."""
    assertion = torch.ops.aten._assert_tensor_metadata.default
    for node in graph.find_nodes(op="call_function", target=assertion):
        if node.all_input_nodes[0].op != "placeholder":
            graph.erase_node(node)


def is_outermost(graph: fx.Graph) -> bool:
    """False for the body of a higher-order operator."""
    return "desc" in graph.output_node().meta


def has_backward(graph: fx.Graph) -> bool:
    """True for a joint graph."""
    return any(x.name.startswith("tangents") for x in graph.find_nodes(op="placeholder"))


def main_device(graph: fx.Graph) -> torch.device:
    """The accelerator that the graph uses, or else the CPU."""
    devices = (x.device for node in graph.nodes for x in tensors_in(value_of(node)))
    return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))


def convolves_on_cpu(graph: fx.Graph) -> bool:
    """In two dimensions."""
    targets = torch.ops.aten.convolution.default, torch.ops.aten.conv2d.default, torch.conv2d
    nodes = (x for target in targets for x in graph.find_nodes(op="call_function", target=target))
    return any(x.is_cpu and x.dim() == 4 for x in map(value_of, nodes))
