"""An equality-saturation optimizer for PyTorch: `torch.compile(model, backend="eqsat")`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eqsat_fx.api import Result, optimize
    from eqsat_fx.backend import reports
    from eqsat_fx.explaining import explain
    from eqsat_fx.pipeline import OptimizationWarning
    from eqsat_fx.report import Report

# Loaded on first use, so that the command line starts without torch.
_HOMES = {
    "OptimizationWarning": "pipeline",
    "Report": "report",
    "Result": "api",
    "explain": "explaining",
    "optimize": "api",
    "reports": "backend",
}
__all__ = ["OptimizationWarning", "Report", "Result", "explain", "optimize", "reports"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
