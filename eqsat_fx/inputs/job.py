"""What the optimizer is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import fx

Stage = Literal["forward", "joint", "inference"]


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

    @property
    def has_gradients(self) -> bool:
        """Autograd records its result."""
        return self.stage == "forward" and self.grad_enabled
