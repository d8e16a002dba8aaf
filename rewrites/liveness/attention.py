"""The ways to run an attention on live rows: a sequence at a time, or padded again."""

from collections.abc import Iterator, Sequence

import torch

from eqsat_fx.kernels.cpu.sequences import Style
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.analyses.ranges import bounds
from eqsat_fx.rewrites.attention import cuda, native
from eqsat_fx.rewrites.attention.kernel_calls import Dimensions, Placed, free_axes, placed
from eqsat_fx.rewrites.attention.masks import is_hidden_above_diagonal
from eqsat_fx.rewrites.attention.partial import MASKING, Attention, Parts
from eqsat_fx.rewrites.attention.sequences import SequenceAttention, SequencePlan
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.liveness import keys
from eqsat_fx.rewrites.liveness.analysis import Liveness
from eqsat_fx.rewrites.liveness.masks import On, Rows, rows_of
from eqsat_fx.rewrites.operators.constants import constant
from eqsat_fx.rewrites.operators.dropout import Seed
from eqsat_fx.rewrites.terms.axes import Axes, among, extent, leaves, union, without
from eqsat_fx.rewrites.terms.indexed import Indexed, Opened
from eqsat_fx.rewrites.terms.term import Term


def on_live_rows(f: Opened, queries: Rows | None) -> Iterator[Indexed]:
    """The attention `f`: its rows `queries`, packed, or else all of them."""
    liveness, parts = Liveness.current(), keys.plain(Parts.of(f))
    assert isinstance(f.op, Attention)
    shown = keys.live_keys(parts, queries.masks if queries else None, liveness.masks)
    if not (queries or shown):
        return
    fits = all(x.spans(on.axes) for x in (parts.k, parts.v) for on in shown or ())
    packed = shown if fits and any(map(liveness.pays, (parts.k, parts.v))) else None
    batch = among(queries.axes, free_axes(parts)[0]) if queries else keys.batch_of(parts)
    order = rows_of(parts.k.axes, packed or ())
    for masks in [packed] if queries or not packed else [packed, None]:
        try:
            yield _by_sequence(parts, batch, queries, masks)
            order = [*batch, *parts.keys] if masks else order
        except Refusal:
            continue
    if packed:
        rows = liveness.masks.rows(packed, order)
        parts = parts.but(k=rows.only(parts.k), rest=[rows.only(parts.v)])
    if queries or packed:
        parts = parts.but(q=queries.only(parts.q)) if queries else parts
        result = parts.as_term(Attention, f.result, f.op.dtype)
        yield queries.pack(result) if queries else result


def _by_sequence(
    parts: Parts, batch: Axes, queries: Rows | None, masks: Sequence[On] | None
) -> Indexed:
    shared, own, values = free_axes(parts)
    rows = without(queries.axes, batch) if queries else among(own, parts.bias.axes) or own
    if not (is_native := native.suffices(parts)):
        _require_kernel(parts, values, is_ragged=bool(queries and masks), rows=rows)
    if queries:
        require(leaves(queries.axes) == [*batch, *rows], "a sequence's rows lie apart")
        require(not without(rows, own), "the rows run along the values")
    heads, group, each = without(shared, batch), without(own, rows), [*batch, *parts.keys]
    require(not without(union(*(x.axes for x in masks or ())), each), "a head has keys of its own")
    known = Liveness.current().masks.rows(masks, each) if masks else None
    dims = Dimensions(batch, heads, group, rows, parts.keys, parts.depth, values)
    if not is_native:
        return _in_a_loop(parts, dims, queries, known)

    def packed(live: Rows | None, *operands: Indexed) -> native.Packed | None:
        if live is None:
            return None
        return native.Packed(list(map(live.pack, operands)), live.index.axes, live.flags)

    given = packed(queries, parts.q), packed(known, parts.k, parts.v)
    return native.native_result(
        parts, dims, *given, share=1 if known else 1 - Liveness.current().masks.dead
    )


def _in_a_loop(parts: Parts, dims: Dimensions, queries: Rows | None, known: Rows | None) -> Indexed:
    batch, heads, group, rows, values = dims.batch, dims.heads, dims.group, dims.rows, dims.values

    def live_rows(x: Indexed, live: Rows | None, length: Axes, *rest: Axes) -> Placed:
        return (live.pack(x), [[], live.index.axes, *rest]) if live else (x, [batch, length, *rest])

    def flags(live: Rows | None, length: Axes) -> Placed:
        every = constant(True, torch.bool, parts.q.term.device)
        return live.flags if live else every, [batch, length]

    def mask(x: Indexed) -> Placed:
        return x, dims.of_mask(x, parts.keys if x.varies_along(parts.keys) else [])

    given = [mask(parts.bias), mask(parts.keep), flags(queries, rows), flags(known, parts.keys)]
    shapes, terms = placed([*given, mask(keys.hidden(parts.bias)), mask(keys.peak(parts))])
    plan = Term(SequencePlan(shapes), terms)
    operands = [
        live_rows(parts.q, queries, rows, [*heads, *group], parts.depth),
        live_rows(parts.k, known, parts.keys, heads, parts.depth),
        live_rows(parts.v, known, parts.keys, heads, values),
    ]
    shapes, terms = placed([*operands, *given])
    shapes, terms = (*shapes, (extent(batch), 5)), [*terms, plan]
    recipe = parts.recipe
    style = Style(
        recipe.scale, MASKING, recipe.dead_rows, recipe.dropout, bool(queries), bool(known)
    )
    causal = is_hidden_above_diagonal(parts, rows)
    share = 1 - Liveness.current().masks.dead
    op = SequenceAttention(shapes, style, share, causal, recipe.dead_rows != "kernel", recipe.draw)
    seed = [Term(Seed(recipe.draw))] * bool(recipe.dropout)
    leading = queries.index.axes if queries else [*batch, *rows]
    return Indexed(Term(op, [*terms, *seed]), [*leading, *heads, *group, *values])


def _require_kernel(parts: Parts, values: Axes, *, is_ragged: bool, rows: Axes) -> None:
    known, recipe, q = setting.current(), parts.recipe, parts.q
    require(not known.portable, "torch has no attention by sequence")
    is_usual = recipe.cap is None and recipe.scale > 0 and not (parts.has_gain or recipe.by_depth)
    require(is_usual, "the scores are unusual")
    require(not parts.bias.term.requires_grad, "the kernel gives a bias no gradient")
    require(recipe.resolution <= torch.finfo(parts.bias.dtype).eps, "the mask was rounded")
    require(parts.bias.dtype.itemsize <= max(q.dtype.itemsize, 4), "the bias would be rounded")
    require(extent(parts.depth) == extent(values), "the head sizes differ")
    if not cuda.serves(device := q.term.device):
        require(device.type == "cpu", f"there is no such kernel for {device.type}")
        return
    require(not recipe.dropout, "the padded kernel draws faster")
    if is_ragged:
        width = extent(values)
        has_flash = cuda.device_has("flash_attention", device, q.dtype)
        require(has_flash and q.dtype.itemsize == 2, "the device has no such kernel")
        require(type(width) is int and width % 8 == 0 and width <= 192, "the head size is unusual")
        require(bounds(parts.bias).high == 0, "the kernel adds no bias")
    else:
        require(not parts.bias.varies_along(rows), "only a step of decoding is worth a wait")
