"""Few queries against projected keys and values, as in latent attention's decoding and in pooling.

The laws of contractions move the projections onto the queries and the result. These bring the
products within their reach: out of a fused call, past the split of keys from values, and past the
cast by which an earlier law keeps its accuracy.
"""

import torch.nn.functional as F

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.ranges import bounds
from eqsat_fx.rewrites.attention.masks import is_training
from eqsat_fx.rewrites.attention.partial import MODERATE, Attention, Parts
from eqsat_fx.rewrites.conditions import bounded, where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family
from eqsat_fx.rewrites.laws.widening import Widening, is_widening
from eqsat_fx.rewrites.liveness.keys import is_firm
from eqsat_fx.rewrites.operators.contraction import Contract, contract
from eqsat_fx.rewrites.operators.pointwise import add, if_else, mul
from eqsat_fx.rewrites.operators.reductions import rowwise
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms.axes import Axes, among, extent, leaves, without
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, opened, source
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Term

family = Family("algebra", phase="algebra")


def _is_projected(term: Term, depth: int = 4) -> bool:
    """True for a contraction with biases, cut or joined to other values."""
    term = source(term)
    if not depth or term.op.name not in ("slice", "concat", "add"):
        return isinstance(term.op, Contract)
    return any(_is_projected(x, depth - 1) for x in term.operands)


def _reads_few(reader: Indexed, x: Indexed, over: Axes) -> bool:
    """True if projecting the reader's rows, and then reading, is under half of projecting `x`."""
    sides = without(reader.axes, x.axes), leaves(over), without(x.axes, reader.axes)
    rows, summed, free = (hint(extent(axes)) for axes in sides)
    return 2 * rows * (summed + free) < summed * free


@family.rule(
    match(attention=Attention),
    law="scaled_dot_product_attention(q, k, v, mask) = softmax(q @ k * scale + mask) @ v",
    example=Example(
        lambda q, x, w: F.scaled_dot_product_attention(q, x @ w, x @ w.sin()),
        *((1, 2, 1, 8), (1, 2, 40, 3), (3, 8)),
    ),
    loses=Loss.ACCUMULATION,
)
def spell_out_attention(attention: Term) -> Term:
    f = opened(attention)
    parts = Parts.of(f)
    q, k, bias, keep, v = parts.operands
    bounded(parts.recipe.dead_rows == "kernel", "the program spells it out")
    worth(_is_projected(k.term) or _is_projected(v.term), "keys and values are no projections")
    worth(_reads_few(q, k, parts.depth), "there are many queries")
    where(not parts.recipe.by_depth, "the scale is symbolic")
    where(bias.dtype == q.dtype, "the mask is wider than the scores")
    is_plain = is_firm(bias) and bounds(bias).high <= MODERATE
    where(is_plain or not is_training(parts), "the kernel has its own gradient under a huge mask")
    scores = mul(contract(q, k, parts.depth), parts.recipe.scale)
    scores = if_else(keep, scores, 0) if parts.is_filled else scores
    weights = rowwise("safe_softmax", add(scores, bias) if parts.is_biased else scores, parts.keys)
    return contract(weights, v, parts.keys).arranged(f.result)


def _part_of(cut: Opened, whole: Indexed, member: Term) -> Indexed:
    """The slice `cut` of `whole`, taken of the operands of `member`, as far as a contraction."""
    along, f = among(cut.coupled, whole.axes), whole.open(member)

    def part(x: Indexed) -> Indexed:
        if not x.varies_along(along):
            return x
        where(x.spans(along), "an operand has part of the axis")
        inner = x.term.definition
        goes_on = member.op.name == "add" and isinstance(inner.op, Contract)
        return _part_of(cut, x, inner) if goes_on else cut.on([x])

    return f.on(map(part, f.operands), cut.result)


@family.rule(
    match(product=Contract.using(part=Slice.of(whole=named("Contract", "add")))),
    law="q @ (x @ w + b)[:, i:j] = q @ (x @ w[:, i:j] + b[i:j])",
    example=Example(
        lambda p, x, w, b: sum(p @ y for y in F.linear(x, w, b).chunk(2, 1)),
        *((1, 40), (40, 3), (16, 3), (16,)),
    ),
    loses=Loss.NONE,
)
def project_part(product: Term, part: Term, whole: Term) -> Equalities:
    bounded(not whole.is_batched, "it would undo a batch")
    worth(_is_projected(whole), "the whole is no projection")
    f = opened(product)
    i = f.position(part)
    worth(_reads_few(f.operands[1 - i], f.operands[i], f.coupled), "it is read by many rows")
    cut = opened(part)
    yield part, _part_of(cut, cut.operands[0], whole).arranged(cut.result)


@family.rule(
    match(
        product=Contract.using(widened=named("cast").of(whole=named("Slice", "Contract", "add")))
    ),
    law="q @ widen(x @ w + b) = q @ (widen(x) @ widen(w) + widen(b))",
    example=Example(lambda q, x, w: q.double() @ (x @ w).double(), (1, 40), (40, 3), (3, 16)),
    loses=Loss.NONE,
)
def project_wide(product: Term, widened: Term, whole: Term) -> Equalities:
    is_wider = whole.dtype.is_floating_point and widened.dtype.itemsize > whole.dtype.itemsize
    where(is_wider, "the cast rounds")
    where(is_widening(widened) or not setting.current().accurate, "the program rounds it first")
    worth(whole.definition is whole and _is_projected(whole), "it is no projection")
    f = opened(product)
    i = f.position(widened)
    worth(_reads_few(f.operands[1 - i], f.operands[i], f.coupled), "it is read by many rows")
    (x,) = f.operands[i].open(widened).operands
    if isinstance(whole.op, Slice):
        cut = x.open(whole)
        member = cut.operands[0].term.definition
        where(member.op.name in ("contract", "add"), "the whole is no projection")
        x = _part_of(cut, cut.operands[0], member)
    widening = Widening(whole.dtype, widened.dtype)
    x = Indexed(widening(x.term), x.axes)
    yield product, contract(f.operands[1 - i], x, f.coupled).arranged(f.result)
    yield from widening.alternatives
