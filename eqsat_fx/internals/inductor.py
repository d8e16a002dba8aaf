"""The private names that the backend needs of Inductor."""

import ast
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import should_bundle_autograd_cache
from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass

__all__ = ["CustomGraphPass", "config", "should_bundle_autograd_cache"]

InferenceAware: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass)
"""torch 2.11 has no such passes."""
SCHEDULER_HOOK = "_pre_fusion_custom_pass"
SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", CustomGraphPass)
"""What a pass of the scheduler must be for its result to be cached."""


@cache
def option_names() -> list[str]:
    return list(config.get_config_copy())


def has_option(name: Any) -> bool:
    return isinstance(name, str) and name.replace("-", "_") in option_names()


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """What `mode` and `options` mean to Inductor, checked as `backend="inductor"` checks them."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def compiler() -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx


def replace_compiler(ours: Callable[..., Any]) -> None:
    """`ours` gets Inductor's own, the graph, its inputs, and the other arguments by name."""
    from torch._inductor import compile_fx as home

    stock = home.compile_fx
    signature = inspect.signature(stock)

    @wraps(stock)
    def compile_fx(*args: Any, **kwargs: Any) -> Any:
        (_, module), (_, inputs), *others = signature.bind(*args, **kwargs).arguments.items()
        return ours(stock, module, inputs, **dict(others))

    home.compile_fx = compile_fx


def compiles_a_package() -> bool:
    """True under AOTInductor."""
    from torch._inductor.virtualized import V

    return V.aot_compilation is True


def lowering_compiler() -> Callable[..., Any]:
    """What `compiler()` gives each forward and backward graph to."""
    from torch._inductor.compile_fx import compile_fx_inner

    return compile_fx_inner


def joint_patterns() -> list[Any]:
    from torch._inductor.fx_passes import joint_graph

    return [joint_graph.early_patterns, *joint_graph.pass_patterns]


def post_grad_patterns(*, complete: bool) -> tuple[list[Any], list[Any]]:
    """The passes that tidy up, and the patterns. `complete` adds those slow to register."""
    from torch._inductor.fx_passes import post_grad

    register = post_grad.lazy_init
    if complete:
        register()
    return [post_grad.remove_noop_ops, post_grad.remove_assert_ops], post_grad.pass_patterns


def probe_instruction_sets() -> None:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    pick_vec_isa()


def judging_trials(
    passes: Callable[[str, Callable[[], bool]], bool],
) -> AbstractContextManager[Any]:
    """`passes` gets the text of each trial that the probe would build and load, and that trial."""
    from torch._inductor.cpu_vec_isa import VecISA

    trial = VecISA.check_build

    def check_build(isa: VecISA, code: str) -> bool:
        return passes(f"{isa.build_arch_flags()}\n{code}", lambda: trial(isa, code))

    return mock.patch.object(VecISA, "check_build", check_build)


def recomputing_operands() -> AbstractContextManager[Any]:
    """Lets the partitioner compute again a value that a library kernel of the backward reads."""
    return torch._functorch.config.patch(ban_recompute_materialized_backward=False)


def obstacle_to_regions() -> str | None:
    """What keeps this compile from calling a body through `invoke_subgraph`, if anything does."""
    if config.cpp_wrapper or compiles_a_package():
        return "Inductor's C++ wrapper cannot call a region"
    if config.triton.cudagraphs:
        return "CUDA graphs are on"
    return None


def being_generated() -> tuple[fx.Graph, Any]:
    """In a pass of the scheduler: the graph, and the writer of its code if that is Python."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.virtualized import V

    code = getattr(V.graph, "wrapper_code", None)
    return V.graph.graph, code if type(code) is PythonWrapperCodegen else None


def end_with(code: Any, line: str) -> None:
    """The line follows the definition of `call`, which is what runs the graph."""
    stock = code.generate_end

    def generate_end(result: Any) -> None:
        stock(result)
        result.writeline(line)

    code.generate_end = generate_end


def building_threads() -> int:
    from torch._inductor.async_compile import get_compile_threads

    return max(get_compile_threads(), 1)


def build_kernels_as_defined(code: Any) -> None:
    """Inductor would start on them once all are written. It then finds these in its cache."""
    from torch._inductor.async_compile import AsyncCompile

    define = code.define_kernel

    def define_and_build(name: str, body: str, *args: Any, **kwargs: Any) -> Any:
        if body.startswith("async_compile.cpp_pybinding("):
            with suppress(Exception):  # Inductor meets it again
                call: Any = ast.parse(body, mode="eval").body
                AsyncCompile().cpp_pybinding(*map(ast.literal_eval, call.args))
        return define(name, body, *args, **kwargs)

    code.define_kernel = define_and_build
