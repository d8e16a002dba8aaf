"""A copy that Inductor leaves alone."""

import torch
from torch import Tensor


@torch.library.custom_op("eqsat::opaque_copy", mutates_args=())
def opaque_copy(x: Tensor) -> Tensor:
    """A copy that Inductor can neither remove nor fuse."""
    return x.clone()


opaque_copy.register_fake(lambda x: torch.empty_like(x))
