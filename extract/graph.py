"""An e-graph with costs, as plain data, and what extraction selects from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class ENode(NamedTuple):
    """One way to compute `eclass` from the e-classes `children`, at a finite cost of at least 0."""

    eclass: int
    children: tuple[int, ...]
    cost: float
    label: str = ""


@dataclass(frozen=True)
class CostGraph:
    """The e-nodes to choose from, and the e-classes that must be computed."""

    nodes: Sequence[ENode]
    roots: Sequence[int]


@dataclass(frozen=True)
class Selection:
    """An acyclic choice of e-nodes.

    `choices` maps each e-class that the roots reach, children first, to an index in
    `CostGraph.nodes`. `cost` counts each chosen node once. `optimal` says that the solver proved
    that no choice is cheaper.
    """

    choices: dict[int, int]
    cost: float
    optimal: bool


class NoAcyclicChoiceError(ValueError):
    """Every way to compute a root is cyclic or needs an e-class that has no node."""

    def __init__(self, root: int | str) -> None:
        super().__init__(root)
        self.root = root

    def __str__(self) -> str:
        return (
            f"no acyclic choice: every way to compute root e-class {self.root!r} "
            "has a cycle or needs an e-class with no node"
        )


class SolverError(RuntimeError):
    """HiGHS failed on a problem that has a solution."""
