"""Under `padding="zero"`, sets each output apart from the value that other nodes read."""

import torch
from torch import fx

from eqsat_fx.fx.emit import INHERITED
from eqsat_fx.fx.values import value_key, value_of
from eqsat_fx.rewrites.terms.tensors import is_plain

_RETURNED = "eqsat_returned"


def mark_outputs(graph: fx.Graph) -> None:
    output = graph.output_node()
    for node in output.all_input_nodes:
        value = value_of(node)
        if node.op.startswith("call") and is_plain(value) and value.is_floating_point():
            with graph.inserting_before(output):
                marker = graph.call_function(torch.ops.aten.alias.default, (node,))
            marker.meta = {key: node.meta[key] for key in INHERITED if key in node.meta}
            marker.meta |= {value_key(node): value, _RETURNED: True}
            output.replace_input_with(node, marker)


def is_marker(node: fx.Node) -> bool:
    return _RETURNED in node.meta


def without_markers(graph: fx.Graph) -> fx.Graph:
    for marker in list(filter(is_marker, graph.output_node().all_input_nodes)):
        marker.replace_all_uses_with(marker.all_input_nodes[0])
        graph.erase_node(marker)
    return graph
