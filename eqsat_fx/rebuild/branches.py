"""Emits a switch as a `torch.cond` on sizes, which puts no guard on them.

Tensors cross its edge flat and dense, so that the branches agree on strides, in the backward too.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx import internals
from eqsat_fx.choose.prices import Switch
from eqsat_fx.fx.emit import Emitted, Emitter
from eqsat_fx.fx.symbols import Symbols
from eqsat_fx.rebuild.stores import without_idle_stores
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.sizes import hint, normal, product, runtime, shape_of
from eqsat_fx.rewrites.terms.tensors import storages, strides_of
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.rewrites.tracing import kernels_for
from eqsat_fx.walk import reached

COND = torch.ops.higher_order.cond
BRANCH = "eqsat_branch"
"""Among the annotations of a branch's nodes, which outlast AOTAutograd's tracing."""
Operand = torch.Tensor | torch.SymInt | int
Operands = Sequence[Operand]
Tensors = tuple[torch.Tensor, ...]
Bodies = Sequence[fx.GraphModule]
"""The fast branch and the safe one, then the backward of each."""


def is_branch(graph: fx.Graph) -> bool:
    """The example's sizes are not those at which a branch runs, so it must stay as it is."""
    return any(BRANCH in node.meta.get("custom", ()) for node in graph.nodes)


def emit_switch(
    switch: Switch, values: Mapping[Term, Emitted], emitter: Emitter
) -> tuple[dict[Term, Emitted], dict[Term, Emitted]]:
    """Gives the results, and the values that the graph of the fast branch holds."""
    given = [values[x] for x in switch.inputs]
    taken: set[int] = set()
    # torch refuses operands that share memory, except in a graph that it has made functional.
    is_final = emitter.decompositions is not None
    tensors = [
        emitter.record(lambda t: _flat(t.permute(_order(t)), set() if is_final else taken), x)
        for x in given
    ]
    symbols = [s for s in emitter.symbols.sources if isinstance(s, sympy.Symbol)]
    operands = [*tensors, *(emitter.size(runtime(s)) for s in symbols)]
    likes, examples = [x.value for x in given], [x.value for x in operands]
    fast, inside = _body(switch, switch.fast, likes, examples, emitter)
    safe, _ = _body(switch, switch.safe, likes, examples, emitter)

    more, less = (emitter.size(runtime(size)) for size in (switch.more, switch.less))
    test = emitter.call(operator.ge, (more.node, less.node), {}, more.value >= less.value)
    nodes = tuple(x.node for x in operands)
    with emitter.fake_mode:
        results = tuple(_blank(x) for x in switch.results)
    if any(x.requires_grad for x in switch.results):
        wanted, flowing = _wanted(switch), [x.requires_grad for x in switch.results]
        backs = [_backward(x, examples, results, wanted, emitter) for x in (fast, safe)]
        bodies = [emitter.subgraph(x) for x in (fast, safe, *backs)]
        call = emitter.call(trained_cond, (test, bodies, wanted, flowing, nodes), {}, results)
    else:
        arguments = test, emitter.subgraph(fast), emitter.subgraph(safe), nodes
        with emitter.without_autocast():
            call = emitter.call(COND, arguments, {}, results)
    items = (
        Emitted(emitter.call(operator.getitem, (call, i), {}, x), x) for i, x in enumerate(results)
    )
    return dict(zip(switch.results, items, strict=True)), inside


def trained_cond(
    test: torch.SymBool | bool,
    bodies: Bodies,
    wanted: Sequence[int],
    flowing: Sequence[bool],
    operands: Operands,
) -> Tensors:
    """torch's own backward of a `cond` fills a gradient for each operand, frozen weights too."""
    return _TrainedCond.apply(test, bodies, wanted, flowing, *operands)


class _TrainedCond(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        test: torch.SymBool | bool,
        bodies: Bodies,
        wanted: Sequence[int],
        flowing: Sequence[bool],
        *operands: Operand,
    ) -> Tensors:
        ctx.test, ctx.backs, ctx.wanted, ctx.flowing = test, bodies[2:], wanted, flowing
        ctx.sizes = [x for x in operands if not isinstance(x, torch.Tensor)]
        ctx.save_for_backward(*(x for x in operands if isinstance(x, torch.Tensor)))
        with internals.autocast_as({}):
            results = tuple(COND(test, *bodies[:2], operands))
        ctx.mark_non_differentiable(*(x for x, f in zip(results, flowing, strict=True) if not f))
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        operands = (*ctx.saved_tensors, *ctx.sizes)
        dense = [
            x.clone(memory_format=torch.contiguous_format)
            for x, flows in zip(incoming, ctx.flowing, strict=True)
            if flows
        ]
        with internals.autocast_as({}):
            found = COND(ctx.test, *ctx.backs, (*operands, *dense))
        gradients = dict(zip(ctx.wanted, found, strict=True))
        return None, None, None, None, *map(gradients.get, range(len(operands)))


def _body(
    switch: Switch,
    way: Mapping[Term, Term],
    likes: Sequence[torch.Tensor],
    examples: Operands,
    outer: Emitter,
) -> tuple[fx.GraphModule, dict[Term, Emitted]]:
    frame = fx.Graph()
    for i, example in enumerate(examples):
        with outer.fake_mode:
            frame.placeholder(f"operand_{i}").meta["val"] = _fresh(example)
    frame.output(())
    module = fx.GraphModule(torch.nn.Module(), frame)
    emitter = Emitter(frame, Symbols(frame), outer.fake_mode, {}, outer.decompositions)
    flat = [Emitted(node, node.meta["val"]) for node in emitter.inputs.values()]
    values = {
        eclass: emitter.record(lambda t, like=like: _unflat(t, like), x)
        for eclass, x, like in zip(switch.inputs, flat, likes, strict=False)
    }
    for eclass, term in way.items():
        values[eclass] = emitter.record(term.op.run, *(values[x] for x in term.operands))
    taken = set(storages([x.value for x in flat]))
    results = [emitter.record(lambda t: _flat(t, taken), values[x]) for x in switch.results]
    emitter.graph.output(tuple(x.node for x in results))
    module.graph = without_idle_stores(emitter.finished())
    return _marked(module), {eclass: values[eclass] for eclass in way}


def _backward(
    body: fx.GraphModule, examples: Operands, results: Tensors, wanted: list[int], outer: Emitter
) -> fx.GraphModule:
    """From the operands and the results' gradients to those of the operands `wanted`."""

    def gradients(*arguments: Any) -> Tensors:
        operands, incoming = arguments[: len(examples)], arguments[len(examples) :]
        flowing = [
            x for x, like in zip(body(*operands), results, strict=True) if like.requires_grad
        ]
        leaves = [operands[i] for i in wanted]
        found = torch.autograd.grad(flowing, leaves, incoming, materialize_grads=True)
        taken = set(storages(arguments))
        return tuple(_flat(x, taken) for x in found)

    with outer.fake_mode, internals.tracing(None), internals.autocast_as({}):
        arguments = [_fresh(x) for x in (*examples, *(x for x in results if x.requires_grad))]
        for i in wanted:
            arguments[i].requires_grad_()
        with kernels_for(arguments):  # C++ would fix a size at its value in the example
            traced = make_fx(gradients)(*arguments)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return _marked(traced)


def _wanted(switch: Switch) -> list[int]:
    """The places of the inputs that a gradient reaches."""

    def sources(eclass: Term) -> list[Term]:
        terms = [way[eclass] for way in (switch.fast, switch.safe) if eclass in way]
        return [x for term in terms if eclass.requires_grad for x in term.operands]

    found = set(reached(switch.results, sources))
    return [i for i, x in enumerate(switch.inputs) if x in found and x.requires_grad]


def _marked(body: fx.GraphModule) -> fx.GraphModule:
    for node in body.graph.nodes:
        node.meta["custom"] = {BRANCH: True}
    return body


def _blank(eclass: Term) -> torch.Tensor:
    like: dict[str, Any] = {
        "dtype": eclass.dtype,
        "device": eclass.device,
        "requires_grad": eclass.requires_grad,
    }
    return torch.empty([runtime(eclass.numel)], **like)


def _fresh(x: Operand) -> Any:
    return x.new_empty(x.shape) if isinstance(x, torch.Tensor) else x


def _order(x: torch.Tensor) -> list[int]:
    """The dimensions as they lie in memory."""
    return sorted(range(x.dim()), key=lambda dim: -hint(normal(x.stride(dim))))


def _flat(x: torch.Tensor, taken: set[int]) -> torch.Tensor:
    """Dense, and in none of the storages `taken`, to which it adds its own."""
    x = layout.reshaped(x, [product(shape_of(x))])
    if internals.storage(x) in taken or strides_of(x) != (1,):
        x = x.clone(memory_format=torch.contiguous_format)
    taken.add(internals.storage(x))
    return x


def _unflat(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    order, shape = _order(like), shape_of(like)
    dense = layout.reshaped(x, [shape[dim] for dim in order])
    return dense.permute([order.index(dim) for dim in range(like.dim())])
