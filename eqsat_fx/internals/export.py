"""The private names that joint graphs and exported programs need."""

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


def keep_guards(program: ExportedProgram, of: ExportedProgram) -> None:
    program._guards_code = of._guards_code


def share_state(module: nn.Module, of: nn.Module) -> None:
    module._modules.update(of._modules)
    module._parameters.update(of._parameters)
    module._buffers.update(of._buffers)
