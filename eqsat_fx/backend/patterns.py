"""Which of Inductor's own patterns run. One that is not listed here, under that name, does not."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from eqsat_fx.fx.values import value_of
from eqsat_fx.internals import inductor
from eqsat_fx.rewrites.terms.tensors import tensors_in

_SOUND = {
    *("pointless_view", "pointless_view_pair", "pointless_permute_pair", "fix_iota_device"),
    *("bmm_to_mm", "scatter_upon_const_tensor", "mm_plus_mm", "prepare_softmax_pattern"),
    *("addmm", "unfuse_bias_add_to_pointwise", "reuse_partial"),
    *("randperm_index_pattern", "randperm_index_add_pattern"),
    *("e8m0_rceil_pattern", "e8m0_rceil_log2_pattern"),
}
_SOUND_MODULES = ("mkldnn_fusion", "quantization")
"""All that they register are lowerings to library kernels."""
_PADDING = {"mm_pattern", "bmm_pattern", "addmm_pattern"}
"""They pad for a GPU alone, yet merely trying them can put a guard on a size."""
_LEAST_BLOCKED, _LONGEST_SUM = 64, 1024
"""A CPU's `addmm` rounds each term of a matmul at the size of the addend, except on so many rows
and columns, where it rounds once for a block of 128 terms or more. On sums up to this length, MKL
then has 2.5 times eager's error at most."""
_REPLACED_JOINT = (
    "_sfdp_pattern",
    "mul_softmax_pattern",
    "div_softmax_pattern",
    "pointless_convert",
)
_REPLACED_POST_GRAD = (
    *("cat_slice_cat", "cat_splitwithsizes_replace", "splitwithsizes_cat_replace"),
    "pointless_cumsum_replacement",
)
"""These miscompile near misses of our rules."""


def joint(graph: fx.Graph) -> list[Callable[[fx.Graph], Any]]:
    return _sound(inductor.joint_patterns(), _REPLACED_JOINT, graph)


def post_grad(
    graph: fx.Graph, *, complete: bool = True, accurate: bool = True
) -> list[Callable[[fx.Graph], Any]]:
    """Unless `complete`, without those that are slow to register."""
    tidying, passes = inductor.post_grad_patterns(complete=complete)
    return [*tidying, *_sound(passes, _REPLACED_POST_GRAD, graph, accurate=accurate)]


def _sound(
    passes: Sequence[Any], replaced: tuple[str, ...], graph: fx.Graph, *, accurate: bool = True
) -> list[Any]:
    """Copies of Inductor's pattern passes, so that other compiles keep the originals."""
    on_cpu = all(x.is_cpu for node in graph.nodes for x in tensors_in(value_of(node)))
    wanted = _SOUND if on_cpu else _SOUND | _PADDING
    copies, left_out = [], set()
    for original in passes:
        sound = copy.copy(original)
        sound.patterns = defaultdict(list)
        for key, entries in original.patterns.items():
            for entry in entries:
                module, name = _origin(entry)
                is_users = bool(module) and not module.startswith("torch.")
                if not name.startswith(replaced) and (
                    name in wanted or module.endswith(_SOUND_MODULES) or is_users
                ):
                    is_held = accurate and name == "addmm" and not is_users
                    sound.patterns[key].append(_wary(entry, only_in_blocks=is_held))
                else:
                    left_out.add(name)
        copies.append(sound.apply)
    _check_names(left_out, replaced)
    return copies


def _adds_in_blocks(x: fx.Node, w: fx.Node) -> bool:
    m, k, n = sizes = *value_of(x).shape, value_of(w).size(1)
    is_static = all(type(size) is int for size in sizes)
    is_blocked = is_static and min(m, n) >= _LEAST_BLOCKED and k <= _LONGEST_SUM
    return is_blocked or not value_of(x).is_cpu


def _wary(entry: Any, *, only_in_blocks: bool) -> Any:
    """A pattern whose test cannot be decided for a count of live rows does not match."""

    def check(match: Any) -> Any:
        if only_in_blocks and not _adds_in_blocks(*match.args):
            return False
        try:
            return entry.extra_check(match)
        except GuardOnDataDependentSymNode:
            return False

    wary = copy.copy(entry)
    wary.extra_check = check
    return wary


def _check_names(left_out: Collection[str], replaced: tuple[str, ...]) -> None:
    """A pattern that is only new or only gone is no surprise. Both at once may be a new name."""
    gone = [prefix for prefix in replaced if not any(x.startswith(prefix) for x in left_out)]
    new = sorted(x for x in left_out if not x.startswith(replaced) and x not in _PADDING)
    if gone and new:
        raise AttributeError(f"Inductor has no pattern {gone[0]!r}, and has the unknown {new}")


def _origin(entry: Any) -> tuple[str, str]:
    """A pattern is known by its handler, or by the function that it was traced from."""
    function = getattr(entry, "handler", None)
    if function is None and inspect.isfunction(entry.extra_check):
        function = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    return getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
