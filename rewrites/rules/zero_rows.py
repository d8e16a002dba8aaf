"""Where a forward pass must compute padded rows, their gradient is often zero all the same."""

import torch.nn.functional as F

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.liveness.analysis import Liveness
from eqsat_fx.rewrites.operators.contraction import Contract, plan
from eqsat_fx.rewrites.operators.epilogue import Tiled
from eqsat_fx.rewrites.operators.onednn import has_faster_onednn
from eqsat_fx.rewrites.operators.zero_rows import SkippingZeros
from eqsat_fx.rewrites.terms.axes import extent
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.patterns import match
from eqsat_fx.rewrites.terms.term import Term

family = Family("rows", phase="kernels", loses=Loss.NONE)


@family.rule(
    match(product=Contract),
    law="g @ w and g.T @ x need only the rows of the gradient g that are not zero",
    example=Example(
        lambda x, w, m: F.linear(x, w).tanh() * (m > 0), (9, 4), (3, 4), (9, 1), graph="joint"
    ),
)
def skip_zero_gradients(product: Term) -> Term:
    known = setting.current()
    worth(product.facts.backward, "it multiplies no gradient")
    where(not (known.portable or known.differentiable), "torch has no such matmul")
    where(product.device.type == "cpu", "the host would wait at each matmul")
    _, (a, b), result, over = opened(product)
    groups, lengths = plan(a.axes, b.axes, over), Liveness.current().mask_lengths
    worth(not groups.batch, "it is a batch of matmuls")
    if a.term.facts.backward and extent(groups.m) in lengths:
        rows = "a"
    else:
        worth(extent(groups.k) in lengths, "no mask has a flag for each of its rows")
        rows = "a.T" if a.term.facts.backward else "b"
    op = SkippingZeros(
        Tiled.signed(groups, [a, b]),
        1,
        rows,
        1 - Liveness.current().masks.dead,
        has_faster_onednn(product),
    )
    return Indexed(Term(op, [a.term, b.term]), groups.result).arranged(result)
