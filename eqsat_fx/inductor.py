"""The hand-over to Inductor. Its settings are patched for one compile, never for the process."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from eqsat_fx import internals
from eqsat_fx.barriers import add_barriers
from eqsat_fx.decompositions import shielded
from eqsat_fx.unit_sizes import spell_out_unit_sizes
from eqsat_fx.values import tensors_in, value_of

_REPLACED_PATTERNS = (
    *("_sfdp_pattern", "mul_softmax_pattern", "div_softmax_pattern"),
    *("cat_slice_cat", "cat_splitwithsizes_replace", "splitwithsizes_cat_replace"),
    *("pointless_convert", "pointless_cumsum_replacement"),
)
"""Inductor's patterns that miscompile near misses of our rules. Its other patterns still run."""
_PADDING_PATTERNS = ("mm_pattern", "bmm_pattern", "addmm_pattern")
"""They pad for a GPU alone, yet merely trying them can put a guard on a size."""


class Pass(CustomGraphPass):
    """Inductor caches a compile under the `identity` of its passes, unless that is None."""

    def __init__(self, run: Callable[[fx.Graph], Any], identity: Any) -> None:
        self.run, self.identity = run, identity

    def __call__(self, graph: fx.Graph) -> None:
        self.run(graph)

    def uuid(self) -> Any:
        return self.identity

    def __reduce__(self) -> Any:
        """Inductor pickles its settings into cache keys."""
        return Pass, (len, self.identity)


@cache
def option_names() -> list[str]:
    return list(config.get_config_copy())


def has_option(name: Any) -> bool:
    return isinstance(name, str) and name.replace("-", "_") in option_names()


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """What `mode` and `options` mean to Inductor, checked as `backend="inductor"` checks them."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def owner(graph: fx.Graph) -> fx.GraphModule:
    assert graph.owning_module is not None
    return graph.owning_module


def is_outermost(graph: fx.Graph) -> bool:
    """False for the body of a higher-order operator."""
    return "desc" in graph.output_node().meta


def multiplies(graph: fx.Graph) -> bool:
    aten = torch.ops.aten
    products = aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution
    return any(graph.find_nodes(op="call_function", target=op.default) for op in products)


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    patches: Mapping[str, Any],
    *,
    forward: Pass,
    joint: Pass,
) -> Any:
    from torch._inductor.compile_fx import compile_fx

    guarded = _after(joint, Pass(add_barriers, joint.identity))
    hooks = {"pre_grad_custom_pass": forward, "joint_custom_pre_pass": guarded}
    hooks["post_grad_custom_post_pass"] = Pass(spell_out_unit_sizes, joint.identity)
    if patches.get("pattern_matcher", config.pattern_matcher):
        hooks["joint_custom_post_pass"] = Pass(_sound_joint_patterns, joint.identity)
        hooks["post_grad_custom_pre_pass"] = Pass(_sound_post_grad_patterns, joint.identity)
    # Its folding of uniform tensors turns `x * 0` into 0, and `x + 0` into an alias of `x`.
    patches = {"joint_graph_constant_folding": False, **patches, "pattern_matcher": False}
    for hook, ours in hooks.items():
        if not has_option(hook):
            raise RuntimeError(
                f"eqsat needs Inductor's {hook}, which torch {torch.__version__} lacks. "
                "Install torch 2.11 or later."
            )
        patches[hook] = _after(patches.get(hook, getattr(config, hook)), ours)
    with config.patch(patches):
        table = decompositions()
    return compile_fx(module, inputs, config_patches=patches, decompositions=table)


def decompositions() -> dict[Any, Callable[..., Any]]:
    return shielded(internals.inductor_decompositions())


def _sound_joint_patterns(graph: fx.Graph) -> None:
    from torch._inductor.fx_passes import joint_graph

    _apply_sound([joint_graph.early_patterns, *joint_graph.pass_patterns], graph)


def _sound_post_grad_patterns(graph: fx.Graph) -> None:
    from torch._inductor.fx_passes import post_grad

    post_grad.lazy_init()
    post_grad.remove_noop_ops(graph)
    post_grad.remove_assert_ops(graph)
    _apply_sound(post_grad.pass_patterns, graph)


def _apply_sound(passes: Sequence[Any], graph: fx.Graph) -> None:
    """Runs copies of Inductor's pattern passes, so that other compiles keep the originals."""
    on_cpu = all(x.is_cpu for node in graph.nodes for x in tensors_in(value_of(node)))
    unwanted = _REPLACED_PATTERNS + _PADDING_PATTERNS * on_cpu
    for original in passes:
        sound = copy.copy(original)
        sound.patterns = defaultdict(list)
        for key, entries in original.patterns.items():
            sound.patterns[key] = [x for x in entries if not _name(x).startswith(unwanted)]
        sound.apply(graph)


def _name(entry: Any) -> str:
    """A pattern is known by its handler, or by the function that it was traced from."""
    function = getattr(entry, "handler", None)
    if function is None and inspect.isfunction(entry.extra_check):
        function = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    return getattr(function, "__name__", "")


def _after(theirs: Any, ours: Pass) -> Pass:
    """One pass that runs `theirs`, which may be none or several, and then `ours`."""
    given = theirs if isinstance(theirs, list | tuple) else [theirs] * (theirs is not None)
    passes = [*given, ours]
    identities = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in passes]

    def run(graph: fx.Graph) -> None:
        module = owner(graph)
        for each in passes:
            each(module.graph)

    return Pass(run, None if None in identities else repr(identities))
