"""The terms of our C++ matmul. It has no gradient, so it comes after autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch

from eqsat_fx.kernels.epilogues import FLOATS, Epilogue, parse
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.operators.contraction import Plan
from eqsat_fx.rewrites.operators.epilogue import MatmulEpilogue, matmul_epilogue
from eqsat_fx.rewrites.operators.native import has_native
from eqsat_fx.rewrites.operators.pointwise import steps_of
from eqsat_fx.rewrites.target.description import THIN_ROWS
from eqsat_fx.rewrites.terms.axes import extent
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Matmul, Term, Work

LEAST_WORK = 1 << 17
"""Multiplications that may pay for a call."""
_SURE = 2
"""The least lead over torch in half precision, whose rate is known only within such a factor."""
_IN_A_MODEL = 1.05
"""Rates are timed on one layer. Among many, ours gains by fetching ahead what is not in a cache."""
_CALLS = 3
"""A call from Python, in those of a library kernel."""
_PACKING = 8
"""Copying the weights into panels takes as long as multiplying so many rows."""
_SLOWEST_STEP = 26
"""In additions. No function of ours takes much longer than a sigmoid."""
HANDLING, _TIMED_DEPTH = 3, 768
"""Moving an element from its tile to the result, in additions. The timed rates hold that for sums
of the second length, so only shorter ones are charged."""
_STRIP = 64
"""A tile's columns. A narrower tile takes as long to handle."""


def has_native_matmul(product: Term, plan: Plan) -> bool:
    known, size = setting.current(), plan.matmul
    rates = known.target.on(product.device).rates
    if rates.native is None or product.dtype not in FLOATS or known.differentiable:
        return False
    is_ahead = product.dtype == torch.float32 or rates.native >= _SURE * rates.matmul(product.dtype)
    is_large = size.batch * size.m * size.n * size.k >= LEAST_WORK
    return is_ahead and is_large and has_native("product", product)


def _lead(rows: float, dtype: torch.dtype) -> float:
    """Over torch's matmul, whose copy of the weights counts the more the fewer rows there are."""
    rates = setting.current().target.rates
    assert rates.native is not None
    thin = min(THIN_ROWS / max(rows, 1), 1)
    alone = thin * (rates.native_thin or rates.native) + (1 - thin) * rates.native
    return _IN_A_MODEL * alone / rates.matmul(dtype)


@dataclass(frozen=True)
class NativeMatmul(MatmulEpilogue):
    is_own: ClassVar[bool] = True
    is_packed: bool = False
    """The weights are frozen, so freezing copies them into panels once."""

    def run(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, *others = self.matrices(tensors)
        weights, extras = others[: self.products], others[self.products :]
        columns = weights[0].size(-1) if self.is_packed else None
        weights = [torch.ops.eqsat.packed_weight(w) if self.is_packed else w for w in weights]
        return tuple(torch.ops.eqsat.fused_matmul(x, weights, extras, self.epilogue, columns))

    def work(self, term: Term) -> Work:
        plan, (x, *others) = self.opened(term.operands)
        work = self.kernel_work(term, plan.matmul)
        work += x.relayout([plan.batch, plan.m, plan.k], (1, 2))
        for w in [] if self.is_packed else others[: self.products]:
            work += w.relayout([plan.batch, plan.k, plan.n], (1, 2))
        return work

    def kernel_work(self, term: Term, size: Matmul) -> Work:
        numel, lanes = hint(self.signature.numel), setting.current().target.vector_bytes // 4
        rate = _lead(size.m, term.operands[0].dtype) * (
            1 + self.is_packed * _PACKING / max(size.m, THIN_ROWS)
        )
        steps = [step.function for step in parse(self.epilogue).steps.values()]
        each: float = sum(min(steps_of(name), _SLOWEST_STEP) for name in steps)
        each += HANDLING * max(1 - size.k / _TIMED_DEPTH, 0) * max(_STRIP / max(size.n, 1), 1)
        stored = [parse(self.epilogue).dtype_of(x, term.operands[0].dtype) for x in self.results]
        return Work(
            (size._replace(n=-(-size.n // lanes) * lanes, rate=rate),) * self.products,
            operations=numel * each,
            read=sum(operand.nbytes for operand in term.operands),
            written=numel * sum(x.itemsize for x in stored),
            calls=_CALLS,
        )


def native_matmul(
    plan: Plan,
    operands: Sequence[Indexed],
    products: int,
    epilogue: Epilogue,
    storable: Sequence[str],
    kind: Callable[..., NativeMatmul] = NativeMatmul,
) -> dict[str, Indexed]:
    """A term for each of the kernel's values that is `storable`."""
    dtypes = {x.dtype for x in operands} | {step.dtype for step in epilogue.steps.values()}
    own = operands[0].dtype
    require(dtypes <= {own, torch.float32, torch.bool}, "a step is in another half precision")
    are_frozen = own == torch.float32 and all(
        w.term.facts.frozen for w in operands[1 : 1 + products]
    )
    is_batched = kind is NativeMatmul and plan.batch  # a convolution's images share its filters
    is_matrix = not is_batched and isinstance(extent(plan.n), int)
    kind = partial(kind, is_packed=setting.current().freezing and are_frozen and is_matrix)
    return matmul_epilogue(plan, operands, products, epilogue, storable, kind)[1]
