"""Programs that repeat a layer. Each gives a function and its arguments."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

WIDTH, DEPTH = 32, 5
STACKS = {}


def stack(*copies, trains=True):
    """`copies` are the numbers of calls of each body."""

    def register(make):
        STACKS[make.__name__] = make, list(copies), trains
        return make

    return register


def weights(count=DEPTH, width=WIDTH):
    return [(torch.randn(width, width) / width**0.5).requires_grad_() for _ in range(count)]


def tokens(batch=2, length=24, width=WIDTH):
    return torch.randn(batch, length, width).requires_grad_()


def mlp(x, w):
    return x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ w) @ w.t()


def attend(x, w, keep):
    h = F.layer_norm(x, x.shape[-1:]) @ w
    scores = (h @ h.sin().mT / 8).masked_fill(~keep, -1e9)
    return x + scores.softmax(-1) @ h.cos()


def block(x, w, keep):
    return mlp(attend(x, w, keep), w)


def causal(x):
    return torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()


def through(layer, x, ws, *common):
    for w in ws:
        x = layer(x, w, *common)
    return x


@stack(DEPTH)
def plain():
    return lambda x, *ws: through(mlp, x, ws), [tokens(), *weights()]


@stack(DEPTH)
def decoder():
    return lambda x, *ws: through(block, x, ws, causal(x)), [tokens(), *weights()]


@stack(DEPTH - 1)
def last_token():
    return lambda x, *ws: through(block, x, ws, causal(x))[:, -1] * 2, [tokens(), *weights()]


def pooled(x, mask, *ws):
    return (through(block, x, ws, mask[:, None]) * mask[..., None]).sum(1)


def padding(batch=4, length=64):
    return torch.arange(length) < torch.randint(1, length + 1, (batch, 1))


@stack(DEPTH - 1)
def padded():
    return pooled, [tokens(4, 64, 128), padding(), *weights(width=128)]


@stack(3, 3)
def alternating_masks():
    def fn(x, *ws):
        masks = causal(x), causal(x) & ~causal(x).tril(-4)
        for i, w in enumerate(ws):
            x = block(x, w, masks[i % 2])
        return x

    return fn, [tokens(), *weights(6)]


@stack(3)
def alternating_layers():
    def fn(x, *ws):
        keep = causal(x)
        for i, w in enumerate(ws):
            x = mlp(x, w) if i % 2 else attend(x, w, keep)
        return x

    return fn, [tokens(), *weights(6)]


@stack(3, 3)
def alternating_numbers():
    def fn(x, *ws):
        for i, w in enumerate(ws):
            x = mlp(x, w) * (1.5 if i % 2 else 0.5)
        return x

    return fn, [tokens(), *weights(6)]


@stack(3, 4)
def two_widths():
    def fn(x, *ws):
        return through(mlp, through(mlp, x, ws[:3]).repeat(1, 1, 2), ws[3:])

    return fn, [tokens(), *weights(3), *weights(4, 2 * WIDTH)]


@stack(3, 3)
def two_towers():
    """The first layers of both could be batched, but no others."""

    def fn(x, y, *ws):
        x, y = through(mlp, x, ws[:3]), through(mlp, y.flip(1).exp().log(), ws[3:])
        return x * y

    return fn, [tokens(1, 4), tokens(1, 4), *weights(6)]


@stack(DEPTH)
def tied_weights():
    return lambda x, w: through(mlp, x, [w] * DEPTH), [tokens(), *weights(1)]


@stack(DEPTH)
def hidden_states():
    def fn(x, *ws):
        return [x := mlp(x, w) for w in ws]

    return fn, [tokens(), *weights()]


@stack(4, 3)
def skips():
    def fn(x, *ws):
        kept = [x := mlp(x, w) for w in ws[:4]]
        x = x.flip(1).exp().log1p()
        for w in ws[4:]:
            x = mlp(x * kept.pop().tanh(), w)
        return x

    return fn, [tokens(), *weights(8)]


@stack(7)
def recurrence():
    def fn(xs, h, c, a, b):
        outputs = []
        for t in range(xs.size(1)):
            gates = xs[:, t] @ a + h @ b
            c = c * gates.sigmoid() + gates.tanh()
            outputs.append(h := c.tanh() * gates.cos())
        return torch.stack(outputs, 1)

    return fn, [tokens(3, 8), *(torch.randn(3, WIDTH).requires_grad_() for _ in "hc"), *weights(2)]


@stack(DEPTH)
def trained_common_value():
    def fn(x, memory, *ws):
        memory = memory.tanh()
        for w in ws:
            x = mlp(x + (x @ (memory @ w).mT / 8).softmax(-1) @ memory, w)
        return x

    return fn, [tokens(), tokens(2, 9), *weights()]


@stack(DEPTH)
def saved_result():
    """The backward of each layer reads both its input and its result."""

    def fn(x, *ws):
        x = through(lambda x, w: ((x @ w).sin() * x + 1).tanh(), x * 2, ws)
        return (x * 3).sum(1, keepdim=True) + (x + 1) @ ws[0].detach()

    return fn, [tokens(), *weights()]


@stack(DEPTH)
def scratch_buffer():
    """It starts from nothing of the layer's own, yet each copy needs a fresh one."""

    def layer(x, w):
        total = torch.zeros(x.shape)
        total[:, 1:] += (x @ w)[:, :-1]
        return x + total.tanh()

    return lambda x, *ws: through(layer, x, ws), [tokens(), *weights()]


@stack(DEPTH)
def growing_range():
    """What is true of the first copy's input is false of a later one's."""

    def layer(x, w):
        return torch.where(x > 2.5, x * 0.5, x + 1 + (x @ w).tanh() * 0.01)

    return lambda x, *ws: through(layer, x.sigmoid(), ws), [tokens(), *weights()]


@stack()
def moving_window():
    """Each layer is needed at other places than the next."""

    def layer(x, w):
        return (F.pad(x, (0, 0, 1, 0))[:, :-1] @ w).tanh().sin()

    return lambda x, *ws: through(layer, x, ws)[:, 200:203] * 2, [tokens(2, 256), *weights(8)]


@stack(DEPTH)
def result_at_an_offset():
    def fn(x, *ws):
        parts = []
        for w in ws:
            x = mlp(x, w)
            parts.append((x @ w).tanh()[:, 3:])
        return x, torch.stack(parts).flip(2).exp()

    return fn, [tokens(), *weights()]


@stack(DEPTH)
def gradient_at_an_offset():
    """The backward of a concatenation gives slices."""

    def fn(x, *ws):
        given = x.cos()
        for w in ws[:DEPTH]:
            joined = torch.cat([x.sin(), x, given], -1)
            x = (joined.tanh() @ w.repeat(3, 1)).sin()
        return x

    return fn, [tokens(), *weights()]


@stack(DEPTH)
def snapshots():
    def fn(x, *ws):
        kept = []
        for w in ws:
            x = mlp(x, w)
            kept.append(x.clone())
        return x, *kept

    return fn, [tokens(), *weights()]


@stack(DEPTH - 1)
def twin_states():
    def fn(x, y, *ws):
        for w in ws:
            x = mlp(x * y.sigmoid(), w)
            y = x.clone()
        return x, y

    return fn, [tokens(), tokens(), *weights()]


def running_statistics(norm):
    def fn(x, *state):
        for w, mean, variance in zip(*(state[i::3] for i in range(3)), strict=True):
            x = mlp(norm(x, mean, variance), w)
        return x

    state = [x for w in weights() for x in (w, torch.zeros(24), torch.zeros(24).add_(1))]
    return fn, [tokens(), *state]


@stack()
def batch_norm():
    """It writes to its statistics, and its schema does not say so."""
    return running_statistics(lambda *given: F.batch_norm(*given, training=True))


@stack(DEPTH - 1, trains=False)
def instance_norm():
    return running_statistics(F.instance_norm)


@stack()
def batch_norm_in_a_marked_region():
    def norm(*given):
        return F.batch_norm(*given, training=True).sin()

    return running_statistics(torch.compiler.nested_compile_region(norm))


@stack(DEPTH)
def transposed_state():
    def fn(x, *ws):
        return through(lambda x, w: (x.mT @ w).tanh().mT + x.sin(), x.mT, ws).mT.contiguous()

    return fn, [tokens(2, WIDTH), *weights()]


@stack(DEPTH - 1)
def loss_added_in_place():
    def fn(x, *ws):
        total = 0
        for w in ws:
            x = mlp(x, w)
            total += x.square().mean()
        return x, total

    return fn, [tokens(), *weights()]


@stack(DEPTH, trains=False)
def residual_added_in_place():
    def fn(x, *ws):
        x = x.cos()
        for w in ws:
            x += F.gelu(F.layer_norm(x, x.shape[-1:]) @ w).relu_() @ w.t()
        return x

    return fn, [tokens(), *weights()]


@stack(trains=False)
def residual_added_under_a_view():
    """The view that is taken first sees each later sum."""

    def fn(x, *ws):
        x = x.cos()
        first = x[:, 0]
        for w in ws:
            x += F.gelu(F.layer_norm(x, x.shape[-1:]) @ w) @ w.t()
        return x.sin(), first * 2

    return fn, [tokens(), *weights()]


def solving(solve, wrap=lambda layer: layer):
    """Each raises for a singular matrix, and torch keeps such checks in order."""
    layer = wrap(lambda x, w: x + (x @ solve(w.tanh() / 64 + torch.ones_like(w[0]).diag())).sin())
    return lambda x, *ws: through(layer, x, ws), [tokens(), *weights()]


@stack()
def inverses():
    return solving(torch.linalg.inv)


@stack()
def factors():
    return solving(lambda a: torch.linalg.cholesky(a @ a.T))


@stack()
def solutions_in_a_marked_region():
    return solving(lambda a: torch.linalg.solve(a, a.sin()), torch.compiler.nested_compile_region)


@stack(DEPTH)
def inputs_passed_on():
    """As a sliding-window cache does with its size."""

    def fn(x, *state):
        kept = []
        for w, size in zip(state[:DEPTH], state[DEPTH:], strict=True):
            h = (x @ w).tanh()
            kept.append(size.to(x.device))
            x = mlp(x + h, w)
        return x, *kept

    return fn, [tokens(), *weights(), *(torch.tensor([n]) for n in range(DEPTH))]


@stack(DEPTH)
def complex_rotation():
    def layer(x, w, turns):
        pairs = torch.view_as_complex((x @ w).unflatten(-1, (-1, 2)))
        return mlp(x + torch.view_as_real(pairs * turns).flatten(2), w)

    def fn(x, angles, *ws):
        return through(layer, x, ws, torch.polar(torch.ones_like(angles), angles))

    return fn, [tokens(), torch.randn(24, WIDTH // 2), *weights()]


@stack(DEPTH)
def fourier_filters():
    def layer(x, pair):
        w, gains = pair
        return mlp(
            x
            + torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(gains))
            + torch.fft.fft2(x).imag / 32,
            w,
        )

    def fn(x, *ws):
        return through(layer, x, zip(ws[:DEPTH], ws[DEPTH:], strict=True))

    gains = [torch.randn(WIDTH // 2 + 1, 2) / 4 for _ in range(DEPTH)]
    return fn, [tokens(), *weights(), *(x.requires_grad_() for x in gains)]


@stack(DEPTH)
def checkpointed():
    def fn(x, *ws):
        keep = causal(x)
        return through(lambda x, w: checkpoint(block, x, w, keep, use_reentrant=False), x, ws)

    return fn, [tokens(), *weights()]


@stack(DEPTH)
def autocast():
    def layer(x, w, keep):
        x = attend(x, w, keep)
        with torch.autocast("cpu", enabled=False):
            return mlp(x, w)

    def fn(x, *ws):
        with torch.autocast("cpu", torch.bfloat16):
            return through(layer, x / 8, [w / 8 for w in ws], causal(x)).bfloat16()

    return fn, [tokens(), *weights()]


@stack(DEPTH, trains=False)
def caches():
    def fn(x, places, *state):
        for w, cache in zip(state[:DEPTH], state[DEPTH:], strict=True):
            cache.index_copy_(1, places, x @ w)
            x = mlp(x + (x @ cache.mT / 8).softmax(-1) @ cache, w)
        return x

    stored = [torch.randn(2, 40, WIDTH) for _ in range(DEPTH)]
    return fn, [tokens(2, 3), torch.tensor([4, 5, 6]), *weights(), *stored]


@stack(DEPTH - 1, trains=False)
def cache_read_before():
    def fn(x, *state):
        x = x + state[DEPTH].sum()
        for w, count in zip(state[:DEPTH], state[DEPTH:], strict=True):
            x = mlp(x * count.add_(1).sigmoid(), w)
        return x

    return fn, [tokens(), *weights(), *(torch.randn(1) for _ in range(DEPTH))]


@stack(DEPTH)
def marked_regions():
    region = torch.compiler.nested_compile_region(block)
    return lambda x, *ws: through(region, x, ws, causal(x)), [tokens(), *weights()]


@stack()
def one_marked_region_twice():
    region = torch.compiler.nested_compile_region(lambda x, w: ((x @ w).sin() * x + 1).tanh())
    return lambda x, a, b: region(region(x * 2, a) + 1, b).exp() @ a, [tokens(), *weights(2)]


@stack()
def marked_region_at_an_offset():
    region = torch.compiler.nested_compile_region(lambda x, w: (x @ w).sin()[1:])
    return lambda x, w: region(x, w).exp(), [tokens(3), *weights(1)]


@stack()
def branch_at_an_offset():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin()[1:], lambda x: x.cos()[1:], (x,)).exp()

    return fn, [tokens(3)]


@stack()
def linear_chain():
    """Laws join its layers."""
    return lambda x, *ws: through(lambda x, w: (x @ w * 2 + 1) / 3 - 1, x, ws), [
        tokens(),
        *weights(),
    ]


def whole(fn, dynamic=None, **options):
    options = {"strict": True, "share_layers": True, **options}
    return torch.compile(fn, backend="eqsat", dynamic=dynamic, options=options)


def copies(reports):
    return [x.copies for x in list(reports)[-1].shared]
