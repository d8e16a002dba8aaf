"""Keeps what the C++ compiler gives that is the same for every model, for the life of the machine.

Inductor's own cache lies among the temporary files, and is often made anew for a job.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import torch

from eqsat_fx import internals
from eqsat_fx.timings import cache_folder


def place(source: str, suffix: str) -> Path | None:
    """For what this compiler makes of `source` on this processor. None while caches are off."""
    if torch.compiler.config.force_disable_caches:
        return None
    key = repr((internals.toolchain(), torch.cpu.get_capabilities(), source))
    return cache_folder().with_name("built") / (hashlib.sha256(key.encode()).hexdigest() + suffix)


def keep(path: Path | None, content: bytes) -> None:
    with suppress(OSError):
        if path:
            internals.write_whole(path, content)
