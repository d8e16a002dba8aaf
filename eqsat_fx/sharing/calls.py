"""Bodies, and the calls of them through torch's `invoke_subgraph`."""

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from eqsat_fx import internals
from eqsat_fx.fx.emit import EMITTED, ZONE
from eqsat_fx.fx.values import attribute, evaluate, is_outermost, value_key, value_of
from eqsat_fx.rewrites.terms.sizes import Size, normal
from eqsat_fx.rewrites.terms.tensors import SYMBOLIC, tensors_in
from eqsat_fx.rewrites.tracing import kernels_for
from eqsat_fx.sharing.sizes import is_arithmetic, symbols_of

_MARK, _AS_TRACED = "eqsat_shared", "eqsat_as_traced"
_LAYER = "eqsat_layer_"
_IDENTITIES = itertools.count()
"""AOTAutograd remembers what it traced under each, even for a second attempt at a compile."""


class Unshared(Exception):
    """The graph must be compiled flat. The message says why."""


class Body(fx.GraphModule):
    def __call__(self, *operands: Any) -> Any:
        """Only an interpreter hands on each node's source line and tags, when it is traced."""
        return fx.Interpreter(self).run(*operands)


class Mark(NamedTuple):
    """Among the annotations of a body's nodes, which outlast AOTAutograd's tracing."""

    zone: int
    copies: int


def mark(body: fx.GraphModule, given: Mark) -> None:
    for node in body.graph.nodes:
        node.meta["custom"] = node.meta.get("custom", {}) | {_MARK: tuple(given)}
        node.meta.pop(ZONE, None)


def mark_of(graph: fx.Graph) -> Mark | None:
    marks = (x.meta.get("custom", {}).get(_MARK) for x in graph.nodes if not is_outermost(graph))
    return next((Mark(*x) for x in marks if x), None)


def set_aside(body: fx.GraphModule) -> None:
    """Inductor's passes meet a body before the graph that calls it, which needs it as it is now."""
    if EMITTED not in body.meta and _AS_TRACED not in body.meta:
        body.meta[_AS_TRACED] = fx.GraphModule(body, internals.copy_graph(body.graph))


def finish_bodies(graph: fx.Graph) -> None:
    """Inductor comes back to the bodies that we have rebuilt, or the partitioner has split off."""
    for call in calls_in(graph):
        if call.is_partitioned or call.name.startswith(_LAYER):
            call.body.meta[EMITTED] = True


def recompute_flags(body: fx.Graph) -> None:
    """For a joint graph. Its backward can be given no condition or float that its forward found.

    Nor can it be given a view that is flagged as conjugated or negated.
    """
    for node in body.nodes:
        is_flagged = any(x.is_conj() or x.is_neg() for x in tensors_in(value_of(node)))
        if is_flagged or (is_arithmetic(node) and not isinstance(value_of(node), torch.SymInt)):
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def described(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not value.is_nested
        sizes = tuple(map(normal, (*value.shape, *value.stride()))) if is_dense else id(value)
        is_trained = value.requires_grad and torch.is_grad_enabled()
        # A GPU's kernels are made for operands that are aligned as the first call's are.
        skew = (
            is_dense and not value.is_cpu and normal(value.storage_offset()) * value.itemsize % 16
        )
        return type(value), sizes, value.dtype, value.device, is_trained, skew
    if isinstance(value, list | tuple):
        return tuple(map(described, value))
    return value.node.expr if isinstance(value, SYMBOLIC) else type(value).__name__


class Part:
    """Some nodes of a graph, as a function of the values that they read."""

    def __init__(
        self,
        members: Sequence[fx.Node],
        results: Sequence[fx.Node],
        symbols: Mapping[Size, fx.Node],
        is_repeated: Callable[[fx.Node], bool] = lambda _: False,
    ) -> None:
        """What `is_repeated`, and any arithmetic on sizes, is computed again inside."""
        self.results = list(results)
        nodes: dict[fx.Node, None] = {}
        operands: dict[fx.Node, None] = {}
        given = set(symbols.values())

        def add(node: fx.Node) -> None:
            for x in node.all_input_nodes:
                if x not in nodes and x not in operands:
                    is_inside = (is_arithmetic(x) and x not in given) or is_repeated(x)
                    add(x) if is_inside else operands.setdefault(x)
            nodes[node] = None

        for node in members:
            add(node)
        # Inductor finds no symbol in an expression.
        used = {s for x in (*operands, *nodes) for s in symbols_of(value_of(x))}
        bound = [x for s, x in symbols.items() if s in used and x not in nodes]
        self.nodes, self.operands = list(nodes), list(dict.fromkeys([*bound, *operands]))

    def key(self) -> Hashable:
        """Equal for parts that compute the same function."""
        places = {x: f"%{i}" for i, x in enumerate([*self.operands, *self.nodes])}
        checkpoints: dict[object, int] = {None: 0}
        steps = tuple(
            (
                x.op,
                x.target,
                repr(fx.map_arg((x.args, dict(x.kwargs)), places.__getitem__)),
                described(value_of(x)),
                x.meta.get("recompute"),
                checkpoints.setdefault(x.meta.get("ac_graph_id"), len(checkpoints)),
            )
            for x in self.nodes
        )
        inputs = tuple(described(value_of(x)) for x in self.operands)
        return inputs, steps, tuple(places[x] for x in self.results)

    def body(self) -> Body:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for i, x in enumerate(self.operands):
            copies[x] = graph.placeholder(f"operand_{i}")
            copies[x].meta[value_key(x)] = value_of(x)
        for x in self.nodes:
            copies[x] = graph.node_copy(x, copies.__getitem__)
        graph.output(tuple(copies[x] for x in self.results))
        return Body({str(x.target): attribute(x) for x in self.nodes if x.op == "get_attr"}, graph)


@dataclass(frozen=True, eq=False)
class Call:
    node: fx.Node

    @property
    def name(self) -> str:
        """That of its body, among the module's attributes."""
        return str(self.node.all_input_nodes[0].target)

    @property
    def is_partitioned(self) -> bool:
        """Its body is the forward or the backward of a region."""
        return self.name.startswith("partitioned")

    @property
    def body(self) -> fx.GraphModule:
        body = attribute(self.node.all_input_nodes[0])
        return body.meta.get(_AS_TRACED, body)  # type: ignore[no-any-return]

    @property
    def operands(self) -> Sequence[Any]:
        return self.node.args[2:]

    @property
    def results(self) -> dict[int, fx.Node]:
        """Those that are read."""
        return {x.args[1]: x for x in self.node.users}  # type: ignore[misc]


def calls_in(graph: fx.Graph) -> list[Call]:
    return list(map(Call, graph.find_nodes(op="call_function", target=internals.INVOKE)))


def attached(module: fx.GraphModule, body: fx.GraphModule) -> str:
    name = f"{_LAYER}{next(_IDENTITIES)}"
    module.register_module(name, body)
    return name


def add_call(
    graph: fx.Graph, name: str, operands: Sequence[fx.Node], values: Sequence[Any]
) -> list[fx.Node]:
    """At the graph's point of insertion. Gives a node for each result, which has that value."""
    if not all(isinstance(value_of(x), torch.Tensor | torch.SymInt) for x in operands):
        raise Unshared("a layer reads a value that is neither a tensor nor a size")
    key = value_key(operands[0])
    body = graph.create_node("get_attr", name)
    call = graph.call_function(internals.INVOKE, (body, name, *operands))
    call.meta[key] = tuple(values)
    results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(values))]
    for node, value in zip(results, values, strict=True):
        node.meta[key] = value
    return results


def inlined(
    graph: fx.Graph, body: fx.GraphModule, operands: Sequence[Any]
) -> tuple[list[fx.Node], list[Any]]:
    """Copies a body to the point of insertion, and gives the new nodes and its results.

    The nodes are run for their values, so the modes must be those of that point.
    """
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    made = []
    for node in body.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        new = copies[node] = graph.node_copy(node, copies.__getitem__)
        made.append(new)
        if _MARK in (annotations := new.meta.get("custom", {})):
            new.meta["custom"] = {name: x for name, x in annotations.items() if name != _MARK}
        if node.op == "get_attr":
            new.target = f"eqsat_held_{next(_IDENTITIES)}"
            setattr(graph.owning_module, new.target, attribute(node))
        elif "unbacked_bindings" in node.meta:
            raise Unshared("a size in a layer depends on data")
        elif value_of(node) is not None or node.target in internals.SWITCHES:
            args, kwargs = fx.map_arg((new.args, new.kwargs), _value)
            with kernels_for([value_of(x) for x in new.all_input_nodes]):
                value = evaluate(new, args, kwargs)
            new.meta[_SWITCH if node.target in internals.SWITCHES else value_key(node)] = value
    for node in made:
        node.meta.pop(_SWITCH, None)
    return made, list(fx.map_arg(body.graph.output_node().args[0], copies.__getitem__))  # type: ignore[arg-type]


_SWITCH = "eqsat_switch"


def _value(node: fx.Node) -> Any:
    if node.op == "get_attr" and value_of(node) is None:
        return attribute(node)
    return node.meta[_SWITCH] if _SWITCH in node.meta else value_of(node)


def erase(call: Call) -> None:
    """Its results must have no readers left."""
    graph, (body, *_) = call.node.graph, call.node.all_input_nodes
    for node in [*call.node.users, call.node]:
        graph.erase_node(node)
    if not body.users:
        graph.erase_node(body)


def inline(call: Call) -> None:
    graph = call.node.graph
    with graph.inserting_before(call.node):
        _, results = inlined(graph, call.body, call.operands)
    for item in call.node.users:
        item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]
    erase(call)


def unwrap_writes(graph: fx.Graph) -> None:
    """AOTAutograd wraps a call that writes to operands, and copies their new values back.

    Only that call reads them, so it may write to them itself, as Inductor would have it do.
    """
    for node in graph.find_nodes(op="call_function", target=internals.FUNCTIONALIZED):
        if node.args[0] is not internals.INVOKE:
            continue
        given: Any = node.kwargs
        bases, body = given["_all_bases"], given["subgraph"]
        count = len(attribute(body).graph.find_nodes(op="placeholder"))
        returned = len(value_of(node)) - len(bases)
        items: list[Any] = [x for x in node.users if x.args[1] >= returned]
        backs = [user for x in items for user in x.users]
        is_private = all(set(x.users) <= {node, *backs} for x in bases) and all(
            x.target is torch.ops.aten.copy_.default and x.args[0] in bases and not x.users
            for x in backs
        )
        if not is_private or any(name.endswith(("_size", "_slice_dim")) for name in given):
            raise Unshared("a layer writes to a tensor that others read")
        operands = [
            given[f"arg{i}"] if f"arg{i}" in given else bases[given[f"_arg{i}_base_index"]]
            for i in range(count)
        ]
        for each in (*backs, *items):
            graph.erase_node(each)
        node.target, node.args = internals.INVOKE, (body, given["identifier"], *operands)
        node.kwargs, node.meta["val"] = {}, value_of(node)[:returned]
        node.meta.pop("eager_input_vals", None)
        graph.erase_node(given["_op_schema"])
