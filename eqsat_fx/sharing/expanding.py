"""Puts the calls back into an abridged graph, with the rewritten sample as their body.

A sample turns its layer's input, in some form, into its output in some form. If the two forms are
the same, then calls of it can follow each other any number of times.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.emit import ZONE
from eqsat_fx.fx.regions import Mode, modes_before
from eqsat_fx.fx.values import attribute, value_key, value_of
from eqsat_fx.rewrites.operators.boundary import BOUNDARY, HANDED
from eqsat_fx.rewrites.terms.tensors import storages, tensors_in
from eqsat_fx.sharing.abridging import Abridger, Gap, LeftOut, Sample
from eqsat_fx.sharing.calls import Body, Mark, Part, Unshared, add_call, attached, mark
from eqsat_fx.sharing.faking import blank
from eqsat_fx.sharing.fitting import RESHAPES, laid_out, recorded
from eqsat_fx.sharing.folding import foldable, repeated, would_be_packed
from eqsat_fx.sharing.sizes import drop_unread, is_scalar, loosened
from eqsat_fx.walk import reached

aten = torch.ops.aten
_RESHAPES = (*RESHAPES, aten.clone.default)
Cut = dict[Hashable, fx.Node]
"""The boundaries between two zones, by the form in which each passes its value."""


class Uneven(Unshared):
    """The last copy of a run is rewritten in another way than the others."""

    def __init__(self, run: int) -> None:
        super().__init__("each layer is rewritten in another way")
        self.run = run


class Layer(NamedTuple):
    """A rewritten sample."""

    sample: Sample
    body: Body
    name: str
    operands: Sequence[fx.Node]
    carried: Mapping[Hashable, int]
    escaping: Sequence[int]
    """These two give places among its results."""


def expand(graph: fx.Graph, abridged: Abridger) -> list[Layer]:
    expander = _Expander(graph, abridged)
    cuts = [expander.cuts(gap, i) for i, gap in enumerate(abridged.gaps)]
    layers = [
        x for gap, cut in zip(abridged.gaps, cuts, strict=True) for x in expander.fill(gap, cut)
    ]
    expander.finish()
    return layers


class _Expander:
    def __init__(self, graph: fx.Graph, abridged: Abridger) -> None:
        self.graph, self.abridged = graph, abridged
        self.inputs = {x.name: x for x in graph.find_nodes(op="placeholder")}
        self.symbols = loosened(graph, {self.inputs[x] for x in abridged.added})
        self.folded = foldable(graph, abridged.frozen)
        self.boundaries: dict[int, list[fx.Node]] = defaultdict(list)
        for node in graph.find_nodes(op="call_function", target=BOUNDARY):
            self.boundaries[node.args[2]].append(node)  # type: ignore[index]

    @property
    def outputs(self) -> Sequence[Any]:
        return self.graph.output_node().args[0]  # type: ignore[return-value]

    def cuts(self, gap: Gap, number: int) -> list[Cut]:
        zones = [*(x.zone for x in gap.samples), gap.after]
        cuts = [{_form(x.args[1]): x for x in self.boundaries[zone]} for zone in zones]
        is_whole = all(
            len(cut) == len(self.boundaries[x]) for cut, x in zip(cuts, zones, strict=True)
        )
        if not (is_whole and cuts[0] and all(cut.keys() == cuts[0].keys() for cut in cuts)):
            raise Uneven(number)
        return [{form: cut[form] for form in cuts[0]} for cut in cuts]

    def fill(self, gap: Gap, cuts: Sequence[Cut]) -> list[Layer]:
        graph, likes = self.graph, {form: value_of(x) for form, x in cuts[0].items()}
        sides = list(zip(gap.samples, cuts, cuts[1:], strict=False))
        members = [self._members(*side) for side in sides]
        layers = [
            self._layer(gap, *side, own, likes) for side, own in zip(sides, members, strict=True)
        ]
        handed: Any = ()
        for node in graph.find_nodes(op="call_function", target=HANDED):
            if node.args[1] == gap.after:
                handed = node.args[0]
                graph.erase_node(node)

        def own(call: LeftOut) -> list[fx.Node]:
            return [self.inputs[x] if isinstance(x, str) else handed[x] for x in call.given]

        stand_ins = [self.inputs[x] for call in gap.calls for x in call.escaping if x]
        inside = {x for own in members for x in own}.union(*(cut.values() for cut in cuts))
        needed = [x for layer in layers for x in layer.operands if x not in inside]
        ahead = inside & self.folded
        needed += [y for x in ahead for y in x.all_input_nodes if y not in inside]
        needed += [x.all_input_nodes[0] for x in cuts[0].values()]
        needed += [x for call in gap.calls for x in own(call)]
        readers = [y for x in (*stand_ins, *cuts[-1].values()) for y in x.users]
        place = self._place(
            gap, max(needed), max(inside), min(readers, default=graph.output_node())
        )
        with graph.inserting_before(place):
            state = {
                form: self._like(x.all_input_nodes[0], likes[form], x)
                for form, x in cuts[0].items()
            }
            by_zone = {
                layer.sample.zone: (layer, cut) for layer, cut in zip(layers, cuts, strict=False)
            }
            for call in gap.calls:
                layer, entry = by_zone[call.sample.zone]
                given = {entry[form]: x for form, x in state.items()}
                given |= dict(
                    zip(map(self.inputs.__getitem__, call.sample.inputs), own(call), strict=True)
                )
                values = [
                    blank(value_of(x)) for x in layer.body.graph.output_node().all_input_nodes
                ]
                operands = [repeated(x, ahead, given) for x in layer.operands]
                results = add_call(graph, layer.name, operands, values)
                state = {form: results[i] for form, i in layer.carried.items()}
                for name, i in zip(call.escaping, layer.escaping, strict=True):
                    if name:
                        self.inputs[name].replace_all_uses_with(results[i])
                        self.inputs[name] = results[i]
            # The rules may have taken a value and its copy for one, and the caller may get both.
            taken = {results[i] for x, i in zip(call.escaping, layer.escaping, strict=True) if x}
            for form, node in cuts[-1].items():
                x = state[form]
                last = recorded(x, torch.clone, self.symbols) if x in taken else x
                node.replace_all_uses_with(self._like(last, value_of(node)))
                taken.add(x)
        blanked = {i for x in gap.samples for i in x.outputs}
        outputs = (None if i in blanked else x for i, x in enumerate(self.outputs))
        graph.output_node().args = (tuple(outputs),)
        for node in sorted(inside, reverse=True):
            if node.users:
                raise Unshared("a rewrite joins a layer with what follows it")
            graph.erase_node(node)
        return layers

    def _like(self, node: fx.Node, like: torch.Tensor, reader: fx.Node | None = None) -> fx.Node:
        return laid_out(node, like, value_of(reader) if reader else None, self.symbols)

    def _members(self, sample: Sample, entry: Cut, exit: Cut) -> set[fx.Node]:
        def readers(node: fx.Node) -> list[fx.Node]:
            return [x for x in node.users if x.op != "output" and x.target is not BOUNDARY]

        own = [
            x
            for x in self.graph.nodes
            if x.meta.get(ZONE) == sample.zone and x not in exit.values()
        ]
        found = reached([*own, *entry.values()], readers)
        return {x for x in found if x.op != "placeholder" and x.target is not BOUNDARY}

    def _layer(
        self,
        gap: Gap,
        sample: Sample,
        entry: Cut,
        exit: Cut,
        members: set[fx.Node],
        likes: Mapping[Hashable, torch.Tensor],
    ) -> Layer:
        """Adds to `members` the nodes that fit its edges."""
        graph, before = self.graph, set(self.graph.nodes)
        for form, node in entry.items():
            own, readers = value_of(node), list(node.users)
            node.meta[value_key(node)] = likes[form]
            with graph.inserting_before(node.next):
                fitted = self._like(node, own)
            for reader in readers:
                reader.replace_input_with(node, fitted)
        escaping = [self.outputs[i] for i in sample.outputs]
        results, carried = list(dict.fromkeys(escaping)), {}
        for form, node in exit.items():
            with graph.inserting_before(node):
                x = self._like(node.all_input_nodes[0], likes[form], node)
                taken = storages([value_of(y) for y in results])
                if x not in results and storages(value_of(x))[0] in taken:
                    x = recorded(x, torch.clone, self.symbols)
            results += [x] * (x not in results)
            carried[form] = results.index(x)
        members |= set(graph.nodes) - before
        if not (members - self.folded).issuperset(results):
            raise Unshared("the rules left nothing of a layer")
        if would_be_packed(members - self.folded, self.folded):
            raise Unshared("freezing would lay out each copy's weights for torch's kernels")
        part = Part(sorted(members - self.folded), results, self.symbols, _is_free)
        foreign = {self.inputs[x] for x in self.abridged.added if x not in sample.inputs}
        made, given = (storages([value_of(x) for x in each]) for each in (results, part.operands))
        if not foreign.isdisjoint(part.operands):
            raise Unshared("a rewrite joins layers of two kinds")
        if len(set(made) - set(given)) < len(made):
            raise Unshared("a rewritten layer gives results that are not tensors of their own")
        body, modes = part.body(), modes_before(graph)
        _restore_modes(body, [modes[x] if x in members else gap.mode for x in part.nodes], gap.mode)
        assert graph.owning_module is not None
        name = attached(graph.owning_module, body)
        mark(body, Mark(sample.zone, sample.copies))
        places = [results.index(x) for x in escaping]
        return Layer(sample, body, name, part.operands, carried, places)

    def _place(self, gap: Gap, after: fx.Node, usual: fx.Node, before: fx.Node) -> fx.Node:
        """The node ahead of which the calls go."""
        modes = modes_before(self.graph)
        nodes = [x for x in self.graph.nodes if after < x <= before and x.op != "placeholder"]
        if not (nodes := [x for x in nodes if modes[x] == gap.mode]):
            raise Unshared("a rewrite leaves no place for the calls")
        return next((x for x in nodes if x > usual), nodes[-1])

    def finish(self) -> None:
        graph, abridged = self.graph, self.abridged
        graph.output_node().args = (tuple(self.outputs[: abridged.results]),)
        added = [x for x in graph.find_nodes(op="placeholder") if x.name in set(abridged.added)]
        for node in sorted(reached(added, lambda x: x.users), reverse=True):
            if node.op == "output" or node.target is internals.INVOKE:
                raise Unshared("a rewrite moves a layer's own work out of it")
            graph.erase_node(node)
        for node in reversed(graph.nodes):
            if not node.users and (_is_free(node) or node.op == "get_attr"):
                graph.erase_node(node)
            elif node.target is internals.ENTER_AUTOCAST and node.next in node.users:
                graph.erase_node(node.next)
                graph.erase_node(node)
        drop_unread(graph)
        graph.lint()


def _restore_modes(body: Body, modes: Sequence[Mode], outside: Mode) -> None:
    """Gives each node of a body the autocast state that it had in the graph."""
    graph = body.graph
    nodes = [x for x in graph.nodes if x.op not in ("placeholder", "output")]
    for mode, pairs in groupby(zip(nodes, modes, strict=True), key=lambda pair: pair[1]):
        if mode.grad != outside.grad:
            raise Unshared("a layer switches gradients off")
        stretch, own, others = [x for x, _ in pairs], dict(mode.autocast), dict(outside.autocast)
        for kind in (x for x in own | others if own.get(x) != others.get(x)):
            with graph.inserting_before(stretch[0]):
                state = kind, (others | own)[kind], kind in own, None
                switch = graph.call_function(internals.ENTER_AUTOCAST, state)
            with graph.inserting_after(stretch[-1]):
                graph.call_function(internals.EXIT_AUTOCAST, (switch,))
    body.recompile()


def _form(places: Any) -> Hashable:
    """Equal for two nodes that hold the same elements of an input, in the same order."""
    while places.target in _RESHAPES:
        places = places.args[0]
    return _spelled(places)


def _spelled(node: fx.Node) -> Hashable:
    if is_scalar(node):
        return str(value_of(node))
    if not getattr(node.target, "is_view", False) and node.target not in _RESHAPES:
        return node.name
    return node.target, repr(fx.map_arg((node.args, dict(node.kwargs)), _spelled))  # type: ignore[arg-type]


def _is_free(node: fx.Node) -> bool:
    """True for what costs nothing inside a loop: a view, or a constant. Also for a body."""
    if node.op == "get_attr":
        return isinstance(attribute(node), fx.GraphModule)
    if not isinstance(node.target, internals.OpOverload) or not tensors_in(value_of(node)):
        return False
    if node.target.is_view:
        return True
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    is_torchs = node.target.namespace in ("aten", "prims")
    return is_torchs and not is_random and all(map(is_scalar, node.all_input_nodes))
