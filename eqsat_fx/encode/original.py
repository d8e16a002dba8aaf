"""The term that keeps a node of the program as it is."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import fx

from eqsat_fx.rewrites.attention.partial import Partial
from eqsat_fx.rewrites.terms.sizes import hint, shape_of
from eqsat_fx.rewrites.terms.tensors import is_plain, tensors_in
from eqsat_fx.rewrites.terms.term import Facts, Matmul, Operator, Term, Work
from eqsat_fx.rewrites.tracing import Recorded, Trace


@dataclass(eq=False)
class Original(Operator):
    """A node as written. Its operands are its inputs, then whatever else must run before it."""

    kind: ClassVar[str] = "other operators"

    node: fx.Node
    known: Facts
    parts: list[Term] = field(default_factory=list)
    """The terms that it was translated to, which it costs as much as."""
    weight: object = None
    """The value of a frozen input, or a tuple of those of the copies that it stands for."""
    is_parameter: bool = False
    """It belongs to the model, and not to the call."""
    trace: Trace | None = None
    """Its matmuls count even if it has no terms, as when it writes in place."""

    @property
    def name(self) -> str:
        return "original"

    def facts(self, operands: Sequence[Term]) -> Facts:
        return self.known

    def priced_as(self, term: Term) -> list[Term]:
        if not self.parts and term.definition is term:
            return [term]
        # A call of the fused kernel is translated with the masks that it only implies.
        is_fused = any(isinstance(x.op, Partial) for x in self.parts)
        return [x for x in self.parts if x.op.library or not is_fused]

    def work(self, term: Term) -> Work:
        if not self.node.op.startswith("call") or self.node.target is operator.getitem:
            return Work()
        matmuls = tuple(filter(None, map(_matmul, self.trace.calls if self.trace else ())))
        return Work(matmuls, read=term.nbytes, written=term.nbytes, loops=bool(term.dtype))


def _matmul(call: Recorded) -> Matmul | None:
    name, given = call.target.overloadpacket.__name__, tensors_in(call.args)
    if name not in ("mm", "addmm", "bmm", "baddbmm") or not all(map(is_plain, given)):
        return None
    *batch, m, k = map(hint, shape_of(given[-2]))
    return Matmul(math.prod(batch), m, hint(shape_of(given[-1])[-1]), k)
