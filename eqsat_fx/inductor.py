"""The hand-over to Inductor. Its settings are patched for one compile, never for the process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

_HOOKS = ("pre_grad_custom_pass", "joint_custom_pre_pass", "post_grad_custom_post_pass")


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


def option_names() -> list[str]:
    return list(config.get_config_copy())


def has_option(name: Any) -> bool:
    return isinstance(name, str) and name.replace("-", "_") in config._config  # type: ignore[attr-defined]


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """What `mode` and `options` mean to Inductor, checked as `backend="inductor"` checks them."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def is_outermost(graph: fx.Graph) -> bool:
    """False for the body of a higher-order operator."""
    return "desc" in graph.output_node().meta


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    patches: Mapping[str, Any],
    *,
    forward: Pass,
    joint: Pass,
) -> Any:
    from torch._inductor.compile_fx import compile_fx

    missing = [hook for hook in _HOOKS if not has_option(hook)]
    if missing:
        raise RuntimeError(
            f"eqsat needs Inductor's {missing[0]}, which torch {torch.__version__} lacks. "
            "Install torch 2.11 or later."
        )
    patches = dict(patches)
    for hook, ours in zip(_HOOKS, (forward, joint), strict=False):
        patches[hook] = _before(patches.get(hook, getattr(config, hook)), ours)
    patches["pattern_matcher"] = False
    return compile_fx(module, inputs, config_patches=patches)


def _before(theirs: Any, ours: Pass) -> Pass:
    """One pass that runs the user's own, if any, and then ours."""
    given = theirs if isinstance(theirs, list | tuple) else [theirs] * (theirs is not None)
    passes = [*given, ours]
    identities = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in passes]

    def run(graph: fx.Graph) -> None:
        module = graph.owning_module
        for each in passes:
            each(module.graph)

    return Pass(run, None if None in identities else repr(identities))
