"""The rules, one module for each family, and the order in which they run."""

from typing import NamedTuple

from eqsat_fx.rewrites.laws.rule import Rule
from eqsat_fx.rewrites.modules import modules_of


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

RULES: tuple[Rule, ...] = tuple(
    value
    for module in modules_of(__name__)
    for value in vars(module).values()
    if isinstance(value, Rule)
)
