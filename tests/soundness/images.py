"""Motifs of convolutions, pools, pads and interpolations, with every argument that they take."""

import torch

from tests.soundness.programs import Rejected, spelled

_MODES = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def _each(d, x, *choices):
    """One number for every side, or one for all."""
    numbers = [d.one_of(*choices) for _ in range(x.rank - 2)]
    return numbers if d.chance(0.4) else numbers[:1] * len(numbers)


def _convolved(d, x, filters, kernel, stride, padding, dilation=1, groups=1):
    w, bias = d.like([filters, x.shape[1] // groups, *kernel]), d.one_of(None, d.like([filters]))
    return d.let(
        f"F.conv{x.rank - 2}d({x}, {w}, {bias}, {stride}, {padding}, {dilation}, {groups})"
    )


def convolved(d, x):
    groups = d.one_of(1, 1, 1, 2) if x.shape[1] % 2 == 0 else 1
    filters, kernel = groups * d.one_of(1, 2, 3, 6), _each(d, x, 1, 2, 3, 3)
    stride, padding, dilation = _each(d, x, 1, 1, 1, 2), _each(d, x, 0, 1, 2), _each(d, x, 1, 1, 2)
    match d.one_of("any", "any", "any", "pixels", "pixels", "patches", "transposed"):
        case "pixels":
            return _convolved(d, x, filters, [1] * len(kernel), 1, 0)
        case "patches":
            kernel = d.one_of(kernel, x.shape[2:])
            return _convolved(d, x, filters, kernel, kernel, 0, 1, groups)
        case "transposed":
            w = d.like([x.shape[1], filters // groups, *kernel])
            extra = [d.rng.randrange(n) for n in stride]
            rest = f"{stride}, {padding}, {extra}, {groups}, {dilation}"
            rest = d.one_of(rest, rest, f"{kernel}")
            bias = d.one_of(None, d.like([filters]))
            return d.let(f"F.conv_transpose{x.rank - 2}d({x}, {w}, {bias}, {rest})")
    return _convolved(d, x, filters, kernel, stride, padding, dilation, groups)


def pooled(d, x):
    rank, size = x.rank - 2, _each(d, x, 2, 2, 3, 1)
    stride = d.one_of(size, size, _each(d, x, 1, 2, 3))
    window = f"{size}, {stride}, {[n // 2 * d.chance(0.25) for n in size]}"
    divisor = f", {d.one_of(None, None, None, 3)}" * (rank > 1)
    average = f"F.avg_pool{rank}d({x}, {window}, {d.chance(0.2)}, {d.chance(0.7)}{divisor})"
    adaptive = f"F.adaptive_avg_pool{rank}d({x}, {_each(d, x, 1, 2, 3)})"
    greatest = f"F.max_pool{rank}d({x}, {window}, {_each(d, x, 1, 1, 2)}, {d.chance(0.2)})"
    return d.let(d.one_of(average, average, average, adaptive, greatest, greatest))


def resized(d, x):
    mode = d.one_of("nearest", "nearest", "nearest-exact", "area", *_MODES[x.rank - 2] * 2)
    size = f"scale_factor={_each(d, x, 2.0, 2.0, 2.0, 3.0, 0.5, 1.0, 1.5)}"
    size = size if d.chance(0.7) else f"size={_each(d, x, 3, 8, 12)}"
    is_smooth = mode in _MODES[x.rank - 2]
    corners = d.chance(0.3) if is_smooth else None
    smooths = is_smooth and x.rank == 4 and d.chance(0.15)
    options = f"mode={mode!r}, align_corners={corners}, antialias={smooths}"
    return d.let(f"F.interpolate({x}, {size}, {options})")


def padded(d, x):
    widths = [d.one_of(0, 1, 2) for _ in range(2 * (x.rank - 2))]
    widths = widths if d.chance(0.5) else [n for n in widths[::2] for _ in range(2)]
    mode = d.one_of(*["constant"] * 3, "reflect", "replicate", "circular")
    return d.let(f"F.pad({x}, {widths}, {mode!r})")


def cropped(d, x):
    cut = d.one_of("-1:", "-1:", ":1", "1:3", "-3:", "::2", "1::2", "::3", "1:-1", "2:3")
    return d.let(f"{x}[{':, ' * d.rng.randrange(2, x.rank)}{cut}]")


def reduced(d, x):
    sides = list(range(2, x.rank))
    dims = d.one_of(sides, sides, sides[-1:], [1], [0], [1, *sides])
    name = d.one_of("sum", "mean", "mean", "amax", "amin")
    return d.let(d.one_of(*[f"{x}.{name}({dims}, True)"] * 5, f"{x}.cumsum({dims[0]})"))


def paired(d, x):
    """The same map on two images, or nearly."""
    y, size = d.like(x.shape), d.one_of(2, 2, 2, 3)
    pool, resize = f"F.avg_pool{x.rank - 2}d({{}}, {{}})", "F.interpolate({}, scale_factor={}.5)"
    form = d.one_of(pool, resize)
    return d.let(f"{form.format(x, 2)} {d.one_of(*'+-')} {form.format(y, size)}")


def stepped(d, x):
    each = d.like([x.shape[1], *[1] * (x.rank - 2)])
    steps = [f"{x}.relu()", f"{x}.sigmoid()", f"{x} + {each}", f"{x} * {each}", f"{each} - {x}"]
    steps += [f"{x} * 0.5", f"{x} / -2", f"{x} + 1", f"F.leaky_relu({x}, {d.one_of(0.1, -0.5)})"]
    return d.let(d.rng.choice(steps))


def normalised(d, x):
    channels = x.shape[1]
    mean, variance = (d.input([channels], requires_grad=False) for _ in range(2))
    # Eager's backward reads the weight and the mean as if they were contiguous.
    affine = f"{d.like([channels])}.contiguous(), {d.like([channels])}"
    return d.let(f"F.batch_norm({x}, {mean}.contiguous(), {variance}.square() + 1, {affine})")


def repeated(d, x):
    ones = [1] * (x.rank - 2)
    copies = d.one_of(
        *(f"{x}.repeat({[1, 2, *ones]})", f"{x}.repeat_interleave(2, {d.one_of(1, -1)})"),
        *(f"{x}.repeat({[1, *ones, 2]})", f"F.interpolate({x}, scale_factor=2.0)"),
    )
    y = d.let(copies)
    if d.chance(0.4):
        other = d.like([y.shape[0], d.one_of(1, 2), *y.shape[2:]])
        y = d.let(f"torch.cat({d.one_of(f'[{y}, {other}]', f'[{other}, {y}]')}, 1)")
    return convolved(d, y)


def branched(d, x):
    filters, stride = d.one_of(x.shape[1], 3), d.one_of(1, 1, 2)
    groups = d.one_of(1, 1, x.shape[1]) if filters == x.shape[1] else 1
    y = None
    for _ in range(d.one_of(2, 2, 3)):
        kernel, dilation = _each(d, x, 1, 3, 3, 5), d.one_of(1, 1, 1, 2)
        padding = [n // 2 * dilation for n in kernel]
        z = _convolved(d, x, filters, kernel, stride, padding, dilation, groups)
        z = d.one_of(normalised, stepped, *[lambda _, same: same] * 3)(d, z)
        y = d.let(f"{y} {d.one_of(*'++-')} {z}") if y else z
    return d.let(f"{y} + {x}") if y.shape == x.shape and d.chance(0.4) else y


def images(d):
    sides = d.one_of([12], [7], [4, 6], [6, 6], [5, 7], [2, 4, 4])
    x = d.value(3) if d.chance(0.2) else d.input([d.one_of(1, 2, 7), d.one_of(1, 2, 4), *sides])
    if x.rank > 5 or not x.tensor.numel():
        raise Rejected
    x = d.one_of(convolved, convolved, convolved, resized, padded, repeated, branched)(d, x)
    for _ in range(d.one_of(1, 1, 2, 3)):
        steps = *[convolved, pooled, cropped, reduced, stepped] * 2, resized, normalised, paired
        x = d.one_of(*steps)(d, x)
    return x


def structured(d):
    """Products with one-hot, diagonal, Kronecker and inverse matrices; the ends of a sort."""
    n, batch = d.one_of(3, 4, 6, 7), d.sizes(d.one_of(0, 0, 1))
    index = d.input([*batch, d.size()], torch.int64, high=n)
    places, diagonal = f"torch.arange({spelled(n)})", d.like([*batch, n])
    match d.one_of("one-hot", "one-hot", "diagonal", "kronecker", "inverse", "sort", "sort"):
        case "one-hot":
            blank = f"torch.zeros({spelled([*index.shape, n])}, dtype={d.dtype})"
            shifted = f"{index}[..., None] + {d.one_of(0, 0, -1, 2)}"
            matrix = d.one_of(
                f"F.one_hot({index}, {spelled(n)}).to({d.dtype})",
                f"({shifted} {d.one_of('==', '==', '!=', '<=')} {places}).to({d.dtype})",
                f"torch.where({places} == {shifted}, {d.like([*index.shape, 1])}, 0)",
                f"{blank}.scatter(-1, {index}[..., None], {d.one_of(1, 1, 2)})",
            )
        case "diagonal":
            matrix = d.one_of(
                *[f"torch.diag_embed({diagonal})"] * 3,
                f"torch.diag_embed({diagonal}[..., 1:], 1)",
                f"torch.where({places} == {places}[:, None], {d.like([n, n])}, 0)",
            )
        case "kronecker":
            matrix, n = f"torch.kron({d.like([2, n])}, {d.like([3, 2])})", 2 * n
        case "inverse":
            eye = f"torch.eye({spelled(n)}, dtype={d.dtype})"
            matrix = f"torch.linalg.inv({d.like([*batch, n, n])}.tanh() / {2 * n} + {eye})"
        case "sort":
            x, dim = d.like([*batch, 12, 8]), d.one_of(-1, -2)
            x = d.let(d.one_of(f"{x} + 0", f"{x} + ({x}.round() - {x}).detach()"))
            both = d.let(f"tuple({x}.sort(dim={dim}, descending={d.chance(0.5)}, stable=True))")
            cut = d.one_of(":2", "-3:", "0", "-1", "1:3", "-3:-1") + ", :" * (dim == -2)
            return [d.let(f"{y}[..., {cut}] * 1") for y in both[::-1]][-1]
    m = d.let(matrix)
    w = d.like([*d.broadcastable(m.shape[:-2]), n, d.size()])
    return d.let(d.one_of(*[f"{m} @ {w}"] * 2, f"{w}.mT @ {m}.mT", f"{w}.mT @ {m}"))
