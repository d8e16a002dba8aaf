"""An equality-saturation optimizer for PyTorch: `torch.compile(model, backend="eqsat")`."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eqsat_fx.api.explaining import explain
    from eqsat_fx.api.exploring import explore
    from eqsat_fx.api.optimizing import Result, optimize
    from eqsat_fx.backend import reports
    from eqsat_fx.backend.enabling import enable
    from eqsat_fx.kernels.cpu.native.buffers import release_memory
    from eqsat_fx.report import Report
    from eqsat_fx.rewrites.laws.equations import rule
    from eqsat_fx.rewrites.laws.trials import FalseRuleError
    from eqsat_fx.rewrites.target import Target
    from eqsat_fx.rewrites.target.local import local_target
    from eqsat_fx.warning import OptimizationWarning

# Loaded on first use, so that the command line starts without torch.
_HOMES = {
    "FalseRuleError": "rewrites.laws.trials",
    "OptimizationWarning": "warning",
    "Report": "report",
    "Result": "api.optimizing",
    "Target": "rewrites.target",
    "enable": "backend.enabling",
    "explain": "api.explaining",
    "explore": "api.exploring",
    "local_target": "rewrites.target.local",
    "optimize": "api.optimizing",
    "release_memory": "kernels.cpu.native.buffers",
    "reports": "backend",
    "rule": "rewrites.laws.equations",
}
__all__ = [
    "FalseRuleError",
    "OptimizationWarning",
    "Report",
    "Result",
    "Target",
    "enable",
    "explain",
    "explore",
    "local_target",
    "optimize",
    "release_memory",
    "reports",
    "rule",
]


class _Checkout:
    """Finds `rewrites` and `extract` beside this folder, where a clone has them.

    Python started in a clone imports the clone's `eqsat_fx`, whatever is installed.
    """

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        is_ours = name in (f"{__name__}.rewrites", f"{__name__}.extract")
        return PathFinder.find_spec(name, [str(Path(__file__).parents[1])]) if is_ours else None


if not Path(__file__).with_name("rewrites").is_dir():
    sys.meta_path.insert(0, _Checkout)  # type: ignore[arg-type]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
