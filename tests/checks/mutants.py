"""Built-in rules with a fault planted in what they return, each with a program that it spoils."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from eqsat_fx.rewrites.attention.native import NativeAttention
from eqsat_fx.rewrites.operators.pointwise import arguments, cast, detach, mul, pointwise
from eqsat_fx.rewrites.operators.reductions import rowwise
from eqsat_fx.rewrites.rules import RULES
from eqsat_fx.rewrites.terms.indexed import opened
from eqsat_fx.rewrites.terms.sizes import hint, normal
from eqsat_fx.rewrites.terms.term import Term

aten = torch.ops.aten


def plant(monkeypatch, name, kind, edit):
    """The rule `name` has `edit` applied to each new term of the operator named `kind`."""
    (rule,) = [rule for rule in RULES if rule.name == name]
    apply = rule.apply

    def edited(term, seen):
        if term.number >= 0:
            return term
        if term not in seen:
            new = Term(term.op, [edited(x, seen) for x in term.operands])
            seen[term] = edit(new) if term.op.name == kind else new
        return seen[term]

    def mutated(*matched):
        result, seen = apply(*matched), {}
        if isinstance(result, Term):
            return edited(result, seen)
        return [(old, edited(new, seen)) for old, new in result]

    monkeypatch.setitem(vars(rule), "apply", mutated)


def with_fields(**changes):
    return lambda term: Term(replace(term.op, **changes), term.operands)


def with_recipe(**changes):
    return lambda term: with_fields(recipe=term.op.recipe._replace(**changes))(term)


def without_scale(op):
    if isinstance(op, NativeAttention):
        return replace(op, recipe=op.recipe._replace(scale=1.0))
    return replace(op, scale=1.0)


def unscaled(term):
    return Term(without_scale(term.op), term.operands)


def unscaled_backward(term):
    return with_fields(forward=without_scale(term.op.forward))(term)


def backwards(term):
    return Term(term.op, term.operands[::-1])


def one_earlier(term):
    op = term.op
    by = op.length if hint(op.start) >= hint(op.length) else 0
    return with_fields(start=normal(op.start - by), stop=normal(op.stop - by))(term)


def at_the_example(term):
    """Right at the example's sizes, and only there."""
    return with_fields(
        start=hint(term.op.start), stop=normal(hint(term.op.start) + term.op.length)
    )(term)


def along_another_axis(term):
    _, (x,), result, over = opened(term)
    return rowwise("softmax", x, [a for a in x.axes if a not in over][-1:]).arranged(result)


def calling(target, order=1):
    def edit(term):
        f = opened(term)
        return pointwise(target, *arguments(f)[::order]).arranged(f.result)

    return edit


def on_operand(position, change):
    def edit(term):
        f = opened(term)
        f.operands[position] = change(f.operands[position])
        return f.on(f.operands).arranged(f.result)

    return edit


def first_argument(term):
    f = opened(term)
    return arguments(f)[0].arranged(f.result)


def without_mask(term):
    named = {"names": term.op.names[:3]} if hasattr(term.op, "names") else {}
    return Term(replace(term.op, shapes=term.op.shapes[:3], **named), term.operands[:3])


def divided_by_the_example(term):
    f = opened(term)
    return mul(arguments(f)[0], 1 / 9).arranged(f.result)


def attention(q, k, v):
    return (q @ k.mT / 3).softmax(-1) @ v


def causal(q, k, v):
    future = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT).masked_fill(future, -math.inf).softmax(-1) @ v


def padded(q, k, v, keep):
    return (q @ k.mT + (1 - keep[:, None, None].float()) * -1e9).softmax(-1) @ v


def last_row(x, p):
    """The shape of the last layer's rotary embedding, when only the last token is read."""
    cos = p[:, :, 0].cos()[:, :, None]
    return (x * cos).tanh()[:, -1] * 2, cos.sum(1)


def floats(*shapes, dtype=torch.float32):
    return lambda n: [
        torch.randn([n if size is N else size for size in shape]).to(dtype) for shape in shapes
    ]


class Mutant(NamedTuple):
    rule: str
    kind: str
    edit: Callable
    function: Callable
    inputs: Callable
    stage: str = "inference"
    """Or "forward" or "joint", in training."""
    dynamic: bool = False


N = object()
QKV = [(2, 2, N, 4)] * 3
MUTANTS = {
    "wrong axis": Mutant(
        *("softmax_written_out", "softmax", along_another_axis),
        lambda x: x.exp() / x.exp().sum(1, keepdim=True),
        floats((3, N)),
    ),
    "wrong axis, under attention": Mutant(
        *("exp_of_log_written_out", "softmax", along_another_axis),
        lambda q, k, v: (q @ k.mT).log_softmax(-1).exp() @ v,
        floats(*QKV),
    ),
    "off by one": Mutant(
        *("slice_of_slice", "slice", one_earlier),
        lambda x: x[:, 1:7][:, 3].sin(),
        floats((3, N)),
    ),
    "the neighbour's columns": Mutant(
        *("merge_siblings", "slice", one_earlier),
        lambda x, a, b: (x @ a).sin() * (x @ b),
        floats((N, 4), (4, 5), (4, 5)),
    ),
    "another piece": Mutant(
        *("batch_split", "slice", one_earlier),
        lambda x: [t.sin() for t in x.split(3, 1)],
        floats((N, 9)),
    ),
    "pieces reversed": Mutant(
        *("concat_of_concat", "concat", backwards),
        lambda x, y: torch.cat([x, torch.cat([y, y.sin()])]),
        floats((N, 3), (N, 3)),
    ),
    "dropped scale": Mutant(
        "scale_scores", "scores", with_recipe(scale=1.0), attention, floats(*QKV)
    ),
    "dropped scale, in bfloat16": Mutant(
        *("fuse_attention", "fused_attention", unscaled, attention),
        floats(*QKV, dtype=torch.bfloat16),
    ),
    "dropped causal mask": Mutant(
        "fuse_attention", "fused_attention", with_fields(causal=False), causal, floats(*QKV)
    ),
    "dropped padding mask": Mutant(
        *("fuse_attention", "fused_attention", without_mask, padded),
        lambda n: [*floats(*QKV)(n), (torch.arange(n) < n - 2).long().expand(2, n).clone()],
    ),
    "swapped operands": Mutant(
        *("factor", "sub", calling(aten.sub.Tensor, -1)),
        lambda x, a, b: x @ a - x @ b,
        floats((N, 4), (4, 3), (4, 3)),
    ),
    "wrong sign": Mutant(
        *("distribute", "sub", calling(aten.add.Tensor)),
        lambda x, w, a, b: x @ (w - a @ b),
        floats((2, N), (N, N), (N, 2), (2, N)),
    ),
    "wrong function": Mutant(
        *("tanh_as_sigmoid", "sigmoid", calling(aten.tanh.default)),
        lambda x: x * (1 + x.tanh()),
        floats((N, 4)),
    ),
    "sum for mean": Mutant(
        *("sum_of_contraction", "div", first_argument),
        lambda x, w: F.linear(x, w).mean(0),
        floats((N, 4), (3, 4)),
    ),
    "one percent off": Mutant(
        *("reassociate", "contract", on_operand(0, lambda x: mul(x, 1.005))),
        lambda a, b, c: a @ b @ c,
        floats((N, 2), (2, N), (N, 2)),
    ),
    "wrong rows of a table": Mutant(
        *(
            "gather_later",
            "gather",
            on_operand(1, lambda i: cast(pointwise(aten.clamp_max.default, i, 1), i.dtype)),
        ),
        lambda table, w, ids: F.embedding(ids, table) @ w,
        lambda n: [*floats((3, 4), (4, 3))(n), torch.arange(2 * n) % 3],
    ),
    "lost gradient": Mutant(
        *("reassociate", "contract", on_operand(0, detach)),
        lambda a, b, c: a @ b @ c,
        floats((N, 2), (2, N), (N, 2)),
        stage="forward",
    ),
    "wrong backward kernel": Mutant(
        "fuse_score_gradients",
        "fused_attention_backward",
        unscaled_backward,
        attention,
        floats(*QKV),
        stage="joint",
    ),
    "the example's count": Mutant(
        *("sum_of_contraction", "div", divided_by_the_example),
        lambda x, w: F.linear(x, w).mean(0),
        floats((N, 4), (3, 4)),
        dynamic=True,
    ),
    "the example's last row": Mutant(
        *("select_earlier", "slice", at_the_example, last_row),
        floats((3, N, 2, 4), (3, N, 2, 4)),
        dynamic=True,
    ),
    "the row before the last": Mutant(
        *("select_earlier", "slice", one_earlier, last_row),
        floats((3, N, 2, 4), (3, N, 2, 4)),
        dynamic=True,
    ),
}
