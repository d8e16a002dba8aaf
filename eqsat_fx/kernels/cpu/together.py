"""Builds Inductor's C++ kernels in a few libraries: starting the compiler costs more than a kernel.

The Python that Inductor writes for a graph imports this. Sources and flags stay Inductor's own.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_PLAIN = re.compile(r'(\s*#include <\S+>\s*)extern "C"\s+void\s+kernel\(')
"""A source that is one function. Others may define names that would clash."""
_TENSOR, _SIZE = "void*", "int64_t"
MOST_KERNELS = 12


@dataclass(frozen=True)
class _Kernel:
    types: tuple[str, ...]
    source: str

    @property
    def tensors(self) -> int:
        return sum(x.endswith("*") for x in self.types)

    @property
    def sizes(self) -> int:
        return len(self.types) - self.tensors

    @property
    def can_join(self) -> bool:
        takes_sizes_last = all(x == _SIZE for x in self.types[self.tensors :])
        return bool(self.tensors and takes_sizes_last and _PLAIN.match(self.source))


class Together:
    """Stands in for the `AsyncCompile` of a module, which builds on so many `threads`."""

    def __init__(self, compiler: Any, threads: int) -> None:
        self._compiler, self._threads = compiler, threads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiler, name)

    def cpp_pybinding(self, types: Sequence[str], source: str) -> Any:
        kernel = _Kernel(tuple(types), source)
        return kernel if kernel.can_join else self._compiler.cpp_pybinding(types, source)

    def wait(self, scope: dict[str, Any]) -> None:
        named = {name: x for name, x in scope.items() if isinstance(x, _Kernel)}
        kernels = sorted(dict.fromkeys(named.values()), key=lambda x: -len(x.source))
        count = min(len(kernels), max(self._threads, -(-len(kernels) // MOST_KERNELS)))
        groups: list[list[_Kernel]] = [[] for _ in range(count)]
        for kernel in kernels:
            min(groups, key=lambda group: sum(len(x.source) for x in group)).append(kernel)
        libraries = {f"_library_{i}": self._build(group) for i, group in enumerate(groups)}
        scope |= libraries
        self._compiler.wait(scope)
        entries = {
            kernel: _entry(library, i, group)
            for library, group in zip(map(scope.pop, libraries), groups, strict=True)
            for i, kernel in enumerate(group)
        }
        scope |= {name: entries[kernel] for name, kernel in named.items()}

    def _build(self, group: Sequence[_Kernel]) -> Any:
        tensors, sizes = max(x.tensors for x in group), max(x.sizes for x in group)
        types = [_SIZE, *[_TENSOR] * tensors, *[_SIZE] * sizes]
        lines = [
            _PLAIN.sub(rf"\1static __attribute__((noinline)) void kernel_{i}(", x.source, count=1)
            for i, x in enumerate(group)
        ]
        parameters = ", ".join(f"{kind} x{n}" for n, kind in enumerate(types))
        lines.append(f'extern "C" void kernel({parameters}) {{')
        for i, kernel in enumerate(group):
            first = 1 + tensors - kernel.tensors
            given = ", ".join(f"({kind}) x{n}" for n, kind in enumerate(kernel.types, first))
            lines.append(f"    if (x0 == {i}) kernel_{i}({given});")
        return self._compiler.cpp_pybinding(types, "\n".join([*lines, "}"]))


def _entry(library: Callable[..., None], i: int, group: Sequence[_Kernel]) -> Callable[..., None]:
    """A library takes as many tensors and sizes as any of its kernels does."""
    spare = max(x.tensors for x in group) - group[i].tensors
    sizes = (0,) * (max(x.sizes for x in group) - group[i].sizes)
    return lambda *given: library(i, *given[:1] * spare, *given, *sizes)
