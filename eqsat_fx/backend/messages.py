"""Keeps a message that is logged only once from ending the graph, which would pin all it holds."""

from collections.abc import Callable
from contextlib import suppress

from eqsat_fx.warning import MOVED


def log_while_tracing(is_ours: Callable[[object], bool]) -> None:
    """For the backends that pass the test."""
    with suppress(*MOVED):  # the graph then ends there, as it does for Inductor
        from eqsat_fx.internals.dynamo import on_logger_call

        on_logger_call(is_ours, _logged_once)


def _logged_once(method: Callable[..., object], arguments: list[object]) -> bool:
    """A method under `functools.cache`, as transformers' `warning_once` is, may run now."""
    if is_cached := hasattr(method, "cache_info"):
        method(*arguments)
    return is_cached
