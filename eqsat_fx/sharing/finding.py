"""Finds the copies of a layer in Dynamo's graph, by structure alone.

A layer is a stretch of nodes that repeats back to back, and hands a value from copy to copy.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.describing import operator_name
from eqsat_fx.fx.effects import has_effect, reads_storage, writes
from eqsat_fx.fx.regions import modes_before
from eqsat_fx.fx.tracing import Tracer
from eqsat_fx.fx.values import value_of
from eqsat_fx.internals.regions import takes_token
from eqsat_fx.rewrites.terms.sizes import Size
from eqsat_fx.rewrites.terms.tensors import is_plain, storages, tensors_in
from eqsat_fx.rewrites.tracing import Trace
from eqsat_fx.sharing.calls import Part, described
from eqsat_fx.sharing.periods import Stretch, stretches
from eqsat_fx.sharing.sizes import is_arithmetic, is_scalar
from eqsat_fx.walk import reached

LEAST_COPIES = 3
_LINEAR = ("add", "sub", "mul", "div", "neg", "clone", "copy", "_to_copy")
_ROWWISE = ("layer_norm", "group_norm", "rms_norm", "softmax", "max_pool")


class Copy(NamedTuple):
    part: Part
    members: list[fx.Node]
    last: fx.Node
    """Of its stretch, in which some nodes that are no members may stay."""
    key: Hashable


def steps_of(graph: fx.Graph) -> list[fx.Node]:
    return [x for x in graph.nodes if x.op.startswith("call") and not is_arithmetic(x)]


def repeats(steps: Sequence[fx.Node]) -> list[Stretch]:
    """Numbers among the arguments do not count yet: a recurrence reads `x[t]`."""
    tokens = [(x.op, x.target, described(value_of(x)), "recompute" in x.meta) for x in steps]
    return stretches(tokens, LEAST_COPIES)


def needs_token(node: fx.Node, trace: Trace | None) -> bool:
    return any(takes_token(x.target) for x in (node, *(trace.calls if trace else ())))


def _is_view(node: fx.Node) -> bool:
    given = storages([value_of(x) for x in node.all_input_nodes])
    return not set(given).isdisjoint(storages(value_of(node)))


def _is_dense(value: object) -> bool:
    """Complex numbers too, as in a rotary embedding. The rules leave them as they are."""
    if isinstance(value, torch.Tensor) and value.is_complex() and not value.is_conj():
        value = torch.view_as_real(value.detach())
    return is_plain(value)


class Finder:
    def __init__(
        self,
        graph: fx.Graph,
        symbols: Mapping[Size, fx.Node],
        mode: internals.FakeTensorMode,
        training: bool,
    ) -> None:
        self.graph, self.symbols, self.training = graph, symbols, training
        self.trace = cache(Tracer(mode, _is_dense))
        self.steps = steps_of(graph)
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.modes = modes_before(graph)
        self.refusal: str | None = None
        """Why the first copy that cannot be shared cannot."""

    def runs(self) -> list[list[Copy]]:
        """Of copies that follow each other. Each has the key of some other."""
        taken: set[int] = set()
        found = []
        for stretch in repeats(self.steps):
            free = [i for i in range(stretch.start, stretch.stop) if i not in taken]
            if len(free) < LEAST_COPIES * stretch.period or free[-1] - free[0] >= len(free):
                continue
            starts = self._cuts(Stretch(free[0], free[-1] + 1, stretch.period))
            copies = self._copies([self.steps[i : i + stretch.period] for i in starts])
            keys = Counter(x.key for x in copies)
            shared = [x for x in copies if keys[x.key] > 1]
            if len(shared) < LEAST_COPIES <= len(copies):
                self.refusal = self.refusal or "the layers differ in a number"
            if len(shared) >= LEAST_COPIES:
                taken.update(range(starts[0], starts[-1] + stretch.period))
                found.append(shared)
        return found

    def _cuts(self, stretch: Stretch) -> range:
        """Where each copy starts: where the fewest values pass, and no law could join two."""
        start, stop, period = stretch
        window = self.steps[start : start + 3 * period]
        index = {node: i for i, node in enumerate(window)}
        passing, firm = [0] * (3 * period + 2), [0] * (3 * period + 2)
        for node, i in index.items():
            readers = [index[x] for x in node.users if index.get(x, i) - i in range(1, period + 1)]
            if readers:
                weight = 1 if isinstance(value_of(node), torch.Tensor) else period
                is_firm = len(readers) > 1 or self._is_nonlinear(node)
                for counts, step in ((passing, weight), (firm, is_firm)):
                    counts[i + 1] += step
                    counts[max(readers) + 1] -= step
        passing, firm = list(accumulate(passing)), list(accumulate(firm))

        def cost(i: int) -> tuple[int, int, bool]:
            has_residual = len(window[period + i - 1].users) > 1
            return passing[period + i], -((stop - start - i) // period), not has_residual

        offsets = [i for i in range(period) if firm[period + i] and passing[period + i] < period]
        if not offsets:
            return range(0)
        return range(start + min(offsets, key=cost), stop - period + 1, period)

    def _is_nonlinear(self, node: fx.Node) -> bool:
        is_item = node.target is operator.getitem and self.trace(node) is None
        trace = self.trace(node.all_input_nodes[0] if is_item else node)
        return any(
            any(name in str(x.target) for name in _ROWWISE)
            or (
                torch.Tag.pointwise in x.target.tags
                and x.target.overloadpacket.__name__.removesuffix("_") not in _LINEAR
            )
            for x in (trace.calls if trace else ())
        )

    def _copies(self, rows: list[list[fx.Node]]) -> list[Copy]:
        hoisted = self._hoisted(rows) if rows else set()
        copies = []
        for row in rows:
            members = [x for i, x in enumerate(row) if i not in hoisted]
            own = set(members)
            results = [x for x in members if not own.issuperset(x.users)]
            part = Part(members, results, self.symbols)
            if obstacle := self._obstacle(part, own):
                self.refusal = self.refusal or obstacle
            else:
                key = part.key(), self.modes[members[0]]
                copies.append(Copy(part, members, row[-1], key))
        return copies

    def _hoisted(self, rows: list[list[fx.Node]]) -> set[int]:
        """The places of the steps that each copy takes alone on data of its own.

        They differ in a number, as `x[t]` does, or the rules may batch them, as `x[t] @ w`. Or
        they only pass on a view, which no call could return.
        """
        place = {node: i for row in rows for i, node in enumerate(row)}
        found: set[int] = set()
        for i, column in enumerate(zip(*rows, strict=True)):
            read = [x for node in column for x in node.all_input_nodes if not is_scalar(x)]
            if any(x in place and place[x] not in found for x in read):
                continue
            spellings = {repr(fx.map_arg((x.args, dict(x.kwargs)), lambda _: "%")) for x in column}
            single = [x for x, count in Counter(read).items() if count == 1]
            is_data = len(single) >= len(rows) and all(x.op.startswith("call") for x in single)
            can_stay = all(map(self._can_stay, column, (row[0] for row in rows)))
            is_passed_on = all(place.keys().isdisjoint(x.users) and _is_view(x) for x in column)
            if (len(spellings) > 1 or is_data or is_passed_on) and can_stay:
                found.add(i)
        return found

    def _can_stay(self, node: fx.Node, first: fx.Node) -> bool:
        touched = storages([value_of(x) for x in (node, *node.all_input_nodes)])
        is_pure = not has_effect(node, self.trace(node)) and "recompute" not in node.meta
        is_alike = self.modes[node] == self.modes[first]
        return is_pure and is_alike and self.writers.keys().isdisjoint(touched)

    @cached_property
    def writers(self) -> dict[int, list[fx.Node]]:
        """The nodes that may write to each storage."""
        found = defaultdict(list)
        for node in self.steps:
            for storage in storages([value_of(x) for x in writes(node, self.trace(node))]):
                found[storage].append(node)
        return dict(found)

    @cached_property
    def _holders(self) -> Counter[int]:
        inputs = self.graph.find_nodes(op="placeholder")
        return Counter(storages([value_of(x) for x in inputs]))

    @cached_property
    def _trained(self) -> set[fx.Node]:
        """The nodes that a gradient reaches."""

        def passed_on(node: fx.Node) -> list[fx.Node]:
            read = node.all_input_nodes
            return [x for x in read if any(t.requires_grad for t in tensors_in(value_of(x)))]

        return set(reached([self.graph.output_node()], passed_on))

    def _obstacle(self, part: Part, own: set[fx.Node]) -> str | None:
        given, results = [value_of(x) for x in part.operands], [value_of(x) for x in part.results]
        if unknown := next((x for x in part.nodes if not self._is_known(x)), None):
            return f"a layer calls {operator_name(unknown)}"
        if not all(_is_dense(x) or isinstance(x, torch.SymInt) for x in given):
            return "a layer reads a value that is neither a plain tensor nor a size"
        made = storages(results)
        is_fresh = len(set(made) - set(storages(given))) == len(made)
        if not (results and is_fresh and all(map(is_plain, results))):
            return "a layer gives results that are not tensors of their own"
        trained = (x for x in part.results if self.training and value_of(x).requires_grad)
        if not self._trained.issuperset(trained):
            return "a call would give zeros where eager gives no gradient"
        is_private = all(own.issuperset(self.writers.get(x, ())) for x in made)
        if not (is_private and all(self._is_settled(x, own) for x in part.operands)):
            return "a value that a layer reads or gives is written to in place"
        return None

    def _is_settled(self, operand: fx.Node, own: set[fx.Node]) -> bool:
        """True if it is written only before the copy, or else is an input for this copy alone."""
        writers = [x for s in storages(value_of(operand)) for x in self.writers.get(s, ())]
        start = min(map(self.position.__getitem__, own)) if writers else 0
        if all(self.position[x] < start for x in writers):
            return True
        is_input = (
            operand.op == "placeholder" and self._holders[storages(value_of(operand))[0]] == 1
        )
        # torch tells a region's writes by the version, which batch norm does not advance.
        is_seen = not self.training and internals.was_written(value_of(operand))
        return is_input and is_seen and own.issuperset([*writers, *operand.users])

    def _is_known(self, node: fx.Node) -> bool:
        """True if tracing it again, inside a body, leaves out nothing that it does."""
        value, target = value_of(node), node.target
        if "unbacked_bindings" in node.meta or "c10d" in str(target):
            return False
        if target in (internals.ENTER_AUTOCAST, internals.EXIT_AUTOCAST, *internals.HARMLESS_CALLS):
            return True
        trace = self.trace(node)
        if needs_token(node, trace) or (value is None and not (trace and writes(node, trace))):
            return False
        is_operator = isinstance(target, internals.OpOverloadPacket)
        is_traced = trace is not None or is_operator or not has_effect(node, None)
        # The pairs that it reads are the same wherever its operand lies.
        is_placed = reads_storage(node, trace) and operator_name(node) != "view_as_complex"
        return is_traced and all(map(_is_dense, tensors_in(value))) and not is_placed
