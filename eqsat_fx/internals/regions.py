"""What torch does to a region's body, where that is wrong or is done again for each call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._higher_order_ops.effects import has_effects
from torch._higher_order_ops.invoke_subgraph import InvokeSubgraphAutogradOp
from torch._inductor import fx_utils

from eqsat_fx.internals import INVOKE, OpOverloadPacket, autocast_as


def takes_token(target: object) -> bool:
    """True for an operator that torch orders by a token, as it does linear algebra's checks.

    After its first call, a region that holds one gives results that pass no gradient back.
    """
    if isinstance(target, OpOverloadPacket):
        return any(takes_token(getattr(target, name)) for name in target.overloads())
    # A trace may keep the inverse whole, and torch 2.11 does not list the check.
    aten = torch.ops.aten
    checks = aten.linalg_inv.default, aten._linalg_check_errors.default
    return target in checks or has_effects(target)


@contextmanager
def tracing_schemas_once() -> Iterator[None]:
    """In training, torch traces the body at each call, only to see that it writes to no operand.

    The key is the one under which its functionalization keeps the same answer.
    """
    stock, known = INVOKE.gen_schema, {}

    def gen_schema(body: Any, identifier: Any, *operands: Any) -> Any:
        key = body, identifier, *map(type, operands)
        if key not in known:
            known[key] = stock(body, identifier, *operands)
        return known[key]

    with mock.patch.object(INVOKE, "gen_schema", gen_schema):
        yield


@contextmanager
def backward_without_autocast() -> Iterator[None]:
    """A region's backward runs a trace of both passes again, which has its casts already."""
    stock = InvokeSubgraphAutogradOp.backward

    def backward(*args: Any) -> Any:
        with autocast_as({}):
            return stock(*args)

    with mock.patch.object(InvokeSubgraphAutogradOp, "backward", staticmethod(backward)):
        yield


def keeping_examples(lower: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(lower)
    def run(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        has_calls = module.graph.find_nodes(op="call_function", target=INVOKE)
        with _seeing_no_change() if has_calls else nullcontext():
            return lower(module, *args, **kwargs)

    return run


@contextmanager
def _seeing_no_change() -> Iterator[None]:
    """Inductor runs each call again for its examples if a pass has changed the body's results.

    It takes even the very same tensors for changed ones. torch 2.11 does not look into bodies.
    """
    stock: Any = getattr(fx_utils, "_is_fake_tensor_same", None)

    def is_same(new: Any, old: Any, *args: Any, **kwargs: Any) -> Any:
        is_of_a_body = kwargs.get("node") is None
        return (is_of_a_body and new is old) or stock(new, old, *args, **kwargs)

    with mock.patch.object(fx_utils, "_is_fake_tensor_same", is_same, create=True):
        yield
