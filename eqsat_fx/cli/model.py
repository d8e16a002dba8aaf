"""A model as the commands get it, wherever it came from."""

from dataclasses import dataclass, field
from typing import Any

from eqsat_fx.api.optimizing import Program
from eqsat_fx.inputs.exported import Examples


@dataclass(frozen=True)
class Model:
    name: str
    program: Program
    examples: Examples | None
    dynamic_shapes: Any = None
    extra_files: dict[str, Any] = field(default_factory=dict)
    """What an archive holds beside its program."""
