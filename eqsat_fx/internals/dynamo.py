"""The private names that the backend needs of Dynamo."""

from collections.abc import Callable
from typing import Any


def on_logger_call(backend: object, handle: Callable[[Any, list[Any]], bool]) -> None:
    """While Dynamo traces for `backend`, offers `handle` each logger's method with its arguments.

    A call that it takes is left out of the graph. Any other ends the graph, as ever.
    """
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    usual = LoggingLoggerVariable.call_method

    def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_ours = getattr(tx.output.compiler_fn, "compiler_fn", None) is backend
        if is_ours and not kwargs and all(x.is_python_constant() for x in args):
            if handle(getattr(logger.value, name, None), [x.as_python_constant() for x in args]):
                return ConstantVariable.create(None)
        return usual(logger, tx, name, args, kwargs)

    LoggingLoggerVariable.call_method = call_method  # type: ignore[method-assign, assignment]
