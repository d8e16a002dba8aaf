"""Runs the nodes of a graph on its example values."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.terms.tensors import is_symbolic, tensors_in


@contextmanager
def faking(
    graph: fx.Graph, *, gradients: bool, is_lowered: bool
) -> Iterator[internals.FakeTensorMode]:
    """Gives the mode of the graph's values, which is yet to be entered."""
    values = [value_of(x) for x in graph.find_nodes(op="placeholder")]
    fakes = (x for x in tensors_in(values) if isinstance(x, internals.FakeTensor))
    mode = next((x.fake_mode for x in fakes), None) or internals.FakeTensorMode()
    with ExitStack() as stack:
        stack.enter_context(internals.real_tensors())
        stack.enter_context(internals.without_callers_hooks())
        stack.enter_context(internals.tracing(None))
        if not is_lowered:
            stack.enter_context(internals.whole_operators())
        stack.enter_context(internals.keeping_symbols(is_symbolic(values)))
        stack.enter_context(torch.set_grad_enabled(gradients))
        yield mode


def blank(like: torch.Tensor) -> torch.Tensor:
    """A fake tensor in a storage of its own."""
    with like.fake_mode:  # type: ignore[attr-defined]
        new = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    return new.requires_grad_(like.requires_grad)
