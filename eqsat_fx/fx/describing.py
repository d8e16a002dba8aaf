"""How a report names a node: its operator, its type, its module and the user's line."""

import re
from collections.abc import Callable
from functools import lru_cache

from torch import fx

from eqsat_fx.fx.values import value_of
from eqsat_fx.report.records import Line
from eqsat_fx.rewrites.terms.tensors import type_name

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(\S.*))?')
_NOT_THE_USERS = re.compile(r"[/\\]torch[/\\]|^<eval_with_key>")


def source_line(node: fx.Node) -> str:
    """The innermost line of the node's stack that is not torch's own."""
    return _innermost(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=1024)
def _innermost(stack: str) -> str:
    frames = _FRAME.findall(stack)
    own = [frame for frame in frames if not _NOT_THE_USERS.search(frame[0])] or frames
    return "{}:{}: {}".format(*own[-1]) if own else ""


def module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path, _ = next(reversed(stack.values()), ("", None))
    return re.sub(r"^L\['(self'|args'\]\[0)\]\.?", "", path)


def operator_name(node: fx.Node) -> str:
    if not node.op.startswith("call"):
        return "input" if node.op == "placeholder" else node.op
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target))


def lines(graph: fx.Graph, is_changed: Callable[[fx.Node], bool]) -> list[Line]:
    return [
        Line(
            node.name,
            operator_name(node),
            tuple(x.name for x in node.all_input_nodes),
            "" if node.op == "output" else type_name(value_of(node)),
            is_changed(node),
        )
        for node in graph.nodes
    ]
