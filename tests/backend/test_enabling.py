"""`enable()` has Inductor's compiles run our stages, and only while it is in force."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import eqsat_fx
from eqsat_fx.backend import enabling
from tests.backend.test_messages import program
from tests.checking import NewReports
from tests.oracle import differences


def chain(x, a, b):
    return x @ (a @ b)


def inputs(grad=False):
    shapes = (8, 256), (256, 4), (4, 256)
    return [(torch.randn(shape) / 8).requires_grad_(grad) for shape in shapes]


def is_ours(compiled, given=None):
    """Whether the call runs without the large product, whichever cache it may come from."""
    given = given or inputs()
    torch.testing.assert_close(compiled(*given), chain(*given))
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(*given)
    return not any([256, 256] in event.input_shapes for event in profile.events())


def test_a_call_runs_the_graph_of_the_state_that_it_is_made_in():
    compiled = torch.compile(chain, options={"pattern_matcher": False})  # slow to set up
    assert not is_ours(compiled)
    with eqsat_fx.enable(strict=True):
        assert is_ours(compiled)
        with eqsat_fx.enable(skip=["reassociate"]):
            assert not is_ours(compiled)
        assert is_ours(compiled)
    assert not is_ours(compiled)
    with torch.compiler.set_stance("fail_on_recompile"), eqsat_fx.enable(strict=True):
        assert is_ours(compiled)
    torch.compiler.reset()  # the caches on disk now hold all three
    assert not is_ours(compiled)
    with eqsat_fx.enable(strict=True):
        assert is_ours(compiled)


def test_it_takes_effect_at_once_and_a_backward_may_come_later():
    def compiled_while_enabled(function):
        def call(*args):
            restore = eqsat_fx.enable(strict=True, fx_graph_cache=False)
            try:
                return torch.compile(function)(*args)
            finally:
                restore.close()

        return call

    reports = NewReports()
    assert not differences(lambda: (chain, inputs(grad=True)), compiled_while_enabled, grad=True)
    assert [report.stage for report in reports] == ["forward", "joint"]
    assert "reassociate" in reports.rules


def test_our_own_backend_keeps_its_options_and_runs_once():
    reports = NewReports()
    with eqsat_fx.enable(skip=["reassociate"]):
        assert is_ours(torch.compile(chain, backend="eqsat", options={"fx_graph_cache": False}))
    assert len(list(reports)) == 1


def test_a_graph_that_is_handed_to_inductor_directly_is_optimized():
    with eqsat_fx.enable(strict=True):
        assert is_ours(torch._inductor.compile(make_fx(chain)(*inputs()), inputs()))


def test_a_message_that_is_logged_once_ends_no_graph():
    function, said = program("warning_once")
    with eqsat_fx.enable():
        assert torch.compile(function, fullgraph=True)(torch.ones(())) == 4
    assert len(said) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"numeric": "fast"}, ValueError, "Did you mean 'numerics'"),
        ({"padding": True}, ValueError, "padding must be"),
        ({"max_autotune": "yes"}, RuntimeError, "max_autotune"),
    ],
)
def test_options_are_checked_at_once(options, error, message):
    with pytest.raises(error, match=message):
        eqsat_fx.enable(**options)
    assert enabling._SWITCH.position == 0
