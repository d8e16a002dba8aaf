"""Losses that run in blocks: which spellings do, and that they equal eager."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt

CLASSES = 37


def favouring_blocks(operation):
    """A cost model under which small losses run in blocks too."""
    return operation.seconds / (200 if operation.name == "blocked_loss" else 1)


def inputs(dtype=torch.float32, length=9, classes=CLASSES, width=8, ignored=0.3):
    shapes = (2, length, width), (classes, width), (classes,)
    labels = torch.randint(classes, (2, length)).masked_fill(torch.rand(2, length) < ignored, -100)
    return [*((torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes), labels]


def entropy(z, t, **keywords):
    return F.cross_entropy(z.flatten(0, 1), t.flatten(), **keywords)


def picked(x, t):
    return x.gather(2, t.clamp(min=0)[..., None])[..., 0]


def of_logits(loss):
    return lambda h, w, b, t: loss(F.linear(h, w, b), t)


def passes(function, training=True, make=inputs, **options):
    """How often the kernel runs in a step that equals eager's, and that has no logits."""
    rebuilt = Rebuilt(**{"cost": favouring_blocks, **options})
    assert differences(lambda: (function, make()), rebuilt, training) == []
    count = rebuilt.operators["blocked_loss"]
    assert not (count and rebuilt.operators["mm"] + rebuilt.operators["addmm"])
    return count


SUMMED = {
    "mean": entropy,
    "smoothed": lambda z, t: entropy(z, t, label_smoothing=0.1),
    "weighted": lambda z, t: entropy(z, t, weight=torch.arange(CLASSES) / 9, reduction="sum"),
    "shifted": lambda z, t: F.cross_entropy(z[:, :-1].mT, t[:, 1:]),
    "capped": lambda z, t: entropy(2 * (z / 2).tanh() / 0.7, t),
    "logsumexp": lambda z, t: (z.logsumexp(2) - picked(z, t)).mean(),
    "by sequence": lambda z, t: -(picked(z.log_softmax(2), t) * (t >= 0)).sum(1).div(3).mean(),
}


@pytest.mark.parametrize("name", SUMMED)
def test_a_summed_loss_forms_its_gradients_in_one_pass(small_blocks, name):
    assert passes(of_logits(SUMMED[name])) == 1


@pytest.mark.parametrize("name", ["smoothed", "logsumexp"])
def test_inference(small_blocks, name):
    assert passes(of_logits(SUMMED[name]), training=False) == 1


def test_rows_are_computed_again_only_for_the_weight(small_blocks):
    def frozen(h, w, b, t):
        return entropy(F.linear(h, w.detach()), t, reduction="none")

    assert passes(of_logits(lambda z, t: entropy(z, t, reduction="none"))) == 2
    assert passes(frozen) == 1


def test_tied_weights_and_a_temperature_in_a_tensor(small_blocks):
    def tied(h, w, b, t):
        return entropy((h + w[t.clamp(min=0)]) @ w.T / b[0].detach().exp(), t)

    assert passes(tied) == 1


def test_autocast(small_blocks):
    def loss(h, w, b, t):
        with torch.autocast("cpu", torch.bfloat16):
            return entropy(F.linear(h, w, b), t).bfloat16()

    assert passes(loss) == 1


def test_float16_waits_for_the_scale_of_the_loss(small_blocks):
    """Unscaled, each gradient of a logit would round to 0."""

    def gradient(wrap):
        torch.manual_seed(0)
        h, *rest = inputs(torch.float16)
        loss = wrap(of_logits(lambda z, t: entropy(z.float(), t) * 2**-24))(h, *rest)
        return torch.autograd.grad(loss * 2**28, h)[0]

    rebuilt = Rebuilt(cost=favouring_blocks)
    torch.testing.assert_close(gradient(rebuilt), gradient(lambda f: f), atol=2e-3, rtol=1e-2)
    assert rebuilt.operators["blocked_loss"] == 2


def test_one_compile_serves_any_length_labels_and_mask_of_classes(small_blocks):
    function = of_logits(entropy)
    rebuilt = Rebuilt(cost=favouring_blocks)
    program = rebuilt(function)

    def compiled(h, w, b, t):
        for x in (h, t):
            torch._dynamo.mark_dynamic(x, 1)
        return program(h, w, b, t)

    def masked():
        h, w, b, t = inputs()
        return h, w, b.detach().index_fill(0, torch.arange(18), -math.inf).requires_grad_(), t

    for make in (inputs, lambda: inputs(length=23), lambda: inputs(ignored=1), masked):
        assert differences(lambda make=make: (function, make()), lambda _: compiled, True) == []
    assert (rebuilt.compiles, rebuilt.operators["blocked_loss"]) == (1, 1)
    h, w, b, t = inputs()
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(h, w, b, t.fill_(CLASSES))


def test_it_is_left_alone_if_the_logits_are_returned_or_numerics_are_exact(small_blocks):
    assert passes(of_logits(lambda z, t: (entropy(z, t), z))) == 0
    assert passes(of_logits(entropy), numerics="exact") == 0


def test_a_small_loss_is_left_alone():
    assert passes(of_logits(entropy)) == 0


def test_a_portable_result_needs_torch_alone(small_blocks):
    optimized = Optimized(cost=favouring_blocks)
    optimized(of_logits(entropy))(*inputs())
    assert not optimized.operators["blocked_loss"]


def test_the_checks_run_the_kernel_and_its_backward(monkeypatch):
    monkeypatch.setattr("eqsat_fx.kernels.cpu.blocked_loss._scaled", lambda x, grad: 1.1 * x * grad)
    with pytest.raises(Exception, match="of a gradient"):
        Rebuilt()(of_logits(entropy))(*inputs(length=500, classes=9000))


def test_through_inductor(onednn):
    """The costs choose the kernel, and a retained graph gives its gradients twice."""

    def loss(h, w, b, t):
        return entropy(F.linear(F.gelu(h @ w[:16]), w, b), t)

    *leaves, _ = arguments = inputs(length=600, classes=8000, width=16)
    want = torch.autograd.grad(3 * loss(*arguments), leaves)
    compiled = torch.compile(loss, backend="eqsat", options={"strict": True})
    with torch.profiler.profile() as profile:
        result = 3 * compiled(*arguments)
    assert any(x.name == "eqsat::blocked_loss" for x in profile.events())
    assert torch._functorch.config.ban_recompute_materialized_backward
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(result, leaves, retain_graph=True), want)
