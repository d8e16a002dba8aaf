"""Builds the C++ kernels of a graph together: starting the compiler costs more than a kernel."""

import re
from array import array
from functools import partial
from unittest import mock

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache

PLAIN = re.compile(r'\s*#include <\S+>\s*extern "C"\s+void\s+kernel\(')
"""A source that is one function. Others may define names that would clash."""
_pending, _built = {}, {}


def kernels_built_together():
    """Sources and compiler flags are Inductor's own. Kernels are built when the first is called."""
    return mock.patch.object(AsyncCompile, "cpp_pybinding", staticmethod(_declare))


def _declare(types, source):
    if not (PLAIN.match(source) and all(x.endswith(("*", "int64_t")) for x in types)):
        return CppPythonBindingsCodeCache.load_pybinding(types, source)
    if source not in _built:
        _pending[source] = types
    return partial(_call, types, source)


def _call(types, source, *args):
    if source not in _built:
        _build(_pending | {source: types})
    words = array("q", [x if isinstance(x, int) else x.data_ptr() for x in args])
    _built[source](words.buffer_info()[0])


def _build(kernels):
    _pending.clear()
    functions, cases = [], []
    for i, (source, types) in enumerate(kernels.items()):
        functions.append(source.replace("kernel(", f"kernel{i}(", 1))
        args = ", ".join(f"({kind}) words[{n}]" for n, kind in enumerate(types))
        cases.append(f"if (which == {i}) kernel{i}({args});")
    entry = 'extern "C" void kernel(int64_t which, uintptr_t at) { auto words = (int64_t*) at;'
    library = CppPythonBindingsCodeCache.load_pybinding(
        ["int64_t", "uintptr_t"], "\n".join([*functions, entry, *cases, "}"])
    )
    _built.update({source: partial(library, i) for i, source in enumerate(kernels)})
