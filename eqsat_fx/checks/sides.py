"""Cuts the two sides of a rewrite out of the program and the rebuilt graph."""

import hashlib
import heapq
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from eqsat_fx.checks.sizes import Sizes
from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.fx.values import attribute, value_of
from eqsat_fx.rewrites.terms.tensors import SYMBOLIC, tensors_in

Pair = tuple[fx.Node, fx.Node]
"""A node that is trusted, as a rule one of the program, and one that should equal it."""
_OLD, _NEW = 1, 2
_NEAR = 24
"""So many nodes above an operand are searched for what else the sides read."""


@dataclass(frozen=True)
class Sides:
    """Each list has operands before their readers."""

    operands: list[fx.Node]
    """Nodes of the program that get random values."""
    old: list[fx.Node]
    reference: list[fx.Node]
    """New nodes that are trusted, which only blaming a rule needs."""
    new: list[fx.Node]
    anchors: dict[fx.Node, fx.Node]
    """Nodes that are not run, and the node of the program that stands for each."""
    pairs: Sequence[Pair]

    def __len__(self) -> int:
        return len(self.operands) + len(self.old) + len(self.reference) + len(self.new)

    def digest(self, sizes: Sizes) -> bytes:
        """Equal for the sides of repeated layers."""
        names: dict[fx.Node, str] = {}

        def name(node: fx.Node) -> Any:
            return sizes(value_of(node)) if is_number(node) else names[node]

        parts: list[object] = []
        operands = set(self.operands)
        for node in (*self.operands, *self.old, *self.reference, *self.new):
            names[node] = f"%{len(names)}"
            if node in operands or node in self.anchors:
                parts.append((_type(value_of(node), sizes), name(self.anchors.get(node, node))))
            elif node.op == "get_attr":
                parts.append(_literal(attribute(node)))
            else:
                parts.append((node.target, fx.map_arg((node.args, node.kwargs), name)))
        parts += [(names[old], names[new]) for old, new in self.pairs]
        return hashlib.sha256(repr(parts).encode()).digest()


def is_number(node: fx.Node) -> bool:
    """Such a node is never run: its value follows from those of the symbols."""
    return isinstance(value_of(node), (*SYMBOLIC, int, float))


def _type(value: object, sizes: Sizes) -> object:
    if not isinstance(value, torch.Tensor):
        return type(value)
    layout = sizes.all(value.shape), sizes.all(value.stride())
    return layout, value.dtype, value.device, value.requires_grad


def _literal(value: fx.GraphModule | torch.Tensor) -> object:
    return value.code if isinstance(value, fx.GraphModule) else (value.dtype, value.tolist())


class Cutter:
    def __init__(self, encoded: Encoded) -> None:
        self.position = {node: i for i, node in enumerate(encoded.graph.nodes)}
        self.terms = encoded.terms
        self.known: set[fx.Node] = set()
        """Nodes that rules can see into. About the others they can assume nothing."""
        self.data: set[fx.Node] = set()
        """Floats that come from an unknown float, unlike masks, positions and constants."""
        for node, term in encoded.terms.items():
            inputs = node.all_input_nodes
            translated = term.op.parts or term.definition is not term or term.eclass is not term
            if (
                inputs[0] in self.known
                if _picks(node)
                else translated and node.op.startswith("call")
            ):
                self.known.add(node)
                if node.target is torch.ops.aten.lift_fresh_copy.default:
                    self.known.update(inputs)
                    self.data.difference_update(inputs)
            is_float = any(x.is_floating_point() for x in tensors_in(value_of(node)))
            if is_float and (node not in self.known or not self.data.isdisjoint(inputs)):
                self.data.add(node)

    def cut(
        self, pairs: Sequence[Pair], anchors: Mapping[fx.Node, fx.Node], *, whole: bool = False
    ) -> Sides:
        """Goes up from `pairs` to where both sides read the same values.

        With `whole`, goes on to where nothing is known, so that operands cannot be related.
        """
        own = {old for old, _ in pairs if old in self.position}
        reference = _back_to(anchors.__contains__, [old for old, _ in pairs if old not in own])
        results = [node for _, node in pairs]
        new = _back_to(anchors.__contains__, results)
        # The results of one kernel go together, as an attention and its logsumexp do.
        if tied := {x for x in new if _picks(x) and x.args[0] in new and x in anchors}:
            new = _back_to(lambda x: x in anchors and x not in tied, results)
        read = {x: anchors[x] for x in (*reference, *new) if x in anchors and x not in tied}
        marks = dict.fromkeys(own, _OLD)
        for nodes, mark in ((reference, _OLD), (new, _NEW)):
            marks |= {anchors[x]: marks.get(anchors[x], 0) | mark for x in nodes if x in read}
        computed = self.known if whole else own
        operands, old = self._upstream(marks, computed)
        twins = self._twins(operands)
        operands, old, read = [x for x in operands if x not in twins], [*twins, *old], read | twins
        return Sides(
            operands, old, [*reference], [x for x in new if x not in reference], read, pairs
        )

    def _twins(self, operands: Sequence[fx.Node]) -> dict[fx.Node, fx.Node]:
        """Nodes that are the same as an earlier one, as two reads of an attribute are."""

        def key(x: fx.Node) -> object:
            if _picks(x) and isinstance(x.args[1], int):
                return x.args
            if x in self.known:  # a false rule may have joined its e-class to another's
                return x
            return x.target if x.op == "get_attr" else self.terms[x].eclass

        first: dict[object, fx.Node] = {}
        found = {x: first.setdefault(key(x), x) for x in operands}
        return {x: same for x, same in found.items() if x is not same}

    def _upstream(
        self, read: Mapping[fx.Node, int], computed: set[fx.Node]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """The operands, and the nodes below them, among which are all that are in `computed`.

        The latest node is taken first, so that each side that reads it has marked it.
        """
        marks = dict(read)
        queue = sorted((-self.position[node], node) for node in marks)
        waiting = Counter(marks.values())
        operands, below = [], []
        feeds: dict[fx.Node, fx.Node] = {}
        while queue:
            _, node = heapq.heappop(queue)
            mark = marks[node]
            waiting[mark] -= 1
            is_shared = mark == _OLD | _NEW
            if not is_shared and node in feeds:
                # One side starts from this, and the other from what was computed of it.
                return self._upstream(read, computed | {feeds[node]})
            may_meet = not is_shared and (waiting[mark ^ 3] or waiting[_OLD | _NEW])
            is_free = node in self.data and isinstance(value_of(node), torch.Tensor)
            if node not in self.known or (is_free and not may_meet and node not in computed):
                operands.append(node)
                feeds |= dict.fromkeys(self._just_above(node), node)
                continue
            below.append(node)
            for x in (x for x in node.all_input_nodes if not is_number(x)):
                if x in marks:
                    waiting[marks[x]] -= 1
                else:
                    heapq.heappush(queue, (-self.position[x], x))
                marks[x] = marks.get(x, 0) | mark
                waiting[marks[x]] += 1
        return operands[::-1], below[::-1]

    def _just_above(self, operand: fx.Node) -> list[fx.Node]:
        found = [operand]
        for node in found:
            if node in self.known and len(found) < _NEAR:
                found += [x for x in node.all_input_nodes if x in self.data and x not in found]
        return found[1:]


def _picks(node: fx.Node) -> bool:
    """True for one result of several."""
    is_item = node.target is operator.getitem
    return is_item and isinstance(value_of(node.all_input_nodes[0]), list | tuple)


def _back_to(
    is_anchor: Callable[[fx.Node], bool], results: Sequence[fx.Node]
) -> dict[fx.Node, None]:
    """The nodes from the nearest anchors to `results`, operands first."""
    found: dict[fx.Node, None] = {}
    pending = [(node, False) for node in reversed(results)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready or is_anchor(node):
            found[node] = None
        elif node not in found:
            inputs = [x for x in reversed(node.all_input_nodes) if not is_number(x)]
            pending += [(node, True), *((x, False) for x in inputs)]
    return found
