"""The rules, one module for each family, and the order in which they run."""

from eqsat_fx.rewrites.laws.rule import Rule
from eqsat_fx.rewrites.modules import modules_of

NORMAL_FORMS = ("views", "normalise")
"""These phases run first, and then beside every other."""
SCHEDULE = (*NORMAL_FORMS, "recognise", "rows", "batch", "narrow", "siblings", "algebra", "kernels")
"""One round. Rounds repeat until nothing changes, so the order matters to speed alone."""
PRELIMINARY = (*NORMAL_FORMS, "narrow", "algebra")
"""The round for an inference graph that is yet to be decomposed, and is optimized again then."""
AFTER = {"rows": "recognise"}
"""A phase that analyses the whole program waits until another has had its first turn."""

RULES: tuple[Rule, ...] = tuple(
    value
    for module in modules_of(__name__)
    for value in vars(module).values()
    if isinstance(value, Rule)
)
for _rule in RULES:
    if _rule.phase not in SCHEDULE:
        raise ValueError(f"{_rule.name} has the phase {_rule.phase!r}. Choose from {SCHEDULE}")
