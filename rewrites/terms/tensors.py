"""What can be read from an example value."""

from collections.abc import Iterable, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from eqsat_fx import internals
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.terms.sizes import Shape, at_most, hint, normal, shape_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def storages(value: object) -> list[int]:
    return [internals.storage(tensor) for tensor in tensors_in(value)]


def is_symbolic(values: Sequence[object]) -> bool:
    sizes = [size for tensor in tensors_in(values) for size in tensor.shape]
    return any(isinstance(x, SYMBOLIC) for x in (*values, *sizes))


def is_plain(value: object) -> bool:
    """True for a dense, real tensor whose sizes follow from the inputs' and from counts of rows."""
    return (
        type(value) is internals.FakeTensor
        and value.layout == torch.strided
        and not (value.is_complex() or value.is_quantized or value.is_nested or value.is_neg())
        and (_is_static(value) or all(map(_is_count, free_unbacked_symbols(value))))
    )


def _is_count(symbol: object) -> bool:
    return symbol in setting.current().counts


def _is_static(tensor: torch.Tensor) -> bool:
    return all(type(n) is int for n in (*tensor.shape, *tensor.stride(), tensor.storage_offset()))


def strides_of(tensor: torch.Tensor) -> Shape:
    """The strides that matter: 0 stands in for that of a dimension of size 1."""
    pairs = zip(shape_of(tensor), tensor.stride(), strict=True)
    return tuple(0 if size == 1 else normal(stride) for size, stride in pairs)


def is_spread_out(value: object) -> bool:
    """True for a tensor no two of whose elements share memory, so a copy can have its strides."""
    if not is_plain(value):
        return False
    assert isinstance(value, torch.Tensor)
    dims = [d for d in zip(shape_of(value), strides_of(value), strict=True) if d[0] != 1]
    span = 1
    for size, stride in sorted(dims, key=lambda dim: hint(dim[1])):
        if not at_most(span, stride):
            return False
        span = size * stride
    return True


def type_name(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return spelled_type(value.dtype, value.shape)
    return f"tuple of {len(value)}" if isinstance(value, list | tuple) else ""


def spelled_type(dtype: torch.dtype, shape: Iterable[object]) -> str:
    short = str(dtype).removeprefix("torch.").replace("float", "f").replace("int", "i")
    return f"{short}[{', '.join(map(str, shape))}]"
