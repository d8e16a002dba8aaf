"""The chosen terms back to an FX graph, with every output pinned."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from eqsat_fx import internals
from eqsat_fx.choose.prices import Choice
from eqsat_fx.choose.schedule import scheduled
from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.encode.original import Original
from eqsat_fx.fx.emit import Emitted, Emitter
from eqsat_fx.fx.values import evaluate, value_of
from eqsat_fx.rebuild.branches import emit_switch
from eqsat_fx.rebuild.pinning import copy_as, lasting_copy, tied_to, with_unit_dims_as
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.operators.dropout import Drawn
from eqsat_fx.rewrites.operators.slices import Slice, split
from eqsat_fx.rewrites.terms import layout
from eqsat_fx.rewrites.terms.sizes import Shape, Size, are_equal, hint, normal, product, shape_of
from eqsat_fx.rewrites.terms.tensors import is_plain, storages, strides_of, tensors_in
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.walk import reached


class EmissionError(RuntimeError):
    """A new term could not be run. The cause says why."""

    def __init__(self, term: Term, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.term, self.error = term, error


def rebuild(
    encoded: Encoded, choice: Choice, origins: Sequence[fx.Node], emitter: Emitter
) -> dict[Term, Emitted]:
    """Fills the emitter's graph, and gives the value that it holds for each e-class."""
    switches = {result: switch for switch in choice.switches for result in switch.results}
    steps = scheduled(encoded, choice.chosen, origins, {c: x.inputs for c, x in switches.items()})
    outside = {term.eclass: term for term in steps if term.eclass not in switches}
    builder = _Builder(encoded, outside, emitter)
    inside: dict[Term, Emitted] = {}
    for term, place in steps.items():
        emitter.origin, emitter.zone = place, encoded.zones.drawing(term)
        if term.eclass in outside:
            builder.emit(term)
        elif term.eclass not in builder.values:
            results, within = emit_switch(switches[term.eclass], builder.values, emitter)
            builder.values |= results
            inside |= within
    return inside | builder.values


class _Builder:
    def __init__(self, encoded: Encoded, chosen: Mapping[Term, Term], emitter: Emitter) -> None:
        self.encoded = encoded
        self.chosen = chosen
        self.emitter = emitter
        self.values: dict[Term, Emitted] = {}
        self.reshaped: dict[tuple[Term, Shape], Emitted] = {}
        self.pinned: dict[fx.Node, Emitted] = {}
        self.owners: dict[int, int] = {}
        """For a storage that no output may take over, the storage it was in the program."""
        self.saved: set[int] = set()
        """Results of new terms that the backward reads, so the caller must not overwrite them."""
        self.cuts: dict[tuple[Term, Size], list[Term[Slice]]] = defaultdict(list)
        for term in chosen.values():
            if isinstance(term.op, Slice) and term.requires_grad:
                self.cuts[term.operands[0], term.op.rows].append(term.having(Slice))
        for node in emitter.inputs:
            self.owners.update((s, s) for s in storages(value_of(node)))
        self.unread = self._unread_inputs() if setting.current().differentiable else []

    def emit(self, term: Term) -> None:
        if term.eclass in self.values:
            return
        if isinstance(term.op, Original):
            self.values[term.eclass] = self._original(term.op)
        elif isinstance(term.op, Drawn):
            self.values[term.eclass] = Emitted(None, None)
        elif not (isinstance(term.op, Slice) and self._split(term.having(Slice))):
            try:
                self.values[term.eclass] = result = self._run(term)
                _check(term, result.value)
            except Exception as error:
                raise EmissionError(term, error) from error

    def _run(self, term: Term) -> Emitted:
        operands = [self.values[x] for x in term.operands]
        saved: list[torch.Tensor] = []

        def pack(x: torch.Tensor) -> int:
            saved.append(x)
            return len(saved) - 1

        with torch.autograd.graph.saved_tensors_hooks(pack, saved.__getitem__):
            result = self.emitter.record(term.op.run, *operands)
        if term.facts.backward:
            # A forward kernel hands all its results to the kernel of its backward.
            bundles = (x for x in term.operands if not (x.dtype or x.facts.backward))
            self.saved.update(*(storages(self.values[x].value) for x in bundles))
        self.saved.update(set(storages(saved)) & set(storages(result.value)))
        saved.clear()  # a result and its `grad_fn` would keep each other alive
        return result

    def _split(self, term: Term[Slice]) -> bool:
        """Emits disjoint slices as one split, whose backward is one cat and not a sum of pads."""
        (whole,) = term.operands
        pieces = sorted(self.cuts.pop((whole, term.op.rows), []), key=lambda x: hint(x.op.start))
        cuts = [piece.op for piece in pieces]
        if len(cuts) < 2 or not Slice.are_apart(cuts):
            return False
        nodes, values = self.emitter.record(lambda x: split(x, cuts), self.values[whole])
        self.values.update(
            zip((x.eclass for x in pieces), map(Emitted, nodes, values), strict=True)
        )
        return True

    def _original(self, op: Original) -> Emitted:
        node, value = op.node, value_of(op.node)
        if node.op == "placeholder":
            return Emitted(self.emitter.inputs[node], value)
        for read in self.encoded.regions.entries.get(node, ()):
            self._pinned(read)
        loose = _takes_any_strides(op)
        arguments = {
            x: self._shaped(x) if loose and self._suits(x, op) else self._pinned(x)
            for x in node.all_input_nodes
        }
        changed = [
            (value_of(x), y.value) for x, y in arguments.items() if y.value is not value_of(x)
        ]
        stale = any((loose and _differs(old, new)) or _shares(old, value) for old, new in changed)
        if node.op != "output" and stale:
            with self.emitter.fake_mode:
                value = _result(node, {x: given.value for x, given in arguments.items()})
        if node.op == "get_attr" or any(t.requires_grad for t in tensors_in(value)):
            # Autograd may have saved this value, so the caller must not get to overwrite it.
            for new, old in zip(storages(value), storages(value_of(node)), strict=True):
                self.owners.setdefault(new, old)
        return self.emitter.copy(node, arguments, value)

    def _suits(self, node: fx.Node, reader: Original) -> bool:
        """For a reader that takes any strides. Our own kernels are fast only along dense rows."""
        if not _is_own_kernel(reader.node):
            return not _is_parameter(node, reader)
        new, old = self._shaped(node).value, value_of(node)
        return is_plain(old) and _all_strides(new)[-1:] == _all_strides(old)[-1:]

    def _shaped(self, node: fx.Node) -> Emitted:
        """The value of `node`, in its shape."""
        eclass, like = self.encoded.terms[node].eclass, value_of(node)
        given = self.values[eclass]
        if eclass.dtype is None or shape_of(given.value) == shape_of(like):
            return given
        key = (eclass, shape_of(like))
        if key not in self.reshaped and _is_view_of(node, given.value):
            self.reshaped[key] = self.emitter.copy(node, {node.all_input_nodes[0]: given}, like)
        if key not in self.reshaped:
            reader, self.emitter.origin = self.emitter.origin, node
            self.reshaped[key] = self.emitter.record(lambda x: layout.reshaped(x, key[1]), given)
            self.emitter.origin = reader
        return self.reshaped[key]

    def _pinned(self, node: fx.Node) -> Emitted:
        """The value of `node` with its strides, in a storage of its own if the caller gets it."""
        if node in self.pinned:
            return self.pinned[node]
        given, like = self._shaped(node), value_of(node)
        if is_plain(like) and 0 not in shape_of(like):
            reader, self.emitter.origin = self.emitter.origin, node
            escapes = node in self.encoded.effects.escaping
            given = self._with_gradient(given, node, escapes)
            has_strides = strides_of(given.value) == strides_of(like)
            if escapes and has_strides and internals.storage(given.value) in self.saved:
                given = self.emitter.record(lasting_copy, given)
            if strides_of(given.value) != strides_of(like) or (
                escapes and not self._may_take(given.value, like)
            ):
                given = self.emitter.record(lambda x: copy_as(x, like), given)
            if _all_strides(given.value) != _all_strides(like) and self._has_unknown_reader(node):
                given = self.emitter.record(lambda x: with_unit_dims_as(x, like), given)
            if escapes:
                self.owners[internals.storage(given.value)] = internals.storage(like)
            self.emitter.origin = reader
        self.pinned[node] = given
        return given

    def _has_unknown_reader(self, node: fx.Node) -> bool:
        return any(x.op != "output" and not self.encoded.terms[x].op.parts for x in node.users)

    def _may_take(self, value: torch.Tensor, like: torch.Tensor) -> bool:
        own = internals.storage(like)
        offsets = {normal(x.storage_offset()) for x in (value, like)}
        fits = value.untyped_storage().nbytes() <= like.untyped_storage().nbytes()
        is_free = self.owners.get(internals.storage(value), own) == own
        return is_free and len(offsets) == 1 and statically_known_true(fits)

    def _with_gradient(self, given: Emitted, node: fx.Node, escapes: bool) -> Emitted:
        """Restores `requires_grad`, and a zero gradient for inputs that nothing reads any more."""
        if not setting.current().differentiable:
            return given
        if not value_of(node).requires_grad:
            return self.emitter.record(torch.detach, given) if given.value.requires_grad else given
        if given.value.requires_grad and not (escapes and self.unread):
            return given
        ancestors = reached([node], lambda x: x.all_input_nodes)
        sources = [x for x in ancestors if x.op in ("placeholder", "get_attr")]
        sources = [x for x in sources if getattr(value_of(x), "requires_grad", False)]
        lost = [x for x in sources if x in self.unread or not given.value.requires_grad]
        inputs = [
            self._original(self.encoded.terms[x].op)
            for x in lost  # type: ignore[arg-type]
        ]
        return self.emitter.record(tied_to, given, *inputs)

    def _unread_inputs(self) -> list[fx.Node]:
        return [
            node
            for node, term in self.encoded.terms.items()
            if node.op in ("placeholder", "get_attr")
            and node.users
            and term.requires_grad
            and term.eclass not in self.chosen
        ]


def _is_view_of(node: fx.Node, value: object) -> bool:
    """True if the program itself reshapes this very value, so that its own node can serve."""
    inputs = node.all_input_nodes
    return node.target is torch.ops.aten.view.default and [id(value_of(x)) for x in inputs] == [
        id(value)
    ]


def _is_own_kernel(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "eqsat"


def _takes_any_strides(op: Original) -> bool:
    """True for a known operator, except a reshape, which may be a `view`, and the like."""
    if _is_own_kernel(op.node):
        return torch.Tag.flexible_layout in op.node.target.tags  # type: ignore[union-attr]
    if op.node.target is torch.ops.aten.nll_loss2d_forward.default:
        return False  # its backward takes only a contiguous operand
    picky = any(part.op.shows_strides for part in op.parts)
    composite = not isinstance(op.node.target, internals.OpOverload) or internals.is_composite(
        op.node.target
    )
    is_reshape = len(op.parts) == 1
    return (
        bool(op.parts)
        and setting.current().rounding
        and (not picky or (composite and not is_reshape))
    )


def _is_parameter(node: fx.Node, reader: Original) -> bool:
    """True for a vector that a compound kernel reads. Batch norm's backward ignores its stride."""
    value = value_of(node)
    is_vector = is_plain(value) and value.dim() == 1
    return is_vector and len(reader.parts) > 1 and setting.current().differentiable


def _differs(old: Any, new: Any) -> bool:
    """True if a reader may give another layout or gradient. Even a dimension of 1 can decide."""
    return is_plain(old) and (
        _all_strides(old) != _all_strides(new) or old.requires_grad > new.requires_grad
    )


def _all_strides(x: torch.Tensor) -> Shape:
    return tuple(map(normal, x.stride()))


def _shares(argument: object, result: object) -> bool:
    return not set(storages(argument)).isdisjoint(storages(result))


def _result(node: fx.Node, given: Mapping[fx.Node, Any]) -> Any:
    """The value of `node` when its inputs are `given`."""
    if node.op != "call_module" and not isinstance(node.target, internals.HigherOrderOperator):
        return evaluate(node, *fx.map_arg((node.args, node.kwargs), given.__getitem__))
    # These cannot be run here. Their inputs are pinned, so only a view's storage can have moved.
    moved = {
        internals.storage(old): (old, new)
        for x, value in given.items()
        for old, new in zip(tensors_in(value_of(x)), tensors_in(value), strict=True)
    }

    def rebased(view: torch.Tensor) -> torch.Tensor:
        if internals.storage(view) not in moved:
            return view
        old, new = moved[internals.storage(view)]
        offset = view.storage_offset() - old.storage_offset() + new.storage_offset()
        return new.as_strided(view.shape, view.stride(), offset)

    return internals.pytree.tree_map_only(torch.Tensor, rebased, value_of(node))


def _check(term: Term, value: Any) -> None:
    if term.dtype is not None:
        found = (product(shape_of(value)), value.dtype, value.device)
        if found[1:] != term.facts[1:3] or not are_equal(found[0], term.numel):
            raise AssertionError(f"{term.op} gave {found}, not {term.facts[:3]}")
