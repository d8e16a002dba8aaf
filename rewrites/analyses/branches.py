"""Takes a sum apart into the products of one operand, each with its scales, and the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from eqsat_fx.internals import OpOverload
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.linearity import ARITHMETIC, uniform
from eqsat_fx.rewrites.conditions import REFUSED, where, worth
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.contraction import Contract, contract
from eqsat_fx.rewrites.operators.convolution import Convolution, Convolve
from eqsat_fx.rewrites.operators.pointwise import Argument, Bias, add, pointwise
from eqsat_fx.rewrites.operators.resampling import padded
from eqsat_fx.rewrites.operators.spatial import Window
from eqsat_fx.rewrites.terms.axes import (
    Axes,
    among,
    are_distinct,
    extent,
    fresh,
    leaves,
    merged_axis,
    same_set,
    sizes_of,
    unify,
    without,
)
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened, source
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.walk import reached

aten = torch.ops.aten
Scales = tuple[tuple[OpOverload, Argument], ...]
_NEGATED: Scales = ((aten.mul.Tensor, -1),)
_MOST_STEPS = 48
_LONGER = 9
"""A product may join sums that are so many times as long, and so have three times its error."""


class Branch(NamedTuple):
    product: Opened
    """With the shared operand first."""
    scales: Scales

    @property
    def is_unscaled(self) -> bool:
        return all(number(s) in (1, -1) for _, s in self.scales)

    def weights(self) -> Indexed:
        w = self.product.operands[1]
        is_along = (not isinstance(s, Indexed) or w.spans(s.axes) for _, s in self.scales)
        where(all(is_along), "a scale varies along the image")
        return _scaled(w, self.scales)


def _scaled(x: Indexed, scales: Scales) -> Indexed:
    for target, scale in scales:
        x = pointwise(target, x, scale)
    return x


def _steps(addition: Term) -> dict[Term, list[Term]]:
    """The nearest terms of its size that lead to the sum by arithmetic, each with its readers."""
    found, readers = [addition], {addition: list[Term]()}
    for term in found:
        if term.op.name in ARITHMETIC and len(found) < _MOST_STEPS:
            for x in (source(x) for x in term.operands if x.numel == addition.numel):
                found += [x] * (x not in readers)
                readers.setdefault(x, []).append(term)
    return readers


def branches_of(addition: Term, axes: Axes) -> tuple[list[Branch], list[Indexed]]:
    """The sum, on `axes`, as branches and other summands."""
    steps, readers = _steps(addition), defaultdict(list)
    for product in (x for x in steps if isinstance(x.op, Contract | Convolve)):
        for x in product.operands[: 1 if isinstance(product.op, Convolve) else 2]:
            readers[x].append(product)
    shared = max(readers, key=lambda x: len(readers[x]), default=None)
    worth(shared and len(readers[shared]) > 1, "no two products share an operand")
    where(shared, "it holds no product")
    assert shared
    leading = set(reached(readers[shared], steps.__getitem__))
    summands = list(_summands(Indexed(addition, axes), addition, (), leading, shared))
    branches = [x for x in summands if isinstance(x, Branch)]
    where(len(branches) > 1, "no two products share an operand")
    return branches, [x for x in summands if isinstance(x, Indexed)]


def _summands(
    x: Indexed, term: Term, scales: Scales, leading: set[Term], shared: Term
) -> Iterator[Branch | Indexed]:
    def inside(y: Argument, more: Scales = ()) -> Iterator[Branch | Indexed]:
        where(isinstance(y, Indexed) and y.dtype, "an addend is a number")
        assert isinstance(y, Indexed)
        y = y.resolved()
        return _summands(y, y.term.definition, (*more, *scales), leading, shared)

    if term not in leading:
        yield _scaled(x, scales)
        return
    f = x.open(term)
    if term.op.name not in ARITHMETIC:
        order = f.operands if f.operands[0].term.equals(shared) else f.operands[::-1]
        yield Branch(f._replace(operands=order), scales)
        return
    where(not isinstance(term.op, Bias), "the bias is added before rounding")
    a, b = uniform(f)
    if term.op.name in ("add", "sub"):
        yield from inside(a)
        yield from inside(b, _NEGATED * (term.op.name == "sub"))
        return
    leads = [isinstance(y, Indexed) and source(y.term) in leading for y in (a, b)]
    is_scaled = leads == [True, False] or (leads == [False, True] and term.op.name == "mul")
    where(is_scaled, "a branch is multiplied by another")
    a, b = (a, b) if leads[0] else (b, a)
    yield from inside(a, ((aten.div.Tensor if term.op.name == "div" else aten.mul.Tensor, b),))


def merged(branches: Sequence[Branch], rest: Sequence[Indexed]) -> Indexed:
    """The sum, with one product for all the branches."""
    convolving = [x for x in branches if isinstance(x.product.op, Convolve)]
    if convolving:
        widest = max(convolving, key=lambda x: hint(x.product.operands[1].term.numel))
        base = Convolution.of(widest.product)
        where(base.output_padding is None, "a convolution is transposed")
        weights = [x.weights() if x is widest else _within(base, x) for x in branches]
        y = base._replace(w=reduce(add, weights)).value()
    else:
        first = branches[0].product
        for f in (x.product for x in branches):
            unify(first.operands[0].axes, f.operands[0].axes)
            lined_up = are_distinct([*f.result, *f.coupled]) and same_set(first.coupled, f.coupled)
            where(lined_up, "the shared operand is read along other axes")
        y = contract(first.operands[0], reduce(add, (x.weights() for x in branches)), first.coupled)
    size = hint(y.term.numel)
    shifts = [x for x in rest if hint(x.term.numel) < size]
    whole = [x for x in rest if x not in shifts]
    return reduce(add, whole, add(y, reduce(add, shifts)) if shifts else y)


def _within(base: Convolution, branch: Branch) -> Indexed:
    """The branch's weights among zeros, in the window of `base`."""
    f = branch.product
    c = Convolution.of(f) if isinstance(f.op, Convolve) else _as_convolution(f, base)
    image, other = ([*x.images, x.channels, *x.sides] for x in (base, c))
    is_alike = c.x.axes == leaves(other) and base.x.axes == leaves(image)
    is_alike &= sizes_of([c.channels, *c.sides]) == sizes_of([base.channels, *base.sides])
    for ours, theirs in ((c.images, base.images), (c.filters, base.filters)):
        is_alike &= leaves(ours) == leaves(theirs)
    is_alike &= [leaves([x]) for x in c.pixels] == [leaves([x]) for x in base.pixels]
    is_alike &= (c.groups, c.output_padding) == (base.groups, None)
    where(is_alike, "the convolutions read the image in different ways")
    before = []
    for own, wide in zip(c.windows, base.windows, strict=True):
        gap, odd = divmod(wide.padding - own.padding, wide.dilation)
        fits = own.stride == wide.stride and (own.dilation == wide.dilation or own.size == 1)
        where(fits and not odd and 0 <= gap <= wide.size - own.size, "the windows do not nest")
        before.append(gap)
    is_near = extent(base.taps) <= _LONGER * extent(c.taps)
    where(is_near or not setting.current().accurate, REFUSED)
    unify([base.depth], [c.depth])
    return padded(branch.weights(), c.taps, before, base.taps)


def _as_convolution(f: Opened, like: Convolution) -> Convolution:
    """A contraction as a 1x1 convolution. Its image and its weights share an axis."""
    x, w = f.operands
    where(same_set(among(x.axes, w.axes), f.coupled), "the product is batched")
    channels = depth = merged_axis(among(x.axes, f.coupled))
    rank, filters = len(like.pixels), among(like.filters, w.axes)
    where(not without(w.axes, [*filters, depth]), "the weights vary along the image")
    axes = filters, channels, depth, like.pixels, fresh([1] * rank), like.pixels
    return Convolution(x, w, *axes, [Window()] * rank)
