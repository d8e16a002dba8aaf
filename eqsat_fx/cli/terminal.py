"""What every command shares: exit codes, one-line errors, progress and JSON."""

import json
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from rich.console import Console

JSON_VERSION = 1
"""Raised when a field of `--json` goes away or changes its meaning."""


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    MISMATCH = 3
    INTERRUPTED = 130


class Failure(typer.Exit):
    """Ends the command with one line on stderr."""

    def __init__(self, message: str, code: Exit = Exit.BAD_INPUT) -> None:
        super().__init__(int(code))
        self.message = " ".join(message.split())


def brief(error: BaseException) -> str:
    """The first line of the error at the root of `error`."""
    while error.__cause__ is not None:
        error = error.__cause__
    first = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first[:300]}".rstrip(":. ")


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)


def print_json(fields: Mapping[str, object]) -> None:
    print(json.dumps({"version": JSON_VERSION, **fields}))


@contextmanager
def running(*, strict: bool = False) -> Iterator[None]:
    """The work of a command. It prints nothing on stdout, and no traceback unless `strict`."""
    interrupt = signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.disable(logging.NOTSET if strict or "TORCH_LOGS" in os.environ else logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", module=r"torch\b")
            yield
    except Failure as failure:
        if strict and failure.__cause__:
            traceback.print_exception(failure.__cause__)
        print(f"error: {failure.message}", file=sys.stderr)
        raise
    except Exception as error:
        if strict:
            raise
        print(f"error: {brief(error)}. Pass --strict for the traceback.", file=sys.stderr)
        raise typer.Exit(Exit.FAILED) from error
    finally:
        logging.disable(logging.NOTSET)
        signal.signal(signal.SIGTERM, interrupt)


@contextmanager
def step(doing: str) -> Iterator[None]:
    """Shows a spinner and the time on a terminal. A log gets a line if the step takes long."""
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    stderr = console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    if stderr.is_terminal:
        with Progress(*columns, console=stderr, transient=True) as progress:
            progress.add_task(doing)
            yield
        return
    later = threading.Timer(30, print, [f"{doing} ..."], {"file": sys.stderr, "flush": True})
    later.start()
    try:
        yield
    finally:
        later.cancel()
