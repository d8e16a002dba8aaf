"""Records the ATen operators behind a piece of PyTorch code, on fake tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch

from eqsat_fx import internals
from eqsat_fx.internals import enable_python_dispatcher
from eqsat_fx.rewrites.terms.tensors import is_symbolic, tensors_in

TRACING_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
"""What PyTorch code raises for arguments that do not suit it."""


_is_composite = cache(internals.is_composite)

Decompositions: TypeAlias = Mapping[internals.OpOverload, Callable[..., Any]]


def kernels_for(values: Sequence[object]) -> AbstractContextManager[object]:
    """Some of the C++ kernels that size a result, such as baddbmm's, take no symbols."""
    return enable_python_dispatcher() if is_symbolic(values) else nullcontext()


class Recorded(NamedTuple):
    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


class Recorder(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, decompositions: Decompositions | None = None) -> None:
        super().__init__()
        self.decompositions = decompositions or {}
        self.calls: list[Recorded] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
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


def out_of_place(target: internals.OpOverload) -> Any:
    """`add.Tensor` for `add_.Tensor`; None for an operator that has no such twin."""
    name, _, overload = target.__name__.partition(".")
    if not name.endswith("_") or name.endswith("__") or torch.Tag.inplace_view in target.tags:
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
