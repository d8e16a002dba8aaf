"""Records the ATen operators behind a piece of PyTorch code, on fake tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher

from eqsat_fx import internals
from eqsat_fx.rewrites.sizes import normal, shape_of
from eqsat_fx.values import SYMBOLIC, evaluate, is_plain, is_symbolic, tensors_in, value_of

TRACING_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
"""What PyTorch code raises for arguments that do not suit it."""
_NOT_TENSOR_ARITHMETIC = {
    "register_hook",
    "retain_grad",
    "requires_grad_",
    "backward",
    "record_stream",
}
_is_composite = cache(internals.is_composite)


def kernels_for(values: Sequence[Any]) -> AbstractContextManager[Any]:
    """Some of the C++ kernels that size a result, such as baddbmm's, take no symbols."""
    return enable_python_dispatcher() if is_symbolic(values) else nullcontext()


class Recorded(NamedTuple):
    target: Any
    args: Any
    kwargs: Any
    result: Any


class Recorder(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, decompositions: Mapping[Any, Callable[..., Any]] | None = None) -> None:
        super().__init__()
        self.decompositions = decompositions or {}
        self.calls: list[Recorded] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        is_higher_order = isinstance(func, internals.HigherOrderOperator)
        if not is_higher_order and (func in self.decompositions or _is_composite(func)):
            with self:
                result = self.decompositions.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with kernels_for(internals.pytree.tree_leaves((args, kwargs))):
            result = func(*args, **kwargs)
        if tensors_in(result) or not func.name().startswith(("aten::sym_", "aten::is_")):
            self.calls.append(Recorded(func, args, kwargs, result))
        return result


class Trace(NamedTuple):
    """The operators that one node runs. `inputs` stand for the node's input nodes."""

    inputs: list[Any]
    calls: list[Recorded]
    result: Any


class Tracer:
    """Looks inside the nodes of one graph. Repeated layers are traced once."""

    def __init__(self, fake_mode: internals.FakeTensorMode) -> None:
        self.fake_mode = fake_mode
        self._traces: dict[Any, Trace | None] = {}

    def __call__(self, node: fx.Node) -> Trace | None:
        """None if the node may do more than run operators, or cannot be run here."""
        target, inputs = node.target, [value_of(x) for x in node.all_input_nodes]
        if isinstance(target, internals.OpOverload) and (
            target.namespace != "aten" or not (_is_composite(target) or internals.autocasting())
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            return Trace(inputs, [Recorded(target, args, kwargs, value_of(node))], value_of(node))
        known = all(is_plain(x) or isinstance(x, (*SYMBOLIC, int, float)) for x in inputs)
        if not (known and _only_runs_operators(node)) or "unbacked_bindings" in node.meta:
            return None
        places = {x: (i, _describe(value_of(x))) for i, x in enumerate(node.all_input_nodes)}
        key = (target, repr(fx.map_arg((node.args, dict(node.kwargs)), places.__getitem__)))
        if key not in self._traces:
            self._traces[key] = self._trace(node, inputs)
        return self._traces[key]

    def _trace(self, node: fx.Node, examples: list[Any]) -> Trace | None:
        shape_env = self.fake_mode.shape_env
        with self.fake_mode, torch.no_grad():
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
        return node.args[1] in ("T", "mT", "H", "mH")
    if isinstance(target, internals.OpOverload | internals.OpOverloadPacket):
        return str(target).startswith("aten.")
    in_torch = getattr(target, "__module__", None) in internals.TENSOR_FUNCTION_MODULES
    return node.op == "call_function" and in_torch and not target.__name__.startswith("_")  # type: ignore[union-attr]


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return shape_of(value), tuple(map(normal, value.stride())), value.dtype, value.device
    return value


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def written(call: Recorded) -> list[torch.Tensor]:
    """The tensors that a call writes to."""
    schema = internals.schema(call.target)
    # Batch norm updates its running statistics without declaring it.
    undeclared = "batch_norm" in schema.name and "no_training" not in schema.name
    if not (schema.is_mutable or undeclared):
        return []
    given = dict(zip((p.name for p in schema.arguments), call.args, strict=False)) | call.kwargs
    training = undeclared and given.get("training", False)
    names = [
        p.name
        for p in schema.arguments
        if (p.alias_info and p.alias_info.is_write) or (training and p.name.startswith("running_"))
    ]
    return tensors_in([given.get(name) for name in names])


def out_of_place(target: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`; None for an operator that has no such twin."""
    name, _, overload = target.__name__.partition(".")
    if not name.endswith("_") or name.endswith("__") or torch.Tag.inplace_view in target.tags:
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
