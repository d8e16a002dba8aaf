"""Gives a rewritten value the strides and the gradient that the program's own had."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.sizes import hint, normal, shape_of
from eqsat_fx.rewrites.terms.tensors import strides_of

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_as(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The values of `x`, in new storage, with the strides of `like`."""
    shape, strides = shape_of(like), strides_of(like)
    if any(stride == 0 and size != 1 for size, stride in zip(shape, strides, strict=True)):
        thin = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
        return copy_as(x[thin], like[thin]).expand(like.shape)
    order = sorted(range(x.dim()), key=lambda dim: -hint(normal(like.stride(dim))))
    steps = [hint(normal(x.stride(dim))) for dim in order if shape[dim] != 1]
    if all(outer > inner for outer, inner in pairwise([*steps, 0])):
        dense = x.clone()  # follows the real strides too, where the fake ones are false
    elif order == sorted(order):
        dense = x.clone(memory_format=torch.contiguous_format)
    else:
        dense = x.permute(order).clone(memory_format=torch.contiguous_format)
        dense = dense.permute([order.index(dim) for dim in range(x.dim())])
    if strides_of(dense) == strides:
        return dense
    spaced = torch.ops.aten.empty_strided(like.shape, like.stride(), dtype=x.dtype, device=x.device)
    # Only the in-place copy has a derivative, and only the pure one may enter a functional graph.
    in_place = setting.current().differentiable and x.requires_grad
    return spaced.copy_(x) if in_place else torch.ops.aten.copy(spaced, x)


def with_unit_dims_as(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A view of `x` whose dimensions of size 1 lie among the others as those of `like` do.

    Their strides address nothing, yet they tell a convolution whether its input is channels-last.
    """
    units = [dim for dim, size in enumerate(shape_of(like)) if size == 1]
    order = sorted(range(x.dim()), key=lambda dim: (-hint(normal(like.stride(dim))), dim in units))
    places = [order.index(dim) for dim in range(x.dim())]
    unit_places = sorted(places[dim] for dim in units)
    x = x.permute(order).squeeze(unit_places)
    for place in unit_places:
        x = x.unsqueeze(place)
    return x.permute(places)


def lasting_copy(x: torch.Tensor) -> torch.Tensor:
    """A copy that Inductor keeps, where it would remove a `clone`: steps that undo each other."""
    if x.dtype == torch.bool:
        return x.logical_not().logical_not()
    if x.dtype.is_signed and x.dtype.itemsize > 1:
        return x.neg().neg()
    return x.view(_SIGNED[x.dtype.itemsize]).neg().neg().view(x.dtype)


def tied_to(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """`x`, with a gradient of zero for values that it no longer reads."""
    nothing: Sequence[torch.Tensor] = [other.unsqueeze(0)[:0].sum() for other in others]
    for zero in nothing:
        x = x - zero.to(x.device, x.dtype)
    return x
