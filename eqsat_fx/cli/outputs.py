"""The files that a command writes. They appear together, and only if all goes well."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path

from eqsat_fx.cli.terminal import Failure


class Outputs:
    def __init__(self, paths: Sequence[Path], in_place: tuple[Path, Path] | None) -> None:
        """`in_place` is an output, and the one input that it may replace."""
        self.paths, self.in_place = paths, in_place
        self.drafts: dict[Path, Path] = {}

    def spare(self, inputs: Iterable[Path]) -> None:
        """Refuses an output that is one of `inputs`, under any name."""
        existing = [path for path in self.paths if os.path.exists(path)]
        for read in inputs if existing else ():
            for path in existing:
                if (path, read) != self.in_place and _is_same(path, read):
                    raise Failure(
                        f"{path}: is the same file as the input {read}, which would be lost. "
                        "Give the output a file of its own."
                    )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yields the file to write in place of `path`."""
        with _blaming(path):
            yield self.drafts[path]
            # A disk may say that it is full only now.
            with self.drafts[path].open("rb+") as file:
                os.fsync(file.fileno())


@contextmanager
def replacing(
    wanted: Iterable[Path | None], inputs: Iterable[Path], in_place: tuple[Path, Path] | None = None
) -> Iterator[Outputs]:
    """Finds a path that cannot be used before any work, and moves the drafts in after all of it."""
    outputs = Outputs([path for path in wanted if path], in_place)
    for a, b in combinations(outputs.paths, 2):
        if _is_same(a, b):
            raise Failure(
                f"{a} and {b}: two outputs have the same path, or are links to one file. "
                "Give each a file of its own."
            )
    outputs.spare(inputs)
    targets = {path: Path(os.path.realpath(path)) for path in outputs.paths}
    with ExitStack() as stack:
        for path, target in targets.items():
            with _blaming(path):
                if os.path.lexists(target) and not target.is_file():
                    raise Failure(f"{path}: not a regular file. Give the name of a file to write.")
                folder = tempfile.TemporaryDirectory(prefix=".eqsat-fx-", dir=target.parent)
                outputs.drafts[path] = Path(stack.enter_context(folder), target.name)
        yield outputs
        for path, target in targets.items():
            with _blaming(path):
                if target.exists():
                    outputs.drafts[path].chmod(target.stat().st_mode)
                outputs.drafts[path].replace(target)


def _is_same(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except OSError:  # one of them does not exist yet
        return os.path.realpath(a) == os.path.realpath(b)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Choose a folder that exists and has room."
        ) from error
