import pytest
import torch
import torch.nn.functional as F

from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt

NOOPS = {
    "view": lambda x: x.view(2, 3, 4),
    "reshapes": lambda x: x.reshape(6, 4).reshape(-1).reshape(2, 3, 4),
    "expand": lambda x: x.expand(2, -1, 4),
    "permute": lambda x: x.permute(0, 1, 2),
    "permutes": lambda x: x.permute(1, 2, 0).reshape(12, 2).t().view(2, 3, 4),
    "slice": lambda x: x[:, 0:99],
    "pad": lambda x: F.pad(x, (0, 0)),
    "repeat": lambda x: x.repeat(1, 1, 1),
    "dtype view": lambda x: x.view(torch.float32),
    "cast": lambda x: x.to(torch.float32, copy=True),
    "clone": torch.clone,
    "alias": torch.ops.aten.alias,
    "squeeze": lambda x: x.unsqueeze(1).squeeze(1),
}


@pytest.mark.parametrize("numerics", ["exact", "rounding"])
@pytest.mark.parametrize("name", NOOPS)
def test_noop_is_removed(name, numerics):
    wrap = Optimized(numerics=numerics)
    make = lambda: (lambda x: NOOPS[name](x).sin(), [torch.randn(2, 3, 4)])  # noqa: E731
    assert differences(make, wrap, grad=False) == []
    assert wrap.operators == {"sin": 1}


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[torch.arange(3)],
        lambda x: x[torch.arange(1, 4)],
        lambda x: x[torch.arange(3, -1, -1)],
        lambda x: x[torch.arange(4), torch.arange(4)],
        lambda x: x[torch.arange(4), torch.arange(4)[:, None]],
    ],
)
def test_a_gather_that_skips_or_moves_elements_is_no_noop(select):
    make = lambda: (lambda x: select(x).sin(), [torch.randn(4, 4)])  # noqa: E731
    assert differences(make, Optimized(), grad=False) == []


def test_permutes_compose():
    wrap = Optimized()
    make = lambda: (lambda x: x.permute(1, 2, 0).transpose(0, 1).sin(), [torch.randn(2, 3, 4)])  # noqa: E731
    assert differences(make, wrap, grad=False) == []
    assert wrap.operators == {"permute": 1, "sin": 1}


def test_symbolic_reshape_is_removed_without_a_guard():
    def fn(x):
        return x.transpose(1, 2).reshape(x.size(0), 2, 3).sin()

    wrap = Rebuilt()
    compiled = wrap(fn)
    for batch in (5, 2, 3, 64):
        x = torch.randn(batch, 3, 2)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x), fn(x))
    assert wrap.compiles == 1
    assert wrap.operators == {"permute": 1, "sin": 1}


def test_symbolic_reshape_that_is_an_output_is_removed():
    def fn(x):
        return x.transpose(1, 2).reshape(x.size(0), 2, 3)

    wrap, x = Rebuilt(dynamic=True), torch.randn(5, 3, 2)
    out = wrap(fn)(x)
    assert torch.equal(out, fn(x))
    assert (out.data_ptr(), out.stride()) == (x.data_ptr(), fn(x).stride())
    assert wrap.operators == {"permute": 1}


def test_skipping_the_family_keeps_the_noop():
    wrap = Optimized(skip=["noop"])
    wrap(lambda x: x.clone().sin())(torch.randn(3))
    assert wrap.operators == {"clone": 1, "sin": 1}


def test_a_repeat_stays_if_absorbing_it_would_copy_a_larger_gradient():
    def lookup(q, keys, places):
        return torch.bmm(q, keys.repeat(2, 1, 1)).gather(2, places.expand(24, -1, -1))

    def make():
        q, keys = (torch.randn(s).div(4).requires_grad_() for s in ((24, 512, 32), (12, 32, 512)))
        return lookup, (q, keys, torch.randint(512, (1, 512, 512)))

    rebuilt = Rebuilt()
    assert differences(make, rebuilt, True) == []
    _, backward = rebuilt.graphs
    copies = backward.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    assert all(x.meta["val"].numel() < 24 * 512 * 512 for x in copies)
