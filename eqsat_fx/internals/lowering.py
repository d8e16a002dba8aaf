"""Mends faults of Inductor's lowering that no change to the graph avoids, for one compile."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor.graph import SubgraphLowering
from torch._inductor.ir import FallbackKernel, MultiOutput
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_MANY = 1024


def mended(lower: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(lower)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _donating_to_outermost(), _offsetting_once(), _guessing_counts():
            return lower(*args, **kwargs)

    return run


@contextmanager
def _donating_to_outermost() -> Iterator[None]:
    """A backward may write over some of its inputs, which Inductor knows by their places.

    It would write over the operands at the same places of each region and branch too.
    """

    class Outermost(list[int]):
        def __contains__(self, place: object) -> bool:
            return not isinstance(V.graph, SubgraphLowering) and super().__contains__(place)

    known = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if known is None or not (donated := known.bw_donated_idxs):
        yield
        return
    known.bw_donated_idxs = Outermost(donated)
    try:
        yield
    finally:
        known.bw_donated_idxs = donated


@contextmanager
def _offsetting_once() -> Iterator[None]:
    """A region, a branch or a loop returns a slice as a tensor that starts where the slice does.

    Inductor would add the slice's offset to that again.
    """
    stock = MultiOutput.__init__

    def init(result: Any, layout: Any, input: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(layout, "offset", 0) != 0 and not isinstance(input, FallbackKernel):
            layout.offset = sympy.S.Zero
        stock(result, layout, input, *args, **kwargs)

    with mock.patch.object(MultiOutput, "__init__", init):
        yield


@contextmanager
def _guessing_counts() -> Iterator[None]:
    """On a CPU, `bmm` asks its operands' examples whether a copy would be quicker.

    That raises for a size that depends on data, so it gets examples in which those are large.
    """
    operator = torch.ops.aten.bmm.default
    stock = lowerings[operator]

    def bmm(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for node in V.graph.current_node.all_input_nodes:
                x = node.meta.get("val")
                if isinstance(x, torch.Tensor) and x.is_cpu and free_unbacked_symbols(x):
                    sizes, strides = ([_guess(n) for n in each] for each in (x.shape, x.stride()))
                    example = torch.empty_strided(sizes, strides, dtype=x.dtype, device="meta")
                    stack.enter_context(mock.patch.dict(node.meta, val=example))
            return stock(*args, **kwargs)

    lowerings[operator] = bmm
    try:
        yield
    finally:
        lowerings[operator] = stock


def _guess(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, _MANY)))
