"""Contractions that also do the elementwise work after them: `addmm`, and our Triton kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from eqsat_fx.kernels.epilogues import Epilogue, Problem, parse
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.operators.constants import Pick
from eqsat_fx.rewrites.operators.contraction import Contract, Plan
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.axes import Axis, Signature, extent, leaves
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work

PREFERENCE = 0.95
"""The kernel is offered only once it has proved no slower than the library, so its matmul is priced
at this fraction of the library's: enough to outweigh the margin that every new term is charged."""


def has_kernel(product: Term) -> bool:
    known = setting.current()
    return not known.portable and known.target.on(product.device).has("triton", product.dtype)


@dataclass(frozen=True)
class Accumulator(Operator):
    """A product that a kernel could hold in registers. Only these start an epilogue."""

    runnable: ClassVar[bool] = False
    library: ClassVar[bool] = True
    product: Operator

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.product.facts(operands)

    def run(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return self.product.run(a, b)


@dataclass(frozen=True)
class Tiled(Operator):
    """Takes x, the weights and the extra operands, and lays its results out as (batch, m, n)."""

    kind: ClassVar[str] = "matmuls"
    library: ClassVar[bool] = True
    signature: Signature
    """Its first three lists are the axes of batch, m and n, and those of the operands follow."""
    products: int

    @staticmethod
    def signed(plan: Plan, operands: Sequence[Indexed]) -> Signature:
        return Signature.of([*plan[:3], *(x.axes for x in operands)], plan.result, plan.k)

    def opened(self, operands: Sequence[Term]) -> tuple[Plan, list[Indexed]]:
        (batch, m, n, *axes), _, k = self.signature.open()
        return Plan(batch, m, n, k), list(map(Indexed, operands, axes))

    def matrices(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        (batch, m, n, *axes), _, k = self.signature.open()
        lead = [batch] if batch else []
        groups = [[m, k], *[[k, n]] * self.products, *[[m, n]] * len(tensors)]
        return [
            layout.grouped(x, axes[i], [*lead, *groups[i]], expand=i <= self.products)
            for i, x in enumerate(tensors)
        ]

    def contractions(self, term: Term) -> list[Work]:
        """What each product takes in the library, its backward pass included."""
        plan, (x, *others) = self.opened(term.operands)
        op = Contract(self.signature)
        products = [op.built([x, w], plan.result, plan.k).term for w in others[: self.products]]
        return [product.op.work(product) for product in products]


@dataclass(frozen=True)
class AddMatmul(Tiled):
    """`scale * (x @ w) + bias`, as `addmm` or `baddbmm`."""

    fusible: ClassVar[bool] = True
    """`work` already counts the pass over the result that a reader's loop would have shared."""
    scale: float

    @property
    def name(self) -> str:
        return "addmm"

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, self.signature.numel)

    def run(self, *tensors: torch.Tensor) -> torch.Tensor:
        x, w, bias = self.matrices(tensors)
        if x.dim() == 3:
            return torch.baddbmm(bias, x, w, alpha=self.scale)
        return torch.addmm(bias.squeeze(0) if self._adds_row() else bias, x, w, alpha=self.scale)

    def _adds_row(self) -> bool:
        batch, _, n, *_, bias = self.signature.operands
        return not batch and bias == n

    def work(self, term: Term) -> Work:
        """cuBLAS adds a row as it stores. Otherwise the library first fills the result with it."""
        (product,), size = self.contractions(term), term.nbytes
        loop = Work((), hint(term.numel), size + term.operands[2].nbytes, size, loops=1)
        work = product + loop if term.requires_grad else product
        if term.device.type != "cpu" and self._adds_row():
            return work
        # The fill costs as much as Inductor's loop, but less than a call of `add` from Python.
        return work + replace(loop, loops=setting.current().for_inductor)


@dataclass(frozen=True)
class MatmulEpilogue(Tiled):
    """Gives each value that `epilogue` stores. The rebuild drops the stores that nothing reads."""

    epilogue: str
    results: tuple[str, ...]
    """The stores that the kernel is priced with. Any other is paid for by its `Store` term."""

    @property
    def name(self) -> str:
        return "matmul_epilogue"

    @staticmethod
    def ordered(plan: Plan) -> list[Axis]:
        """The axes of each result."""
        return plan.result

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.derived(operands, 1)._replace(dtype=None)

    def run(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, *others = self.matrices(tensors)
        weights, extras = others[: self.products], others[self.products :]
        return tuple(torch.ops.eqsat.matmul_epilogue(x, weights, extras, self.epilogue))

    def work(self, term: Term) -> Work:
        x, epilogue = term.operands[0], parse(self.epilogue)
        numel, work = hint(self.signature.numel), Work()
        for product in self.contractions(term):
            own, *backward = product.matmuls
            matmuls = own._replace(k=int(own.k * PREFERENCE)), *backward
            work += replace(product, matmuls=matmuls, read=product.read * PREFERENCE)
        stored = sum(numel * epilogue.dtype_of(name, x.dtype).itemsize for name in self.results)
        work += Work(
            read=sum(e.nbytes for e in term.operands[1 + self.products :]),
            written=stored - self.products * numel * x.dtype.itemsize,
        )
        shared = self.products - 1
        work += Work(read=-shared * x.nbytes * PREFERENCE, calls=-shared)
        return work + Work(read=stored, loops=1) if term.requires_grad else work

    def problem(self, term: Term) -> Problem:
        plan, (x, *others) = self.opened(term.operands)
        weights, extras = others[: self.products], others[self.products :]
        dense = [(x, plan.k), *((w, plan.n) for w in weights)]
        return Problem(
            str(parse(self.epilogue).storing(*self.results)),
            x.dtype,
            term.device,
            tuple(hint(extent(axes)) for axes in plan),
            tuple(value.axes[-1] not in leaves(axes) for value, axes in dense),
            tuple((e.dtype, tuple(map(e.varies_along, plan[:3]))) for e in extras),
        )


@dataclass(frozen=True)
class Store(Pick):
    """One value of an epilogue. An intermediate costs a write, so extraction weighs each."""

    fusible: ClassVar[bool] = True
    """It leaves its readers no loop to pay for: a chain ends only where a loop would have."""
    is_extra: bool

    def work(self, term: Term) -> Work:
        return Work(written=term.nbytes * self.is_extra)


@dataclass(frozen=True)
class Product(Pick):
    """The result of a kernel without an epilogue. Its readers pay for their own loop."""


def add_matmul(plan: Plan, x: Indexed, w: Indexed, bias: Indexed, scale: float = 1) -> Indexed:
    op = AddMatmul(Tiled.signed(plan, [x, w, bias]), 1, scale)
    return Indexed(Term(op, [x.term, w.term, bias.term]), plan.result)


def matmul_epilogue(
    plan: Plan,
    operands: Sequence[Indexed],
    products: int,
    epilogue: Epilogue,
    storable: Sequence[str],
    kind: Callable[..., MatmulEpilogue] = MatmulEpilogue,
) -> tuple[Term[MatmulEpilogue], dict[str, Indexed]]:
    """The kernel, and a term for each of its values that is `storable`."""
    trains = any(x.term.requires_grad for x in operands)
    results = epilogue.storing(*epilogue.stores, *epilogue.checkpoints * trains).stores
    whole = epilogue.storing(*storable, *results)
    op = kind(Tiled.signed(plan, operands), products, str(whole), results)
    kernel, values = Term(op, [x.term for x in operands]), {}
    for i, name in enumerate(storable):
        dtype = epilogue.dtype_of(name, operands[0].dtype)
        place = i, op.signature.numel, dtype
        store = Store(*place, name not in results) if epilogue.steps else Product(*place)
        values[name] = Indexed(Term(store, [kernel]), op.ordered(plan))
    return kernel, values
