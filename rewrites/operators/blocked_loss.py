"""Losses that are linear in the log-probabilities, and the kernel that needs no logits for one.

Such a loss is `offset + sum(picked * logp[labels] + spread * sum(logp))`, where the outer sum is
over the rows of each group, and `logp = log_softmax(cap * tanh(scale * (logits + bias)))`. Any of
those operands may be absent, and with `cap` so is the tanh.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from eqsat_fx.kernels.cpu import blocked_loss as kernel
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.operators.onednn import has_faster_onednn, on_onednn
from eqsat_fx.rewrites.operators.reductions import Reduce, Rowwise
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axes, Signature, extent, unify
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work

_TRAINED = ("hidden", "weight", "bias")
_BY_ROW = ("labels", "picked", "spread", "scale", "cap")
_ORDER = ("logits", *_TRAINED, *_BY_ROW, "offset")
_TRANSPOSE = 40
"""The cost of clearing and transposing one element of the weight's gradient, in additions."""


@dataclass(frozen=True)
class LogSumExp(Reduce):
    """One that the program spells out. A step of recognition, as is the next."""

    runnable: ClassVar[bool] = False


@dataclass(frozen=True)
class LogSoftmax(Rowwise):
    runnable: ClassVar[bool] = False


@dataclass(frozen=True)
class Likelihood:
    """A loss taken apart along axes. It has either `logits`, or their factors."""

    values: Mapping[str, Indexed]
    dtype: torch.dtype
    groups: Axes
    """Of the result."""
    members: Axes
    """The rows that are summed."""
    classes: Axes
    depth: Axes = ()

    @staticmethod
    def of(term: Term, axes: Axes | None = None) -> "Likelihood":
        """Opens a term, whose result has the axes `axes`."""
        op = term.having(_Loss).op
        (*own, members, classes, depth), groups, _ = op.signature.open()
        if axes is not None:
            unify(axes, groups)
        values = dict(zip(op.names, map(Indexed, term.operands, own), strict=True))
        return Likelihood(values, op.dtype, groups, members, classes, depth)

    @property
    def rows(self) -> Axes:
        return [*self.groups, *self.members]

    @property
    def shares(self) -> dict[str, Indexed]:
        return {name: self.values[name] for name in ("picked", "spread") if name in self.values}

    @property
    def wide(self) -> torch.dtype:
        """The dtype in which it is computed."""
        return next(iter(self.shares.values())).dtype

    def having(self, **values: Indexed | None) -> "Likelihood":
        """With these operands, and without those that are None."""
        merged = {**self.values, **values}
        return replace(self, values={name: x for name, x in merged.items() if x is not None})

    @property
    def term(self) -> Term:
        names = tuple(name for name in _ORDER if name in self.values)
        operands = [self.values[name].resolved([*self.classes, *self.depth]) for name in names]
        lists = [*(x.axes for x in operands), self.members, self.classes, self.depth]
        kind = LogitLoss if "logits" in names else BlockedLoss
        op = kind(Signature.of(lists, self.groups), names, self.dtype)
        return Term(op, [x.term for x in operands])


@dataclass(frozen=True)
class _Loss(Operator):
    signature: Signature
    """After the operands' axes come the members, the classes and the depth."""
    names: tuple[str, ...]
    dtype: torch.dtype

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel, self.dtype)


@dataclass(frozen=True)
class LogitLoss(_Loss):
    """A loss that has yet to find the matmul behind its logits, which are its first operand."""

    runnable: ClassVar[bool] = False


@dataclass(frozen=True)
class BlockedLoss(_Loss):
    kind: ClassVar[str] = "matmuls"
    library: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "blocked_loss"

    @property
    def is_preferred(self) -> bool:
        return True

    def run(self, *tensors: Tensor) -> Tensor:
        (*own, members, classes, depth), groups, _ = self.signature.open()
        rows = [*groups, *members]
        shapes = {"hidden": [rows, depth], "weight": [classes, depth]}
        shapes |= {"bias": [classes], "offset": [groups]}
        given: dict[str, Any] = dict.fromkeys(_ORDER)
        for name, x, axes in zip(self.names, tensors, own, strict=True):
            given[name] = layout.grouped(x, axes, shapes.get(name, [rows]), expand=True)
        hidden, summed = given["hidden"], extent(groups) == 1
        wanted = [given[name] is not None and given[name].requires_grad for name in _TRAINED]
        wanted = wanted if kernel.forms_gradients(wanted, summed, hidden.dtype) else [False] * 3
        operands = (given[name] for name in (*_TRAINED, *_BY_ROW))
        loss, *_ = kernel.blocked_loss(*operands, summed, wanted, has_faster_onednn(hidden))
        if not summed and extent(members) != 1:
            loss = layout.grouped(loss, rows, [groups, members]).sum(1)
        return (loss if given["offset"] is None else loss + given["offset"]).to(self.dtype)

    def work(self, term: Term) -> Work:
        loss = Likelihood.of(term)
        trained = [loss.values[name].term if name in loss.values else None for name in _TRAINED]
        wanted = [x is not None and x.requires_grad for x in trained]
        work = _pass(loss, wanted) + Work(loops=2)
        if any(wanted):
            size = sum(x.nbytes for x in trained if x is not None and x.requires_grad)
            work += Work(read=2 * size, loops=1)  # the backward scales the gradients
            if not kernel.forms_gradients(wanted, term.numel == 1, term.operands[0].dtype):
                work += _pass(loss, [False] * 3)
        # Before autograd, the matmuls that it competes with are not yet on oneDNN either.
        is_ahead = has_faster_onednn(term.operands[0]) and not setting.current().differentiable
        return on_onednn(work) if is_ahead else work


def _pass(loss: Likelihood, wanted: Sequence[bool]) -> Work:
    """Of one call of the kernel, whose steps are not fused."""
    hidden, weight = loss.values["hidden"], loss.values["weight"].term
    rows, classes, depth = (hint(extent(axes)) for axes in (loss.rows, loss.classes, loss.depth))
    step = kernel.block_rows(rows, classes, weight.device)
    width = kernel.tile_classes(classes, weight.device)
    blocks, itemsize = -(-rows // step), loss.wide.itemsize
    tiles = blocks * -(-classes // width)
    shapes = [(step, width, depth), (step, depth, width), (width, depth, step)]
    matmuls = [Matmul(tiles, *x) for x, runs in zip(shapes, (True, *wanted), strict=False) if runs]
    is_capped = "cap" in loss.values
    extras = sum(name in loss.values for name in ("bias", "spread", "scale")) + 4 * is_capped
    passes = (4 + extras + (hidden.dtype != loss.wide)) * (1 + any(wanted))
    steps = 36 + 30 * any(wanted) + 70 * is_capped + 2 * passes
    sums = itemsize * depth * (rows * wanted[0] + classes * wanted[1])
    scratch = itemsize * step * classes * (1 + is_capped) + sums
    read = blocks * (len(matmuls) * weight.nbytes + 2 * wanted[1] * itemsize * classes * depth)
    return Work(
        tuple(matmuls),
        operations=steps * rows * classes + _TRANSPOSE * wanted[1] * classes * depth,
        read=read + passes * itemsize * rows * classes,
        written=scratch,
        scratch=scratch,
        calls=12 + 6 * blocks + tiles * passes,
    ) + hidden.relayout([loss.rows, loss.depth], (0, 1))
