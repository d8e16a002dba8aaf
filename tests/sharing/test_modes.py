"""A shared layer runs in the autocast state that eager gives it, and so does its backward."""

import pytest
import torch

from tests.checking import NewReports
from tests.oracle import observe
from tests.rebuilt import Rebuilt
from tests.sharing.stacks import copies, tokens, weights, whole

BACKENDS = [Rebuilt(share_layers=True), pytest.param(whole, marks=pytest.mark.long)]


def autocast(dtype):
    return torch.autocast("cpu", dtype, enabled=dtype is not None)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("outer", "inner"),
    [(None, torch.half), (torch.half, torch.bfloat16), (torch.half, torch.half)],
)
def test_a_layer_casts_to_the_dtype_around_it(backend, outer, inner):
    def fn(x, *ws):
        products = []
        with autocast(inner):
            for w in ws:
                products.append(h := x @ w)
                x = (x + h.sigmoid()).sin()
        return x, *products

    def make():
        return fn, [tokens(1, 4) / 8, *(w / 8 for w in weights(4))]

    reports = NewReports()
    with autocast(outer):
        want, got = (observe(make, wrap, True)[0] for wrap in (lambda fn: fn, backend))
    assert [x.dtype for x in got.values()] == [x.dtype for x in want.values()]
    torch.testing.assert_close(got["out1"], want["out1"])
    assert copies(reports) == [4]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("is_outer", [False, True])
@pytest.mark.parametrize("kind", ["found", "marked", "marked apart"])
def test_a_step_in_full_precision_stays_so(backend, grad, is_outer, kind):
    def layer(x, w):
        x = (x * 1.5).sin().cos().sin() + x
        with autocast(None):
            x = (x @ w).tanh()
        return (x * 0.75).sin().tanh().sin() + x

    def layers(x, *ws):
        for w in ws:
            x = step(x, w)
        return x

    def make():
        fn = layers if is_outer else autocast(torch.bfloat16)(layers)
        return fn, [tokens(), *weights(2 if kind == "marked apart" else 5)]

    def called(fn):
        """The backward is run outside of autocast, as torch advises."""
        return autocast(torch.bfloat16)(fn) if is_outer else fn

    step = layer if kind == "found" else torch.compiler.nested_compile_region(layer)
    reports = NewReports()
    # By default torch takes a flat graph's backward to be under the caller's autocast too.
    told = {"backward_pass_autocast": "off"} if kind == "marked apart" else {}
    with torch._functorch.config.patch(told):
        want, got = (observe(make, x, grad)[0] for x in (called, lambda fn: called(backend(fn))))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert bool(copies(reports)) == (kind != "marked apart")
