"""Appends nodes to an FX graph: copies of the program's own, and recordings of PyTorch code."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.symbols import LIVE_SHARE, Symbols, counted
from eqsat_fx.fx.values import value_key, value_of
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.sizes import Size, normal
from eqsat_fx.rewrites.terms.tensors import SYMBOLIC
from eqsat_fx.rewrites.tracing import Decompositions, Recorded, Recorder

aten = torch.ops.aten
EMITTED = "eqsat_emitted"
"""In the `meta` of a subgraph of our own making, which must stay as it is."""
ZONE = "eqsat_zone"
"""In the `meta` of a node that belongs to one copy of a layer, whatever it reads."""
INHERITED = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom", "from_node"),
    *("partitioner_tag", "recompute", "ac_graph_id", "seq_nr"),
    *("fwd_nn_module_stack", "fwd_source_fn_stack"),
)
"""What a new node takes from the `meta` of the node that it is made for."""
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Emitted(NamedTuple):
    node: Any
    """A node, a tuple of them for several results, or a constant that stands for itself."""
    value: Any


class Emitter:
    def __init__(
        self,
        graph: fx.Graph,
        symbols: Symbols,
        fake_mode: internals.FakeTensorMode,
        autocast: Mapping[str, torch.dtype],
        decompositions: Decompositions | None,
    ) -> None:
        self.graph = internals.empty_like(graph)
        self.module = self.graph.owning_module = graph.owning_module
        self.symbols = symbols
        self.fake_mode = fake_mode
        self.autocast = autocast
        self.decompositions = decompositions
        self.inputs = {
            node: internals.copy_node(self.graph, node, lambda x: x)
            for node in graph.find_nodes(op="placeholder")
        }
        self.key = value_key(next(iter(graph.nodes)))
        self.origin = graph.output_node()
        """The node whose source line and tags new nodes inherit."""
        self.zone: int | None = None
        """That of the dropout for which new nodes draw."""
        self._results: list[fx.Node] = []
        self._scalars: dict[Hashable, Emitted] = {}
        self._counters: dict[Size, fx.Node] = {}
        """The `nonzero` behind each count of live rows."""

    def copy(self, node: fx.Node, arguments: Mapping[fx.Node, Emitted], value: object) -> Emitted:
        new = internals.copy_node(self.graph, node, lambda x: arguments[x].node)
        if value is not value_of(node):
            new.meta[value_key(node)] = value
            new.meta.pop("tensor_meta", None)
        self._counters |= dict.fromkeys(counted(new), new)
        return Emitted(new, value)

    def record(self, function: Callable[..., Any], *operands: Emitted) -> Emitted:
        """Emits what `function` does to the operands. Its nodes are exempt from autocast."""
        with (
            self.fake_mode,
            internals.tracing(None),  # higher-order operators would take up its fake mode
            internals.autocast_as({}),
            Recorder(self.decompositions) as recorder,
        ):
            result = function(*(x.value for x in operands))
        nodes: dict[int | str, fx.node.Argument] = {}
        for operand in operands:
            _bind(nodes, operand.value, operand.node)
        calls = _needed(recorder.calls, result)
        only_views = all(getattr(call.target, "is_view", False) for call in calls)
        with nullcontext() if only_views else self.without_autocast():
            for call in calls:
                args, kwargs = fx.node.map_aggregate(
                    (call.args, call.kwargs), lambda x: self._argument(x, nodes)
                )  # type: ignore[misc]
                # Only Inductor makes a view of any strides, and callers may pass others than ours.
                relaxed = call.target in _RESHAPES and self.decompositions is None
                target = aten.reshape.default if relaxed else call.target
                _bind(nodes, call.result, self.call(target, args, kwargs, call.result))
            if isinstance(result, tuple) and id(result) not in nodes:
                node = tuple(self._argument(x, nodes) for x in result)
            else:
                node = self._argument(result, nodes)
        return Emitted(node, result)

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        """Exempts the nodes that are emitted in here."""
        switches = [
            self.graph.call_function(internals.ENTER_AUTOCAST, (kind, dtype, False, None))
            for kind, dtype in self.autocast.items()
        ]
        yield
        for switch in reversed(switches):
            self.graph.call_function(internals.EXIT_AUTOCAST, (switch,))

    def finished(self) -> fx.Graph:
        for node in reversed(self._results):
            if not node.users:
                self.graph.erase_node(node)
        self.graph.lint()
        return self.graph

    def call(
        self,
        target: Callable[..., Any],
        args: Iterable[fx.node.Argument],
        kwargs: Mapping[str, fx.node.Argument],
        value: Any,
    ) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update(
            {key: self.origin.meta[key] for key in INHERITED if key in self.origin.meta}
        )
        node.meta[self.key] = value
        self._results += [node] * (value is not None)
        if isinstance(target, internals.OpOverload):
            alike = self.origin.meta if target is self.origin.target else {}
            node.meta["original_aten"] = alike.get("original_aten", target)
            if self.zone is not None and torch.Tag.nondeterministic_seeded in target.tags:
                node.meta[ZONE] = self.zone
        if target is aten.nonzero.default:
            _, *shares = setting.current().counts[count := normal(value.size(0))]
            node.meta["custom"] = node.meta.get("custom", {}) | {LIVE_SHARE: tuple(shares)}
            node.meta["unbacked_bindings"] = internals.binding(value)
            self._counters[count] = node
        return node

    def _argument(self, value: Any, nodes: dict[int | str, fx.node.Argument]) -> Any:
        if isinstance(value, torch.SymInt):
            return self.size(value).node
        if isinstance(value, fx.GraphModule):
            return self.subgraph(value)
        if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return value
        place = nodes[_identity(value)]
        if isinstance(place, _Item):
            place = nodes[id(value)] = self.call(operator.getitem, place, {}, value)
        return place

    def subgraph(self, body: fx.GraphModule) -> fx.Node:
        """The body of a higher-order operator, which must be an attribute of the module."""
        names = (f"eqsat_subgraph_{i}" for i in itertools.count())
        name = next(name for name in names if not hasattr(self.module, name))
        body.meta[EMITTED] = True
        setattr(self.module, name, body)
        return self.graph.get_attr(name)

    def size(self, size: torch.SymInt) -> Emitted:
        def call(function: Any, *args: Emitted | int) -> Emitted:
            parts = [x if isinstance(x, Emitted) else Emitted(x, x) for x in args]
            key = (function, *(x.node for x in parts))
            if key not in self._scalars:
                values = [x.value for x in parts]
                value = (
                    values[0].size(values[1])
                    if function is aten.sym_size.int
                    else function(*values)
                )
                node = self.graph.call_function(function, key[1:])
                node.meta[self.key] = value
                self._scalars[key] = Emitted(node, value)
            return self._scalars[key]

        def read(size: Size) -> Emitted:
            if counter := self._counters.get(size):
                return call(aten.sym_size.int, Emitted(counter, value_of(counter)), 0)
            node, dim = self.symbols.sources[size]
            given = Emitted(self.inputs[node], value_of(node))
            return given if dim is None else call(aten.sym_size.int, given, dim)

        computed = self.symbols.compute(normal(size), read, call)
        return computed if isinstance(computed, Emitted) else Emitted(computed, computed)


class _Item(NamedTuple):
    """One result of several, which gets its `getitem` node when it is first read."""

    node: fx.Node
    position: int


def _identity(value: object) -> int | str:
    return str(value) if isinstance(value, SYMBOLIC) else id(value)


def _bind(nodes: dict[int | str, fx.node.Argument], value: object, node: Any) -> None:
    if isinstance(value, list | tuple):
        for i, item in enumerate(value):
            nodes[_identity(item)] = node[i] if isinstance(node, tuple) else _Item(node, i)
    else:
        nodes[_identity(value)] = node


def _needed(calls: Sequence[Recorded], result: object) -> list[Recorded]:
    """Leaves out what the result does not depend on, such as autograd's own bookkeeping."""
    leaves = internals.pytree.tree_leaves
    wanted, kept = set(map(id, leaves(result))), []
    for call in reversed(calls):
        raises = call.target is aten._linalg_check_errors.default
        if raises or not wanted.isdisjoint(map(id, leaves(call.result))):
            kept.append(call)
            wanted.update(map(id, leaves((call.args, call.kwargs))))
    return kept[::-1]
