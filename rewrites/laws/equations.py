"""`@eqsat_fx.rule`: a rule from two PyTorch functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, TypedDict, Unpack, overload

import egglog
import torch
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
)

from eqsat_fx import dsl, internals
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import Refusal, require, where, worth
from eqsat_fx.rewrites.laws.formulas import formula
from eqsat_fx.rewrites.laws.functions import (
    Function,
    InFloat32,
    blank,
    is_one_kernel,
    once,
    replacement,
    traced,
    translated,
)
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.numbers import Given, is_number
from eqsat_fx.rewrites.laws.rule import Example, Family, Rule, Traits
from eqsat_fx.rewrites.laws.templates import Binding, Template, absorbed, variables
from eqsat_fx.rewrites.laws.trials import Trials
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.patterns import Pattern
from eqsat_fx.rewrites.terms.sizes import Size, hint, normal
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.rewrites.terms.translators import Shaped
from eqsat_fx.rewrites.tracing import TRACING_ERRORS, Trace

DEFAULT_SHAPE = (6, 6)
USER = Family("user", phase="algebra", loses=Loss.NONE)
Inputs = Sequence[Sequence[int] | torch.Tensor | float]
Condition = Callable[..., object]


class Keywords(TypedDict, total=False):
    inputs: Inputs | None
    when: Condition | None
    pays: Condition | None
    always: bool
    loses: Loss
    tolerance: float
    family: Family


@overload
def rule(
    pattern: Function, *, name: str | None = None, **keywords: Unpack[Keywords]
) -> Callable[[Function], Rule]: ...


@overload
def rule(pattern: egglog.RewriteOrRule, *, name: str, **keywords: Unpack[Keywords]) -> Rule: ...


def rule(pattern: Any, *, name: str | None = None, **keywords: Unpack[Keywords]) -> Any:
    """Declares that the decorated function equals `pattern`, and tests that on random inputs.

    Args:
        pattern: A function from tensors to one tensor. Or an egglog `rewrite` over
            `eqsat_fx.dsl.Tensor`, which holds both sides, so that there is nothing to decorate.
        inputs: An example of each argument: a tensor, the shape of a float32 one, or a number,
            which stands for any number. The functions always get tensors of these ranks. The
            default is a square matrix for each.
        when: Takes the same arguments, without their values, and says whether the law is true.
        pays: The same, for whether it is worth offering. It sees symbolic sizes as the example's.
        always: Prices the replacement at nothing, so that it is chosen wherever it applies.
        loses: How it can lose accuracy, which the optimizer then prevents.
        tolerance: Admits an approximation, whose results differ by up to this, or by this share.
        family: For a built-in rule. The test suite then tries it, and not every process.
        name: For reports. The default is the name of the decorated function.

    Raises:
        FalseRuleError: The two sides differ. It holds the counterexample.
    """
    if isinstance(pattern, egglog.RewriteOrRule):
        if name is None:
            raise TypeError("a rule in egglog's DSL needs name=")
        before, after, law = dsl.functions(pattern)
        return replace(_law(name, before, after, **keywords).declared(), law=law)
    if not callable(pattern):
        raise TypeError(f"the pattern must be a function, not {type(pattern).__name__}")

    def declare(after: Function) -> Rule:
        if not callable(after):
            raise TypeError("@rule needs the pattern: write @rule(pattern) above the replacement")
        return _law(name or after.__name__, pattern, after, **keywords).declared()

    return declare


def _law(name: str, before: Function, after: Function, **keywords: Unpack[Keywords]) -> "_Law":
    given: dict[str, Any] = dict(keywords)
    if (inputs := given.pop("inputs", None)) is None:
        parameters = inspect.signature(after).parameters.values()
        inputs = [DEFAULT_SHAPE for p in parameters if p.default is p.empty]
    tensors = [x for x in inputs if not is_number(x)]
    if not tensors or not all(isinstance(x, torch.Tensor | tuple | list) for x in tensors):
        raise TypeError(f"inputs must list a tensor or a shape for each argument: {inputs!r}")
    places = tuple(i for i, x in enumerate(inputs) if is_number(x))
    numbers = tuple(inputs[i] for i in places)
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"the numbers among the inputs of rule {name} must differ: {numbers}")
    if not (is_number(tolerance := given.get("tolerance", 0)) and 0 <= tolerance < 1):
        raise ValueError(f"tolerance must be a number from 0 up to 1, not {tolerance!r}")
    for key in ("when", "pays"):
        given[key] = given.get(key) and Given(given[key], places, numbers)
    examples = [x.detach() if isinstance(x, torch.Tensor) else torch.ones(x) for x in tensors]
    return _Law(
        name, Given(before, places, numbers), Given(after, places, numbers), examples, **given
    )


@dataclass(frozen=True, eq=False)
class _Law:
    name: str
    before: Given
    after: Given
    examples: list[torch.Tensor]
    when: Given | None = None
    pays: Given | None = None
    always: bool = False
    loses: Loss | None = None
    tolerance: float = 0
    family: Family = USER
    has_backward: bool = True

    def at(self, numbers: Sequence[float]) -> "_Law":
        functions = {key: getattr(self, key) for key in ("before", "after", "when", "pays")}
        return replace(self, **{key: f.at(numbers) for key, f in functions.items() if f})

    def declared(self) -> Rule:
        arguments = variables(self.examples)
        with setting.applied(setting.Setting(foreign=None)):
            if self.family is USER:
                return self._tried(arguments)
            return self._compiled(self._template(arguments), arguments, {})

    def _tried(self, arguments: list[Shaped]) -> Rule:
        expected = self.before(*(x.clone() for x in self.examples))
        if not isinstance(expected, torch.Tensor):
            kind = type(expected).__name__
            raise TypeError(f"the pattern of rule {self.name} must give one tensor, not a {kind}")
        template = self._template(arguments)
        self._check_condition(arguments)
        trials = Trials(self.name, self.before, self.after, self.when, self.tolerance)
        gradients = trials.run(self.examples, template.dims)
        try:
            replacement(self.after, arguments, self.name, self.always)
        except Refusal as refusal:
            raise ValueError(f"the replacement of {self.name} cannot be used: {refusal}") from None
        law = replace(self, has_backward=gradients != "missing")
        traits = Traits(keeps_gradients=gradients != "different")
        rules = [law._compiled(x, arguments, traits) for x in (template, *self._lowered(arguments))]
        # From its root alone, a pattern is matched through casts, and says where it misses.
        roots = [replace(x, patterns=(Pattern(x.patterns[0].tags),)) for x in rules]
        return replace(rules[0], variants=(*rules[1:], *roots))

    def _compiled(self, template: Template, arguments: list[Shaped], traits: Traits) -> Rule:
        names = list(inspect.signature(self.after.function).parameters)
        numbers = {n: names[i] for i, n in zip(self.after.places, self.after.numbers) if names[i:]}
        names = [name for name in names if name not in numbers.values()]
        sides = (formula(traced(f, arguments), names, numbers) for f in (self.before, self.after))
        traits = traits if self.loses is None else traits | Traits(loses=self.loses)
        return Rule(
            name=self.name,
            family=self.family.name,
            law=(" ≈ " if self.tolerance else " = ").join(sides),
            example=Example(self.before, *(x.shape for x in arguments)),
            patterns=(template.pattern,),
            apply=wraps(self.after.function)(lambda *matched: self._applied(template, matched)),
            foreign=template.foreign,
            tolerance=self.tolerance,
            **self.family.with_traits(traits),
        )

    def _applied(self, template: Template, matched: Sequence[Term]) -> Term:
        for binding in template.bindings(matched):
            where(
                self.has_backward or not matched[0].requires_grad, "the replacement has no backward"
            )
            law = self.at(binding.numbers) if binding.numbers else self
            if law._holds_for(binding.arguments):
                worth(law._pays_for(binding.arguments), "it would not pay here")
                result, root = law._replacement(binding), binding.root
                where(result.facts[:3] == root.term.facts[:3], "the replacement has another type")
                return absorbed(Indexed(result, binding.result)).arranged(root.axes)
        raise Refusal("its condition is false")

    def _replacement(self, binding: Binding) -> Term:
        """It computes in float32 where the program does."""
        is_kept = not binding.is_wider or is_one_kernel(self.after, binding.arguments)
        function = self.after if is_kept else InFloat32(self.after, binding.root.dtype)
        return replacement(function, binding.arguments, self.name, self.always).term

    def _pays_for(self, arguments: Sequence[Shaped]) -> bool:
        def ask(pays: Condition) -> bool:
            with internals.FakeTensorMode():
                tensors = (blank(x.term, list(map(hint, x.shape))) for x in arguments)
                return bool(pays(*map(_as_seen, tensors, arguments)))

        return not self.pays or once(self.pays, arguments, partial(ask, self.pays))

    def _template(self, arguments: list[Shaped]) -> Template:
        try:
            return Template(self.before, arguments, None)
        except Refusal as refusal:
            reason = _culprit(self.before, arguments) or refusal
            raise ValueError(f"the pattern of {self.name} cannot be matched: {reason}") from None

    def _check_condition(self, arguments: list[Shaped]) -> None:
        try:
            holds = self._holds_for(arguments)
        except GuardOnDataDependentSymNode:
            raise ValueError(
                f"the condition of rule {self.name} may read the shapes, dtypes and devices of "
                "its arguments, but not their values"
            ) from None
        if not holds:
            raise ValueError(f"the condition of rule {self.name} is false for its own inputs")

    def _lowered(self, arguments: list[Shaped]) -> list[Template]:
        """The pattern as the backend's second stage sees it, if Inductor spells it differently."""
        table = internals.inductor_decompositions()
        try:
            plain, lowered = (traced(self.before, arguments, x) for x in (None, table))
            if formula(plain) == formula(lowered):
                return []
            return [Template(self.before, arguments, table)]
        except Refusal:
            return []

    def _holds_for(self, arguments: Sequence[Shaped]) -> bool:
        """Asks the condition. Refuses if it, or either side, branches on a symbolic size."""
        sizes = {s: hint(s) for x in arguments for s in x.shape if type(s) is not int}
        if not (sizes or self.when):
            return True
        # The engine's thread records no guards, and a guard is how a branch shows.
        with ThreadPoolExecutor(1) as thread:
            key = self.when, self.before, self.after, *(x.term.requires_grad for x in arguments)
            probe = partial(self._probe, arguments, sizes, copy_context())
            return once(key, arguments, lambda: thread.submit(probe).result())

    def _probe(
        self, arguments: Sequence[Shaped], hints: Mapping[Size, int], caller: Context
    ) -> bool:
        shape_env = ShapeEnv()
        mode = internals.FakeTensorMode(shape_env=shape_env)
        dynamic: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
        sizes: dict[Size, int | torch.SymInt] = {}
        for size, value in hints.items():
            like = torch.empty(value, device="meta")
            sizes[size] = mode.from_tensor(like, symbolic_context=dynamic).size(0)
        with mode:
            tensors = [blank(x.term, [sizes.get(s, s) for s in x.shape]) for x in arguments]
            holds = not self.when or bool(caller.run(self.when, *map(_as_seen, tensors, arguments)))
            if holds and sizes:
                try:
                    self.before(*tensors)
                    self.after(*tensors)
                except TRACING_ERRORS as error:
                    raise Refusal("it cannot be traced on symbolic sizes") from error
        fixed = any(type(normal(size)) is int for size in sizes.values())
        require(not (shape_env.guards or fixed), "it depends on the value of a symbolic size")
        return holds


def _culprit(function: Function, arguments: list[Shaped]) -> str | None:
    """Names the first operator of `function` that has no terms."""
    try:
        trace = traced(function, arguments)
    except Refusal:
        return None
    for count, call in enumerate(trace.calls, 1):
        try:
            translated(Trace(trace.inputs, trace.calls[:count], trace.inputs[0]), arguments)
        except Refusal as refusal:
            return f"a pattern cannot hold this call of {call.target}, as {refusal}"
    return None


def _as_seen(tensor: torch.Tensor, argument: Shaped) -> torch.Tensor:
    """What a condition is given. The two sides may write to theirs, so those need no gradient."""
    return tensor.detach().requires_grad_(argument.term.requires_grad)
