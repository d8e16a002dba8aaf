"""Programs that eager computes well, and that a law of the real numbers spoils.

Each entry returns (fn, inputs, weights), and fn takes the inputs and then the weights.
`excess` is the test: errors are measured against float64, in inference, in training and with
frozen weights.
"""

import math

import torch
import torch.nn.functional as F

CASES = {}
BF16, F16 = torch.bfloat16, torch.float16


def case(make):
    CASES[make.__name__] = make
    return make


def values(*shape, scale=1.0, shift=0.0, dtype=torch.float32):
    return (torch.randn(shape) * scale + shift).to(dtype)


class Program(torch.nn.Module):
    def __init__(self, fn, weights):
        super().__init__()
        self.fn, self.weights = fn, torch.nn.ParameterList(weights)

    def forward(self, *inputs):
        return self.fn(*inputs, *[w for w in self.weights])  # torch 2.11 cannot unpack the list


def results(make, wrap, grad, cast=lambda t: t):
    torch.manual_seed(0)
    fn, inputs, weights = make()
    program = Program(fn, [cast(w) for w in weights])
    with torch.set_grad_enabled(grad):
        out = wrap(program)(*(cast(x) if x.is_floating_point() else x for x in inputs))
    if not grad:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, list(program.weights), torch.ones_like(out))]


def excess(make, wrap, grad):
    """The greatest ratio of wrap's error to eager's, over the output and gradients."""
    exact = results(make, lambda m: m, grad, torch.Tensor.double)
    ratios = []
    for truth, eager, ours in zip(
        exact, results(make, lambda m: m, grad), results(make, wrap, grad)
    ):
        kept = eager.isfinite() & truth.isfinite()
        error, allowed = (float((t.double() - truth)[kept].norm()) for t in (ours, eager))
        noise = 2 * torch.finfo(eager.dtype).eps + 2e-6  # Inductor adds long sums in another order
        allowed += noise * float(truth[kept].norm()) + 1e-300
        ratios.append(error / allowed if math.isfinite(error) else math.inf)
    return max(ratios)


@case
def weights_hidden_again_for_an_empty_item():
    """As in speech encoders: the second fill turns an empty item's NaNs into zeros."""

    def fn(hidden, q, k, v):
        return (q @ k.mT / 8).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(
            hidden, 0.0
        ) @ v

    return (
        fn,
        [torch.arange(256) >= torch.tensor([200, 0]).view(2, 1, 1, 1)],
        list(values(3, 2, 4, 256, 64)),
    )


@case
def edge_offsets_far_from_origin():
    return (
        lambda i, j, p, w: F.linear(p[i] - p[j], w).tanh(),
        list(torch.randint(512, (2, 16384))),
        [values(512, 64, shift=1e5), values(64, 64, scale=0.1)],
    )


@case
def edge_offsets_in_bfloat16():
    return (
        lambda i, j, p, w: F.linear(p[i] - p[j], w),
        list(torch.randint(512, (2, 16384))),
        [values(512, 64, shift=50, dtype=BF16), values(64, 64, scale=0.1, dtype=BF16)],
    )


@case
def sum_of_small_residuals():
    x, w = values(4096, 256, shift=3), values(256, 256, scale=1 / 16)
    return (lambda x, y, w: (x @ w - y).sum(0)), [x, x @ w + values(4096, 256, scale=0.05)], [w]


@case
def average_by_matmul_in_float16():
    return (
        lambda mask, x: (mask / mask.sum(-1, keepdim=True)) @ x,
        [(torch.rand(256, 2048) < 0.9).half()],
        [values(2048, 16, shift=50, dtype=F16)],
    )


@case
def linear_attention_in_float16():
    q, k, v = values(2, 2048, 16, scale=0.1, dtype=F16), *values(2, 2, 2048, 16, shift=6, dtype=F16)
    return (lambda k, v, q: (q @ k.mT / 2048) @ v), [k, v], [q]


@case
def small_table_under_autocast():
    """Eager sums each row's 4,000 gradients in float32."""

    def fn(ids, table, w):
        with torch.autocast("cpu", BF16):
            return F.linear(table[ids], w)

    return fn, [torch.randint(4, (16384,))], [values(4, 64), values(64, 64)]


@case
def widened_then_indexed():
    ids = F.pad(torch.randint(20000, (1024,)), (0, 3072))
    return (lambda ids, table: table.float()[ids]), [ids], [values(20000, 64, dtype=BF16)]


@case
def tiny_gain_in_float16():
    weights = [values(512, 512, scale=0.02, dtype=F16), torch.full((512,), 1e-5, dtype=F16)]
    return (lambda x, w, gain: (x @ w) * gain), [values(512, 512, scale=1000, dtype=F16)], weights


@case
def standardised_with_a_constant_feature():
    spread = torch.rand(256) + 0.5
    spread[7] = 0
    weights = [values(256, 256, scale=1 / 16), values(256), spread]
    return (
        (lambda x, w, b, spread: ((x @ w + b) / spread).clamp(-5, 5)),
        [values(512, 256)],
        weights,
    )


@case
def norm_after_transposed_convolution():
    """With freezing, Inductor's own folding takes the wrong axis when the channels are as many."""

    def fn(x, w, gain, shift):
        return F.conv_transpose2d(x, w, stride=2) * gain[:, None, None] + shift[:, None, None]

    return fn, [values(2, 32, 32, 32)], [values(32, 32, 2, 2), values(32), values(32)]


@case
def residual_of_a_low_rank_fit():
    u, v = values(1024, 4), values(4, 1024)
    w = u @ v + values(1024, 1024, scale=1e-4)
    return (lambda x, w, u, v: x @ (w - u @ v)), [values(8, 1024)], [w, u, v]


@case
def linear_attention_with_centred_queries():
    q, k, v = values(4096, 16), values(4096, 16, shift=300), values(4096, 16, shift=300)
    return (lambda k, v, q: q @ k.mT @ v), [k, v], [q - q.mean(1, keepdim=True)]


@case
def mean_of_differences_far_from_origin():
    w = values(64, 256)
    return (lambda x, w: (x @ w).mean(0)), [values(8192, 64, shift=1e4)], [w - w.mean(0)]


@case
def linear_attention_at_the_edge_of_bfloat16():
    q, k, v = (values(1024, 16, scale=scale, dtype=BF16) for scale in (1e-20, 1e20, 1e20))
    return (lambda q, k, v: q @ k.mT @ v), [q, k], [v]


@case
def opposite_halves_of_a_concat():
    w = values(64, 64, scale=0.1, dtype=BF16)

    def fn(i, j, p, w):
        return torch.cat([p[i], p[j]], 1) @ w

    ends = list(torch.randint(256, (2, 8192)))
    return fn, ends, [values(256, 64, shift=50, dtype=BF16), torch.cat([w, -w])]


@case
def bias_that_centres_the_last_token():
    x, w = values(4, 256, 64, shift=100, dtype=BF16), values(128, 64, dtype=BF16)
    bias = -(100 * w.float().sum(1)).to(BF16)
    return (lambda x, w, b: F.linear(x, w, b)[:, -1] * 2), [x], [w, bias]


@case
def bias_that_centres_a_convolution():
    x, w = values(16, 16, 16, 16, shift=100, dtype=BF16), values(16, 16, 3, 3, dtype=BF16)
    bias = -(100 * w.float().sum((1, 2, 3))).to(BF16)
    return (lambda x, w, b: F.conv2d(x, w, b)[-1] * 2), [x], [w, bias]


@case
def averaged_lookups_of_a_tiny_table():
    def fn(ids, table, w):
        return table[ids] @ w * 0.1

    return fn, [torch.randint(2, (65536,))], [values(2, 32), values(32, 32)]


@case
def shared_user_in_float16():
    """The gradients of the copies add up to more than float16 holds."""

    def fn(gain, user, w):
        return (user.expand(4096, 64) @ w) * gain

    weights = [values(1, 64, scale=1e-3, dtype=F16), values(64, 64, scale=1e-3, dtype=F16)]
    return fn, [values(4096, 64, shift=30, dtype=F16)], weights


@case
def tiny_gradients_of_lookups_in_float16():
    """Each lookup's share of the table's gradient is less than float16 holds, but not their sum."""

    def fn(ids, w, table):
        return (table @ w)[ids] * 2**-14

    w, table = values(64, 64, scale=2e-5, dtype=F16), values(65536, 64, scale=1e4, dtype=F16)
    return fn, [torch.randint(2, (1024,)), w], [table]


@case
def tiny_gradients_of_relative_positions_in_float16():
    def fn(q, p):
        offsets = torch.arange(512) - torch.arange(512)[:, None]
        return (q @ p).gather(1, (offsets + 2).clamp(0, 4)) * 2**-14

    q, p = values(512, 8, scale=2e-5, dtype=F16), values(8, 1024, scale=1e4, dtype=F16)
    return fn, [q], [p]


@case
def temperature_of_large_queries_in_float16():
    def fn(t, q, k, v):
        return (q @ k.mT * t).softmax(-1) @ v

    q, k, v = (values(2, 256, 16, scale=scale, dtype=F16) for scale in (1e4, 2e-6, 1))
    return fn, [torch.full((2, 1, 1), 20, dtype=F16), q, k], [v]


@case
def scaled_product_in_float16():
    def fn(b, w, x):
        return b + (x @ w) * 2**-8

    b, w = values(256, dtype=F16), values(8, 256, shift=1000, dtype=F16)
    return fn, [b, w], [values(256, 8, scale=0.01, dtype=F16)]


@case
def large_scores_in_a_wholly_masked_item():
    def fn(real, q, k, v):
        return (q @ k.mT + torch.zeros(real.shape).masked_fill(~real, -1e9)).softmax(-1) @ v

    real = torch.arange(256) < torch.tensor([200, 0]).view(2, 1, 1)
    q, k, v = (values(2, 256, 16, scale=scale) for scale in (1e6, 1, 1))
    return fn, [real, q, k], [v]


@case
def padded_queries_hidden_again():
    def fn(real, q, k, v):
        visible = real[..., None] & real[..., None, :]
        weights = (q @ k.mT / 8).masked_fill(~visible, -math.inf).softmax(-1)
        return weights.masked_fill(~real[..., None], 0) @ v

    real = torch.arange(256) < torch.tensor([200, 0]).view(2, 1, 1)
    return fn, [real], list(values(3, 2, 4, 256, 64))


@case
def standardised_input_far_from_origin():
    weights = [torch.full((64,), 1e5), torch.rand(64) + 0.5, values(64)]
    x = values(4096, 64, shift=1e5)
    return (lambda x, mean, spread, b: (x - mean) / spread + b), [x], weights


@case
def update_of_many_residuals_far_from_origin():
    def fn(h, x, w):
        return (h + x @ w) - h.round()

    return fn, [values(64, 64, shift=1e4), values(64, 1024)], [values(1024, 64, scale=1 / 32)]


@case
def update_of_a_residual_far_from_origin():
    def fn(h, x, w):
        return (h + x @ w) - h.round()

    return fn, [values(2, 48, shift=1e4), values(2, 1024)], [values(1024, 48, scale=1 / 32)]


def nearly_one_hot(finish):
    def fn(q, k, v):
        scores = q @ k.mT
        return finish((scores - scores.amax(-1, True)).softmax(-1)) @ v

    k = F.normalize(values(2, 256, 32), dim=-1)
    return fn, [], [24 * k, k, values(2, 256, 32, shift=600)]


@case
def attention_with_a_gradient_through_its_maximum():
    return nearly_one_hot(lambda weights: weights)


@case
def softmax_with_a_gradient_through_its_maximum():
    return nearly_one_hot(lambda weights: weights.roll(1, -1))


def blind_to_shifts(*shape):
    """Filters that sum to 0, so that a result is small beside an image far from the origin."""
    w = values(*shape)
    return w - w.mean(1, keepdim=True)


def pooled_far_from_origin(pool, size):
    inputs, weights = [values(2, 32, 32, 32, shift=1e3)], [blind_to_shifts(32, 32, size, size)]
    return lambda x, w: pool(F.conv2d(x, w)), inputs, weights


@case
def small_pool_far_from_origin():
    return pooled_far_from_origin(lambda y: F.avg_pool2d(y, 2), 3)


@case
def large_pool_far_from_origin():
    return pooled_far_from_origin(lambda y: F.avg_pool2d(y, 16), 1)


@case
def mean_of_a_convolution_far_from_origin():
    return pooled_far_from_origin(lambda y: y.mean((2, 3)), 3)


@case
def checkerboard_enlarged_then_mixed():
    board = (-1.0) ** (torch.arange(12) + torch.arange(12)[:, None])
    inputs, weights = [values(1, 128, 12, 12) + 1e3 * board], [blind_to_shifts(8, 128, 1, 1)]
    return lambda x, w: F.conv2d(F.interpolate(x, size=24, mode="bilinear"), w), inputs, weights


@case
def strong_narrow_branch_beside_a_faint_wide_one():
    def fn(x, wide, narrow):
        return F.conv2d(x, wide, padding=1) + F.conv2d(x, narrow)

    return fn, [values(1, 64, 24, 24)], [values(64, 64, 3, 3, scale=1e-4), values(64, 64, 1, 1)]


@case
def one_hot_rows_that_all_agree():
    def fn(i, w):
        return (F.one_hot(i, 300).to(w.dtype) @ w) * 0.1

    return fn, [torch.zeros(20_000, dtype=torch.int64)], [values(300, 16)]


@case
def stripes_that_a_pool_cancels():
    def fn(a, b, w):
        mixed = F.conv1d(F.avg_pool1d(a, 2, 1), w)
        return mixed + (F.avg_pool1d(a, 2, 1) + F.avg_pool1d(b, 2, 1))[:, :2]

    stripes = 1e3 * (-1.0) ** torch.arange(2048)
    return fn, [values(2, 64, 2048) + stripes, values(2, 64, 2048)], [values(2, 64, 1, scale=0.1)]


@case
def few_pixels_copied_thousands_of_times():
    def fn(x, w):
        return F.conv2d(F.interpolate(x, size=94), w) * 0.1

    return fn, [values(2, 64, 1, 1)], [values(16, 64, 1, 1)]


@case
def rows_times_the_inverse_of_a_triangle():
    a = torch.eye(128) + values(128, 128, scale=0.4).triu(1)
    return lambda a, b: b @ torch.linalg.inv(a), [a], [values(4, 128)]


@case
def dropped_token_with_an_infinite_gate():
    def fn(i, gates, w):
        return torch.where(i[:, None] == torch.arange(512), gates[:, None], 0) @ w

    return fn, [torch.arange(256) - 1, 1 / torch.arange(256.0)], [values(512, 64)]
