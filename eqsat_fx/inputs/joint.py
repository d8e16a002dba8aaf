"""Traces a model's forward and backward as one graph, and makes a module of the result."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx, nn

from eqsat_fx import internals
from eqsat_fx.fx.values import drop_dtype_checks, has_backward
from eqsat_fx.inputs.exported import Examples
from eqsat_fx.inputs.job import Job
from eqsat_fx.internals import export


class JointInput:
    """A model whose joint graph is optimized. That graph is the program that comes back."""

    def __init__(self, model: nn.Module, examples: Examples) -> None:
        self.original, self.examples = model, examples
        with ExitStack() as stack:
            traced = self._trace(stack).graph_module
        if not has_backward(traced.graph):
            raise ValueError("joint=True needs an output that requires a gradient, and none does")
        drop_dtype_checks(traced.graph)
        self.job = Job(traced, "joint")

    def finish(self, graph: fx.Graph | None) -> tuple[nn.Module, fx.GraphModule]:
        graph = graph or self.job.module.graph
        with ExitStack() as stack:
            # Compiling uses a trace up, and only works inside the contexts that made it.
            joint = self._trace(stack)
            joint.graph_module.graph = internals.copy_graph(graph)
            step = export.aot_compile_joint_with_descriptors(
                joint, partition_fn=export.min_cut_rematerialization_partition
            )
        state = [*joint.params_spec, *joint.buffers_spec]
        module = Partitioned(self.original, state, step, self.examples)
        return module, fx.GraphModule(self.job.module, internals.copy_graph(graph))

    def _trace(self, stack: ExitStack) -> Any:
        stack.enter_context(torch.enable_grad())
        return export.aot_export_joint_with_descriptors(stack, self.original, *self.examples)


class Partitioned(nn.Module):
    """Runs one half of a joint graph, and autograd the other, on the model's own parameters."""

    def __init__(
        self, model: nn.Module, state: list[str], step: Callable[..., Any], examples: Examples
    ) -> None:
        super().__init__()
        export.share_state(self, of=model)
        self._state, self._step, self._traced_for = state, step, _sizes(*examples)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _sizes(args, kwargs) != self._traced_for:
            raise ValueError(
                f"the joint graph was traced for {self._traced_for}, not {_sizes(args, kwargs)}"
            )
        held: dict[str, torch.Tensor] = dict(self.named_parameters(remove_duplicate=False))
        held |= dict(self.named_buffers(remove_duplicate=False))
        return self._step(*(held[name] for name in self._state), *args, **kwargs)


def _sizes(args: Any, kwargs: Any) -> Any:
    return internals.pytree.tree_map_only(
        torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs)
    )
