"""Prepares an `ExportedProgram` for the engine, and makes one of the result."""

import copy
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    TensorArgument,
)

from eqsat_fx import internals
from eqsat_fx.fx.symbols import counted
from eqsat_fx.fx.values import value_of
from eqsat_fx.inputs.closures import modules_of
from eqsat_fx.inputs.freezing import Folding, fresh_names, untrainable
from eqsat_fx.inputs.graph import like, propagate
from eqsat_fx.inputs.job import Job
from eqsat_fx.inputs.no_grad_blocks import inline_no_grad_blocks
from eqsat_fx.internals.export import keep_guards

Examples = tuple[tuple[Any, ...], dict[str, Any]]
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def exported(
    model: Callable[..., Any], examples: Examples, dynamic_shapes: Any = None
) -> ExportedProgram:
    module = model if isinstance(model, nn.Module) else _holding(model)
    with torch.enable_grad():
        return torch.export.export(module, *examples, dynamic_shapes=dynamic_shapes, strict=False)


def _holding(function: Callable[..., Any]) -> nn.Module:
    class Function(nn.Module):
        forward = staticmethod(_named_forward(function))

    holder = Function()
    for name, module in modules_of(function).items():
        holder.add_module(name, module)
    return holder


def _named_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.export` records the source lines of functions that are called `forward` only."""
    if isinstance(function, types.BuiltinFunctionType):  # it has no signature for export to read
        return lambda *args, **kwargs: function(*args, **kwargs)
    if isinstance(function, types.MethodType | partial):
        return function
    if not isinstance(function, types.FunctionType):
        return function.__call__  # type: ignore[operator]
    code = function.__code__.replace(co_name="forward")
    renamed = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    renamed.__kwdefaults__ = function.__kwdefaults__
    renamed.__dict__.update(function.__dict__)
    return renamed


class ExportInput:
    """An exported program, which comes back with its signature, state and size ranges."""

    def __init__(self, program: ExportedProgram, examples: Examples | None, freeze: bool) -> None:
        self.program, self.examples, self.freeze = program, examples, freeze
        module = fx.GraphModule(program.graph_module, internals.copy_graph(program.graph))
        state = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        inputs = module.graph.find_nodes(op="placeholder")
        given = iter(_leaves(program, examples))
        values = []
        self.inputs: list[Any] = []
        """The real value of each of the graph's inputs."""
        for node, spec in zip(inputs, specs, strict=True):
            traced = value_of(node)
            is_given = spec.kind == InputKind.USER_INPUT
            real = next(given, traced) if is_given else state.get(spec.target or "")
            self.inputs.append(real)
            values.append(like(traced, None if freeze else real))
        propagate(module, values, differentiable=not freeze)
        if inline_no_grad_blocks(module, differentiable=not freeze):
            values = [like(x, x) for x in values]
            propagate(module, values, differentiable=not freeze)
        module.meta.update(program.graph_module.meta)
        self.weights = frozenset(i for i, spec in enumerate(specs) if spec.kind in _WEIGHTS)
        signature = program.graph_signature
        updated = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        self.frozen: dict[str, Any] = {
            node.name: state[spec.target or ""]
            for node, spec in zip(inputs, specs, strict=True)
            if freeze and spec.kind in _WEIGHTS and spec.target not in updated
        }
        self.job = Job(module, "inference" if freeze else "forward", frozen=self.frozen)

    @cached_property
    def original(self) -> nn.Module:
        return self.program.module()

    def finish(self, graph: fx.Graph | None) -> tuple[nn.Module, ExportedProgram]:
        old = self.program
        graph = internals.copy_graph(graph or self.job.module.graph)
        graph.owning_module = self.job.module
        inputs = copy.deepcopy(old.graph_signature.input_specs)
        state, constants = dict(old.state_dict), dict(old.constants)
        if self.freeze:
            state = untrainable(state)
            inputs = self._fold(graph, inputs, state, constants)
        for node, given in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            node.name = given.arg.name  # a copy of a graph renames `input`, as it is a builtin
        for node in graph.nodes:
            if "example_value" in node.meta:
                node.meta["val"] = node.meta.pop("example_value")
        outputs = copy.deepcopy(old.graph_signature.output_specs)
        for spec, node in zip(outputs, graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
            if not isinstance(spec.arg, ConstantArgument):
                spec.arg = replace(spec.arg, name=node.name)  # type: ignore[union-attr]
        program = ExportedProgram(
            root=self.job.module,
            graph=graph,
            graph_signature=ExportGraphSignature(inputs, outputs),
            state_dict=state,
            range_constraints=_count_ranges(graph) | old.range_constraints,
            module_call_graph=_call_graph(old),
            example_inputs=self.examples,
            constants=constants,
            verifiers=old.verifiers,
        )
        keep_guards(program, of=old)
        return program.module(), program

    def _fold(
        self,
        graph: fx.Graph,
        inputs: list[InputSpec],
        state: dict[str, Any],
        constants: dict[str, Any],
    ) -> list[InputSpec]:
        """Stores weight-only work as buffers, in place of the weights that it alone read."""
        nodes = graph.find_nodes(op="placeholder")
        specs = dict(zip(nodes, inputs, strict=True))
        folding = Folding(graph, {n: self.frozen[n.name] for n in nodes if n.name in self.frozen})
        # A signature lists tokens, parameters and buffers before anything else.
        leading = (InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER)
        after = next((n for n in nodes if specs[n].kind not in leading), None)
        after = after or next(n for n in graph.nodes if n.op != "placeholder")
        names = fresh_names([*state, *constants])
        stand_ins = {}
        for (node, value), name in zip(folding.values.items(), names, strict=False):
            with graph.inserting_before(after):
                new = stand_ins[node] = graph.placeholder(f"b_{name}")
            specs[new] = InputSpec(InputKind.BUFFER, TensorArgument(new.name), name, True)
            state[name] = value
        for unread in folding.replace(stand_ins):
            graph.erase_node(unread)
            state.pop(specs[unread].target or "", None)
            constants.pop(specs[unread].target or "", None)
        return [specs[node] for node in graph.find_nodes(op="placeholder")]


def _leaves(program: ExportedProgram, examples: Examples | None) -> Sequence[Any]:
    """The examples in the order of the graph's inputs."""
    if examples is None:
        return []
    args, kwargs = examples
    spec = program.call_spec.in_spec
    names: Mapping[str, Any] = internals.pytree.tree_unflatten([0] * spec.num_leaves, spec)[1]
    leaves = internals.pytree.tree_leaves((args, {name: kwargs.get(name) for name in names}))
    if names.keys() != kwargs.keys() or len(leaves) != spec.num_leaves:
        raise ValueError(
            f"the example inputs do not fit the program, which takes {spec.num_leaves} values "
            f"and the keywords {list(names)}. Leave them out to use the program's own."
        )
    return leaves


def _count_ranges(graph: fx.Graph) -> dict[Any, Any]:
    """A saved program must list each size that its data decide."""
    return {
        count: value_of(node).fake_mode.shape_env.var_to_range[count]
        for node in graph.nodes
        for count in counted(node)
    }


def _call_graph(program: ExportedProgram) -> list[torch.export.ModuleCallEntry]:
    """The root's calling convention. Rewrites cross submodules, so that theirs no longer hold."""
    return [
        replace(entry, signature=None if entry.fqn else copy.copy(entry.signature))
        for entry in program.module_call_graph
    ]
