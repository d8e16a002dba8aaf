"""The modules that a function refers to. `torch.export` would take their weights for constants."""

import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from torch import nn

_Named = tuple[str, object]
_BARE = nn.Module()


def modules_of(function: Callable[..., Any]) -> dict[str, nn.Module]:
    """Each under the name that the code has for it, if a module can have an attribute so named."""
    found: dict[str, nn.Module] = {}
    own = _unwrapped(function)
    pending, seen = deque[_Named]([("model", own), ("model", function)]), dict[int, object]()
    home, words = getattr(own, "__globals__", None), set[str]()
    while pending:
        name, value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, nn.Module):
            name = name if name.isidentifier() and name != "self" else "model"
            names = (f"{name}_{i}" if i else name for i in count())
            found[next(x for x in names if x not in found and not hasattr(_BARE, x))] = value
        elif isinstance(value, types.FunctionType):
            used = list(_words(value.__code__)) if value.__globals__ is home else []
            words.update(used)
            pending += [(x, value.__globals__[x]) for x in used if x in value.__globals__]
            pending += _captured(value)
        else:
            pending += _parts(name, value, words)
    inner = {x for module in found.values() for x in module.modules() if x is not module}
    return {name: module for name, module in found.items() if module not in inner}


def _unwrapped(function: Any) -> Any:
    """The user's own function. Globals are followed in its file alone, and not into libraries."""
    for wrapped in ("__wrapped__", "func", "__func__"):
        if hasattr(function, wrapped):
            return _unwrapped(getattr(function, wrapped))
    return function if isinstance(function, types.FunctionType) else type(function).__call__


def _words(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that it names."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _words(inner)


def _captured(function: types.FunctionType) -> Iterator[_Named]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            yield name, cell.cell_contents
    yield from (("model", x) for x in function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()


def _parts(name: str, value: object, words: set[str]) -> list[_Named]:
    if isinstance(value, types.MethodType):
        return [(name, value.__func__), (name, value.__self__)]
    if isinstance(value, partial):
        return [(name, x) for x in (value.func, *value.args)] + list(value.keywords.items())
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [(name, x) for x in items if callable(x)]
    if isinstance(value, type | types.ModuleType):
        return []
    attributes = getattr(value, "__dict__", {})
    return [(word, x) for word, x in attributes.items() if word in words]
