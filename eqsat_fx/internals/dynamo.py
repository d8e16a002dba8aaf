"""The private names that the backend needs of Dynamo."""

import traceback
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import fx


def on_logger_call(
    is_ours: Callable[[object], bool], handle: Callable[[Any, list[Any]], bool]
) -> None:
    """While Dynamo traces for our backend, offers `handle` each logger's method with its arguments.

    A call that it takes is left out of the graph. Any other ends the graph, as ever.
    """
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    usual = LoggingLoggerVariable.call_method

    def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        backend = getattr(tx.output.compiler_fn, "compiler_fn", tx.output.compiler_fn)
        if is_ours(backend) and not kwargs and all(x.is_python_constant() for x in args):
            if handle(getattr(logger.value, name, None), [x.as_python_constant() for x in args]):
                return ConstantVariable.create(None)
        return usual(logger, tx, name, args, kwargs)

    LoggingLoggerVariable.call_method = call_method  # type: ignore[method-assign, assignment]


def is_inductor(backend: object) -> bool:
    return getattr(backend, "__name__", None) in ("inductor", "aotinductor")


def forget_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


def _translator() -> Any:
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)


def compiling_code() -> CodeType | None:
    """That of the frame which Dynamo is compiling."""
    return translator.f_code if (translator := _translator()) else None


def guard_on(owner: object, attribute: str) -> None:
    """Has Dynamo compile this frame again once the attribute, a constant, has changed."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource

    if (translator := _translator()) and torch._guards.TracingContext.try_get():
        name = translator.output.install_global_by_id("__eqsat", owner)
        source = AttrSource(GlobalSource(name), attribute)
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


def graph_break(module: fx.GraphModule) -> tuple[str, str] | None:
    """The line and the reason of the break that ends the graph, if one does."""
    why = getattr(module, "compile_subgraph_reason", None)
    if why is None or not why.graph_break:
        return None
    places = [f"{Path(x.filename).name}:{x.lineno}" for x in why.user_stack] or ["an unknown line"]
    return places[-1], why.reason.strip().partition("\n")[0]


def is_whole_call(module: fx.GraphModule) -> bool:
    """True if the graph is all that a compiled function does, so that its caller gets the outputs.

    A graph that ends at a break says so. One that follows a break, or is that of an inner function,
    has the user's code on the stack between it and the wrapper that `torch.compile` made.
    """
    if graph_break(module):
        return False
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    files = [x.co_filename for x in takewhile(lambda x: x.co_name != "compile_wrapper", codes)]
    callers = takewhile(lambda name: Path(name).name != "convert_frame.py", reversed(files))
    own = Path(torch.__file__).parent
    return not _translator() or all(Path(name).is_relative_to(own) for name in callers)


def makes_all_dynamic() -> bool:
    """True under `dynamic=True`. Otherwise only what has changed before is symbolic."""
    return not torch._dynamo.config.assume_static_by_default


def let_floats_vary(symbols: set[str]) -> None:
    from torch._dynamo.symbolic_convert import TensorifyState

    TensorifyState.force_specializations -= symbols


def is_of_submodule(node: fx.Node) -> bool:
    return node.op == "placeholder" and "_modules_" in node.name


def is_control_flow(error: Exception) -> bool:
    """True for what a compiler raises to have Dynamo trace again, or leave the frame alone."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def is_checkpoint(node: fx.Node) -> bool:
    return node.op == "call_function" and str(node.target) == "tag_activation_checkpoint"


def has_policy(body: fx.GraphModule) -> bool:
    """True for the body of a selective checkpoint."""
    return "_checkpoint_context_fn" in body.meta


def forget_unbound_sizes() -> None:
    """A failed trace may leave symbols that no node binds, for which the next is blamed."""
    mode = torch._guards.detect_fake_mode()
    if mode and mode.shape_env:
        mode.shape_env.pending_fresh_unbacked_symbols.clear()
