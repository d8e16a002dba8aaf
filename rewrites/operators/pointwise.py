"""Every elementwise operator, as one family."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, TypeAlias

import sympy
import torch

from eqsat_fx import internals
from eqsat_fx.internals import OpOverload, inductor_prims
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.constants import Scalar, constant, number, positions
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axis, extent, fresh, interleaved, leaves
from eqsat_fx.rewrites.terms.indexed import (
    UNSIGNED,
    Indexed,
    Labelled,
    Opened,
    inlined,
    opened,
    source,
)
from eqsat_fx.rewrites.terms.sizes import Size, hint, runtime
from eqsat_fx.rewrites.terms.term import Facts, Term, Work
from eqsat_fx.rewrites.terms.translators import Call, Shaped, translates, unchanged

aten, prims = torch.ops.aten, torch.ops.prims
Argument: TypeAlias = Indexed | Scalar
"""What a pointwise operator takes: a tensor or a number."""
CAST = aten._to_copy.default
SLOT = ...
"""Marks the place of an operand among the arguments."""

_NAMES = {
    "_to_copy": "cast",
    "logical_not": "not",
    "logical_and": "and",
    "logical_or": "or",
}
_SLOW = {"exp": 22, "tanh": 70, "erf": 30, "gelu": 36, "sigmoid": 26, "silu": 26, "log": 30}
_SLOW |= {"elu": 30, "expm1": 30, "sin": 40, "cos": 40, "pow": 2, "div": 3, "sqrt": 4, "rsqrt": 6}
"""The cost of an element, in additions."""
_CACHE_MISS, _UNPACK, _TRANSPOSE, _TILED = 200, 18, 8, 60
_LARGE = 1 << 18
"""In a loop over fewer elements, those four are not worth a kernel to avoid."""


@dataclass(frozen=True)
class Pointwise(Labelled):
    kind: ClassVar[str] = "elementwise"
    fusible: ClassVar[bool] = True
    target: OpOverload
    arguments: tuple[Any, ...] = field(compare=False)
    keywords: tuple[tuple[str, object], ...] = field(compare=False)
    spelling: str
    """The arguments and keywords as text, which tells 1 from 1.0 and 0.0 from -0.0."""
    dtype: torch.dtype
    weak: tuple[int, ...]
    """Operands that must stay 0-dimensional, because they would otherwise change the dtype."""

    @property
    def name(self) -> str:
        name = self.target.overloadpacket.__name__
        if name == "div" and self.keywords:
            return "rounded_div"
        return _NAMES.get(name, name)

    @property
    def sizes(self) -> Sequence[Size]:
        return [x for x in self.arguments if isinstance(x, sympy.Expr)]

    def facts(self, operands: Sequence[Term]) -> Facts:
        facts = self.derived(operands, self.signature.numel, self.dtype)
        return facts._replace(requires_grad=False) if self.name == "detach" else facts

    def apply(self, operands: list[Indexed], coupled: list[Axis], result: list[Axis]) -> Indexed:
        operands = [x.resolved() for x in operands]
        require(not any(operands[i].axes for i in self.weak), "a 0-dimensional operand would grow")
        largest = sorted(operands, key=lambda x: -hint(extent(x.axes)))
        return self.built(operands, interleaved(*(x.axes for x in largest)))

    def filled(self, operands: Sequence[object]) -> list[Any]:
        remaining = iter(operands)
        return [next(remaining) if value is SLOT else value for value in self.arguments]

    def run(self, *tensors: torch.Tensor | torch.SymFloat) -> torch.Tensor:
        axes, result, _ = self.fitted(tensors)
        dims = [[axis] for axis in result] or [[]]
        operands = [
            layout.grouped(x, axes[i], [] if i in self.weak else dims)
            if isinstance(x, torch.Tensor)
            else x
            for i, x in enumerate(tensors)
        ]
        values = [runtime(x) if isinstance(x, sympy.Expr) else x for x in self.filled(operands)]
        return self.target(*values, **dict(self.keywords))

    def work(self, term: Term) -> Work:
        if self.name == "detach":
            return Work()
        steps = steps_of(self.name) + _UNPACK * unpacks_mask(term)
        for i in transposed_reads(term):
            steps += _TRANSPOSE + _CACHE_MISS * is_gathered(term.operands[i])
        steps += sum(slow_steps(source(x), term) for x in term.operands)
        work = Work(operations=hint(term.numel) * steps) + loop(term)
        return (
            work + Work(operations=2 * hint(term.numel)) + loop(term)
            if term.requires_grad
            else work
        )


@dataclass(frozen=True)
class Bias(Pointwise):
    """The addition in a half-precision `addmm`, whose product is not rounded before it.

    It cannot run on its own: a matmul that adds it takes its place.
    """

    runnable: ClassVar[bool] = False

    @staticmethod
    def marked(addition: Indexed) -> Indexed:
        return Indexed(Term(Bias(**vars(addition.term.op)), addition.term.operands), addition.axes)

    @property
    def plain(self) -> Pointwise:
        return Pointwise(**vars(self))

    @property
    def shows_strides(self) -> bool:
        return False


def is_gathered(x: Term, depth: int = 3) -> bool:
    """True if the loop that reads `x` follows an index for each element."""
    x = source(x)
    inlined = [y for y in x.operands if y.numel == x.numel and x.op.fusible and depth]
    return x.op.is_indirect or any(is_gathered(y, depth - 1) for y in inlined)


def transposed_reads(term: Term) -> list[int]:
    """The places of the large operands that this loop reads down their columns."""
    if hint(term.numel) < _LARGE or len(term.operands) < 2:
        return []
    _, operands, result, _ = opened(term)
    read = [x.resolved() for x in operands]
    return [
        i for i, x in enumerate(read) if x.spans(result) and x.axes[-1] is not leaves(result)[-1]
    ]


def tiled_steps(x: Term) -> int:
    """The cost of computing `x` once more, in tiles, if it reads an operand transposed."""
    if x.device.type != "cpu" or hint(x.numel) < _LARGE:
        return 0
    steps = [y for y in inlined(x) if isinstance(y.op, Pointwise) and y.numel == x.numel]
    return _TILED * any(map(transposed_reads, steps))


def slow_steps(term: Term, reader: Term) -> int:
    """The cost of the slow steps that Inductor redoes for each copy of a broadcast element."""
    if term.numel == reader.numel or term.device.type != "cpu" or hint(term.numel) < 64:
        return 0
    if isinstance(term.op, Slice) and term.op.is_thin and hint(reader.numel) >= _LARGE:
        return _UNPACK * _is_read_along_rows(term, reader)
    steps = inlined(term)
    names = [x.op.name for x in steps]
    if "exp" in names or "sigmoid" in names:  # Inductor stores these itself
        return 0
    unpacking = _UNPACK * any(unpacks_mask(x, reader) for x in steps)
    return unpacking + sum(_SLOW[name] for name in names if _SLOW.get(name, 0) >= 20)


def _is_read_along_rows(x: Term, reader: Term) -> bool:
    _, operands, result, _ = opened(reader)
    return any(source(y.term) is x and y.varies_along(leaves(result)[-1:]) for y in operands)


def steps_of(name: str) -> int:
    return _SLOW.get(name.removesuffix("_tanh"), 1)


def unpacks_mask(term: Term, reader: Term | None = None) -> bool:
    """True for a `where` that must widen its mask, which is no test of floats, in a large loop on
    a CPU: its own, or that of a `reader`."""
    is_large = hint((reader or term).numel) >= _LARGE
    if term.op.name != "where" or term.device.type != "cpu" or not is_large:
        return False
    mask = source(term.operands[0])
    tests_floats = mask.op.fusible and any(x.dtype == torch.float32 for x in mask.operands)
    return mask.numel != 1 and not tests_floats


def loop(term: Term) -> Work:
    """The traffic of a fusible term. The first in a chain pays for the kernel and its result.

    A term that spreads a reduction over its rows must wait for it, and so begins a chain. One that
    spreads a function of a reduction pays for the loop alone, as a reader may take it in.
    """
    sources = [source(x) for x in term.operands]
    fused = [x for x in sources if x.op.fusible and x.operands and x.numel == term.numel]
    read = sum(x.nbytes for x in sources if x not in fused)
    spread = [x for x in sources if x.numel != term.numel]
    if fused and not any(x.op.reduces for x in spread):
        return Work(read=read, loops=any(map(_follows_reduction, spread)))
    return Work(read=read, written=term.nbytes, loops=1)


def _follows_reduction(x: Term, steps: int = 3) -> bool:
    """True for a reduction, and for what a few elementwise steps make of one."""
    if x.op.reduces:
        return True
    earlier = (y for y in map(source, x.operands) if y.numel == x.numel)
    return bool(steps) and x.op.fusible and any(_follows_reduction(y, steps - 1) for y in earlier)


def pointwise_in(f: Opened) -> Pointwise:
    assert isinstance(f.op, Pointwise), f"{f.op.name} is not pointwise"
    return f.op


def arguments(f: Opened) -> list[Indexed | Any]:
    """The arguments of an opened pointwise term: its operands, and numbers.

    `Any` stands for a number, since a rule knows from its pattern where one can be.
    """
    return pointwise_in(f).filled(f.operands)


def _operator(
    target: OpOverload,
    values: Sequence[Argument | None],
    keywords: Mapping[str, object],
    dtype: torch.dtype,
    weak: Iterable[int],
) -> Pointwise:
    slots = tuple(SLOT if isinstance(value, Indexed) else value for value in values)
    pairs = tuple(sorted(keywords.items()))
    return Pointwise(UNSIGNED, target, slots, pairs, repr((slots, pairs)), dtype, tuple(weak))


def pointwise(
    target: OpOverload,
    *values: Argument | None,
    result: torch.dtype | None = None,
    **keywords: object,
) -> Indexed:
    """`target(*values)`, of dtype `result` or that of the first tensor.

    Tensors must agree in dtype, but for a condition and for single elements, which promote weakly.
    """
    operands = [value for value in values if isinstance(value, Indexed)]
    lead = operands[target is aten.where.self]
    weak = [
        i
        for i, x in enumerate(operands)
        if not x.axes and (x.dtype, x.term.device) != (lead.dtype, lead.term.device)
    ]
    return _operator(target, values, keywords, result or lead.dtype, weak).apply(operands, [], [])


def rounds_early(dtype: torch.dtype) -> bool:
    """True if splitting a kernel in two would round what it keeps in float32 between them."""
    return dtype.itemsize < 4 and setting.current().accurate


def cast(x: Indexed, dtype: torch.dtype) -> Indexed:
    if x.dtype == dtype:
        return x
    require(x.dtype is not None, "the number is symbolic")
    if (value := number(x)) is not None and value == 0:
        return constant(value, dtype, x.term.device)
    return pointwise(CAST, x, result=dtype, dtype=dtype)


def converted(x: Term, dtype: torch.dtype) -> Term[Pointwise]:
    """A cast of the flat value, which leaves its views where they are."""
    flat = Indexed(x, [Axis(x.numel)])
    return (
        _operator(CAST, [flat], {"dtype": dtype}, dtype, ())
        .built([flat], flat.axes)
        .term.having(Pointwise)
    )


def add(a: Indexed, b: Argument) -> Indexed:
    return pointwise(aten.add.Tensor, a, b)


def mul(a: Indexed, b: Argument) -> Indexed:
    return a if number(b) == 1 else pointwise(aten.mul.Tensor, a, b)


def div(a: Indexed, b: Argument) -> Indexed:
    return pointwise(aten.div.Tensor, a, b)


def compare(name: str, a: Indexed, b: Argument) -> Indexed:
    packet = getattr(aten, name)
    return pointwise(
        packet.Tensor if isinstance(b, Indexed) else packet.Scalar, a, b, result=torch.bool
    )


def negation(x: Indexed) -> Indexed:
    return pointwise(aten.logical_not.default, x)


def conjunction(a: Indexed, b: Indexed) -> Indexed:
    return b if number(a) is True else pointwise(aten.logical_and.default, a, b)


def disjunction(a: Indexed, b: Indexed) -> Indexed:
    return pointwise(aten.logical_or.default, a, b)


def if_else(condition: Indexed, a: Indexed, b: Argument) -> Indexed:
    if not isinstance(b, Indexed):
        b = constant(b, a.dtype, a.term.device)
    return pointwise(aten.where.self, condition, a, b)


def detach(x: Indexed) -> Indexed:
    return pointwise(aten.detach.default, x)


@cache
def is_pointwise(target: OpOverload) -> bool:
    schema = internals.schema(target)
    return (
        target.namespace in ("aten", "prims")
        and torch.Tag.pointwise in target.tags
        and torch.Tag.nondeterministic_seeded not in target.tags
        and not schema.is_mutable
        and [str(result.type) for result in schema.returns] == ["Tensor"]
    )


_CANONICAL = {
    aten.add.Scalar: aten.add.Tensor,
    aten.sub.Scalar: aten.sub.Tensor,
    aten.mul.Scalar: aten.mul.Tensor,
    aten.div.Scalar: aten.div.Tensor,
    aten.true_divide.Tensor: aten.div.Tensor,
}
_LOGICAL = {
    aten.bitwise_not.default: aten.logical_not.default,
    aten.bitwise_and.Tensor: aten.logical_and.default,
    aten.bitwise_or.Tensor: aten.logical_or.default,
}


def _as_written(
    call: Call, target: OpOverload, given: Sequence[Shaped | Scalar], **keywords: object
) -> Term:
    require(
        not any(isinstance(x, Shaped | list) for x in keywords.values()), "a keyword is a tensor"
    )
    dims = fresh(call.shape)
    values = [x.aligned(dims) if isinstance(x, Shaped) else x for x in given]
    tensors = [x for x in given if isinstance(x, Shaped)]
    require(any(x.term.dtype for x in tensors), "no argument is a tensor")
    kinds = {(x.term.dtype, x.term.device) for x in tensors[target is aten.where.self :]}
    mixed = len(kinds | {(tensors[-1].term.dtype, call.device)}) > 1
    weak = [i for i, x in enumerate(tensors) if mixed and not x.shape]
    operands = [value for value in values if isinstance(value, Indexed)]
    return _operator(target, values, keywords, call.dtype, weak).built(operands, dims).term


def translate_pointwise(call: Call, *values: Shaped | Scalar, **keywords: object) -> Term:
    """The translator of every operator that `is_pointwise` and has no other."""
    target = _CANONICAL.get(call.target, call.target)
    if call.dtype == torch.bool:
        target = _LOGICAL.get(target, target)
    if "rounding_mode" in keywords and keywords["rounding_mode"] is None:
        target, keywords = aten.div.Tensor, {}
    return _as_written(call, target, values, **keywords)


@translates(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar)
def _add(call: Call, a: Shaped | Scalar, b: Any, factor: Any = 1, *, alpha: Any = 1) -> Term:
    target = _CANONICAL.get(call.target, call.target)
    require(not isinstance(factor, Shaped), "the factor is symbolic")
    if factor * alpha != 1:
        require(isinstance(b, Shaped) and b.term.dtype == call.dtype, "the operand is promoted")
        require(call.dtype in (torch.float32, torch.float64), "a product would round too early")
        b = Shaped(
            _as_written(call._replace(shape=b.shape), aten.mul.Tensor, [b, factor * alpha]), b.shape
        )
    return _as_written(call, target, [a, b])


@translates(aten.rsub.Scalar)
def _rsub(call: Call, x: Shaped, other: Shaped | Scalar, alpha: Shaped | Scalar) -> Term:
    if number(alpha) == 1 and number(other) is not None:
        return _as_written(call, aten.sub.Tensor, [other, x])
    return _as_written(call, call.target, [x, other, alpha])


@translates(CAST, prims.convert_element_type.default, exact=True)
def _cast(call: Call, x: Shaped, *_: object, pin_memory: bool | None = None, **__: object) -> Term:
    require(call.device == x.term.device and not pin_memory, "it moves the tensor")
    if call.dtype == x.term.dtype:
        return unchanged(x)
    require(setting.current().rounding, "it computes")
    return _as_written(call, CAST, [x], dtype=call.dtype)


@translates(aten.detach.default, exact=True)
def _detach(call: Call, x: Shaped) -> Term:
    is_constant = x.term.facts.frozen and not x.term.requires_grad
    if setting.current().differentiable and not is_constant:
        return _as_written(call, call.target, [x])
    return unchanged(x)


@translates(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(call: Call, x: Shaped, mask: Shaped, value: Shaped | Scalar) -> Term:
    if isinstance(value, Shaped) and number(Indexed(value.term)) is not None:
        value = number(Indexed(value.term))
    if isinstance(value, Shaped):
        require(value.term.device == call.device, "the value is on another device")
        fill = cast(Indexed(value.term), call.dtype)
    else:
        require(number(value) is not None, "the value is symbolic")
        fill = constant(value, call.dtype, call.device)
    return _as_written(call, aten.where.self, [mask, Shaped(fill.term, ()), x])


@translates(aten.index_put.default)
def _assigned(
    call: Call, x: Shaped, indices: Sequence[Any], value: Shaped, accumulate: bool
) -> Term:
    """`x[:, mask] = number` is a fill."""
    *skipped, mask = indices
    require(mask and mask.term.dtype == torch.bool and not any(skipped), "the index is no mask")
    require(not accumulate and not value.shape, "it is no fill")
    spread = (1,) * len(skipped) + mask.shape
    return _masked_fill(
        call, x, Shaped(mask.term, spread + (1,) * (len(x.shape) - len(spread))), value
    )


@translates(aten.tril.default, aten.triu.default)
def _triangle(call: Call, x: Shaped, diagonal: Size) -> Term:
    value, dims = x.indexed()
    rows, columns = (positions([axis], call.device) for axis in dims[-2:])
    inside = compare(
        "le" if call.target is aten.tril.default else "ge", columns, add(rows, diagonal)
    )
    return if_else(inside, value, 0).arranged(dims)


@translates(aten.diag_embed.default)
def _diagonal_matrix(call: Call, x: Shaped, offset: int, a: int, b: int) -> Term:
    require(offset == 0 and x.shape[-1] != 1, "it is not the diagonal of a square")
    dims = fresh(call.shape)
    rows, columns = dims[a], dims[b]
    value = Indexed(x.term, [*(axis for axis in dims if axis not in (rows, columns)), columns])
    on_it = compare("eq", positions([rows], call.device), positions([columns], call.device))
    return if_else(on_it, value, 0).arranged(dims)


@translates(inductor_prims.fma)
def _fma(call: Call, a: Any, b: Any, c: Any) -> Term:
    require(
        all(isinstance(x, Shaped) and x.term.dtype == call.dtype for x in (a, b, c)), "promotion"
    )
    dims = fresh(call.shape)
    return add(mul(a.aligned(dims), b.aligned(dims)), c.aligned(dims)).arranged(dims)
