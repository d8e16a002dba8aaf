"""`enable()`: Inductor's own compiles run our stages, for frameworks that can name only Inductor.

`torch.compile` and AOTInductor both end in one function of Inductor's, and we stand in for it.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import fx

from eqsat_fx.backend import compiled, split
from eqsat_fx.backend.compilation import tell
from eqsat_fx.backend.messages import log_while_tracing
from eqsat_fx.warning import MOVED


@dataclass
class _Switch:
    """Each of Inductor's graphs is guarded on `position`, so it runs only where it was compiled."""

    position: int = 0
    options: list[Mapping[str, Any] | None] = field(default_factory=lambda: [None])
    """For each position. Equal options share one, and so their graphs. The first is stock."""


_SWITCH = _Switch()


def enable(**options: Any) -> ExitStack:
    """From now on, whatever Inductor compiles is optimized as by `backend="eqsat"` with `options`.

    The result is a context manager that restores the state before this call.
    """
    restore = ExitStack()
    try:
        from eqsat_fx.internals import inductor

        inductor.settings(None, split(options)[1])
        _stand_in()
    except MOVED as error:
        tell("leaves Inductor as it is", error, strict=bool(options.get("strict")))
        return restore
    kept = {k: copy.copy(v) if isinstance(v, list | set) else v for k, v in options.items()}
    if kept not in _SWITCH.options:
        _SWITCH.options.append(kept)
    restore.callback(setattr, _SWITCH, "position", _SWITCH.position)
    _SWITCH.position = _SWITCH.options.index(kept)
    return restore


@cache
def _stand_in() -> None:
    """For the life of the process, since stock graphs need the guard too."""
    from eqsat_fx.backend.handover import is_handed_over
    from eqsat_fx.internals import dynamo, inductor

    def compiler(
        stock: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any], **keywords: Any
    ) -> Any:
        if is_handed_over(keywords.get("config_patches") or {}):
            return stock(module, inputs, **keywords)
        dynamo.guard_on(_SWITCH, "position")
        options = _SWITCH.options[_SWITCH.position]
        if options is None or not isinstance(module, fx.GraphModule):
            return stock(module, inputs, **keywords)
        return compiled(module, inputs, None, options, keywords)

    dynamo.guard_on(_SWITCH, "position")  # outside a compile, this only looks up its names
    dynamo.forget_compiled_code()  # it has no guard
    inductor.replace_compiler(compiler)
    log_while_tracing(lambda backend: _SWITCH.position > 0 and dynamo.is_inductor(backend))
