"""Values worth writing out, which Inductor would compute inside each reader's loop."""

import torch

from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import where, worth
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.pointwise import (
    cast,
    compare,
    is_gathered,
    slow_steps,
    tiled_steps,
    transposed_reads,
    unpacks_mask,
)
from eqsat_fx.rewrites.terms.indexed import Copy, View, inlined_steps, opened, source
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.sizes import hint
from eqsat_fx.rewrites.terms.term import Term

family = Family("store", phase="normalise", loses=Loss.NONE)


@family.rule(
    match(view=View),
    law="broadcast(f(i)) = broadcast(stored f(i)), for a long computation of indices",
    example=Example(
        lambda x: x.gather(
            1, ((torch.arange(64) - 9).abs() * 3 % 7 + 1).clamp(max=9).expand(64, 64)
        ),
        (64, 16),
    ),
)
def store_before_broadcast(view: Term) -> Term:
    (x,) = view.operands
    worth(x.numel != view.numel and inlined_steps(x), "little would be computed again")
    return Term(view.op, [Term(Copy(), [x])])


@family.rule(
    match(term=named("add", "sub", "mul")),
    law="y + gather(x).T = y + (stored gather(x)).T",
    example=Example(lambda x, y: y + x.gather(1, (y > 0).long()).T, (512, 2), (512, 512)),
)
def store_before_transposing(term: Term) -> Term:
    scattered = [i for i in transposed_reads(term) if is_gathered(term.operands[i])]
    worth(scattered, "no gather is read across its rows")
    f = opened(term)
    for i in scattered:
        f.operands[i] = f.operands[i].resolved().stored()
    return f.on(f.operands).arranged(f.result)


@family.rule(
    match(term=named("add", "sub", "mul", "div")),
    law="x * broadcast(cos(y)) = x * broadcast(stored cos(y)), and so for other slow functions",
    example=Example(lambda x, y: x * y.cos(), (8, 16, 16), (16, 16)),
    phase="kernels",
)
def store_slow_operand(term: Term) -> Term:
    where(setting.current().can_store, "nothing would store it")
    f = opened(term)
    read = [x.resolved() for x in f.operands]
    slow = [x.dtype and slow_steps(source(x.term), term) for x in read]
    worth(any(slow), "no slow function is broadcast")
    operands = [x.stored() if is_slow else x for x, is_slow in zip(read, slow, strict=True)]
    return f.on(operands).arranged(f.result)


@family.rule(
    match(softmax=named("softmax")),
    law="softmax(x + y.T) = softmax(stored (x + y.T))",
    example=Example(lambda x, y: (x + y.T).softmax(1), (512, 512), (512, 512)),
    phase="kernels",
)
def store_before_softmax(softmax: Term) -> Term:
    where(setting.current().can_store, "nothing would store it")
    worth(tiled_steps(softmax.operands[0]), "no operand is read across its rows")
    f = opened(softmax)
    return f.on([f.operands[0].stored()]).arranged(f.result)


@family.rule(
    match(term=named("where")),
    law="where(m, x, y) = where(stored float(m) != 0, x, y), for a mask that is broadcast",
    example=Example(lambda x, m: x.masked_fill(m.long() > 0, 2), (64, 64, 64), (64,)),
    phase="kernels",
)
def store_mask_as_float(term: Term) -> Term:
    where(setting.current().can_store, "nothing would store it")
    f = opened(term)
    worth(unpacks_mask(term) and term.dtype == torch.float32, "the mask is cheap to read")
    mask = f.operands[0].resolved()
    worth(8 * hint(mask.term.numel) <= hint(term.numel), "the mask is hardly broadcast")
    stored = cast(mask, term.dtype).stored()
    return f.on([compare("ne", stored, 0), *f.operands[1:]]).arranged(f.result)
