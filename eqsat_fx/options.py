"""The options that the backend, `optimize` and the command line share.

The rules are imported only when asked for: a compile that hits the cache has no use for egglog.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

from eqsat_fx.rewrites.target import Target

if TYPE_CHECKING:
    from eqsat_fx.extract.cost import Operation
    from eqsat_fx.rewrites.laws.rule import Rule


@dataclass(frozen=True)
class Options:
    rules: Collection[str | Rule] | None = None
    skip: Collection[str | Rule] = ()
    numerics: Literal["exact", "rounding", "fast"] = "rounding"
    cost: Literal["model", "measured"] | Callable[[Operation], float] = "model"
    extraction: Literal["exact", "greedy"] = "exact"
    time_limit: float = 120.0
    node_limit: int = 500_000
    verify: bool = False
    strict: bool = False
    check: bool = True
    target: Target | str | os.PathLike[str] | None = None
    iteration_limit: int = 10_000
    padding: Literal["keep", "zero"] = "keep"
    share_layers: bool | None = None

    @staticmethod
    def of(given: Mapping[str, Any], other_names: Iterable[str] = ()) -> Options:
        """Checks names and values. `other_names` are also worth suggesting for a misspelt one."""
        for name in given:
            if name not in NAMES:
                raise ValueError(_unknown("option", name, [*NAMES, *other_names], NAMES))
        return Options(**given)

    def __post_init__(self) -> None:
        choices = {"numerics": ("exact", "rounding", "fast"), "extraction": ("exact", "greedy")}
        choices |= {"padding": ("keep", "zero")}
        choices |= {} if callable(self.cost) else {"cost": ("model", "measured")}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                spelled = " or ".join(map(repr, allowed)) + " or a function" * (name == "cost")
                raise ValueError(f"{name} must be {spelled}, not {getattr(self, name)!r}")
        for name in ("time_limit", "node_limit", "iteration_limit"):
            limit = getattr(self, name)
            if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit >= 0:
                raise ValueError(f"{name} must be a number of at least 0, not {limit!r}")
        for name in ("verify", "strict", "check"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not isinstance(self.share_layers, bool | None):
            raise ValueError(f"share_layers must be True, False or None, not {self.share_layers!r}")
        if isinstance(self.target, str | os.PathLike):
            object.__setattr__(self, "target", Target.load(self.target))
        if not isinstance(self.target, Target | None):
            raise ValueError(f"target must be a Target or the path of one, not {self.target!r}")
        if self.picks_rules:
            self.selected()

    @property
    def described(self) -> Target | None:
        """The target, which a path has become by now."""
        return self.target if isinstance(self.target, Target) else None

    @property
    def picks_rules(self) -> bool:
        return self.rules is not None or self.skip != ()

    def selected(self) -> list[Rule]:
        """The rules to run, in the catalogue's order."""
        from eqsat_fx.rewrites.rules import RULES

        wanted = RULES if self.rules is None else _expand(self.rules, "rules")
        skipped = _expand(self.skip, "skip")
        return [
            rule
            for rule in dict.fromkeys([*RULES, *wanted])
            if rule in wanted and rule not in skipped and (rule.exact or self.numerics != "exact")
        ]


NAMES = [field.name for field in fields(Options)]
_RETIRED = ("onednn_attention",)
"""Names that stand for no rule. To skip `fuse_attention` in its place would unfuse attention."""


def _expand(names: object, option: str) -> list[Rule]:
    from eqsat_fx.rewrites.rules import RULES, Rule

    names = [names] if isinstance(names, str | Rule) else names
    if not isinstance(names, Collection) or not all(isinstance(x, str | Rule) for x in names):
        raise ValueError(f"{option} must be a list of rules or of their names, not {names!r}")
    rules: list[Rule] = []
    for name in names:
        found = (
            [name]
            if isinstance(name, Rule)
            else [r for r in RULES if name in (r.name, r.family, "all")]
        )
        if not found and name not in _RETIRED:
            families = list(dict.fromkeys(rule.family for rule in RULES))
            known = [*families, *(rule.name for rule in RULES)]
            raise ValueError(_unknown("rule or family", str(name), known, families))
        rules += found
    return rules


def _unknown(kind: str, name: str, known: list[str], listed: list[str]) -> str:
    nearest = difflib.get_close_matches(str(name), known, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(listed)}."
    return f"unknown {kind} {name!r}. {advice}"
