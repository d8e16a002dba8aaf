"""Prepares a user's FX graph for the engine: a copy whose nodes carry fake example values."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from eqsat_fx import internals
from eqsat_fx.pipeline import Job
from eqsat_fx.values import SYMBOLIC, tensors_in, value_of


def job_for(program: fx.GraphModule, example_inputs: Sequence[Any]) -> Job:
    module = fx.GraphModule(program, internals.copy_graph(program.graph))
    inputs = module.graph.find_nodes(op="placeholder")
    examples = _flattened(module.graph, example_inputs)
    stage = _stage(module.graph)
    traced = [value_of(node) for node in inputs]
    if _is_symbolic(traced):
        # The graph was traced for all sizes, and must stay right for all of them.
        fakes = [_like(value, example) for value, example in zip(traced, examples, strict=True)]
        examples = fakes
    mode = internals.detect_fake_mode(examples) or internals.FakeTensorMode(
        shape_env=ShapeEnv(), static_shapes=True
    )
    _Propagation(module, mode).propagate(examples, stage == "forward")
    return Job(module, stage)


def _flattened(graph: fx.Graph, example_inputs: Any) -> list[Any]:
    given = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs
    if not isinstance(given, list | tuple):
        raise TypeError(f"example_inputs must be a tuple of arguments, not {type(given).__name__}")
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


def _is_symbolic(values: Sequence[Any]) -> bool:
    sizes = [size for tensor in tensors_in(values) for size in tensor.shape]
    return any(isinstance(x, SYMBOLIC) for x in (*values, *sizes))


def _like(traced: Any, example: Any) -> Any:
    if not isinstance(traced, torch.Tensor):
        return example if traced is None else traced
    return traced.detach().requires_grad_(getattr(example, "requires_grad", False))


class _Propagation(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, mode: internals.FakeTensorMode) -> None:
        super().__init__(module)
        self.mode = mode
        self.extra_traceback = False

    def propagate(self, examples: Sequence[Any], differentiable: bool) -> None:
        lenient, self.mode.allow_non_fake_inputs = self.mode.allow_non_fake_inputs, True
        try:
            with torch.set_grad_enabled(differentiable), internals.autocast_as({}):
                fakes = [self._fake(x) for x in examples]
                with self.mode:
                    self.run(*fakes, enable_io_processing=False)
        finally:
            self.mode.allow_non_fake_inputs = lenient

    def _fake(self, value: Any) -> Any:
        real = isinstance(value, torch.Tensor) and not isinstance(value, internals.FakeTensor)
        return self.mode.from_tensor(value, static_shapes=True) if real else value

    def run_node(self, n: fx.Node) -> Any:
        value = self._fake(super().run_node(n))
        n.meta.pop("example_value", None)
        n.meta["val"] = value
        return value
