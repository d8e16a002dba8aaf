"""Epilogues: a matmul does the elementwise work after it, and still stores what else is read."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations

import egglog
import torch.nn.functional as F

from eqsat_fx.kernels.cpu.native.product import suits_winograd
from eqsat_fx.kernels.epilogues import Epilogue, parse
from eqsat_fx.kernels.triton import autotune
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.biases import is_bias
from eqsat_fx.rewrites.analyses.chains import Chain, readers_of
from eqsat_fx.rewrites.attention.partial import Scores
from eqsat_fx.rewrites.conditions import REFUSED, Refusal, where, worth
from eqsat_fx.rewrites.laws.language import EClass, member, operand, tagged
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Equalities, Example, Family, Match
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.contraction import Contract, on_pixels, plan
from eqsat_fx.rewrites.operators.convolution import Convolve
from eqsat_fx.rewrites.operators.epilogue import (
    Accumulator,
    add_matmul,
    has_kernel,
    matmul_epilogue,
)
from eqsat_fx.rewrites.operators.native_convolution import NativeConvolution, is_on_images
from eqsat_fx.rewrites.operators.native_matmul import NativeMatmul, has_native_matmul, native_matmul
from eqsat_fx.rewrites.operators.pointwise import Pointwise, arguments
from eqsat_fx.rewrites.terms.axes import Axes, among, extent, leaves
from eqsat_fx.rewrites.terms.indexed import Indexed, opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.term import Term

family = Family("epilogue", phase="kernels", loses=Loss.NONE)
in_chain = egglog.relation("in_chain", EClass, egg_fn="in_chain")
near_chain = egglog.relation("near_chain", EClass, egg_fn="near_chain")
PRODUCT = named("Contract", "Convolve")
MAX_EXTRAS = 4
"""In Triton, each extra operand is a tile that competes with the accumulators for registers."""
GATED = Example(lambda x, a, b: F.silu(x @ a) * (x @ b), (5, 3), (3, 4), (3, 4), device="cuda")


def _bias_beside(addition: Term, summand: Term, product: Term) -> tuple[Indexed, Indexed, Axes]:
    worth(not has_kernel(product), "the whole epilogue is weighed instead")
    worth(not on_pixels(product), "it would put the channels of images first")
    parts = getattr(addition.eclass.op, "parts", ())
    worth(not any(part.op.library for part in parts), "the program makes this call itself")
    return summands(addition, summand, product)


def summands(addition: Term, summand: Term, product: Term) -> tuple[Indexed, Indexed, Axes]:
    """The operand of `addition` that is `summand`, the other one, and the axes of their sum."""
    _, operands, result, _ = f = opened(addition)
    where(len(operands) == 2 and addition.numel == product.numel, "the sum has another shape")
    kinds = {(x.dtype, x.device) for x in (addition, product, *addition.operands)}
    where(len(kinds) == 1, "the sum promotes")
    return operands[f.position(summand)], operands[1 - f.position(summand)], result


def _with_bias(y: Indexed, product: Term, bias: Indexed, scale: float) -> Indexed:
    _, (x, w), _, over = y.open(product)
    groups = plan(x.axes, w.axes, over)
    if product.device.type == "cpu" and product.dtype.itemsize >= 4 and setting.current().accurate:
        length = extent(groups.k)
        where(type(length) is int and is_bias(bias.term, length), REFUSED)
    for group in groups[:3]:
        where(among(group, bias.axes) in ([], leaves(group)), "the bias needs a copy")
    return add_matmul(groups, x, w, bias, scale)


@family.rule(
    match(addition=named("add").using(product=Contract)),
    law="x @ w + b = addmm(b, x, w)",
    example=Example(lambda x, w, b: x @ w + b, (5, 3), (3, 4), (4,)),
    prominence=-1,
)
def add_in_matmul(addition: Term, product: Term) -> Term:
    y, bias, result = _bias_beside(addition, product, product)
    return _with_bias(y, product, bias, 1).arranged(result)


@family.rule(
    match(addition=named("add").using(scaling=named("mul").using(product=Contract))),
    law="(x @ w) * s + b = addmm(b, x, w, alpha=s)",
    example=Example(lambda x, w, b: x @ w * 0.3 + b, (2, 5, 3), (2, 3, 4), (4,)),
    prominence=-1,
    loses=Loss.HALF_RANGE,  # the backward scales a gradient only after its matmul
    is_harmless=lambda product: not product.requires_grad,
)
def scale_in_matmul(addition: Term, scaling: Term, product: Term) -> Term:
    scaled, bias, result = _bias_beside(addition, scaling, product)
    y, factor = arguments(scaled.open(scaling))
    scale = number(factor) or 0
    where(1e-30 < abs(scale) < 1e30, "the scale is a tensor, zero or extreme")
    return _with_bias(y, product, bias, float(scale)).arranged(result)


def _on_cpu(
    chain: Chain, epilogue: Epilogue, extras: Sequence[Indexed], names: Sequence[str]
) -> dict[str, Indexed]:
    kind: Callable[..., NativeMatmul] = NativeMatmul
    if chain.unfolded:
        kind = partial(NativeConvolution, image=chain.unfolded.image, window=chain.unfolded.window)
    operands = [chain.x, *chain.weights, *extras]
    return native_matmul(chain.plan, operands, len(chain.products), epilogue, names, kind)


def _on_triton(
    chain: Chain, epilogue: Epilogue, extras: Sequence[Indexed], names: Sequence[str]
) -> dict[str, Indexed]:
    where(len(extras) <= MAX_EXTRAS, "there are too many extra operands")
    operands = [chain.x, *chain.weights, *extras]
    kernel, stored = matmul_epilogue(chain.plan, operands, len(chain.products), epilogue, names)
    if autotune.pays(kernel.op.problem(kernel)):
        return stored
    # Only a bias has a library form, so this is no matter of profit alone.
    where(epilogue.is_bias and extras[0].dtype == chain.x.dtype, "the library is faster")
    return {"t0": add_matmul(chain.plan, *operands)}  # type: ignore[arg-type]


@family.rule(
    match(product=PRODUCT),
    law="x @ w = matmul(x, w), our own on a CPU, and likewise a convolution",
    example=Example(lambda x, w: x @ w, (300, 128), (128, 200)),
    prominence=-1,
)
def own_matmul(product: Term) -> Term:
    chain = Chain([product], {})
    where(has_native_matmul(product, chain.plan), "it cannot run here, or the product is small")
    return _on_cpu(chain, parse("-> p0"), [], ["p0"])["p0"].arranged(chain.values["p0"].axes)


@family.rule(
    match(kernel=NativeConvolution),
    law="conv(x, w) = A' ((G w G') * (B' x B)) A, for a 3x3 filter and 2x2 pixels at a time",
    example=Example(lambda x, w: F.conv2d(x, w, padding=1), (1, 64, 15, 16), (64, 64, 3, 3)),
)
def winograd(kernel: Term[NativeConvolution]) -> Term:
    """The kernel looks at its operands, and sums term by term wherever this would lose accuracy."""
    op = kernel.op
    where(suits_winograd(op.window) and not op.winograd, "the window is another")
    return Term(replace(op, winograd=True), kernel.operands)


@family.rule(
    match(reader=Pointwise.using(product=PRODUCT)),
    law="x @ w = accumulator(x, w), where a kernel of ours can run",
    example=GATED,
)
def start_epilogue(reader: Term, product: Term) -> Equalities:
    chain = Chain([product], {})
    if has_kernel(product):
        where(chain.plan.m and chain.plan.n, "an operand is a vector")
        where(not chain.unfolded, "Triton's kernel takes no images")
    else:
        where(has_native_matmul(product, chain.plan), "no kernel of ours can run here")
    yield product, Term(Accumulator(product.op), product.operands)


def _near_chain() -> Iterator[egglog.RewriteOrRule]:
    """Works forward from each accumulator through pointwise terms, and one reader beyond."""
    n, i = egglog.vars_("n i", egglog.i64)
    result, x = egglog.vars_("result x", EClass)
    is_start = tagged(n, egglog.String("Accumulator")), member(n, x)
    yield egglog.rule(*is_start).then(in_chain(x), near_chain(x))
    reads = in_chain(x), operand(n, i, x), member(n, result)
    yield egglog.rule(*reads).then(near_chain(result))
    yield egglog.rule(*reads, tagged(n, egglog.String("Pointwise"))).then(in_chain(result))


def _fused(chain: Chain) -> Equalities:
    epilogue, extras, storable = chain.epilogue()
    count = len(chain.products)
    where(sum(x.startswith("p") for x in epilogue.operands) == count, "a product is not read")
    fuse = _on_triton if has_kernel(chain.products[0]) else _on_cpu
    stored = fuse(chain, epilogue, extras, list(storable))
    return [(storable[name].term, x.arranged(storable[name].axes)) for name, x in stored.items()]


def _gated_pairs(products: Sequence[Term], readers: dict[Term, list[Term]]) -> Iterator[Chain]:
    """Two products of one operand, if a pointwise term follows from both."""
    families = defaultdict(list)
    for product in products:
        for position, x in enumerate(product.operands):
            families[product.op, position, x, product.facts.backward].append(product)
    for family in (family for family in families.values() if len(family) > 1):
        after = {product: _followers(product, readers) for product in family}
        for a, b in combinations(family, 2):
            if after[a] & after[b]:
                chain = Chain([a, b], readers)
                if any(chain.behind(name) >= {"p0", "p1"} for name in chain.exits()):
                    after[a] = after[b] = set()
                    yield chain


def _followers(product: Term, readers: dict[Term, list[Term]]) -> set[Term]:
    found: set[Term] = set()
    pending = [product.eclass]
    while pending:
        steps = {x.eclass for x in readers.get(pending.pop(), ()) if isinstance(x.op, Pointwise)}
        pending += steps - found
        found |= steps
    return found


@family.rule(
    match(term=named("Accumulator", "Structured", "Original").given(near_chain)),
    law="f(x @ a, x @ b, ...) and the values on the way to it are the stores of one kernel",
    example=GATED,
    together=lambda: "all",
    facts=_near_chain,
)
def fuse_epilogue(matches: Sequence[Match]) -> Equalities:
    terms = [x.term for x in matches]
    readers = readers_of(terms)
    started = {x.eclass for x in terms if isinstance(x.op, Accumulator)}
    started -= {x.eclass for x in terms if isinstance(x.op, Scores)}
    alone = [x for x in terms if isinstance(x.op, Contract | Convolve) and x.eclass in started]
    for chain in _gated_pairs([x for x in alone if not is_on_images(x)], readers):
        with suppress(Refusal):
            yield from _fused(chain)
            alone = [product for product in alone if product not in chain.products]
    for product in alone:
        with suppress(Refusal):
            yield from _fused(Chain([product], readers))
