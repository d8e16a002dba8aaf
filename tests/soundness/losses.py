"""A motif of losses on the logits of a linear layer, and of things that nearly are."""

import torch


def _logits(d, x, classes):
    weight, bias = d.input([classes, x.shape[-1]]), d.input([classes])
    z = d.let(
        d.one_of(
            f"F.linear({x}, {weight})",
            f"F.linear({x}, {weight}, {bias})",
            f"{x} @ {d.input([x.shape[-1], classes])} + {bias}",
        )
    )
    for _ in range(d.one_of(0, 0, 1, 1, 2)):
        any_shape = d.broadcastable(z.shape)
        step = d.one_of(
            *(f"{z} / 0.7", f"{z} * -2", f"3 * ({z} / 3).tanh()", f"{z} + {bias}", f"1 - {z}"),
            *(f"{z} - {z}.amax(-1, True)", f"{z}[..., :-1, :]", f"{z}[..., 1:]"),
            f"{z}.to(torch.promote_types({z}.dtype, torch.float32))",
            f"{z} {d.one_of('*', '+', '-')} {d.input(any_shape, requires_grad=d.chance(0.3))}",
            f"{z}.transpose(0, -2)",
        )
        z = d.let(step)
    return z


def _rows(d, z):
    """One value for each row, or now and then for each column."""
    dim = -1 if d.chance(0.92) else 0
    shape = z.shape[:-1] if dim else z.shape[1:]
    labels = d.input(shape, torch.int64, high=max(z.shape[dim], 1))
    places, flat = f"{labels}.unsqueeze({dim})", f"{z}.movedim({dim}, -1).flatten(0, -2)"
    options = f"reduction={d.one_of('none', 'mean', 'mean', 'sum')!r}"
    options += d.one_of("", ", ignore_index=0", ", ignore_index=1")
    options += d.one_of("", "", ", label_smoothing=0.125")
    if "smoothing" not in options and d.chance(0.25):
        options += f", weight={d.input([z.shape[dim]], requires_grad=False)}.abs().to({z}.dtype)"
    across = dim if d.chance(0.9) else d.dim(z)
    logp = f"{z}.log_softmax({across})"
    form = d.one_of(
        *[f"F.cross_entropy({flat}, {labels}.flatten(), {options})"] * 3,
        f"F.cross_entropy({z}.movedim({dim}, 1), {labels}, {options})",
        f"{logp}.gather({dim}, {places}).squeeze({dim})",
        f"0.75 * {logp}.gather({dim}, {places}) - {logp}.{d.one_of('mean', 'sum')}({dim}, True)",
        f"{z}.logsumexp({across}, True) - {z}.gather({dim}, {places})",
        f"{z}.gather({dim}, {places}).squeeze({dim}) - {z}.logsumexp({across})",
        f"({z} - {z}.logsumexp({across}, {d.chance(0.9)})).gather({dim}, {places})",
    )
    return d.let(form)


def loss(d):
    x = d.value(2)
    y = _rows(d, _logits(d, x, d.size() + d.one_of(0, 0, 3)))
    for _ in range(d.one_of(0, 1, 2, 3)):
        mask = d.input(d.broadcastable(y.shape), torch.bool)
        factor = d.input(d.broadcastable(y.shape), requires_grad=d.chance(0.15))
        steps = [f"-{y}", f"{y} / 3", f"{y} * {mask}", f"{y} * {factor}", f"{y}.mean()"]
        steps += [f"torch.where({mask}, {y}, {d.one_of(0, 0, 1)})", f"{y}.masked_fill({mask}, 0)"]
        steps += [f"({y} * {mask}).sum() / {mask}.sum()", f"{y} + {y} * 0.5", f"{y}.sum()"]
        steps += [f"{y}.{d.one_of('sum', 'mean')}({d.dim(y)})", f"{y}.mT"] if y.rank > 1 else []
        y = d.let(d.rng.choice(steps))
    return y
