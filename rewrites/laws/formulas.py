"""Prints a traced function as one expression."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from eqsat_fx.rewrites.tracing import Recorded, Trace

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mm": "@", "bmm": "@", "eq": "=="}
_PREFIX = {"neg": "-", "bitwise_not": "~"}
_LONGEST = 200


def formula(
    trace: Trace, names: Sequence[str] = (), numbers: Mapping[float, str] | None = None
) -> str:
    """The arguments are called `names`, or a, b and so on. Flags and dtypes are left out."""
    texts = {id(x): chr(ord("a") + i) for i, x in enumerate(trace.inputs)}
    texts.update(zip(map(id, trace.inputs), names))
    infix: set[int] = set()

    def spelled(value: object, bound: bool = False) -> str:
        if isinstance(value, list | tuple):
            items = ", ".join(map(spelled, value))
            return items if len(value) == 1 else f"[{items}]"
        if not isinstance(value, Tensor):
            return next(
                (name for n, name in (numbers or {}).items() if repr(n) == repr(value)), str(value)
            )
        text = texts.get(id(value), "?")
        return f"({text})" if bound and id(value) in infix else text

    def called(call: Recorded) -> str:
        name = call.target.overloadpacket.__name__.lstrip("_")
        args = [x for x in call.args if isinstance(x, Tensor | float | list) or type(x) is int]
        name, args = ("sub", args[::-1]) if name == "rsub" and len(args) == 2 else (name, args)
        if name in _INFIX and len(args) == 2 and not call.kwargs:
            infix.add(id(call.result))
            return f" {_INFIX[name]} ".join(spelled(x, bound=True) for x in args)
        if name in _PREFIX:
            return _PREFIX[name] + spelled(args[0], bound=True)
        return (
            spelled(args[0])
            if name == "scalar_tensor"
            else f"{name}({', '.join(map(spelled, args))})"
        )

    for call in trace.calls:
        text = called(call)
        text = text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"
        if isinstance(call.result, list | tuple):
            texts.update((id(x), f"{text}[{i}]") for i, x in enumerate(call.result))
        else:
            texts[id(call.result)] = text
    return spelled(trace.result)
