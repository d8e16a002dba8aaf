"""Shared layers compute what eager does, and are rewritten as those of the flat graph are."""

import pytest
import torch
import torch.nn.functional as F

from bench.architectures import examine_shared
from tests.checking import NewReports
from tests.oracle import differences, observe
from tests.rebuilt import FUSED, Rebuilt
from tests.sharing.stacks import STACKS, copies, padding, pooled, through, tokens, weights, whole

USES = [(x, grad) for x, (*_, trains) in STACKS.items() for grad in (False, True)[: 1 + trains]]
ALSO_INFERENCE = "padded", "last_token", "twin_states", "batch_norm"
QUICK = [(x, grad) for x, grad in USES if grad == STACKS[x][2] or x in ALSO_INFERENCE]
KERNELS = FUSED, "sequence_attention", "nonzero", "amax", "tril", "bmm"


@pytest.mark.parametrize(("name", "grad"), QUICK)
def test_a_stack_equals_eager(name, grad):
    make, expected, _ = STACKS[name]
    reports = NewReports()
    assert differences(make, Rebuilt(share_layers=True), grad) == []
    assert copies(reports) == expected


def through_inductor(name, grad, dynamic):
    make, expected, _ = STACKS[name]
    reports = NewReports()
    assert differences(make, lambda fn: whole(fn, dynamic), grad) == []
    # At symbolic sizes a last copy may be rewritten in a way of its own.
    assert copies(reports) in ([expected, [n - 1 for n in expected]] if dynamic else [expected])


@pytest.mark.parametrize(
    ("name", "grad"),
    [
        ("saved_result", True),
        ("one_marked_region_twice", True),
        ("caches", False),
        ("gradient_at_an_offset", True),
        ("branch_at_an_offset", False),
        ("snapshots", False),
    ],
)
def test_inductor_keeps_what_a_call_saves_writes_or_returns(name, grad):
    through_inductor(name, grad, dynamic=False)


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("name", "grad"), USES)
def test_a_stack_equals_eager_through_inductor(name, grad, dynamic):
    through_inductor(name, grad, dynamic)


@pytest.mark.long
@pytest.mark.parametrize(("name", "expected"), [("falcon", [6]), ("gpt_neo", [])])
def test_layers_that_count_rows_train(name, expected):
    """One saves a slice of the rows for its backward. In the other, each has a mask of its own."""
    found = examine_shared(name, "shared training")
    assert found["equal"] and found["copies"] == expected


@pytest.mark.parametrize(
    ("name", "grad"), [("alternating_masks", False), ("padded", True), ("last_token", False)]
)
def test_no_rewrite_is_lost_to_a_boundary(name, grad):
    found = []
    for share in (True, False):
        rebuilt, reports = Rebuilt(share_layers=share), NewReports()
        observe(STACKS[name][0], rebuilt, grad)
        kernels = {x: rebuilt.operators[x] for x in KERNELS}
        found.append((kernels, list(reports)[-1].after.flops))
    (shared, flops), (flat, flat_flops) = found
    assert shared == flat and any(flat.values())
    assert flops == pytest.approx(flat_flops, rel=0.02)


def test_one_compile_serves_other_sizes_and_masks():
    rebuilt, reports, ws = Rebuilt(dynamic=True, share_layers=True), NewReports(), weights(4, 128)
    compiled = rebuilt(pooled)
    with torch.no_grad():
        for batch, length in ((4, 64), (3, 17), (5, 90)):
            x, mask = tokens(batch, length, 128), padding(batch, length)
            torch.testing.assert_close(
                compiled(x, mask, *ws), pooled(x, mask, *ws), rtol=1e-4, atol=1e-4
            )
    assert rebuilt.compiles == 1 and copies(reports)


@pytest.mark.parametrize("grad", [False, True])
def test_a_layer_that_resamples_fixes_no_size(grad):
    def layer(x, w):
        return x + F.avg_pool1d(F.interpolate(x, scale_factor=2.0).sin() * w[:, :1], 2).tanh()

    def fn(x, *ws):
        return through(layer, x, ws)

    rebuilt, reports, ws = Rebuilt(dynamic=True, share_layers=True), NewReports(), weights(4, 8)
    compiled = rebuilt(fn)
    with torch.set_grad_enabled(grad):
        for x in (tokens(2, 8, 10), tokens(3, 8, 13)):
            torch.testing.assert_close(compiled(x, *ws), fn(x, *ws))
    assert rebuilt.compiles == 1 and copies(reports)
