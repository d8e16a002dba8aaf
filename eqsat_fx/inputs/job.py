"""What the optimizer is given."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import fx

from eqsat_fx.rewrites.setting import DEAD, Count

MASK_LENGTHS = "eqsat_mask_lengths"
"""In the `meta` of the output of a forward graph whose layers are shared."""
Stage = Literal["forward", "joint", "inference"]
_DECOMPOSED = re.compile(r"interpolate|_?upsample.*|inverse|linalg_inv(\.default)?")


@dataclass(frozen=True)
class Job:
    """A graph whose nodes carry fake example values, and what is going to happen to it."""

    module: fx.GraphModule
    stage: Stage
    """A forward graph has yet to go through autograd. A joint one holds its backward."""
    for_inductor: bool = False
    portable: bool = True
    """The result may call torch's own operators only."""
    frozen: Mapping[str, object] = field(default_factory=dict)
    """The input nodes whose values never change: their names, and those values."""
    may_wait: bool = True
    """False under CUDA graphs, where the host cannot wait for the device."""
    may_redraw: bool = True
    """False where dropout must draw the numbers that it would as written."""
    is_whole: bool = True
    """False for a part of a call, whose outputs a later part reads."""
    is_preliminary: bool = False
    """A forward graph that is not trained. It only gets the laws that decompositions would hide."""
    grad_enabled: bool = True
    """The mode in which a forward graph is entered."""
    weights: Collection[str] = ()
    """The names of inputs that belong to the model, where no compile is there to tell."""
    examples: Mapping[str, object] = field(default_factory=dict)
    """The real values of the inputs, by name, where a prediction is for one call."""
    dead: float = DEAD
    """The share of rows that a mask discards, where no example tells."""
    copies: Mapping[int, int] = field(default_factory=dict)
    """For each zone of the graph that stands for the copies of a layer, their number."""
    counts: Mapping[Any, Count] = field(default_factory=dict)
    mask_lengths: Collection[Any] = ()
    """What the graph around a shared layer knows: its counts of live rows, and its masks."""

    @property
    def has_gradients(self) -> bool:
        """Autograd records its result."""
        return self.stage == "forward" and self.grad_enabled


def decomposed(graph: fx.Graph) -> set[str]:
    """The nodes whose operators the joint stage would see only in pieces."""
    calls = (x for x in graph.nodes if x.op.startswith("call"))
    return {
        x.name for x in calls if _DECOMPOSED.fullmatch(getattr(x.target, "__name__", str(x.target)))
    }
