"""Attention in any spelling reaches the fused kernel, and means what it does in eager."""

import math

import pytest
import torch
import torch.nn.functional as F

from bench.workloads.spellings import CASES as SPELLINGS
from eqsat_fx.kernels.cpu import blocked_backward
from eqsat_fx.rewrites.attention import native
from tests.oracle import differences
from tests.rebuilt import FUSED, Optimized, Rebuilt
from tests.soundness.costs import random_costs

B, H, L, D = 2, 4, 48, 16
KERNELS = f"aten.{FUSED}.default", "eqsat.attention.default", "eqsat.trained_attention.default"
TRAINING = "training", "training on torch's kernel"
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture
def cheap_calls(monkeypatch):
    """These sizes are too small to pay for the Python around our kernel."""
    monkeypatch.setattr(native, "_CALLS", 1)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def qkv():
    return leaf(B, H, L, D), leaf(B, H, L, D), leaf(B, H, L, D)


def left_padding():
    keep = torch.ones(B, 1, 1, L, dtype=torch.bool)
    keep[0, ..., :7] = False
    return keep


def future(q):
    return torch.ones(q.size(-2), q.size(-2), dtype=torch.bool).triu(1)


def kernel_calls(wrap):
    nodes = [node for graph in wrap.graphs for node in graph.graph.nodes]
    return [node for node in nodes if str(node.target) in KERNELS]


def assert_fused(make, training, **options):
    wrap = Rebuilt(**options)
    assert differences(make, wrap, training) == []
    assert (wrap.operators[FUSED], wrap.operators[f"{FUSED}_backward"]) == (1, training)
    assert wrap.operators["bmm"] == 0
    return kernel_calls(wrap)[0]


def is_causal(call):
    return any(x is True for x in call.args[4:])


@pytest.fixture(params=["inference", *TRAINING])
def on_each_kernel(request):
    """Whether to train. Inference runs on torch's, which alone needs corrections."""
    if request.param != "training":
        request.getfixturevalue("without_native")
    return request.param != "inference"


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_is_fused(name, training):
    assert_fused(
        lambda: SPELLINGS[name](length=128), training, stages=["forward" if training else "joint"]
    )


@pytest.mark.parametrize(
    "name",
    [
        *("textbook", "query_scaled_first", "einsum_sequence_first", "causal_built_inline"),
        *("padding_filled_with_large_negative", "additive_mask", "grouped_query"),
        *("one_shared_key_head", "packed_projection", "scaled_after_bias"),
    ],
)
def test_joint_graph_alone_fuses_forward_and_backward(name):
    assert_fused(lambda: SPELLINGS[name](length=128), True, stages=["joint"])


def test_optimize_fuses_a_joint_graph():
    def step(q, k, v, g):
        out = (q @ k.mT / 4).masked_fill(future(q), -math.inf).softmax(-1) @ v
        return out, *torch.autograd.grad(out, (q, k, v), g)

    args = (*qkv(), torch.randn(B, H, L, D))
    joint = torch.fx.experimental.proxy_tensor.make_fx(step)(*args)
    import eqsat_fx

    result = eqsat_fx.optimize(joint, args, strict=True)
    assert f"{FUSED}_backward" in result.module.code
    assert "bmm" not in result.module.code.replace("bmm =", "")
    with torch.no_grad():
        got = result.module(*args)
    torch.testing.assert_close(got, step(*args))


MASKS = {
    "no-op view of the mask": lambda s, keep: (
        s + torch.where(keep, 0, -1e4).view(B, 1, 1, L).expand(B, 1, 1, L)
    ),
    "filled with -inf": lambda s, keep: s.masked_fill(~keep | future(s), -math.inf),
    "filled with -1e9": lambda s, keep: s.masked_fill(~keep | future(s), -1e9),
    "filled with -1e4": lambda s, keep: s.masked_fill(~keep | future(s), -1e4),
    "filled with the lowest float": lambda s, keep: torch.where(keep & ~future(s), s, LOWEST),
    "added lowest float": lambda s, keep: s + torch.where(keep & ~future(s), 0, LOWEST),
    "subtracted": lambda s, keep: s - (~keep | future(s)) * 1e9,
    "filled twice": lambda s, keep: s.masked_fill(future(s), -1e9).masked_fill(~keep, -1e9),
    "filled, then added": lambda s, keep: s.masked_fill(future(s), LOWEST) + ~keep * LOWEST,
    "filled with -1e4, then added": lambda s, keep: s.masked_fill(future(s), -1e4) + ~keep * -1e9,
    "added, then filled": lambda s, keep: (s + ~keep * -1e9).masked_fill(future(s), -math.inf),
    "filled, then scaled": lambda s, keep: s.masked_fill(~keep | future(s), -1e9) / 2,
    "keys filled with a small number": lambda s, keep: s.masked_fill(~keep, 0.5),
    "in place": lambda s, keep: s.mul_(0.5).add_(~keep * -1e9).masked_fill_(future(s), -math.inf),
    "upcast": lambda s, keep: s.masked_fill(~keep, -1e9).double(),
}


@pytest.mark.parametrize("mask", MASKS)
def test_left_padding_leaves_wholly_masked_rows_as_in_eager(mask, on_each_kernel, cheap_calls):
    def fn(q, k, v, keep):
        return MASKS[mask](q @ k.mT / 4, keep).softmax(-1).to(v.dtype) @ v

    assert_fused(lambda: (fn, (*qkv(), left_padding())), on_each_kernel)


@pytest.mark.parametrize("mask", ["filled with -1e9", "added lowest float", "filled twice"])
@pytest.mark.parametrize("on_each_kernel", TRAINING, indirect=True)
def test_wholly_masked_rows_by_the_joint_route(mask, on_each_kernel, cheap_calls):
    def fn(q, k, v, keep):
        return MASKS[mask](q @ k.mT / 4, keep).softmax(-1) @ v

    assert_fused(lambda: (fn, (*qkv(), left_padding())), True, stages=["joint"])


LIFTS = {
    "alone": lambda s, lift: s + lift,
    "beside a moderate key": lambda s, lift: s + F.pad(lift[..., 1:], (1, 0)),
    "causal": lambda s, lift: (s + lift).masked_fill(future(s), -math.inf),
    "causal and finite": lambda s, lift: s.masked_fill(future(s), -1e9) + lift / 1e20,
    "filled": lambda s, lift: (s + lift).masked_fill(torch.arange(L) % 3 == 0, -1e9),
}


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("mask", LIFTS)
def test_a_huge_positive_mask_spreads_the_weights_as_in_eager(mask, dtype, on_each_kernel):
    def fn(q, k, v, keep):
        return LIFTS[mask](q @ k.mT / 4, keep * 1e30).softmax(-1) @ v

    assert_fused(lambda: (fn, (*qkv(), left_padding().to(dtype))), on_each_kernel)


def test_a_hidden_key_may_hold_nan():
    def make():
        q, k, v = qkv()
        k.data[0, :, :7] = math.nan
        return lambda q, k, v, keep: (q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1) @ v, (
            q,
            k,
            v,
            left_padding(),
        )

    assert_fused(make, True)


@pytest.mark.parametrize("hidden", [(B, 1, 1, 512), (B, 1, 512, 1)], ids=["keys", "queries"])
def test_an_infinite_value_whose_weights_are_zeroed_stays_out_of_the_gradients(hidden):
    def gradients(wrap):
        torch.manual_seed(0)
        q, k, v = (leaf(B, H, 512, D) for _ in "qkv")
        v.data[0], hide = math.inf, torch.zeros(hidden, dtype=torch.bool)
        hide[0] = True
        attend = wrap(lambda q, k, v: (q @ k.mT).softmax(-1).masked_fill(hide, 0) @ v)
        return torch.autograd.grad(attend(q, k, v).sum(), (q, k, v))

    rebuilt = Rebuilt()
    torch.testing.assert_close(gradients(rebuilt), gradients(lambda x: x), rtol=1e-4, atol=1e-4)
    assert rebuilt.operators[FUSED]


@pytest.mark.parametrize("stage", ["forward", "joint"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_a_nan_query_gives_nan_among_few_keys(causal, dynamic, stage):
    def fn(q, k, v):
        scores = q @ k.mT
        return (scores.masked_fill(future(q), -math.inf) if causal else scores).softmax(-1) @ v

    def make():
        q, k, v = (leaf(B, H, 3, D) for _ in range(3))
        q.data[0, 0, -1, 0] = math.nan
        return fn, (q, k, v)

    with random_costs(0, favoured="fuse_attention"):
        wrap = Rebuilt([stage], dynamic)
        assert differences(make, wrap, grad=True) == []
    assert wrap.operators[FUSED]


def positions(s):
    i = torch.arange(s.size(-1))
    return i[:, None], i[None, :]


CAUSAL = {
    "triu": lambda s: s.masked_fill(future(s), -math.inf),
    "tril of floats": lambda s: s.masked_fill(torch.ones(s.shape[-2:]).tril() == 0, -1e9),
    "positions": lambda s: torch.where(torch.ge(*positions(s)), s, -3e38),
    "added triangle": lambda s: s + torch.full(s.shape[-2:], -math.inf).triu(1),
    "corner of a larger triangle": lambda s: s + torch.full((99, 99), -1e9).triu(1)[:L, :L],
    "one minus": lambda s: s + (1 - torch.ones(s.shape[-2:]).tril()) * -1e4,
}


@pytest.mark.parametrize("mask", CAUSAL)
def test_causal_mask_is_proved_and_dropped(mask):
    call = assert_fused(
        lambda: (lambda q, k, v: CAUSAL[mask](q @ k.mT / 4).softmax(-1) @ v, qkv()), True
    )
    assert is_causal(call)
    assert call.kwargs.get("attn_mask") is None


@pytest.mark.parametrize(
    "mask",
    [
        lambda s: s.masked_fill(torch.ones(L, L, dtype=torch.bool).triu(2), -math.inf),
        lambda s: s.masked_fill(future(s).T, -math.inf),
        lambda s: s + future(s) * -5.0,
    ],
    ids=["one key further", "the past", "too small to mask"],
)
def test_near_miss_of_a_causal_mask(mask, cheap_calls):
    call = assert_fused(lambda: (lambda q, k, v: mask(q @ k.mT / 4).softmax(-1) @ v, qkv()), True)
    assert not is_causal(call)


def test_a_mask_that_is_passed_in_is_not_assumed_causal():
    def fn(q, k, v, hide):
        return (q @ k.mT).masked_fill(hide, -math.inf).softmax(-1) @ v

    args, compiled = qkv(), Rebuilt()(fn)
    for hide in (future(args[0]), future(args[0]).T.contiguous()):
        torch.testing.assert_close(compiled(*args, hide), fn(*args, hide))


def test_an_empty_mask_is_dropped():
    def fn(q, k, v):
        i, j = positions(s := q @ k.mT)
        return s.masked_fill((i - j).abs() > 100, -math.inf).softmax(-1) @ v

    assert assert_fused(lambda: (fn, qkv()), False).kwargs.get("attn_mask") is None


def test_causal_with_padding_keeps_the_mask_small():
    def fn(q, k, v, keep):
        return (q @ k.mT + torch.where(keep & ~future(q), 0, -math.inf)).softmax(-1) @ v

    call = assert_fused(lambda: (fn, (*qkv(), left_padding())), False)
    assert is_causal(call)
    assert call.kwargs["attn_mask"].meta["val"].shape == (B, 1, 1, L)


def test_layers_share_one_mask():
    def fn(x, k, v, hide):
        for _ in range(3):
            x = (x @ k.mT).masked_fill(hide, -1e9).softmax(-1) @ v
        return x

    wrap = Rebuilt()
    assert differences(lambda: (fn, (*qkv(), torch.rand(L, L) > 0.5)), wrap, False) == []
    calls = kernel_calls(wrap)
    sources = {call.kwargs["attn_mask"].meta["val"].untyped_storage()._cdata for call in calls}
    assert (len(calls), len(sources)) == (3, 1)


def test_grouped_keys_are_not_copied():
    def fn(q, k, v):
        k, v = (t[:, :, None].expand(B, 2, 2, L, D).reshape(B, H, L, D) for t in (k, v))
        return (q @ k.mT).masked_fill(future(q), -math.inf).softmax(-1) @ v

    call = assert_fused(lambda: (fn, (leaf(B, H, L, D), leaf(B, 2, L, D), leaf(B, 2, L, D))), True)
    assert call.args[1].meta["val"].numel() == B * 2 * L * D


@pytest.mark.parametrize("values", [8, 24])
def test_unequal_head_sizes(values):
    args = lambda: (leaf(B, H, 128, D), leaf(B, H, 96, D), leaf(B, H, 96, values))  # noqa: E731
    assert_fused(lambda: (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, args()), True)


def test_normalised_after_the_product():
    def fn(q, k, v):
        s = q @ k.mT / 4
        e = (s - s.max(-1, keepdim=True).values).exp()
        return e @ v / e.sum(-1, keepdim=True)

    assert_fused(lambda: (fn, [leaf(B, H, 128, D) for _ in "qkv"]), True)


@pytest.mark.parametrize("training", [False, True])
def test_users_own_call_is_improved(training):
    def fn(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=~future(q))

    call = assert_fused(
        lambda: (fn, (leaf(B, H, L, D), leaf(B, 2, L, D), leaf(B, 2, L, D))), training
    )
    assert is_causal(call)
    assert call.args[1].meta["val"].numel() == B * 2 * L * D


@pytest.mark.parametrize("training", [False, True])
def test_users_own_call_leaves_the_slow_path(training, cheap_calls):
    def make():
        keep = torch.rand(L, L) > 0.5
        keep[3] = False
        return F.scaled_dot_product_attention, (leaf(H, L, D), leaf(H, L, D), leaf(H, L, D), keep)

    assert_fused(lambda: (lambda *args: make()[0](*args), make()[1]), training)


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v, b: (q @ k.mT * b.detach()).softmax(-1) @ v,
        lambda q, k, v, b: (q @ k.mT).masked_fill(b > 0, -2.0).softmax(-1) @ v,
        lambda q, k, v, b: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, b: (e := (q @ k.mT / 4).exp()) / e.sum(-1)[..., None, :] @ v,
    ],
    ids=["scale for each score", "small fill", "over queries", "crossed sum"],
)
def test_no_cpu_kernel_applies(fn):
    wrap = Rebuilt(stages=["forward"])
    assert differences(lambda: (fn, (*qkv(), leaf(L, L))), wrap, True) == []
    assert wrap.operators[FUSED] == 0


def test_portable_result_declines_rows_that_need_our_operator():
    def fn(q, k, v, keep):
        return MASKS["filled, then added"](q @ k.mT, keep).softmax(-1) @ v

    wrap = Optimized()
    assert differences(lambda: (fn, (*qkv(), left_padding())), wrap, True) == []
    assert "eqsat" not in wrap.result.module.code


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mask", ["triu", "positions"])
def test_one_compile_serves_every_length(mask, training):
    def fn(q, k, v):
        return CAUSAL[mask](q @ k.mT / q.size(-1) ** 0.5).softmax(-1) @ v

    wrap = Rebuilt(dynamic=True)
    compiled = wrap(fn)
    for length in (40, 17, 64):
        make = lambda n=length: (fn, tuple(leaf(B, 3, n, D) for _ in range(3)))  # noqa: E731
        assert differences(make, lambda _: compiled, training) == []
    assert wrap.compiles == 1
    assert is_causal(*kernel_calls(wrap))


@pytest.mark.parametrize("training", [False, True])
def test_bfloat16_autocast(training):
    def fn(q, k, v, keep):
        with torch.autocast("cpu", torch.bfloat16):
            return (q @ k.mT / 16 + torch.where(keep, 0, LOWEST)).softmax(-1) @ v

    assert_fused(lambda: (fn, (*qkv(), left_padding())), training)


def assigned(q, k, v, keep):
    s = q @ k.mT
    s[:, :, future(q)] = -math.inf
    return s.softmax(-1) @ v


def folded_in_place(q, k, v, keep):
    s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(B, H, L, L)
    s /= torch.tensor(16.0).sqrt()
    s += torch.where(keep, 0, -1e9)
    return torch.bmm(s.view(B * H, L, L).softmax(-1), v.flatten(0, 1))


def conformer(q, k, v, keep):
    return (q @ k.mT).masked_fill(~keep, LOWEST).softmax(-1).masked_fill(~keep, 0) @ v


def by_broadcasting(q, k, v, keep):
    w = (q[..., None, :] * k[..., None, :, :]).sum(-1).div(4).softmax(-1)
    return (w[..., None] * v[..., None, :, :]).sum(-2)


def full_like(q, k, v, keep):
    s = torch.einsum("bhid,bhjd->bijh", q, k)
    s = torch.where(keep.permute(0, 2, 3, 1), s, torch.full_like(s, -1e9))
    return torch.einsum("bijh,bhjd->bihd", F.softmax(s, 2, dtype=torch.float32), v)


def unread_input(q, k, v, keep):
    q, k, v = (t.flatten(0, 1) for t in (q, k, v))
    return torch.baddbmm(q.new_empty(B * H, L, L), q, k.mT, beta=0, alpha=0.25).softmax(2) @ v


def keys_on_a_grid(q, k, v, keep):
    s = torch.einsum("bhid,bhxyd->bhixy", q, k.unflatten(2, (6, 8)))
    return (s / 4).flatten(-2).log_softmax(-1).exp() @ v


def module_function(q, k, v, keep):
    x, w = q.flatten(0, 1).transpose(0, 1), k[0, 0] / 4
    return F.multi_head_attention_forward(
        *(x, x, x, D, 2, w, None, None, None, False, 0.0, v[0, 0, :D] / 4, None),
        attn_mask=future(q),
    )[0]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        assigned,
        folded_in_place,
        conformer,
        by_broadcasting,
        full_like,
        unread_input,
        keys_on_a_grid,
        module_function,
    ],
)
def test_further_spelling(fn, training):
    assert_fused(lambda: (fn, (*qkv(), left_padding())), training)


@pytest.mark.parametrize("mask", ["added lowest float", "filled with -1e9", "filled, then added"])
@pytest.mark.parametrize("bias_shape", [(H, L, L), (L,)])
def test_learned_bias_gets_its_gradient_in_blocks(mask, bias_shape, monkeypatch, without_native):
    def fn(q, k, v, bias, keep):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return MASKS[mask](q @ k.mT / 4 + bias, keep).softmax(-1) @ v

    def make():
        return fn, (
            leaf(B, H, L, D),
            leaf(B, 2, L, D),
            leaf(B, 2, L, D),
            leaf(*bias_shape),
            left_padding(),
        )

    monkeypatch.setattr(blocked_backward, "BLOCK", 20 * L)
    wrap = Rebuilt(cost=lambda operation: float(operation.name == "contract"), skip=["rows"])
    assert differences(make, wrap, True) == []
    assert (wrap.operators[FUSED], wrap.operators["blocked_attention_backward"]) == (1, 1)


@pytest.mark.parametrize(
    ("floor", "training", "calls"), [(-3e38, False, 1), (-3e38, True, 0), (-0.5, False, 0)]
)
def test_only_a_floor_that_no_score_reaches_is_fused(floor, training, calls):
    def fn(q, k, v, keep):
        scores = q @ k.mT + torch.where(keep, 0, -torch.inf)
        return torch.max(scores, torch.tensor(floor)).softmax(-1) @ v

    wrap = Rebuilt()
    assert differences(lambda: (fn, (*qkv(), left_padding())), wrap, training) == []
    assert wrap.operators[FUSED] == calls
