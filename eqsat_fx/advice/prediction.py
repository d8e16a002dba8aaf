"""Runs the backend's stages on one call, at its sizes, and compiles nothing."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.values import drop_dtype_checks, has_backward, value_key, value_of
from eqsat_fx.inputs.graph import propagate
from eqsat_fx.inputs.job import Job, decomposed
from eqsat_fx.internals import export
from eqsat_fx.options import Options
from eqsat_fx.pipeline import attempt, run
from eqsat_fx.report import Report
from eqsat_fx.report.verdict import Verdict


class Lowered(NamedTuple):
    """The graph that AOTAutograd hands to the joint stage, and the real values of its inputs."""

    module: fx.GraphModule
    values: Mapping[str, Any]
    weights: frozenset[str]


@dataclass(frozen=True, eq=False)
class Call:
    """A graph with flat inputs and outputs, such as Dynamo's, and how it is called."""

    module: fx.GraphModule
    inputs: Sequence[Any]
    weights: frozenset[int]
    """The places of those inputs that belong to the model."""
    training: bool
    is_whole: bool = True
    autocast: Mapping[str, torch.dtype] = field(default_factory=dict)

    @cached_property
    def forward(self) -> fx.GraphModule:
        """A copy whose nodes carry fake values, of static sizes."""
        module = fx.GraphModule(self.module, internals.copy_graph(self.module.graph))
        given = dict(zip(module.graph.find_nodes(op="placeholder"), self.inputs, strict=True))
        for node in module.graph.find_nodes(op="call_method", target="item"):
            if node.args[0] in given:  # Dynamo passes a float that varies as a tensor
                number = given[node.args[0]].item()
                for user in list(node.users):
                    swap = partial(lambda old, new, x: new if x is old else x, node, number)
                    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), swap)
                module.graph.erase_node(node)
        module.recompile()
        for node in module.graph.nodes:  # a size that depends on data gets a symbol of this trace
            node.meta.pop(value_key(node), None)
        inputs = self.inputs if self.training else [_untrained(x) for x in self.inputs]
        propagate(module, inputs, differentiable=self.training, autocast=self.autocast)
        return module

    @cached_property
    def as_written(self) -> Lowered:
        return self.lowered(self.forward)

    def lowered(self, module: fx.GraphModule) -> Lowered:
        fakes = tuple(map(value_of, self.forward.graph.find_nodes(op="placeholder")))
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.training))
            stack.enter_context(internals.autocast_as(self.autocast))
            traced = export.lowered(stack, module, fakes, internals.inductor_decompositions())
        held = dict[str, Any](module.named_parameters(remove_duplicate=False))
        held |= dict(module.named_buffers(remove_duplicate=False))
        state = [held[name] for name in (*traced.params_spec, *traced.buffers_spec)]
        graph = traced.graph_module.graph
        drop_dtype_checks(graph)
        names = [x.name for x in graph.find_nodes(op="placeholder")]
        weights = [*names[: len(state)], *(names[len(state) + i] for i in self.weights)]
        values = dict(zip(names, [*state, *self.inputs], strict=False))
        return Lowered(traced.graph_module, values, frozenset(weights))


def _untrained(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Assumptions:
    call: Call
    options: Options
    freezing: bool = False


@dataclass(frozen=True)
class Prediction:
    verdict: Verdict
    reports: Sequence[Report]
    """One for each stage."""


def predict(assumed: Assumptions) -> Prediction:
    call, options = assumed.call, replace(assumed.options, check=False)
    job = Job(call.forward, "forward", for_inductor=True, portable=False, is_whole=call.is_whole)
    job = replace(job, grad_enabled=call.training)
    reports, lowered = [], None
    if call.training or decomposed(call.forward.graph):
        names = [x.name for x in call.forward.graph.find_nodes(op="placeholder")]
        first = replace(job, is_preliminary=not call.training)
        first = replace(first, weights={names[i] for i in call.weights})
        with internals.autocast_as(call.autocast):
            graph, report = attempt(replace(first, examples=dict(zip(names, call.inputs))), options)
        reports += [report] if call.training or report.rewrites else []
        if graph and report.rewrites:
            lowered = call.lowered(fx.GraphModule(call.forward, graph))
        if report.verdict and report.verdict.padded is not None:
            job = replace(job, dead=report.verdict.padded)
    module, values, weights = lowered or call.as_written
    job = replace(job, module=module, stage="joint" if has_backward(module.graph) else "inference")
    frozen = {name: values[name] for name in weights} if assumed.freezing else {}
    with internals.autocast_as({}):
        _, report = run(replace(job, weights=weights, examples=values, frozen=frozen), options)
    return Prediction(overall([*reports, report]), [*reports, report])


def overall(reports: Sequence[Report]) -> Verdict:
    *earlier, verdict = (x.verdict for x in reports if x.verdict)
    for each in reversed(earlier):
        verdict = verdict.following(each)
    return verdict
