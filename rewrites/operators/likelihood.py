"""The negative log-likelihood, as a gather, a mask and a sum."""

from collections.abc import Sequence

import torch

from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.gather import take_along
from eqsat_fx.rewrites.operators.pointwise import cast, compare, div, if_else, pointwise
from eqsat_fx.rewrites.operators.reductions import total
from eqsat_fx.rewrites.terms.sizes import Size
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)
"""ATen's codes for a loss's reduction."""


@translates(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(
    call: Call, x: Shaped, target: Shaped, weight: Shaped | None, reduction: int, ignored: Size
) -> Sequence[Term | None]:
    """Half precision is summed in float32, as a CUDA kernel sums it."""
    require(target.term.dtype == torch.int64, "the labels are not 64-bit integers")
    require(len(target.shape) == len(x.shape) - 1, "the ranks are unusual")
    logp, dims = x.indexed()
    classes = [dims[len(dims) > 1]]
    rows = [axis for axis in dims if axis is not classes[0]]
    labels = target.aligned(rows)
    valid = compare("ne", labels, ignored)
    places = if_else(valid, labels, 0)
    wide = call.dtype if reduction == NONE else torch.promote_types(call.dtype, torch.float32)
    picked, shares = cast(take_along(logp, places, classes), wide), valid
    if weight is not None:
        require(not weight.term.requires_grad, "the weights have no gradient")
        require(weight.term.dtype == call.dtype, "the weights have another dtype")
        weights = cast(take_along(weight.aligned(classes), places, classes), wide)
        picked, shares = pointwise(aten.mul.Tensor, picked, weights), if_else(valid, weights, 0)
    losses = if_else(valid, pointwise(aten.neg.default, picked), 0)
    if reduction == NONE:
        return losses.arranged(rows), None
    loss = total(losses, rows)
    if reduction == MEAN:
        shares = cast(shares, torch.int64) if weight is None else shares
        loss = div(loss, cast(total(shares, rows), wide))
    return cast(loss, call.dtype).term, None
