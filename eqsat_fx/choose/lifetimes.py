"""The buffers that a program needs once Inductor has fused it, and how long each one lives."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import fx

from eqsat_fx.choose.checkpoints import checkpoint_of, is_recomputed
from eqsat_fx.encode.original import Original
from eqsat_fx.fx.values import value_of
from eqsat_fx.rewrites.operators.contraction import Contract
from eqsat_fx.rewrites.operators.epilogue import Product, Store
from eqsat_fx.rewrites.operators.gather import Diagonal
from eqsat_fx.rewrites.operators.reductions import Rowwise
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms.indexed import Copy, Structured, View
from eqsat_fx.rewrites.terms.tensors import storages
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.walk import reached

MOST_READS = 4
"""Inductor stores a value that it would otherwise compute from more buffers than this. With
one reader, the two loops are fused again."""
_SAVING_NOTHING = ("add", "sub", "neg", "cast", "sum", "mean", "concat", "gather", "copy")


@dataclass(eq=False)
class Buffer:
    """The result of `term`, or the copies that its kernel makes, from one step to another."""

    term: Term
    first: int
    last: int
    is_scratch: bool = False
    is_saved: bool = False
    """It waits for the backward, as does its like in every other copy of its layer."""


@dataclass(eq=False)
class _Step:
    term: Term
    reads: list["_Step"]
    checkpoint: int | None = None
    is_stored: bool = False
    held: list[Buffer] = field(default_factory=list)
    """What must be in memory for the value to be read."""


def buffers(schedule: Mapping[Term, fx.Node], *, freezing: bool) -> list[Buffer]:
    """Without the inputs. Before autograd, with what it will save and with the gradients."""
    steps = _steps(schedule)
    for step in reversed(steps):
        step.is_stored |= isinstance(step.term.op, Store | Product) or _becomes_addmm(step)
        if step.is_stored if is_view(step.term) else not is_loop(step.term):
            for x in step.reads:
                x.is_stored = True
    readers = Counter(x for step in steps for x in set(step.reads))
    found: list[Buffer] = []
    saved: dict[Buffer, int] = {}
    """Until which step. What a checkpoint saves is there only while its own backward runs."""
    ends = {step.checkpoint: now for now, step in enumerate(steps)} | {None: len(steps)}
    for now, step in enumerate(steps):
        term, read = step.term, list(dict.fromkeys(b for x in step.reads for b in x.held))
        if (freezing and term.facts.frozen) or _is_input(term):
            continue
        for buffer in read:
            buffer.last = now
            buffer.is_saved |= term.facts.backward and not buffer.term.facts.backward
        is_inlined = term.op.fusible or isinstance(term.op, Rowwise)
        is_inlined &= len(read) <= MOST_READS or (readers[step] == 1 and not term.requires_grad)
        if is_view(term) or (is_inlined and not step.is_stored):
            step.held = read
        else:
            # A loop writes over an operand that is read for the last time.
            step.held = [Buffer(term, now + is_loop(term), now + is_loop(term))]
            found += step.held + [Buffer(term, now, now, is_scratch=True)] * term.op.library
        saved |= {x: max(saved.get(x, 0), ends[step.checkpoint]) for x in _saved_by(step)}
        saved |= dict.fromkeys(_entering(step), len(steps))
    # The backward meets the steps in reverse, so a gradient lives between the same two.
    gradients = [Buffer(x.term, x.first, x.last) for x in saved if x.term.requires_grad]
    for buffer, last in saved.items():
        buffer.last, buffer.is_saved = max(buffer.last, last), last == len(steps)
    return found + gradients


def is_view(term: Term) -> bool:
    """True if the value lies in the memory of an operand."""
    if isinstance(term.op, Original):
        node = term.op.node
        read = storages([value_of(x) for x in node.all_input_nodes])
        return node.op != "output" and set(storages(value_of(node))) <= set(read)
    is_item = len(term.operands) == 1 and term.operands[0].dtype is None
    is_item &= not (is_loop(term) or isinstance(term.op, Product))  # these are counted one by one
    return is_item or isinstance(term.op, View | Slice | Diagonal)


def is_loop(term: Term) -> bool:
    """True if the operands can be computed as they are read."""
    return term.op.fusible or (isinstance(term.op, Structured | Copy) and not term.op.library)


def _becomes_addmm(step: _Step) -> bool:
    """So a sum of plain matmuls is added up as it is computed, and its terms never meet."""
    return step.term.op.name == "add" and any(type(x.term.op) is Contract for x in step.reads)


def _is_input(term: Term) -> bool:
    return isinstance(term.op, Original) and not term.op.node.op.startswith("call")


def _saved_by(step: _Step) -> list[Buffer]:
    term = step.term
    scales = term.op.name in ("mul", "div") and len(step.reads) == 1
    if not term.requires_grad or is_view(term) or scales or term.op.name in _SAVING_NOTHING:
        return []
    if isinstance(term.op, Contract):
        pairs = zip(step.reads, reversed(term.operands), strict=False)
        return [buffer for x, other in pairs if other.requires_grad for buffer in x.held]
    # A loop's result or its operand serves, and a fused kernel needs both.
    kept = [step] if is_loop(term) and step.is_stored else step.reads
    return [buffer for x in (*kept, *[step] * (term.dtype is None)) for buffer in x.held]


def _entering(step: _Step) -> list[Buffer]:
    """What a checkpoint is computed again from."""
    if step.checkpoint is None or not step.term.requires_grad:
        return []
    return [buffer for x in step.reads if x.checkpoint != step.checkpoint for buffer in x.held]


def _steps(schedule: Mapping[Term, fx.Node]) -> list[_Step]:
    """What a checkpoint computes again is there twice."""
    steps: list[_Step] = []
    latest: dict[Term, _Step] = {}
    checkpoint: dict[Term, int] = {}
    dropped: dict[Term, int] = {}
    in_backward = False

    def run(term: Term, within: int | None = None) -> None:
        latest[term.eclass] = _Step(term, [latest[x] for x in term.operands if x in latest], within)
        steps.append(latest[term.eclass])

    def missing(term: Term) -> list[Term]:
        return [latest[x].term for x in term.operands if x in dropped]

    for term, place in _parts(schedule):
        in_backward |= term.facts.backward and bool(term.operands)
        if in_backward:
            # What is returned comes from the forward, even if a checkpoint made it.
            needed = [] if place.op == "output" else missing(term)
            for again in sorted(reached(needed, missing), key=lambda x: dropped[x.eclass]):
                del dropped[again.eclass]
                run(again)
        else:
            own = checkpoint[term.eclass] = place.meta.get("ac_graph_id", -1)
            for x in term.operands:
                if checkpoint.get(x, -1) < own:
                    dropped.pop(x, None)  # it passes from one checkpoint to a later one
            if is_recomputed(place):
                dropped[term.eclass] = len(steps)
        run(term, checkpoint_of(place))
    return steps


def _parts(schedule: Mapping[Term, fx.Node]) -> Iterator[tuple[Term, fx.Node]]:
    """A node as written stands for the terms that it was translated to."""
    done: set[Term] = set()
    for term, place in schedule.items():
        parts = term.op.priced_as(term) if isinstance(term.op, Original) else []
        for part in (*parts, term):
            if part.eclass not in done:
                done.add(part.eclass)
                if part is not term or term.dtype or not getattr(term.op, "parts", None):
                    yield part, place
