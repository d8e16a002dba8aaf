"""The `eqsat-fx` command. torch is imported only once a command needs it, so that help is quick."""

import os
import sys
import threading

from eqsat_fx.cli.app import app
from eqsat_fx.cli.terminal import Exit


def main() -> None:
    try:
        try:
            app(prog_name="eqsat-fx")
        finally:
            sys.stdout.flush()
    except SystemExit:
        if any(thread.name == "eqsat-solver" for thread in threading.enumerate()):
            os._exit(Exit.INTERRUPTED)  # Python would wait for a solver that Ctrl-C left behind
        raise
    except OSError as error:  # a command reports its own, so this one is from printing the result
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again
        if not isinstance(error, BrokenPipeError):
            print(f"error: stdout cannot be written ({error.strerror}).", file=sys.stderr)
        sys.exit(Exit.FAILED if isinstance(error, BrokenPipeError) else Exit.BAD_INPUT)
