"""Lines up the pointwise e-nodes that follow a contraction as the steps of one epilogue."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from eqsat_fx.kernels.epilogues import (
    ARITY,
    FLOATS,
    PARAMETRIC,
    Epilogue,
    Step,
    fits_float32,
)
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.operators.constants import number
from eqsat_fx.rewrites.operators.contraction import Contract, plan
from eqsat_fx.rewrites.operators.native_convolution import is_on_images, unfolded
from eqsat_fx.rewrites.operators.pointwise import Argument, Pointwise, arguments
from eqsat_fx.rewrites.operators.reductions import Reduce, Rowwise
from eqsat_fx.rewrites.operators.slices import Slice
from eqsat_fx.rewrites.terms.axes import among, leaves, unify
from eqsat_fx.rewrites.terms.indexed import Indexed, Structured, View, opened, source
from eqsat_fx.rewrites.terms.sizes import counts_in
from eqsat_fx.rewrites.terms.term import Term

MAX_STEPS = 48


def readers_of(terms: Iterable[Term]) -> dict[Term, list[Term]]:
    readers = defaultdict(list)
    for term in sorted(terms, key=lambda term: term.number):
        for operand in dict.fromkeys(term.operands):
            readers[operand].append(term)
    return readers


class Chain:
    """A convolution, a contraction or two that differ in one operand, and what follows."""

    def __init__(self, products: Sequence[Term], readers: dict[Term, list[Term]]) -> None:
        first, last = products[0], products[-1]
        self.unfolded = unfolded(first) if is_on_images(first) else None
        if self.unfolded:
            self.x, w, self.plan, result, *_ = self.unfolded
            self.weights = [w]
        else:
            shared = int(not first.operands[0].equals(last.operands[0]))
            _, operands, axes, over = opened(first)
            self.x, w = operands[shared], operands[1 - shared]
            self.weights = [Indexed(product.operands[1 - shared], w.axes) for product in products]
            self.plan, result = plan(self.x.axes, w.axes, over), leaves(axes)
        self.products, self.readers = products, readers
        self.values = {f"p{i}": Indexed(p.eclass, result) for i, p in enumerate(products)}
        self.names = {x.term: name for name, x in self.values.items()}
        self.steps: dict[str, tuple[str, list[str | float | Indexed]]] = {}
        """The function and arguments of each value: names, numbers and extra operands."""
        self.running_sums: set[str] = set()
        """Values that a later product's epilogue adds to, so that the products never all wait."""
        pending = [product.eclass for product in products]
        for value in pending:
            for reader in readers.get(value, ()):
                if isinstance(reader.op, Pointwise) and reader.eclass not in self.names:
                    try:
                        self._extend(reader)
                    except Refusal:
                        continue
                    pending.append(reader.eclass)

    def _extend(self, term: Term) -> None:
        require(len(self.steps) < MAX_STEPS, "the chain is too long")
        require(term.numel == self.products[0].numel, "the step broadcasts the product")
        require(term.facts.backward == self.products[0].facts.backward, "it is another pass")
        f = opened(term)
        function, values = _function(term.having(Pointwise).op, arguments(f))
        require(term.dtype in FLOATS or function == "positive", "the result is not a float")
        inner = next(x for x in f.operands if x.term in self.names)
        unify(self.values[self.names[inner.term]].axes, inner.axes)
        so_far = self.names[inner.term]
        if function == "add" and any(map(self._is_later_image, values)):
            self.running_sums.add(so_far)
        given = [self._argument(value) for value in values]
        tensors = [i for i, x in enumerate(given) if not isinstance(x, float)]
        require(function not in PARAMETRIC or tensors == [0], "a parameter is a tensor")
        require(function != "where" or tensors[0] == 0, "the condition is a constant")
        if function == "add" and any(map(self._is_sibling, given)) and self._is_sum(so_far):
            self.running_sums.add(so_far)
            raise Refusal("the other product can add itself")
        name = self.names[term.eclass] = f"t{len(self.steps)}"
        self.values[name] = Indexed(term.eclass, f.result)
        self.steps[name] = function, given

    def _is_sum(self, name: str) -> bool:
        """True if a whole tensor was just added, and not a bias."""
        function, given = self.steps.get(name, ("", []))
        sizes = [x.term.numel for x in given if isinstance(x, Indexed)]
        return function == "add" and sizes == [self.products[0].numel]

    def _is_later_image(self, x: Argument) -> bool:
        """As at the end of a shortcut. A loop before that sum would put the channels first."""
        if not self.unfolded or not isinstance(x, Indexed) or x.term in self.names:
            return False
        return x.term.facts.depth > self.products[0].facts.depth

    def _is_sibling(self, x: str | float | Indexed) -> bool:
        """True for another product of this size and this pass."""
        if not isinstance(x, Indexed):
            return False
        other, own = source(x.term), self.products[0]
        is_alike = other.numel == own.numel and other.facts.backward == own.facts.backward
        return is_alike and isinstance(other.op, Contract)

    def _argument(self, x: Argument) -> str | float | Indexed:
        known = number(x)
        if not isinstance(x, Indexed) or known == 0 or (known and x.dtype == torch.float32):
            require(known is not None and fits_float32(known), "a number is symbolic or extreme")
            assert known is not None
            return float(known)
        if name := self.names.get(x.term):
            require(x.axes == self.values[name].axes, "the value is read in another order")
            return name
        product = self.products[0]
        require(x.dtype in (*FLOATS, torch.bool), "an operand has an unusual dtype")
        require(x.term.device == product.device, "an operand is on another device")
        for group in self.plan[:3]:
            require(among(group, x.axes) in ([], leaves(group)), "an operand needs a copy")
        require(self._comes_first(x.term), "an operand may depend on the product")
        written = source(x.term)
        is_saved = written.facts.backward != product.facts.backward
        require(not (is_saved and written.op.fusible), "Inductor would recompute it in the loop")
        return x

    def _comes_first(self, term: Term) -> bool:
        depth = self.products[0].facts.depth
        seen, pending = set(), [term]
        while pending:
            x = pending.pop()
            if x.facts.depth > depth or x in self.names:
                return False
            if x.facts.depth == depth and x not in seen:
                seen.add(x)
                pending += x.definition.operands
        return True

    def exits(self) -> list[str]:
        """The values that must be in memory whatever Inductor fuses."""
        return [
            name
            for name, x in self.values.items()
            if x.dtype in FLOATS
            and (
                name in self.running_sums
                or any(self._needs(reader, x.term) for reader in self.readers.get(x.term, ()))
            )
        ]

    def _needs(self, reader: Term, value: Term) -> bool:
        """True if `reader` returns the value, or reads it in the same pass other than in a loop."""
        if reader.eclass in self.names or _is_translated(reader):
            return False
        # A value that a rule made up is worth a store only as one of the program's, rearranged or
        # with its live rows packed.
        is_wanted = value.op.name == "original" or isinstance(reader.op, View | Slice)
        is_wanted |= bool(counts_in([value.numel]))
        in_pass = reader.dtype is None or reader.facts.backward == self.products[0].facts.backward
        is_loop = isinstance(reader.op, Pointwise | Reduce | Rowwise) and not reader.op.library
        return is_wanted and in_pass and not is_loop

    def behind(self, name: str) -> set[str]:
        """The values that `name` is computed from."""
        found = {name}
        for later in reversed(self.steps):
            if later in found:
                found.update(x for x in self.steps[later][1] if isinstance(x, str))
        return found - {name}

    def epilogue(self) -> tuple[Epilogue, list[Indexed], dict[str, Indexed]]:
        """The steps up to the last exits, which it stores; its extras; all that it could store."""
        exits = self.exits()
        earlier = {x for name in exits for x in self.behind(name)}
        results = [name for name in exits if name in self.steps and name not in earlier]
        require(results, "no step follows that a kernel can take")
        kept = [name for name in self.values if name in earlier or name in results]
        # Names follow the order of the steps alone, so that repeated layers share a kernel.
        names = {name: name for name in self.values if name not in self.steps}
        extras: list[Indexed] = []
        steps: dict[str, Step] = {}

        def spelled(x: str | float | Indexed) -> str | float:
            if not isinstance(x, Indexed):
                return names[x] if isinstance(x, str) else x
            if not any(map(x.equals, extras)):
                extras.append(x)
            return f"e{next(i for i, known in enumerate(extras) if known.equals(x))}"

        for name in filter(self.steps.__contains__, kept):
            (function, given), names[name] = self.steps[name], f"t{len(steps)}"
            steps[names[name]] = Step(function, self.values[name].dtype, tuple(map(spelled, given)))
        epilogue = Epilogue(steps, tuple(names[name] for name in results))
        # A loop recomputes any other value from these for less than it costs to store and load.
        storable = {
            names[name]: self.values[name]
            for name in kept
            if name in exits or name not in self.steps or names[name] in epilogue.checkpoints
        }
        return epilogue, extras, storable


def _is_translated(term: Term) -> bool:
    """True for a node as written whose terms are among the readers too, and speak for it."""
    parts = [part for part in getattr(term.op, "parts", ()) if part.operands]
    return bool(parts) and all(isinstance(part.op, Structured) for part in parts)


def _function(op: Pointwise, values: list[Argument]) -> tuple[str, list[Argument]]:
    """The epilogue's name for a pointwise operator, and the arguments that go with it."""
    match op.name, values[1:], dict(op.keywords):
        case "gelu", [], {"approximate": "tanh"}:
            return "gelu_tanh", values
        case "gelu" | "cast", [], _:
            return op.name, values
        case "pow", [2 | 3 as exponent], _:
            return "square" if exponent == 2 else "cube", values[:1]
        case "gt", [0], _:
            return "positive", values[:1]
        case "clamp", [int() | float() as low, None], _:
            return "clamp_min", [values[0], low]
        case "clamp", [None, int() | float() as high], _:
            return "clamp_max", [values[0], high]
    require(ARITY.get(op.name) == len(values) and not op.keywords, "no kernel has the function")
    return op.name, values
