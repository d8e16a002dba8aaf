"""Large float32 matmuls on oneDNN, where that is faster than torch's own choice."""

import torch

from eqsat_fx.kernels.cpu import onednn
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.contraction import Contract, Plan, on_pixels, plan
from eqsat_fx.rewrites.operators.onednn import onednn_product
from eqsat_fx.rewrites.rules.epilogue import summands
from eqsat_fx.rewrites.terms.axes import Axes, leaves
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("onednn", phase="kernels", loses=Loss.NONE)


def _require_onednn(term: Term) -> None:
    known = setting.current()
    where(known.for_inductor and not known.portable, "the result may run on another machine")
    where(not known.differentiable, "the operator has no gradient")
    where(term.device.type == "cpu" and term.dtype == torch.float32, "not float32 on a CPU")
    worth(not on_pixels(term), "it would put the channels of images first")
    target = known.target.on(term.device)
    where(target.has("onednn", term.dtype), "the target has no oneDNN")
    worth(target.rates.onednn > target.rates.float32, "torch's own matmul is as fast")


def _plan(x: Indexed, w: Indexed, over: Axes) -> Plan:
    groups = plan(x.axes, w.axes, over)
    size = groups.matmul
    worth(
        onednn.matmul_pays(size.m, size.n, size.k, setting.current().target.threads),
        "the matmul is small",
    )
    return groups


@family.rule(
    match(product=Contract),
    law="x @ w = onednn_matmul(x, w)",
    example=Example(lambda x, w: x @ w, (300, 128), (128, 200)),
    prominence=-1,
)
def onednn_matmul(product: Term) -> Term:
    _require_onednn(product)
    _, (x, w), result, over = opened(product)
    return onednn_product(_plan(x, w, over), x, w).arranged(result)


@family.rule(
    match(addition=named("add").using(product=Contract)),
    law="x @ w + b = onednn_matmul(x, w, b)",
    example=Example(lambda x, w, b: x @ w + b, (300, 128), (128, 200), (200,)),
    prominence=-1,
)
def onednn_linear(addition: Term, product: Term) -> Term:
    _require_onednn(product)
    y, bias, result = summands(addition, product, product)
    _, (x, w), _, over = y.open(product)
    groups = _plan(x, w, over)
    where(bias.axes == leaves(groups.n), "the bias is not a row")
    return onednn_product(groups, x, w, bias).arranged(result)
