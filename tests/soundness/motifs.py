"""What random programs are made of: things that the rules match, and things that nearly are.

A motif appends a few statements to a `Draft`, and gives the last value.
"""

import math
from contextlib import suppress

import torch

from tests.soundness.images import images, structured
from tests.soundness.losses import loss
from tests.soundness.programs import Draft, Rejected, spelled

UNARY = (
    *("{}.sin()", "{}.tanh()", "{}.sigmoid()", "F.gelu({})", "F.silu({})", "-{}", "{} * {{0}}"),
    *("{}.square()", "({}.square() + 1).rsqrt()", "F.softplus({})", "{}.clamp(-0.31, 0.53)"),
    *("{} * 1", "{} + 0", "{} / 1.0", "0 - {}", "1 - {}", "{} * 0", "{} * 2", "{} / 3", "{} + 1"),
    *("F.gelu({}, approximate='tanh')", "F.leaky_relu({} - 0.123, 0.2)", "{}.detach()"),
    *("1 + {}.tanh()", "{}.tanh() + 2", "1 - {}.tanh()", "1 - {}.tanh() * {{0}}.tanh()"),
)


def unary(d, x=None):
    x = x or d.value(0)
    return d.let(d.one_of(*UNARY).format(x).format(x))


def binary(d, x=None):
    x = x or d.value(0)
    shape = d.broadcastable(x.shape) if d.chance(0.6) else x.shape
    y = d.like([d.size(), *shape] if d.chance(0.1) else shape)
    if d.chance(0.15):
        y = d.input([], d.one_of(d.dtype, torch.float64, torch.int64), low=1, high=4)
    elif d.chance(0.1):
        y = d.let(f"{x}.new_{d.one_of('zeros', 'ones')}({spelled([d.size(), *shape])})")
    a, b = (x, y) if d.chance(0.7) else (y, x)
    if d.chance(0.1):
        return d.let(f"torch.where({d.input(d.broadcastable(x.shape), torch.bool)}, {a}, {b})")
    forms = ["{} + {}", "{} - {}", "{} * {}"] * 2 + ["{} / ({}.square() + 1)"]
    forms += ["torch.add({}, {}, alpha=2)", "torch.sub({}, {}, alpha=-1)"]
    return d.let(d.rng.choice(forms).format(a, b))


def _factors(d, count):
    sizes = []
    while count > 1 and len(sizes) < 3:
        sizes.append(d.rng.choice([k for k in range(2, count + 1) if count % k == 0][:4]))
        count //= sizes[-1]
    return d.rng.sample([*sizes, count], len(sizes) + 1)


def view(d, x=None):
    x = x or d.value()
    a, b = d.dim(x), d.dim(x)
    method = d.one_of(
        f"permute({d.rng.sample(range(x.rank), x.rank)})",
        *[f"transpose({a}, {b})"] * 2,
        f"reshape({spelled(_factors(d, x.tensor.numel()))})",
        f"unflatten({a}, {spelled(_factors(d, x.shape[a]))})",
        f"flatten({min(a % x.rank, b % x.rank)}, {max(a % x.rank, b % x.rank)})",
        f"unsqueeze({a})",
        f"squeeze({a})",
        f"expand({spelled([d.size(), *(d.size() if k == 1 else -1 for k in x.shape)])})",
        f"repeat({[d.one_of(1, 1, 2) for _ in range(x.rank + d.chance(0.2))]})",
        f"repeat_interleave(2, {a})",
        d.one_of("contiguous()", "clone()", f"flip({a})", "view(-1)", f"unfold({a}, 2, 1)"),
        d.one_of(f"diagonal(0, {a}, {b})", f"tril({d.one_of(0, 1, -1)})", "triu()"),
    )
    return d.let(f"{x}.{method}")


def select(d, x=None):
    x = x or d.value()
    dim = d.dim(x) % x.rank
    size = max(x.shape[dim], 1)
    a, b = sorted(d.rng.randint(0, size) for _ in range(2))
    cut = d.one_of(f"{a}:{b + 1}", f":{b + 1}", f"{a - size - 1}:", f"{a % 2}::{d.one_of(2, 3)}")
    cut = d.one_of(cut, cut, str(d.rng.randrange(-size, size)), "-1", "1:", ":-1")
    return d.let(f"{x}[{':, ' * dim}{cut}]")


def gather(d, x=None):
    x = x or d.value()
    dim = d.dim(x) % x.rank

    def index(along, rank, wraps=False):
        size = max(x.shape[along], 1)
        return d.input(d.sizes(rank), torch.int64, low=-size * wraps, high=size)

    match d.one_of("index", "index", "select", "embedding", "pair"):
        case "index":
            return d.let(f"{x}[{':, ' * dim}{index(dim, d.one_of(1, 1, 2), True)}]")
        case "select":
            return d.let(f"{x}.index_select({dim}, {index(dim, 1)})")
        case "embedding" if x.rank == 2:
            return d.let(f"F.embedding({index(0, d.one_of(1, 2))}, {x}, {d.one_of(None, None, 0)})")
    if x.rank < 2:
        raise Rejected
    return d.let(f"{x}[{index(0, 1)}[:, None], {d.one_of('', '', '..., ')}{index(1, 1)}]")


def _row_operator(d, x):
    dim, keep = d.dim(x), d.chance(0.5)
    dims = d.rng.sample(range(x.rank), d.rng.randint(1, x.rank))
    return d.one_of(
        *(f"{{}}.{name}({dims}, keepdim={keep})" for name in ("sum", "mean", "logsumexp")),
        *(f"{{}}.{name}({dim})" for name in ("sum", "mean", "softmax", "log_softmax", "cumsum")),
        f"{{}}.{d.one_of('amax', 'amin')}({dims}, keepdim={keep})",
        f"{{}}.var({dims}, correction={d.one_of(0, 1)})",
        f"torch.linalg.vector_norm({{}} + 3, {d.one_of(1, 2, 3)}, {dims})",
        f"F.layer_norm({{}}, {spelled(x.shape[dim:])}, eps=0.1)",
        d.one_of("{}.sum()", "{}.mean()", f"{{}}.max({dim})[0]"),
    )


def rows(d, x=None):
    x = x or d.value()
    return d.let(_row_operator(d, x).format(x))


def project(d, x=None):
    x = x or d.value()
    if not x.rank:
        raise Rejected
    k, m = x.shape[-1], d.size()
    match d.one_of("matmul", "matmul", "linear", "left", "batched", "einsum", "vector", "addmm"):
        case "linear":
            return d.let(f"F.linear({x}, {d.like([m, k])}, {d.one_of(None, d.like([m]))})")
        case "left" if x.rank > 1:
            return d.let(f"{d.like([m, x.shape[-2]])} @ {x}")
        case "batched":
            return d.let(f"{x} @ {d.like([*d.broadcastable(x.shape[:-2]), k, m])}")
        case "einsum":
            sizes = dict(zip("abcdef", x.shape))
            left = "".join(sizes)
            right = d.rng.sample(left, d.rng.randint(1, x.rank)) + ["z"] * d.chance(0.7)
            result = [c for c in dict.fromkeys([*left, *right]) if d.chance(0.65)]
            equation = f"{left},{''.join(right)}->{''.join(d.rng.sample(result, len(result)))}"
            w = d.like([sizes.get(c, m) for c in right])
            return d.let(f"torch.einsum('{equation}', {x}, {w})")
        case "vector":
            return d.let(f"{x} @ {d.like([k])}")
        case "addmm" if x.rank == 2:
            bias, factors = d.like(d.broadcastable([x.shape[0], m])), (0, 1, 1, -0.5)
            scales = f"beta={d.one_of(*factors)}, alpha={d.one_of(*factors)}"
            return d.let(f"torch.addmm({bias}, {x}, {d.like([k, m])}, {scales})")
    return d.let(f"{x} @ {d.like([k, m])}")


def algebra(d):
    x = d.value()
    k, m = x.shape[-1], d.one_of(x.shape[-1], d.size(), 12)
    match d.one_of("chain", "low rank", "factor", "product", "siblings", "broadcast piece"):
        case "chain":
            return project(d, d.one_of(binary, view, unary, lambda _, y: y)(d, project(d, x)))
        case "low rank":
            update = d.let(f"{d.like([k, 1])} @ {d.like([1, m])}")
            weight = d.let(f"{d.like(d.broadcastable([k, m]))} {d.one_of(*'+-*')} {update} * 0.5")
            return d.let(f"{x} @ {weight}")
        case "factor":
            other = d.one_of(f"{x}", f"{x}", f"{x}.mT")
            left, right = (d.let(f"{y} @ {d.like([k, m])}") for y in (x, other))
            return d.let(f"{left} {d.one_of(*'+-')} {right}{d.one_of('', '', '.mT')}")
        case "product":
            product = d.let(f"{x}.unsqueeze({d.one_of(-2, -2, 0)}) * {d.like([m, k])}")
            return d.let(f"{product}.{d.one_of('sum', 'mean')}({d.one_of(-1, -1, -2, [-1, -2])})")
        case "siblings":
            return [project(d, d.one_of(x, x, d.like(x.shape))) for _ in range(3)][-1]
    piece = d.let(f"{d.like(d.broadcastable(x.shape))}.expand({spelled(x.shape)})")
    return project(d, d.let(f"torch.cat([{piece}, {x}], {d.one_of(-1, -1, 0)})"))


def linear_chain(d):
    """Steps across which a law of linearity moves a product, a sum, a gather or a scale."""

    def difference(d, x):
        return d.let(f"{gather(d, x)} - {d.like(x.shape[-1:])}")

    def scaled(d, x):
        by = d.one_of(d.like(x.shape[-1:]), d.like(d.broadcastable(x.shape)), 1e-3, 300)
        return d.let(f"{x} {d.one_of(*'*/+-')} {by}")

    def summed(d, x):
        return d.let(f"{x}.{d.one_of('sum', 'mean')}({d.dim(x)})")

    def repeated(d, x):
        return d.let(f"{x}.expand({spelled([d.size(), *x.shape])})")

    def widened(d, x):
        return d.let(f"{d.one_of(gather, repeated)(d, d.let(f'{x}.double()'))}.to({d.dtype})")

    x = d.value(2)
    for _ in range(d.one_of(2, 3, 3, 4)):
        steps = *[project] * 4, *[scaled] * 3, difference, gather, summed, repeated, widened
        x = d.one_of(*steps)(d, x) if x.rank else x
    return d.let(f"{x}.clamp(-5, 5)") if d.chance(0.1) else x


def join(d, pieces=None):
    if pieces is None:
        x = d.value()
        pieces = [x, *(d.like(x.shape) for _ in range(d.one_of(0, 1, 1, 2)))]
    if d.chance(0.25):
        pieces = d.rng.choices(pieces, k=d.rng.randint(1, len(pieces) + 1))
    names = ", ".join(x.name for x in pieces)
    for _ in range(4):
        with suppress(Rejected):
            dim = d.dim(pieces[0]) if pieces[0].rank else 0
            return d.let(f"torch.{d.one_of('cat', 'cat', 'stack')}([{names}], {dim})")
    raise Rejected


def split(d):
    x = d.value()
    dim = d.dim(x)
    size = x.shape[dim]
    cut = d.rng.randint(0, size)
    ways = [f"chunk({d.one_of(2, 3)}, {dim})", f"split({spelled([cut, size - cut])}, {dim})"]
    ways += [f"split({max(size // 3, 1)}, {dim})"] + [f"unbind({dim})"] * (0 < size <= 4)
    pieces = d.let(f"{x}.{d.rng.choice(ways)}")
    for _ in range(d.one_of(0, 1, 1, 2)):
        pieces = _alike(d, pieces)
    return join(d, pieces) if d.chance(0.8) else pieces[-1]


def _alike(d, pieces):
    """The same operator on every piece, but for the odd one out."""
    first, weights = pieces[0], {}
    kind = d.one_of("unary", "rows", "scale", "matmul", "view") if first.rank else "unary"
    shared, m = d.chance(0.5), d.size()
    form = {"scale": "{} * {}", "matmul": "{} @ {}", "view": "{}.transpose(0, -1)"}.get(kind)
    form = form or (_row_operator(d, first) if kind == "rows" else d.one_of(*UNARY))
    results = []
    for x in pieces:
        w = x
        if kind in ("scale", "matmul"):
            shape = [*x.shape[-1:], m] if kind == "matmul" else x.shape[len(x.shape) - m % 3 :]
            w = weights[str(shape)] = (shared and weights.get(str(shape))) or d.input(shape)
        own = d.one_of(*UNARY) if d.chance(0.1) else form
        results.append(d.let(own.format(x, w).format(x)))
    return results


def softmax(d, x=None, dim=None):
    x = x or d.value()
    dim = d.dim(x) if dim is None else dim
    other, keep = d.dim(x) if d.chance(0.15) else dim, not d.chance(0.1)
    # The contract lets an overflow of exp move, or vanish.
    tame = not x.tensor.nan_to_num(0, 99, 0).abs().gt(30).any()
    match d.one_of("plain", "plain", "plain", "quotient", "shifted", "log") if tame else "plain":
        case "plain":
            return d.let(f"{x}.softmax({dim})")
        case "log":
            normaliser = d.one_of("logsumexp({}, {})", "exp().sum({}, {}).log()")
            centred = f"({x} - {x}.{normaliser.format(other, keep)})"
            return d.let(d.one_of(centred, f"{x}.log_softmax({dim})") + ".exp()")
        case "shifted":
            peak = d.one_of("amax({}, {})", "max({}, {})[0]", "amax({}, {}).detach()")
            peak = f"{x}.{d.one_of(peak, peak, 'amin({}, {})').format(other, keep)}"
            x = d.let(d.one_of(f"{x} - {peak}", f"{x} - {peak}", f"{peak} - {x}"))
            if d.chance(0.5):
                return d.let(f"{x}.softmax({dim})")
    e = d.let(f"{x}.exp()")
    total = f"{e}.sum({dim}, {keep})"
    return d.let(d.one_of(*[f"{e} / {total}"] * 2, f"{e} * (1 / {total})", f"{e} / ({total} + 1)"))


def _mask(d, shape):
    if d.chance(0.5):
        return d.input(d.broadcastable(shape), torch.bool, dead_row=d.chance(0.5))
    queries, keys = (f"torch.arange({spelled(size)})" for size in shape[-2:])
    gap = d.one_of(0, 0, 0, 1, -1, shape[-1] - shape[-2])
    triangle = f"torch.ones({spelled(shape[-2:])}, dtype=torch.bool)"
    mask = d.one_of(
        f"{triangle}.{d.one_of('tril', 'tril', 'triu')}({gap})",
        f"~{triangle}.triu({gap + 1})",
        f"{queries}[:, None] + {gap} {d.one_of('>=', '>=', '>', '<=', '!=')} {keys}",
        f"({queries}[:, None] - {keys}).abs() < 2",
    )
    padding = f" & {d.input(shape[-1:], torch.bool)}" if d.chance(0.2) else ""
    return d.let(f"({mask}){padding}")


def _adjusted_scores(d, s):
    fill = d.one_of("-inf", "-inf", "-1e9", "-1e4", f"torch.finfo({d.dtype}).min", "0.0", "-3.0")
    usual = "scale", "scale", "bias", "fill", "fill", "added mask"
    match d.one_of(*usual, "cap", "tensor", "floor", "multiplied mask", "each score"):
        case "scale":
            return d.let(f"{s} {d.one_of('* 0.5', '/ 3', '* -0.5', '* 2', '* 0')}")
        case "bias":
            bias = d.input(d.broadcastable(s.shape), requires_grad=d.chance(0.3))
            return d.let(d.one_of(f"{s} + {bias}", f"{bias} - {s}", f"{s} - {bias}"))
        case "fill":
            mask = _mask(d, s.shape)
            d.masks.append(mask)
            forms = f"{s}.masked_fill(~{mask}, {fill})", f"torch.where({mask}, {s}, {fill})"
            return d.let(d.one_of(*forms, f"{s}.clone().masked_fill_({mask}, {fill})"))
        case "added mask":
            # In float32, -1e4 would swallow some digits of the scores and not others.
            fill = "-inf" if fill == "-1e4" and d.dtype != torch.float64 else fill
            mask = _mask(d, s.shape)
            zeros = f"torch.zeros({spelled(mask.shape)}, dtype={d.dtype})"
            return d.let(f"{s} + {zeros}.masked_fill(~{mask}, {fill})")
        case "multiplied mask":
            m = d.let(f"{_mask(d, s.shape)}.to({d.dtype})")
            return d.let(f"{s} * {m} - {d.one_of('1e9', '1e4', '3')} * (1 - {m})")
        case "each score":
            m = d.input(s.shape[-d.one_of(2, 2, 3) :], requires_grad=d.chance(0.4))
            return d.let(d.one_of(f"{s} * {m}", f"{m} * {s} - 9 * (1 - {m})", f"{s} / {m}"))
        case "floor":
            floor = d.one_of(*[f"torch.finfo({d.dtype}).min"] * 3, "-1e9", "-0.5")
            return d.let(f"{s}.{d.one_of('clamp', 'clamp_min')}({floor})")
        case "cap":
            return d.let(f"({s} / 5).tanh() * 5")
    return d.let(f"{s} * {d.like(d.broadcastable(s.shape))}")


def attention(d):
    q = d.value(2) if d.chance(0.3) else d.input([*d.sizes(d.one_of(1, 2, 3, 3)), 4][-4:])
    if is_pooling := d.chance(0.15):
        q = d.input([*d.sizes(d.one_of(0, 2, 2)), d.one_of(1, 1, 2), 8])
    *batch, queries, depth = q.shape
    keys = 20 if is_pooling else d.one_of(queries, queries, d.size())
    shared = d.broadcastable(batch) if d.chance(0.25) else batch
    k, v = (d.like([*shared, keys, width]) for width in (depth, d.one_of(depth, depth, d.size())))
    if is_pooling:
        latent, w = d.like([*shared, keys, 3]), d.like([2 * depth, 3])
        both = d.let(f"F.linear({latent}, {w}, {d.one_of(None, d.like([2 * depth]))})")
        k, v = (d.let(f"{both}.chunk(2, -1)[{i}]") for i in range(2))
    if d.chance(0.4 if is_pooling else 0.1) and 0 not in batch:  # torch 2.11 divides by the heads
        mask = _mask(d, [*batch, queries, keys])
        how = d.one_of(f"attn_mask={mask}", "is_causal=True", "scale=0.3", "scale=None")
        return d.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {how})")
    s = d.let(d.one_of(f"{q} @ {k}.mT", f"({k} @ {q}.mT).mT", f"({q} * 0.5) @ {k}.mT"))
    for _ in range(d.one_of(0, 1, 2, 2, 3)):
        s = _adjusted_scores(d, s)
    p = softmax(d, s, -2 if d.chance(0.08) else -1)
    if d.chance(0.15):
        p = d.one_of(binary, unary, lambda _, y: d.let(f"{y}.mT"))(d, p)
    elif d.chance(0.2):
        hidden = d.input(d.broadcastable(p.shape), torch.bool, dead_row=d.chance(0.3))
        p = d.let(f"{p}.masked_fill(~{d.one_of(hidden, *d.masks[-1:] * 2)}, 0)")
    return d.let(f"{p} @ {v}")


def relative(d):
    """Reads a table or a product at a function of `j - i`, or of something else of i and j."""
    rows, keys, count = d.one_of(d.size(), d.size(), 32), d.size(), d.one_of(3, 5)
    i = d.let(f"torch.arange({spelled(rows)})[:, None]")
    j = d.let(f"torch.arange({d.one_of('', '', '-2, -2 + ')}{spelled(keys)})")
    forms = ["{j} - {i}", "{i} - {j}", "2 * {i} - 2 * {j} + 1", "({j} - {i}).abs()"] * 2
    forms += ["{i} + {j}", "2 * {j} - {i}", "({j} - {i}) * {i}", "{j} - {i} + ({i} > {j})"]
    forms += ["({j} - {i}) // 2 - ({i} - {j}).sign()", "({j} - {i}).mT - ({j} - {i}) * 2"]
    offset = d.rng.choice(forms).format(i=i, j=j)
    index = d.let(d.one_of(f"({offset} + 2).clamp(0, {count - 1})", f"({offset}) % {count}"))
    if d.chance(0.4):
        table = d.like([count, *d.sizes(d.one_of(0, 1, 1))])
        return d.let(d.one_of(f"{table}[{index}]", f"{table}[{index}.mT.contiguous() - {count}]"))
    batch, depth = d.sizes(d.one_of(0, 1, 2)), d.size()
    q, p = d.like([*batch, rows, depth]), d.like([*d.broadcastable(batch), depth, count])
    product = d.let(d.one_of(f"{q} @ {p}", f"{q} @ {p}", f"({p}.mT @ {q}.mT).mT"))
    places = f"{index}{d.one_of('', '', '', '.mT')}.expand({spelled([*batch, rows, keys])})"
    return d.let(f"{product}.gather(-1, {places})")


def cast(d):
    x = d.value(0)
    if d.chance(0.4):
        # Gradients would be rounded too, at a place that depends on the order of their sum.
        x = d.input(x.shape, requires_grad=False)
        lossy = d.one_of("bfloat16", "half", "float", "long", "bool", "int")
        return d.let(f"({x} * 3).{lossy}().{d.one_of('double', 'float')}().to({d.dtype})")
    wide = d.one_of(unary, view, select, binary, rows)(d, d.let(f"{x}.double()"))
    return d.let(f"{wide}.to({d.dtype})")


def integers(d):
    dtype = d.one_of(torch.int64, torch.int64, torch.int32, torch.uint8, torch.bool)
    x = d.input(d.sizes(d.one_of(1, 2, 3)), dtype, low=0, high=200)
    for _ in range(d.one_of(1, 2, 3)):
        x = d.one_of(view, select, gather, lambda _, y: y)(d, x)
        y = d.input(d.broadcastable(x.shape), d.one_of(dtype, torch.int64), low=1, high=200)
        forms = ["{} + {}", "{} * {}", "{} // {}", "{} % {}", "{} > {}", "{} & {}", "{} * 1"]
        forms += ["{} + 0.0", "{} / 1", "~{}", "{}.sum(-1)", "{}.cumsum(0)", "({} * {}).sum(-1)"]
        x = d.let(d.rng.choice([*forms, "{}.any(0)", "{}.amax(-1)", "{}.int()"]).format(x, y))
    return d.let(f"({x} % 5).to({d.dtype})") if x.tensor.dtype != torch.bool else x


def mutate(d):
    """Writes to a value or to a view of it, and reads the value before and after."""
    x = d.input(d.value().shape, requires_grad=False) if d.chance(0.25) else d.value()
    if d.chance(0.5):
        x = d.let(d.one_of("{}.clone()", "{} * 1", "{} + 0", "torch.cat([{}])", "{} * 2").format(x))
    if d.chance(0.3):
        d.one_of(unary, view, select)(d, x)
    target = d.one_of(view, select)(d, x) if d.chance(0.5) else x
    other = d.input(d.broadcastable(target.shape))
    mask = d.input(target.shape[-1:], torch.bool)
    calls = ["mul_(2)", f"add_({other})", f"copy_({other})", "tanh_()", "zero_()", "add_(1)"]
    calls += [f"masked_fill_({mask}, 0.5)", f"mul_({other})", "fill_(2)", "relu_()", "cumsum_(0)"]
    calls += ["unsqueeze_(0)", "transpose_(0, -1)", "tril_()", f"add_({target}.flip(-1))"]
    written = d.let(f"{target}.{d.rng.choice(calls)}")
    return d.one_of(unary, view, lambda _, y: y)(d, d.one_of(x, x, target, written))


def peek(d):
    """Operators whose result depends on the layout of their operand, or on its identity."""
    x = d.let(d.one_of("{}.clone()", "{} * 1", "{}.tanh()", "torch.cat([{}])").format(d.value()))
    count = x.tensor.numel()
    return d.let(
        d.one_of(
            f"{x}.as_strided([{count // 2}], [2], {d.one_of(0, 1, None)})",
            f"{x}.view(-1)",
            f"{x}.contiguous(memory_format=torch.channels_last)",
            f"torch.zeros_like({x}).as_strided([{count}], [1]) + {x}.reshape(-1)",
            f"torch.slice_scatter({x}, {x}[:1] * 2, 0, 0, 1)",
            f"F.pad({x}, {d.one_of([0, 0], [1, 0], [1, -1], [0, -1])}, value=0.5)",
            f"{x}.roll(1, -1)",
            f"F.dropout({x}, 0.5, False)",
            f"torch.view_as_real(torch.fft.rfft({x}))",
        )
    )


def twice(d):
    """Computes a value again, so that two nodes share an e-class."""
    x = d.value()
    lines = [line for line in d.lines if line.startswith(f"{x} = ")]
    if not lines:
        raise Rejected
    again = d.let(lines[0].split(" = ", 1)[1])
    return d.one_of(unary, lambda _, y: y, lambda _, y: join(d, [x, y]))(d, again)


MOTIFS = (
    *[view, select, split, algebra, attention] * 3,
    *[unary, binary, project, gather, rows, mutate, relative, images] * 2,
    *(join, softmax, cast, integers, structured, peek, twice, loss),
)


def draw(rng, hostile=False):
    d = Draft(rng, hostile)
    # What follows a large value amplifies or hides its error, so hostile programs are shorter.
    wanted = rng.randint(1, 3) if hostile else rng.randint(2, 5)
    for _ in range(4 * wanted):
        with suppress(Rejected):
            x = rng.choice([*MOTIFS, *[linear_chain] * 12 * hostile])(d)
            if x.tensor.dtype == d.dtype and x.tensor.numel():
                # Keeps values near 1, where one tolerance suits them all.
                peak = x.tensor.detach().abs().nan_to_num(0, 0).max()
                if peak > 8:
                    d.let(f"{x} / {2 ** math.ceil(math.log2(min(peak, 1e30)))}.0")
            wanted -= 1
        if not wanted:
            break
    return d.finished()
