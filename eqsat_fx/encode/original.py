"""The term that keeps a node of the program as it is."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import fx

from eqsat_fx.rewrites.attention.partial import Partial
from eqsat_fx.rewrites.terms.term import Facts, Operator, Term, Work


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
        return Work(read=term.nbytes, written=term.nbytes, loops=bool(term.dtype))
