import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eqsat_fx
from eqsat_fx.api import optimizing
from eqsat_fx.checks.verify import VerificationError, checked_on_first_call, compare
from eqsat_fx.options import Options


def doubled_in_place(x):
    return x.mul_(2) + 1


@pytest.mark.parametrize(
    ("original", "wrong", "message"),
    [
        (lambda x: x * 2, lambda x: x * 2.02, "output is off"),
        (lambda x: x * 2, lambda x: x * 2 + (x - x.detach()), "gradient of input[0] is off"),
        (lambda x: x * 2, lambda x: (x * 2).detach(), "requires_grad"),
        (lambda x: x * 2, lambda x: (x * 2).double(), "dtype"),
        (lambda x: x * 2, lambda x: (x * 2,), "structure"),
        (lambda x: x * 2, lambda x: x[99], "raises IndexError"),
        (lambda x: x.log(), lambda x: x.abs().log(), "output is off"),
        (lambda x: x.argmax(), lambda x: x.argmin(), "output is off"),
        (lambda x: x.shape[0], lambda x: x.shape[0] + 1, "output is off"),
        (lambda x: x.where(x > 0, -1e30), lambda x: (2 * x).where(x > 0, -1e30), "output is off"),
        (doubled_in_place, lambda x: x * 2 + 1, "input[0] is off"),
        (lambda x: (F.dropout(x), x + 1), lambda x: (F.dropout(x), x + 2), "output[1] is off"),
    ],
)
def test_a_difference_is_named(original, wrong, message):
    x = torch.randn(64, requires_grad=True).clone()
    assert compare(original, original, (x,)).mismatch is None
    assert message in compare(original, wrong, (x,)).mismatch


def test_rounding_is_measured_and_forgiven():
    args = [torch.randn(64, 64, requires_grad=True) for _ in range(3)]
    check = compare(lambda a, b, c: a @ b @ c, lambda a, b, c: a @ (b @ c), args)
    assert check.mismatch is None and 0 < check.error < 1e-3 and 0 < check.gradient_error < 1e-3


def test_other_random_numbers_are_reported_and_no_mismatch():
    check = compare(F.dropout, lambda x: F.dropout(x.flip(0)).flip(0), (torch.randn(64),))
    assert check.mismatch is None and check.random == ("output",)


def test_inputs_state_and_generator_stay_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(8, 4)
    before, generator = x.clone(), torch.get_rng_state()
    assert compare(model, model, (x,)).mismatch is None
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), generator)
    assert model[1].num_batches_tracked == 0 and model[1].weight.grad is None


def test_a_buffer_that_is_written_otherwise_differs():
    check = compare(nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=0.5), (torch.randn(8, 4),))
    assert "running_mean is off" in check.mismatch


def test_inputs_that_share_storage_still_do():
    def late(a, b):
        a.add_(1)
        return b * 2

    def early(a, b):
        doubled = b * 2
        a.add_(1)
        return doubled

    x = torch.randn(8)
    assert compare(late, early, (x, x.clone())).mismatch is None
    assert compare(late, early, (x, x[2:])).mismatch


@pytest.fixture
def faulty_engine(monkeypatch):
    def attempt(job, options, attempt=optimizing.attempt):
        graph, report = attempt(job, options)
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default
        return graph, report

    monkeypatch.setattr(optimizing, "attempt", attempt)


def test_optimize_keeps_the_original_if_the_result_differs(faulty_engine):
    x = torch.randn(8)
    with pytest.warns(eqsat_fx.OptimizationWarning, match="differs from the original"):
        result = eqsat_fx.optimize(lambda x: x.sin(), (x,), verify=True)
    assert result.report.failed and torch.equal(result.module(x), x.sin())
    with pytest.raises(VerificationError, match="output is off"):
        eqsat_fx.optimize(lambda x: x.sin(), (x,), verify=True, strict=True)


def test_optimize_says_when_it_has_nothing_to_verify_on():
    program = torch.export.export(nn.ReLU(), (torch.randn(8),))
    program.example_inputs = None
    with pytest.warns(eqsat_fx.OptimizationWarning, match="did not verify"):
        assert eqsat_fx.optimize(program, verify=True).check is None


def test_the_first_call_alone_is_checked_and_writes_once():
    runs = []

    def original(x):
        runs.append("original")
        return doubled_in_place(x)

    run, x = checked_on_first_call(doubled_in_place, original, Options()), torch.ones(4)
    run(x), run(x)
    assert runs == ["original"] and x.tolist() == [4] * 4


def test_a_compiled_graph_that_differs_is_never_used():
    x = torch.randn(8)
    run = checked_on_first_call(torch.cos, torch.sin, Options())
    with pytest.warns(eqsat_fx.OptimizationWarning, match="differs from eager"):
        assert torch.equal(run(x), x.sin())
    assert torch.equal(run(x), x.sin())
    with pytest.raises(VerificationError):
        checked_on_first_call(torch.cos, torch.sin, Options(strict=True))(x)


@pytest.mark.long
def test_the_backend_verifies_a_training_step():
    def step(x, w):
        return (x.mul_(2) * w).sin()

    x, w = torch.ones(8), torch.randn(8, requires_grad=True)
    options = {"verify": True, "strict": True}
    torch.compile(step, backend="eqsat", options=options)(x, w).sum().backward()
    assert x.tolist() == [2] * 8
    torch.testing.assert_close(w.grad, 2 * (2 * w).cos())


@pytest.fixture(params=["cuda", "mkldnn"])
def tf32_backend(request):
    matmul = getattr(torch.backends, request.param).matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield request.param
    matmul.fp32_precision = before


def test_a_precision_may_be_set_for_one_backend(tf32_backend):
    def product(a, b):
        return a @ b

    args = torch.randn(2, 32, 32).unbind()
    assert eqsat_fx.optimize(product, args, verify=True, strict=True).check.mismatch is None
    compiled = torch.compile(product, backend="eqsat", options={"verify": True, "strict": True})
    torch.testing.assert_close(compiled(*args), product(*args), rtol=2e-2, atol=2e-2)
    forgiven = compare(product, lambda a, b: a @ b * 1.01, args).mismatch is None
    assert forgiven == (tf32_backend == "mkldnn")
