"""Leaves one copy of each kind of layer in the graph, between boundaries, for the rules to see.

That copy reads new inputs in place of its own weights and caches, so whatever is proved of it
holds for all its kind. Values that the copies have in common, such as a mask, it reads as they do.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from eqsat_fx.fx.describing import module_path
from eqsat_fx.fx.effects import has_effect, writes
from eqsat_fx.fx.emit import ZONE
from eqsat_fx.fx.regions import Mode
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import value_key, value_of
from eqsat_fx.rewrites.operators.boundary import BOUNDARY, HANDED
from eqsat_fx.rewrites.terms.tensors import storages
from eqsat_fx.sharing.calls import Unshared, erase, inlined
from eqsat_fx.sharing.faking import blank
from eqsat_fx.sharing.folding import foldable
from eqsat_fx.sharing.runs import Kind, Run
from eqsat_fx.sharing.sizes import example


@dataclass
class Sample:
    """The copy that stands for one kind. Inputs are known by name, and outputs by place."""

    zone: int
    copies: int
    inputs: list[str] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    nodes: int = 0
    module: str = ""
    handed: int = 0
    """The bytes that it hands to the next copy, in the example."""
    is_image: bool = False
    """It convolves them, and they are not channels last, as Inductor would have them."""


@dataclass
class LeftOut:
    """A call that the abridged graph lacks."""

    sample: Sample
    given: list[str | int]
    """For each input of the sample: this call's input, or its place among those handed."""
    escaping: list[str | None]
    """For each output of the sample: the input that stands for this call's, if that is read."""


@dataclass
class Gap:
    """All that is needed to put a run back."""

    samples: list[Sample]
    calls: list[LeftOut]
    mode: Mode

    @property
    def after(self) -> int:
        """The zone that follows it."""
        return self.samples[-1].zone + 1


class Abridger:
    def __init__(
        self,
        graph: fx.Graph,
        tracer: Tracer,
        weights: Collection[fx.Node],
        frozen: Mapping[str, object],
    ) -> None:
        self.frozen = dict(frozen)
        """An input of a sample has a tuple of values, one for each copy."""
        self.graph, self.tracer = graph, tracer
        self.weights = {x.name for x in weights}
        self.gaps: list[Gap] = []
        self.results = len(self._outputs)
        """The number of outputs that the program has."""
        self.added: list[str] = []
        self.reads_left_out = False
        """True if a value goes into or comes from a call that is left out, and is not returned."""
        self._folded = foldable(graph, frozen)
        self._last_input = graph.find_nodes(op="placeholder")[-1]

    @property
    def _outputs(self) -> Sequence[Any]:
        return self.graph.output_node().args[0]  # type: ignore[return-value]

    def abridge(self, run: Run, mode: Mode) -> None:
        first, last = run.calls[0], run.calls[-1]
        zone = self.gaps[-1].after + 1 if self.gaps else 1
        state = {result: first.operands[i] for i, result in run.carried.items()}
        if len(state) < len(run.carried):
            raise Unshared("a layer reads one value twice")
        places = {i: self._input(value_of(x), trained=False) for i, x in state.items()}
        samples: dict[Kind, Sample] = {}
        start = last.node.prev
        with self.graph.inserting_before(last.node):
            for kind in run.kinds:
                samples[kind] = sample = Sample(zone, len(kind.calls))
                state = {i: self._boundary(x, places[i], zone) for i, x in state.items()}
                results = self._sample(kind, sample, {i: state[x] for i, x in run.carried.items()})
                state, zone = {i: results[i] for i in state}, zone + 1
            state = {i: self._boundary(x, places[i], zone) for i, x in state.items()}
        kinds = {call: kind for kind in run.kinds for call in kind.calls}
        standing: dict[fx.Node, fx.Node] = {}
        left_out, handed = [], list[fx.Node]()
        for call in run.calls:
            kind, items = kinds[call], call.results
            given = [
                self._given(standing.get(x, x), handed)
                for x in (call.operands[i] for i in kind.own)
            ]
            escaping: list[str | None] = []
            for i in kind.escaping:
                escaping.append(None)
                if i in items and not (call is last and i in state):
                    standing[items[i]] = self._input(value_of(items[i]), is_exact=True)
                    escaping[-1] = standing[items[i]].name
            left_out.append(LeftOut(samples[kind], given, escaping))
        if handed:
            with self.graph.inserting_before(start.next):
                self.graph.call_function(HANDED, (handed, zone))
        for call in reversed(run.calls):
            for i, item in call.results.items():
                self.reads_left_out |= item in standing and any(
                    x.op != "output" and x not in {y.node for y in run.calls} for x in item.users
                )
                if new := standing.get(item) or (state.get(i) if call is last else None):
                    item.replace_all_uses_with(new)
            erase(call)
        self.gaps.append(Gap(list(samples.values()), left_out, mode))

    def _sample(self, kind: Kind, sample: Sample, carried: dict[int, fx.Node]) -> list[fx.Node]:
        (call, *_), own = kind.calls, {}
        for i in kind.own:
            own[i] = node = self._input(value_of(call.operands[i]))
            node.meta[ZONE] = sample.zone
            sample.inputs.append(node.name)
            if all(x.operands[i].name in self.frozen for x in kind.calls):
                self.frozen[node.name] = tuple(self.frozen[x.operands[i].name] for x in kind.calls)
            elif any(x.operands[i] in self._folded for x in kind.calls):
                raise Unshared("what the layers read is frozen for some, or made of frozen weights")
        operands = [carried.get(i) or own.get(i, x) for i, x in enumerate(call.operands)]
        made, results = inlined(self.graph, call.body, operands)
        for node in _bound(made, self.tracer):
            node.meta[ZONE] = sample.zone
        sample.nodes, sample.module = len(made), _shared_path(made)
        handed = [value_of(x) for x in carried.values()]
        sample.handed = sum(example(x.numel()) * x.dtype.itemsize for x in handed)
        convolves = any("conv2d" in str(x.target) or "convolution" in str(x.target) for x in made)
        sample.is_image = convolves and any(
            x.dim() == 4 and example(x.stride(1)) > 1 for x in handed
        )
        sample.outputs = [self._output(results[i]) for i in kind.escaping]
        return results

    def _given(self, node: fx.Node, handed: list[fx.Node]) -> str | int:
        self.reads_left_out |= node.op != "placeholder" or node.name in self.added
        if node.op == "placeholder":
            return node.name
        handed.append(node)
        return len(handed) - 1

    def _input(self, like: object, *, trained: bool = True, is_exact: bool = False) -> fx.Node:
        if not isinstance(like, torch.Tensor):
            raise Unshared("the layers differ in a size")
        with self.graph.inserting_after(self._last_input):
            node = self.graph.placeholder(f"eqsat_input_{len(self.added)}")
        value = like if is_exact and not like.requires_grad else blank(like)
        node.meta[value_key(self._last_input)] = value if trained else value.detach()
        self._last_input = node
        self.added.append(node.name)
        self.weights.add(node.name)  # or it would be taken for a mask
        return node

    def _output(self, node: fx.Node) -> int:
        self.graph.output_node().args = ((*self._outputs, node),)
        return len(self._outputs) - 1

    def _boundary(self, x: fx.Node, places: fx.Node, zone: int) -> fx.Node:
        node = self.graph.call_function(BOUNDARY, (x, places, zone))
        node.meta |= {value_key(x): BOUNDARY(value_of(x), value_of(places), zone), ZONE: zone}
        node.meta |= {
            key: x.meta[key] for key in ("stack_trace", "nn_module_stack") if key in x.meta
        }
        return node


def _shared_path(nodes: Sequence[fx.Node]) -> str:
    """The module that most of them lie in, with a star for its number."""
    paths = Counter(re.sub(r"\.\d+\b.*", ".*", module_path(x)) for x in nodes)
    return paths.most_common(1)[0][0]


def _bound(nodes: Sequence[fx.Node], trace: Callable[[fx.Node], Any]) -> set[fx.Node]:
    """Those that each copy must run for itself, even if they read only what all have in common."""
    calls = [x for x in nodes if x.op.startswith("call")]
    holders = defaultdict(list)
    for node in calls:
        for storage in storages(value_of(node)):
            holders[storage].append(node)
    found = {x for x in calls if has_effect(x, trace(x)) and value_of(x) is not None}
    for node in calls:
        written = storages([value_of(x) for x in writes(node, trace(node))])
        found.update([node] * bool(written), *(holders[x] for x in written))
    return found
