"""Records the ATen operators behind a piece of PyTorch code, on fake tensors."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.values import evaluate, value_of
from eqsat_fx.rewrites.terms.sizes import normal, shape_of
from eqsat_fx.rewrites.terms.tensors import SYMBOLIC, is_plain
from eqsat_fx.rewrites.tracing import TRACING_ERRORS, Recorded, Recorder, Trace, _is_composite

_NOT_TENSOR_ARITHMETIC = {
    "register_hook",
    "retain_grad",
    "requires_grad_",
    "backward",
    "record_stream",
}


class Tracer:
    """Looks inside the nodes of one graph. Repeated layers are traced once."""

    def __init__(
        self, fake_mode: internals.FakeTensorMode, is_known: Callable[[object], bool] = is_plain
    ) -> None:
        """It runs a node only if each tensor that the node reads `is_known`."""
        self.fake_mode, self._is_known = fake_mode, is_known
        self._traces: dict[Hashable, Trace | None] = {}

    def __call__(self, node: fx.Node) -> Trace | None:
        """None if the node may do more than run operators, or cannot be run here."""
        target, inputs = node.target, [value_of(x) for x in node.all_input_nodes]
        if isinstance(target, internals.OpOverload) and (
            target.namespace != "aten" or not (_is_composite(target) or internals.autocasting())
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            return Trace(inputs, [Recorded(target, args, kwargs, value_of(node))], value_of(node))
        known = all(self._is_known(x) or isinstance(x, (*SYMBOLIC, int, float)) for x in inputs)
        if not (known and _only_runs_operators(node)) or "unbacked_bindings" in node.meta:
            return None
        places = {x: (i, _describe(value_of(x))) for i, x in enumerate(node.all_input_nodes)}
        key = (target, repr(fx.map_arg((node.args, dict(node.kwargs)), places.__getitem__)))
        if key not in self._traces:
            self._traces[key] = self._trace(node, inputs)
        return self._traces[key]

    def _trace(self, node: fx.Node, examples: list[Any]) -> Trace | None:
        shape_env = self.fake_mode.shape_env
        unguarded = shape_env.suppress_guards() if shape_env else nullcontext()
        with self.fake_mode, torch.no_grad(), unguarded:
            inputs = [_blank(x) if isinstance(x, torch.Tensor) else x for x in examples]
            standing_for = dict(zip(node.all_input_nodes, inputs, strict=True))
            args, kwargs = fx.map_arg((node.args, node.kwargs), standing_for.__getitem__)
            pending = list(shape_env.pending_fresh_unbacked_symbols) if shape_env else []
            try:
                with Recorder() as recorder:
                    result = evaluate(node, args, kwargs)
            except TRACING_ERRORS:
                return None  # it depends on the values of its inputs, or on their storage
            finally:
                if shape_env:
                    shape_env.pending_fresh_unbacked_symbols[:] = pending
        return Trace(inputs, recorder.calls, result)


def _only_runs_operators(node: fx.Node) -> bool:
    target = node.target
    if node.op == "call_method":
        receiver = node.args[0]
        on_tensor = isinstance(receiver, fx.Node) and isinstance(value_of(receiver), torch.Tensor)
        return on_tensor and target not in _NOT_TENSOR_ARITHMETIC
    if target is getattr:
        return node.args[1] in ("T", "mT", "H", "mH", "real", "imag")
    if isinstance(target, internals.OpOverload | internals.OpOverloadPacket):
        return str(target).startswith("aten.")
    in_torch = getattr(target, "__module__", None) in internals.TENSOR_FUNCTION_MODULES
    return node.op == "call_function" and in_torch and not target.__name__.startswith("_")  # type: ignore[union-attr]


def _describe(value: object) -> Any:
    if isinstance(value, torch.Tensor):
        return shape_of(value), tuple(map(normal, value.stride())), value.dtype, value.device
    return value


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
