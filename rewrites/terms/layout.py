"""From labelled axes to the dimensions and strides of actual tensors."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from eqsat_fx.rewrites.terms.axes import Axes, among, extent, fresh, leaves, unified
from eqsat_fx.rewrites.terms.sizes import Size, runtime, shape_of


def fit(axes: Axes, tensor: object) -> None:
    """Splits `axes` at the tensor's dimensions: a split is a view, where a merge may be a copy."""
    if isinstance(tensor, torch.Tensor):
        unified(axes, fresh(shape_of(tensor)))


def reshaped(tensor: torch.Tensor, shape: Sequence[Size]) -> torch.Tensor:
    if shape_of(tensor) == tuple(shape):
        return tensor
    return tensor.reshape([runtime(size) for size in shape])


def grouped(
    tensor: torch.Tensor, axes: Axes, groups: Sequence[Axes], *, expand: bool = False
) -> torch.Tensor:
    """The tensor, indexed by `axes`, with one dimension for each group of axes.

    A group that it lacks altogether has size 1, unless `expand` is set.
    """
    axes, groups = leaves(axes), [leaves(group) for group in groups]
    present = [among(group, axes) for group in groups]
    order = [axes.index(axis) for group in present for axis in group]
    if order != sorted(order):
        tensor = reshaped(tensor, [axis.size for axis in axes]).permute(order)
    if any(part and part != group for part, group in zip(present, groups, strict=True)):
        present = [group if part else [] for part, group in zip(present, groups, strict=True)]
        wanted = [axis for group in present for axis in group]
        tensor = reshaped(tensor, [axis.size if axis in axes else 1 for axis in wanted])
        tensor = tensor.expand([runtime(axis.size) for axis in wanted])
    tensor = reshaped(tensor, [extent(part) for part in present])
    if expand and present != groups:
        tensor = tensor.expand([runtime(extent(group)) for group in groups])
    return tensor


def ordered(tensor: torch.Tensor, axes: Axes, order: Axes, shape: Sequence[Size]) -> torch.Tensor:
    """The tensor, indexed by `axes`, with its elements in `order` and then in `shape`."""
    if leaves(axes) != leaves(order):
        tensor = grouped(tensor, axes, [[axis] for axis in leaves(order)])
    return reshaped(tensor, shape)


def is_strided(axes: Axes, groups: Sequence[Axes], unit: Sequence[int]) -> bool:
    """True if `grouped` is a view of a row-major value, with stride 1 in a dimension of `unit`."""
    place = {axis: i for i, axis in enumerate(leaves(axes))}
    groups = [leaves(group) for group in groups]
    for group in groups:
        for outer, inner in pairwise(group):
            if (outer in place or inner in place) and place.get(outer, -9) + 1 != place.get(inner):
                return False
    return any(not groups[i] or place.get(groups[i][-1]) == len(place) - 1 for i in unit)
