"""Prepares a user's FX graph for the engine: a copy whose nodes carry fake example values."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, compute_unbacked_bindings

from eqsat_fx import internals
from eqsat_fx.fx.values import attribute, drop_dtype_checks, value_of
from eqsat_fx.inputs.freezing import fold_attributes
from eqsat_fx.inputs.job import Job
from eqsat_fx.rewrites.terms.tensors import is_symbolic, tensors_in
from eqsat_fx.rewrites.tracing import kernels_for

_TAKE_LISTS = (torch.cat, torch.concat, torch.concatenate, torch.stack)


class GraphInput:
    """An FX graph, which comes back as one."""

    def __init__(
        self, program: fx.GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any], freeze: bool
    ) -> None:
        self.original, self.freeze = program, freeze
        examples = _positional(program, args, kwargs)
        self.job = job_for(program, examples, inference=freeze)
        self.inputs, self.weights = _flattened(program.graph, examples), frozenset[int]()
        if freeze:
            weights = self.job.module.graph.find_nodes(op="get_attr")
            self.job = replace(self.job, frozen={x.name: attribute(x) for x in weights})

    def finish(self, graph: fx.Graph | None) -> tuple[fx.GraphModule, fx.GraphModule]:
        module = fx.GraphModule(
            self.job.module, graph or internals.copy_graph(self.job.module.graph)
        )
        if self.freeze:
            module = fold_attributes(module)
        return module, module


def job_for(
    program: fx.GraphModule, example_inputs: Sequence[Any], *, inference: bool = False
) -> Job:
    examples = _flattened(program.graph, example_inputs)
    stage = _stage(program.graph)
    traced = [value_of(node) for node in program.graph.find_nodes(op="placeholder")]
    if stage == "joint" and examples and all(x is y for x, y in zip(traced, examples, strict=True)):
        return Job(program, stage)  # it has been run on these very fake tensors
    module = fx.GraphModule(program, internals.copy_graph(program.graph))
    if is_symbolic(traced):
        # The graph was traced for all sizes, and must stay right for all of them.
        examples = [like(value, example) for value, example in zip(traced, examples, strict=True)]
    propagate(module, examples, differentiable=stage == "forward" and not inference)
    _spell_out_lists(module.graph)
    return Job(module, "inference" if inference and stage == "forward" else stage)


def like(traced: object, example: object) -> object:
    """The fake value that was traced, needing a gradient if `example` does."""
    if not isinstance(traced, torch.Tensor):
        return example if traced is None else traced
    return traced.detach().requires_grad_(getattr(example, "requires_grad", False))


def propagate(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    differentiable: bool,
    autocast: Mapping[str, torch.dtype] | None = None,
) -> None:
    """Gives every node a fake value that shares storage and needs a gradient as the real one."""
    drop_dtype_checks(module.graph)
    mode = internals.detect_fake_mode(examples) or internals.FakeTensorMode(
        shape_env=ShapeEnv(), static_shapes=True
    )
    with internals.autocast_as(autocast or {}):
        _Propagation(module, mode).propagate(examples, differentiable)


def _spell_out_lists(graph: fx.Graph) -> None:
    """Where one call reads another's results whole, as in `cat(x.split(2))`, lists each one."""
    for node in list(graph.nodes):
        values = value_of(node)
        if not (node.op.startswith("call") and isinstance(values, list | tuple)):
            continue
        readers = [x for x in node.users if x.target in _TAKE_LISTS and x.args[:1] == (node,)]
        if not readers:
            continue
        with graph.inserting_before(node.next):
            items = [graph.call_function(operator.getitem, (node, i)) for i in range(len(values))]
        for item, value in zip(items, values, strict=True):
            item.meta["val"] = value
        for reader in readers:
            reader.update_arg(0, items)


def _positional(module: fx.GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not kwargs:
        return args
    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return list(bound.arguments.values())


def _flattened(graph: fx.Graph, given: Sequence[Any]) -> list[Any]:
    inputs = graph.find_nodes(op="placeholder")
    examples = list(graph.process_inputs(*given))
    examples += [node.args[0] for node in inputs[len(examples) :] if node.args]
    if len(examples) != len(inputs):
        raise ValueError(
            f"the graph takes {len(inputs)} inputs, and {len(examples)} examples were given"
        )
    return examples


def _stage(graph: fx.Graph) -> Literal["forward", "joint"]:
    """A graph is joint if it takes tangents, or calls an operator that only autograd writes."""
    for node in graph.nodes:
        is_backward = (
            isinstance(node.target, internals.OpOverload) and "_backward" in node.target.name()
        )
        if is_backward or (node.op == "placeholder" and node.name.startswith("tangents")):
            return "joint"
    return "forward"


class _Propagation(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, mode: internals.FakeTensorMode) -> None:
        super().__init__(module)
        self.mode = mode
        self.extra_traceback = False

    def propagate(self, examples: Sequence[Any], differentiable: bool) -> None:
        lenient, self.mode.allow_non_fake_inputs = self.mode.allow_non_fake_inputs, True
        try:
            with torch.set_grad_enabled(differentiable):
                fakes = [self._fake(x) for x in examples]
                with self.mode, kernels_for(fakes):
                    self.run(*fakes, enable_io_processing=False)
        finally:
            self.mode.allow_non_fake_inputs = lenient

    def _fake(self, value: Any) -> Any:
        real = isinstance(value, torch.Tensor) and not isinstance(value, internals.FakeTensor)
        return self.mode.from_tensor(value, static_shapes=True) if real else value

    def run_node(self, n: fx.Node) -> Any:
        read = tensors_in([self.env[x] for x in n.all_input_nodes])
        opaque = not isinstance(n.target, internals.OpOverload)
        versions = _versions(read) if opaque else None
        if n.meta.get("unbacked_bindings") and value_of(n) is not None:
            value = _recorded(value_of(n), any(x.requires_grad for x in read))
        else:
            value = self._fake(super().run_node(n))
            if n.meta.pop("unbacked_bindings", None):
                if bindings := compute_unbacked_bindings(self.mode.shape_env, value):
                    n.meta["unbacked_bindings"] = bindings
        n.meta.pop("example_value", None)
        n.meta.pop("val", None)
        if not isinstance(value, torch.nn.Module):
            # To the engine, "val" vouches that a call writes to nothing unless its schema says so.
            writes = opaque and versions != _versions(read)
            n.meta["example_value" if writes else "val"] = value
        return value


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [internals.version(x) for x in tensors if not x.is_inference()]


def _recorded(value: object, reads_gradient: bool) -> object:
    """A result whose size depends on data. Running it again would give that size a new symbol."""

    def fresh(x: torch.Tensor) -> torch.Tensor:
        needs_gradient = reads_gradient and torch.is_grad_enabled() and x.is_floating_point()
        return x.detach().requires_grad_(needs_gradient).clone()

    return internals.pytree.tree_map_only(torch.Tensor, fresh, value)
