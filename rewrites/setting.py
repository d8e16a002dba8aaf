"""What rules and operators may know about the graph in hand, beyond the terms they are given."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from eqsat_fx.rewrites.target.description import Target, reference

DEAD = 0.4


class Count(NamedTuple):
    """A size that depends on data: how many of `rows` rows are live."""

    rows: int | sympy.Expr
    share: float
    """The part of them that costs assume."""
    most: float
    """The part that they assume at worst."""


@dataclass(frozen=True)
class Setting:
    shape_env: ShapeEnv | None = None
    differentiable: bool = False
    """Autograd has yet to run on the result: the forward stage."""
    has_backward: bool = False
    """The graph holds its own backward pass."""
    translating: bool = False
    """Terms are being built to mirror and price the program, so views stay as written."""
    rounding: bool = True
    """Identities over the reals are allowed."""
    accurate: bool = True
    """Only where floats obey them about as well as they compute the program as written."""
    portable: bool = True
    """The result must run with torch alone, so it may not call this package's operators."""
    for_inductor: bool = False
    """Inductor compiles the result."""
    freezing: bool = False
    """What depends on frozen weights alone is computed once."""
    channels_last: bool = False
    """Inductor is going to lay images out so, for the convolutions on a CPU that it runs."""
    may_wait: bool = True
    """The host may wait for the device, which a CUDA graph cannot record."""
    may_redraw: bool = True
    """A dropout may draw other numbers than eager's."""
    foreign: frozenset[object] | None = frozenset()
    """The unknown operators that get terms, since a rule's pattern holds them. None means all."""
    dead: float = DEAD
    """Costs take this part of the rows to be dead under one mask, and 1/n of it under n joined."""
    counts: dict[sympy.Symbol, Count] = field(default_factory=dict, compare=False)
    analyses: dict[type, Any] = field(default_factory=dict, compare=False)
    """Those of the whole program, by their class."""
    target: Target = reference("cpu")  # noqa: RUF009
    hints: dict[sympy.Expr, int] = field(default_factory=dict, compare=False)
    traces: dict[Hashable, Any] = field(default_factory=dict, compare=False)
    """What functions did on fake tensors, so that repeated layers are traced once."""

    @property
    def can_store(self) -> bool:
        """Inductor can be told to write a value out. Autograd knows no such operator."""
        return self.for_inductor and not self.differentiable


_CURRENT: ContextVar[Setting] = ContextVar("eqsat_fx_setting", default=Setting())  # noqa: B039


def current() -> Setting:
    return _CURRENT.get()


@contextmanager
def applied(setting: Setting) -> Iterator[None]:
    """Makes `setting` current. Fake tensors consult size hints in here, and leave no guard."""
    token = _CURRENT.set(setting)
    try:
        with setting.shape_env.suppress_guards() if setting.shape_env else nullcontext():
            yield
    finally:
        _CURRENT.reset(token)
