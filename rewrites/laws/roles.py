"""Lines up the axes of a match with those of a pattern's example, by where each occurs."""

from collections import defaultdict
from collections.abc import Mapping

from eqsat_fx.rewrites.conditions import require
from eqsat_fx.rewrites.terms.axes import Axis, leaves
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened

Path = tuple[int, ...]
"""The operand positions that lead from the root of a pattern to one of its places."""
Role = frozenset[tuple[Path, bool]]
"""The places whose value has an axis (False), and those whose operator couples it (True)."""


def roles_in(values: Mapping[Path, Indexed], inner: Mapping[Path, Opened]) -> dict[Axis, Role]:
    roles = defaultdict(set)
    for path in sorted(values):
        for axis in values[path].axes:
            roles[axis].add((path, False))
        for axis in leaves(inner[path].coupled) if path in inner else ():
            roles[axis].add((path, True))
    return {axis: frozenset(role) for axis, role in roles.items()}


def assigned(actual: Mapping[Axis, Role], model: Mapping[Axis, Role]) -> dict[Axis, list[Axis]]:
    """For each axis of the example, the axes of the match that play its role."""
    by_role: dict[Role, list[Axis]] = {role: [] for role in model.values()}
    for axis, role in actual.items():
        # An axis that fewer values have is one along which the others are broadcast.
        fitting = [r for r in by_role if role <= r and not any(couples for _, couples in r - role)]
        require(fitting, "the program has an axis that the example lacks")
        by_role[min(fitting, key=len)].append(axis)
    own: dict[Axis, list[Axis]] = {}
    for role, axes in by_role.items():
        first, *others = (axis for axis in model if model[axis] == role)
        own |= {axis: [axes.pop()] if axes else [] for axis in reversed(others)}
        own[first] = axes
    return own
