"""Opens the `torch.no_grad()` blocks of an exported graph, which rules could not look into."""

import itertools

import torch
from torch import fx

from eqsat_fx.fx.values import attribute, value_key, value_of
from eqsat_fx.rewrites.terms.tensors import tensors_in


def inline_no_grad_blocks(module: fx.GraphModule, *, differentiable: bool) -> bool:
    """Runs each block in line, on detached inputs. True if there was one."""
    graph, found = module.graph, False
    wrapper = torch.ops.higher_order.wrap_with_set_grad_enabled
    for call in graph.find_nodes(op="call_function", target=wrapper):
        enabled, body, *inputs = call.args
        # What a block writes to keeps its gradient, which a detached alias would not.
        if enabled or (differentiable and value_key(call) != "val"):
            continue
        with graph.inserting_before(call):
            results = _copy(module, attribute(body), [_detached(call, x) for x in inputs])
        for item in list(call.users):
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(call)
        if not body.users:
            graph.erase_node(body)
        found = True
    module.recompile()
    return found


def _detached(call: fx.Node, operand: fx.Node) -> fx.Node:
    if not any(x.requires_grad for x in tensors_in(value_of(operand))):
        return operand
    node = call.graph.call_function(torch.ops.aten.detach.default, (operand,))
    node.meta["nn_module_stack"] = call.meta.get("nn_module_stack", {})
    return node


def _copy(module: fx.GraphModule, body: fx.GraphModule, inputs: list[fx.Node]) -> list[fx.Node]:
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    results = module.graph.graph_copy(body.graph, copies)
    for node in body.graph.find_nodes(op="get_attr"):
        names = (f"block_{i}" for i in itertools.count())
        copies[node].target = name = next(x for x in names if not hasattr(module, x))
        module.add_module(name, attribute(node))
    return list(results) if isinstance(results, list | tuple) else [results]  # type: ignore[list-item]
