"""Every private name of torch's that the package relies on stands in this package."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from ctypes import CDLL
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import inductor_prims
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy import functions as size_functions

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "inductor_prims",
    "pytree",
    "size_functions",
    "tracing",
]

SET_GRAD = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
SWITCHES = SET_GRAD, ENTER_AUTOCAST, EXIT_AUTOCAST
INVOKE = torch.ops.higher_order.invoke_subgraph
FUNCTIONALIZED = torch.ops.higher_order.auto_functionalized_v2
HARMLESS_CALLS = (torch._check, torch._assert, torch._C._log_api_usage_once)
"""Calls in Dynamo's graphs that return nothing, yet change no mode."""
TENSOR_FUNCTION_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "_operator"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"),
)
"""Modules whose functions do nothing but call ATen operators."""

empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
real_tensors = _disable_current_modes
whole_operators = no_python_dispatcher
"""Inside a compile, Python would otherwise take operators such as upsampling apart."""


def keeping_symbols(symbolic: bool) -> AbstractContextManager[Any]:
    """Before torch 2.13, matmul on fake tensors fixes symbolic sizes unless Python runs it."""
    return enable_python_dispatcher() if symbolic and torch.__version__ < "2.13" else nullcontext()


def schema(target: OpOverload) -> Any:
    return target._schema


def storage(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory."""
    plain = tensor.layout == torch.strided and type(tensor) is FakeTensor
    return tensor.untyped_storage()._cdata if plain else id(tensor)


def running_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def was_written(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or tensor._version > 0


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def has_another_name(size: torch.SymInt) -> bool:
    """True if the symbol has been replaced since it was made."""
    return size.node._expr != size.node.expr


def new_count(shape_env: ShapeEnv) -> torch.SymInt:
    """A size that only the data will tell."""
    with shape_env.ignore_fresh_unbacked_symbols():
        count = shape_env.create_unbacked_symint()
    symbolic_shapes._constrain_range_for_size(count)
    return count


def suggest(shape_env: ShapeEnv, count: Any, usual: int) -> None:
    """Without a hint Inductor takes such buffers to be free, and keeps them all alive at once."""
    shape_env.var_to_hint_override[count] = usual


def nonzero(flags: torch.Tensor, count: int | torch.SymInt) -> torch.Tensor:
    """`flags.nonzero()`, which on a fake tensor finds `count` places.

    The graph may have been traced with such sizes forbidden. They stay allowed from now on.
    """
    if isinstance(flags, FakeTensor):
        shape_env = flags.fake_mode.shape_env
        assert shape_env is not None
        shape_env.settings = replace(shape_env.settings, allow_dynamic_output_shape_ops=True)
        flags.nonzero_memo = count
    return flags.nonzero()


def binding(found: torch.Tensor) -> dict[Any, Any]:
    """The `unbacked_bindings` of a `nonzero` node."""
    path: Any = symbolic_shapes.CallMethodKey("size"), pytree.SequenceKey(0)
    return {found.size(0).node.expr: path}  # type: ignore[attr-defined]


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def is_composite(target: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    known = torch._C._dispatch_has_kernel(target.name())
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key)


def autocasting() -> dict[str, torch.dtype]:
    """The dtype of each device type on which autocast is on."""
    kinds = [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


@contextmanager
def autocast_as(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Sets exactly this autocast state, with no cache of cast weights."""

    def switch(old: Mapping[str, torch.dtype], new: Mapping[str, torch.dtype]) -> None:
        for kind in {*old, *new}:
            torch.set_autocast_enabled(kind, kind in new)
            if kind in new:
                torch.set_autocast_dtype(kind, new[kind])

    before, cached = autocasting(), torch.is_autocast_cache_enabled()
    defaults = {kind: torch.get_autocast_dtype(kind) for kind in dtypes}
    switch(before, dtypes)
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        switch(dtypes, defaults)
        switch(defaults, before)
        torch.set_autocast_cache_enabled(cached)


def empty_like(graph: fx.Graph) -> fx.Graph:
    """A new graph with the same calling convention."""
    new = fx.Graph()
    new.set_codegen(graph._codegen)
    return new


def copy_node(graph: fx.Graph, node: fx.Node, argument: Callable[[fx.Node], Any]) -> fx.Node:
    new = graph.node_copy(node, argument)
    if hasattr(node, "_dynamo_source"):
        new._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return new


def copy_graph(graph: fx.Graph) -> fx.Graph:
    new = empty_like(graph)
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        copies[node] = copy_node(new, node, copies.__getitem__)
    return new


def frozen_inputs() -> Sequence[Any]:
    """The values of the leading inputs that Inductor is going to freeze in this compile."""
    from torch._inductor import config

    context = TracingContext.try_get()
    if not config.freezing or torch.is_grad_enabled() or context is None:
        return ()
    return context.params_flat_unwrap_subclasses or ()


def parameters(graph: fx.Graph) -> set[fx.Node]:
    """The inputs of a compile's outermost graph that are a module's parameters or buffers."""
    inputs = graph.find_nodes(op="placeholder")
    if any("example_value" in x.meta for x in inputs):  # Dynamo's graph
        return {x for x in inputs if "_dynamo_static_input_type" in x.meta.get("tensor_dict", ())}
    known = getattr(TracingContext.try_get(), "fw_metadata", None)
    return {inputs[i] for i in known.static_input_indices} if known else set()


def without_callers_hooks() -> AbstractContextManager[Any]:
    """A checkpoint around a compiled function would count what our fake tensors save."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)


def records_cuda_graphs(device: torch.device) -> bool:
    from torch._inductor import config

    return config.triton.cudagraphs and device.type != "cpu"


def draws_as_eager() -> bool:
    from torch._inductor import config

    return config.fallback_random


def compiled_library(source: str, builder: Executor | None = None) -> Callable[[], CDLL]:
    """Built for this processor with Inductor's compiler and OpenMP, or found in its cache.

    A `builder` begins the work at once. The result waits for it, or does it, and loads the library.
    """
    from torch._inductor import config
    from torch._inductor.codecache import CppCodeCache

    def attempt(build: Callable[[], None]) -> None:
        with suppress(Exception):  # or the cache would repeat the error, where it could try again
            build()

    exact = {"cpp.enable_unsafe_math_opt_flag": False}
    with real_tensors(), config.patch(exact | {"cpp.enable_floating_point_contract_flag": "fast"}):
        # `-march=native` serves, so it need not wait for Inductor's probe of the compiler.
        known = inspect.signature(CppCodeCache.load_async).parameters
        unprobed: dict[str, Any] = {"needs_vec_isa": False} if "needs_vec_isa" in known else {}
        keyed = f"// {torch.backends.cpu.get_cpu_capability()}\n{source}"
        flags = (
            "-O2",
            "-g0",
            *([f"-L{Path(torch.__file__).with_name('lib')}", "-lc10"] if "<c10/" in source else ()),
        )
        submit = (lambda build: builder.submit(attempt, build)) if builder else None
        return CppCodeCache.load_async(keyed, submit_fn=submit, extra_flags=flags, **unprobed)


def library_file(library: CDLL) -> Path:
    return Path(library._name)


def toolchain() -> str:
    """The compiler that Inductor uses, what it links with, and the flags that we give it."""
    from torch._inductor.cpp_builder import get_compiler_version_info, get_cpp_compiler

    compiler = get_compiler_version_info(get_cpp_compiler())
    return repr((compiler, torch.__version__, torch.__file__, inspect.getsource(compiled_library)))


def write_whole(path: Path, content: bytes) -> None:
    from torch._inductor.codecache import write_atomic

    write_atomic(str(path), content, make_dirs=True)


def inductor_decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def inductor_no_ops() -> Mapping[Any, tuple[Any, Any]]:
    """For each operator that Inductor may remove: the test for it, and the argument that stays."""
    from torch._inductor.fx_passes.post_grad import noop_registry

    return noop_registry
