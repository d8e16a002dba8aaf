"""Inductor's decompositions, held back from the cases where they would differ from eager."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from eqsat_fx.internals import OpOverload
from eqsat_fx.rewrites.terms.tensors import tensors_in

aten = torch.ops.aten


class _Table(dict[OpOverload, Callable[..., Any]]):
    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Inductor pickles the table into its cache key, and caches nothing if that fails."""
        return str, (__name__,)


def shielded(
    table: Mapping[OpOverload, Callable[..., Any]],
) -> dict[OpOverload, Callable[..., Any]]:
    shields = {aten.mm.default: _product, aten.addmm.default: _product, aten.cat.default: _cat}
    wrapped = {op: partial(shield, table[op]) for op, shield in shields.items() if op in table}
    return _Table({**table, **wrapped})


def _product(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Inductor makes a small product a loop, which guards on sizes and reads an unused bias."""
    symbolic = any(type(size) is not int for x in tensors_in(args) for size in x.shape)
    unread = isinstance(kwargs.get("beta"), int | float) and kwargs["beta"] == 0
    return NotImplemented if symbolic or unread else decompose(*args, **kwargs)


def _cat(decompose: Callable[..., Any], tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """Inductor drops empty pieces, though they take part in choosing the dtype."""
    if len({x.dtype for x in tensors}) == 1:
        # A piece of shape (0,) goes with any others. Inductor 2.11 fails on it if all are empty.
        pieces = [x for x in tensors if x.dim() > 1] or tensors
        return (
            aten.cat.default(pieces, dim) if len(pieces) < len(tensors) else decompose(tensors, dim)
        )
    dtype = reduce(torch.promote_types, (x.dtype for x in tensors))
    return aten.cat.default([x.to(dtype) for x in tensors], dim)
