"""The rules, one module for each family, and the order in which they run."""

from typing import NamedTuple

from eqsat_fx.rewrites.rule import Rule
from eqsat_fx.rewrites.rules import (
    activation,
    algebra,
    attention,
    attention_backward,
    batch,
    concat,
    epilogue,
    flex,
    fold,
    narrow,
    noop,
    onednn,
    relative,
    softmax,
    store,
)


class Phase(NamedTuple):
    """Runs until nothing changes, or for `iterations`."""

    name: str
    iterations: int

    @property
    def searches(self) -> tuple[str, ...]:
        """Normal forms are kept up in every later phase."""
        return (
            ("views",)
            if self.name == "views"
            else tuple({"views": 0, "normalise": 0, self.name: 0})
        )


SCHEDULE = (
    Phase("views", 4),
    Phase("normalise", 24),
    Phase("recognise", 40),
    Phase("batch", 60),
    Phase("narrow", 64),
    Phase("siblings", 24),
    Phase("algebra", 12),
    Phase("kernels", 16),
)

_MODULES = (
    noop,
    concat,
    batch,
    softmax,
    attention,
    attention_backward,
    flex,
    algebra,
    relative,
    activation,
    narrow,
    fold,
    store,
    epilogue,
    onednn,
)
RULES: tuple[Rule, ...] = tuple(
    value for module in _MODULES for value in vars(module).values() if isinstance(value, Rule)
)
