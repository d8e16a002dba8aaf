"""The mask of a dropout, from a cheap generator. Inductor's own spends most of a step on it."""

from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from eqsat_fx.kernels.cpu.native.build import library


def _blank(seed: Tensor, count: int, probability: float) -> Tensor:
    return seed.new_empty(count, dtype=torch.bool)


def _mask(seed: Tensor, count: int, probability: float) -> Tensor:
    """True where an element is kept. `seed` is three floats."""
    if not 0 <= probability < 1:
        raise ValueError(f"eqsat::dropout_mask: {probability} is no probability below 1")
    mask, seed = _blank(seed, count, probability), seed.reshape(3).float().contiguous()
    arguments = c_void_p(mask.data_ptr()), c_int64(count), c_void_p(seed.data_ptr())
    kernel = library("dropout", torch.float32).dropout_mask
    kernel(*arguments, c_double(probability), torch.get_num_threads())
    return mask


torch.library.define("eqsat::dropout_mask", torch.library.infer_schema(_mask, mutates_args=()))
torch.library.impl("eqsat::dropout_mask", "cpu", _mask)
torch.library.register_fake("eqsat::dropout_mask", _blank)
