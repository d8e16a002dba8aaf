"""The private names that joint graphs and exported programs need."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch._functorch.aot_autograd import (
    aot_compile_joint_with_descriptors,
    aot_export_joint_with_descriptors,
)
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

__all__ = [
    "aot_compile_joint_with_descriptors",
    "aot_export_joint_with_descriptors",
    "load_pt2",
    "min_cut_rematerialization_partition",
]


def lowered(
    stack: ExitStack,
    module: nn.Module,
    args: tuple[Any, ...],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Any:
    """The trace that AOTAutograd makes for Inductor."""
    import torch._inductor.lowering  # noqa: F401  (some of the decompositions consult it)

    return aot_export_joint_with_descriptors(
        stack,
        module,
        args,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=True,
    )


def keep_guards(program: ExportedProgram, of: ExportedProgram) -> None:
    program._guards_code = of._guards_code


def share_state(module: nn.Module, of: nn.Module) -> None:
    module._modules.update(of._modules)
    module._parameters.update(of._parameters)
    module._buffers.update(of._buffers)
