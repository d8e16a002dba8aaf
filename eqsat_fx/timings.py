"""Kernel timings, kept on disk between processes. No failure of the disk is fatal."""

import logging
import math
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diskcache
import platformdirs

_LOG = logging.getLogger("eqsat_fx")
_UNAVAILABLE = (OSError, sqlite3.OperationalError, diskcache.Timeout)
"""The folder is full, read-only or busy. Any other error means that the database is damaged."""


def cache_folder() -> Path:
    given = os.environ.get("EQSAT_FX_CACHE")
    return Path(given or platformdirs.user_cache_dir("eqsat-fx")).expanduser() / "timings"


class Timings:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, float] = {}
        self._cache: diskcache.Cache | None = None
        self._usable = True

    def get(self, key: str) -> float | None:
        if key not in self._known:
            stored = self._on_disk(lambda cache: cache.get(key))
            if _is_timing(stored):
                self._known[key] = stored
        return self._known.get(key)

    def add(self, key: str, seconds: float) -> float:
        """The timing to use: the first that any process stored, so that all choose alike."""

        def store(cache: diskcache.Cache) -> Any:
            with cache.transact():
                if not _is_timing(cache.get(key)):
                    cache.set(key, seconds)
                return cache.get(key)

        return self._known.setdefault(key, self._on_disk(store) or seconds)

    def _on_disk(self, action: Callable[[diskcache.Cache], Any]) -> Any:
        """Tries twice, the second time on a new database if the first was damaged."""
        if not self._usable:
            return None
        problem: Exception | None = None
        for _ in range(2):
            try:
                if problem and not isinstance(problem, _UNAVAILABLE):
                    for path in self.folder.glob("cache.db*"):
                        path.unlink(missing_ok=True)
                if self._cache is None:
                    self._cache = diskcache.Cache(self.folder, timeout=5)
                with self._cache as cache:
                    return action(cache)
            except Exception as error:
                problem, self._cache = error, None
        self._usable = False
        _LOG.warning("eqsat cannot keep timings in %s (%r)", self.folder, problem)
        return None


def _is_timing(value: object) -> bool:
    return isinstance(value, float) and 0 < value < math.inf
