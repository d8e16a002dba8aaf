"""Random programs whose masks discard rows: layers on a padded batch, and what reads them."""

from contextlib import suppress

import torch

from tests.soundness.programs import Draft, N, Rejected, spelled


class _Stack:
    """A batch of sequences on its way through some layers. `m` says which tokens are real."""

    def __init__(self, d):
        self.d = d
        self.batch, self.length = d.one_of(1, 2, 3, 3), d.one_of(3, 5, N, N)
        self.heads, self.width = d.one_of(1, 2, 2), d.one_of(4, 16)
        self.x = d.input([self.batch, self.length, self.width])
        self.m = self.mask()

    def mask(self):
        d, shape = self.d, [self.batch, self.length]
        if d.chance(0.5):
            return d.input(shape, torch.bool, empty_item=d.chance(0.3))
        ends = d.input([self.batch, 1], torch.int64, low=0, high=d.one_of(1, N, 3 * N))
        return d.let(f"torch.arange({spelled(self.length)}) {d.one_of('<', '<', '>=')} {ends}")

    def gate(self, m=None):
        m = m or (self.m if self.d.chance(0.7) else self.mask())
        forms = "{}", "{}.long()", f"{{}}.to({self.d.dtype})", f"(1 - (~{{}}).to({self.d.dtype}))"
        return self.d.let(self.d.one_of(*forms, "({}.int() != 0)").format(m))

    def linear(self, x, width=None):
        d, width = self.d, width or self.width
        weight = d.input([width, x.shape[-1]], scale=x.shape[-1] ** -0.5)
        return d.let(f"F.linear({x}, {weight}, {d.one_of(None, d.input([width]))})")

    def feed_forward(self):
        d, x = self.d, self.x
        h = d.let(f"F.layer_norm({x}, [{self.width}], eps=0.1)") if d.chance(0.4) else x
        h = self.linear(h)
        h = d.let(
            d.one_of(
                *(f"{h}.tanh()", f"F.gelu({h})", f"({h} - 0.123).relu()", f"{h} * {x}.sigmoid()"),
                f"torch.cat({h}.chunk(2, -1)[::-1], -1)",
                f"{h} + {d.input(d.one_of([self.length, 1], [self.batch, 1, self.width]))}",
                f"{h} - {h}.mean({d.one_of(1, -1, -1)}, True)",
                f"{h} * {self.gate()}[..., None]",
                f"{h}.transpose(0, 1).contiguous().transpose(0, 1)",
                f"{h}.roll(1, 1)",
            )
        )
        h = self.linear(h) if d.chance(0.5) else h
        self.x = d.let(f"{x} + {h}") if d.chance(0.7) else h

    def attention(self):
        d, x, length = self.d, self.x, spelled(self.length)
        q, k, v = (
            d.let(f"{y}.unflatten(2, [{self.heads}, -1]).transpose(1, 2)")
            for y in (
                d.let(f"{self.linear(x, 3 * self.width)}.chunk(3, -1)")
                if d.chance(0.3)
                else [self.linear(x) for _ in range(3)]
            )
        )
        if d.chance(0.2):
            k, v = (d.let(f"{y}[:, :1].expand_as({q})") for y in (k, v))
        m = self.m if d.chance(0.85) else self.mask()
        past = f"torch.ones({length}, {length}, dtype=torch.bool).tril({d.one_of(0, 0, -1)})"
        seen = d.let(
            d.one_of(
                *[f"{m}[:, None, None]", f"{m}[:, None, None] & {past}"] * 2,
                f"{m}[:, None, None] & {m}[:, None, :, None]",
                f"{m}[:1, None, None]",
                f"{d.input([self.batch, self.heads, self.length, self.length], torch.bool)}",
            )
        )
        least = f"{torch.finfo(d.dtype).min}"
        low = d.one_of("-inf", least, least, "-1e4" if d.dtype == torch.float16 else "-1e9")
        if d.hostile and float(low) > -1e30:  # its scores could outweigh that, and so be unmasked
            low = "-inf"
        bias = f"torch.zeros({seen}.shape, dtype={d.dtype}).masked_fill(~{seen}, {low})"
        if d.chance(0.2):
            slope = d.input([self.heads, 1, self.length], requires_grad=d.chance(0.3), scale=0.7)
            bias = f"({bias} + {slope}.tanh())"
        scores = f"({q} @ {k}.mT * 0.3)"
        h = d.let(
            d.one_of(
                f"F.scaled_dot_product_attention({q}, {k}, {v}, {seen})",
                f"F.scaled_dot_product_attention({q}, {k}, {v}, {bias})",
                f"{scores}.masked_fill(~{seen}, {low}).softmax(-1) @ {v}",
                f"({scores} + {bias}).softmax(-1) @ {v}",
            )
        )
        h = self.linear(d.let(f"{h}.transpose(1, 2).flatten(2)"))
        self.x = d.let(f"{x} + {h}") if d.chance(0.7) else h

    def experts(self):
        d, count = self.d, 3
        x = d.let(f"{self.x}.flatten(0, 1)")
        # The choice is an input, as a tie that rounding decides would be no fault.
        first = d.input([x.shape[0], 1], torch.int64, high=d.one_of(1, count))
        chosen = d.let(f"torch.cat([{first}, ({first} + 1) % {count}], 1)")
        scores = self.linear(x, count)
        top = d.let(f"{scores}.gather(1, {chosen}).{d.one_of('softmax(1)', 'tanh()')}")
        share = d.let(
            d.one_of(
                f"torch.zeros_like({scores}).scatter(1, {chosen}, {top})",
                f"(({chosen}[..., None] == torch.arange({count})) * {top}[..., None]).sum(1)",
                f"torch.where({first} == torch.arange({count}), {scores}, 0)",
                f"{scores} * {d.input(scores.shape, torch.bool)}",
                f"{scores}.masked_fill({first} == torch.arange({count}), -inf).softmax(1)",
                f"{d.input(scores.shape, zeros=0.5)}",
            )
        )
        up, down = (d.input([count, self.width, self.width], scale=0.3) for _ in range(2))
        every = f"({x}.expand({count}, -1, -1) @ {up}).tanh() @ {down}"
        y = d.one_of(
            " + ".join(f"{share}[:, {i}, None] * ({x} @ {up}[{i}]).tanh()" for i in range(count)),
            f"(({every}) * {share}.T[..., None]).sum(0)",
            f"torch.einsum('te,etd->td', {share}, {every})",
        )
        self.x = d.let(f"({y}).view_as({self.x})")

    def read(self):
        d, x = self.d, self.x
        if d.chance(0.3):
            logits, labels = self.linear(x, 5), d.input(x.shape[:2], torch.int64, high=5)
            labels = d.let(f"{labels}.masked_fill(~{d.one_of(self.m, self.mask())}, -100)")
            if d.chance(0.4):
                logits, labels = d.let(f"{logits}[:, :-1]"), d.let(f"{labels}[:, 1:]")
            options = f"reduction={d.one_of('mean', 'sum', 'none')!r}"
            options += f", label_smoothing={d.one_of(0.0, 0.0, 0.1)}"
            return d.let(f"F.cross_entropy({logits}.flatten(0, 1), {labels}.flatten(), {options})")
        last = d.input([self.batch], torch.int64, low=-3, high=3)
        return d.let(
            d.one_of(
                *[f"({x} * {self.gate()}[..., None]).sum(1)"] * 2,
                f"{x} * {self.gate()}[..., None] * {d.input([self.batch, self.length, 1])}",
                f"{x}.masked_fill(~{self.m}[..., None], {d.one_of(0, -3)}).sum(1)",
                f"torch.where({self.m}[..., None], {x}, {d.input([self.width])})",
                f"{self.m}[:, None].to({d.dtype}) @ {x}",
                f"{x} * {d.input([self.batch, 1, 1], torch.bool)}",
                f"{x}[:, {d.one_of(0, -1, ':2')}] * 2",
                f"{x}[torch.arange({self.batch}), {last}]",
                f"{x} * 2",
            )
        )


def draw(rng, hostile=False):
    while True:
        with suppress(Rejected):
            stack = _Stack(d := Draft(rng, hostile))
            for _ in range(d.one_of(1, 1, 2, 2, 3 - hostile)):
                d.one_of(*[stack.attention, stack.feed_forward] * 2, stack.experts)()
            results = [stack.read() for _ in range(d.one_of(1, 1, 2))]
            d.values = results
            return d.finished()
