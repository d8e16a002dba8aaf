"""ATen operators that are a `View`: they reorder or repeat elements, or do nothing at all."""

from collections.abc import Sequence

import torch

from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms.axes import fresh
from eqsat_fx.rewrites.terms.sizes import Size
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates, unchanged, viewed

aten = torch.ops.aten


@translates(
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.clone.default,
    aten.alias.default,
    exact=True,
)
def _reshape(call: Call, x: Shaped, *_: object, **__: object) -> Term:
    return unchanged(x)


@translates(aten.view.dtype, exact=True)
def _reinterpret(call: Call, x: Shaped, dtype: torch.dtype) -> Term:
    require(dtype == x.term.dtype and not x.term.requires_grad, "it reinterprets or detaches")
    return unchanged(x)


@translates(aten.permute.default, exact=True)
def _permute(call: Call, x: Shaped, order: Sequence[int]) -> Term:
    value, dims = x.indexed()
    return viewed(value, [dims[i] for i in order])


@translates(aten.transpose.int, aten.t.default, exact=True)
def _transpose(call: Call, x: Shaped, a: int = 0, b: int = -1) -> Term:
    order = list(range(len(x.shape)))
    if order:
        order[a], order[b] = order[b], order[a]
    return _permute(call, x, order)


@translates(aten.expand.default, exact=True)
def _expand(call: Call, x: Shaped, *_: object, **__: object) -> Term:
    dims = fresh(call.shape)
    return viewed(x.aligned(dims), dims)


@translates(aten.copy.default, exact=True)
def _copy(call: Call, overwritten: Shaped, x: Shaped, *_: object) -> Term:
    require(isinstance(x, Shaped), "the source is a number")
    require(x.term.facts[1:3] == (call.dtype, call.device), "it converts the tensor")
    require(len(x.shape) <= len(call.shape) and not overwritten.term.requires_grad, "it is unusual")
    return _expand(call, x)


@translates(aten.repeat.default, exact=True)
def _repeat(call: Call, x: Shaped, repeats: Sequence[Size]) -> Term:
    value, dims = Shaped(x.term, (1,) * (len(repeats) - len(x.shape)) + x.shape).indexed()
    pairs = zip(fresh(repeats), dims, strict=True)
    return viewed(value, [axis for pair in pairs for axis in pair])
