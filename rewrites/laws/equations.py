"""`@eqsat_fx.rule`: a rule from two PyTorch functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, overload

import egglog
import torch
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
)

from eqsat_fx import dsl, internals
from eqsat_fx.rewrites.laws.functions import Function, blank, replacement, traced, translated
from eqsat_fx.rewrites.laws.rule import Example, Rule
from eqsat_fx.rewrites.laws.templates import Template, variables
from eqsat_fx.rewrites.laws.trials import Trials
from eqsat_fx.rewrites.refusal import Refusal, require
from eqsat_fx.rewrites.terms.indexed import Indexed
from eqsat_fx.rewrites.terms.sizes import Size, hint, normal
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.rewrites.terms.translators import Shaped
from eqsat_fx.rewrites.tracing import TRACING_ERRORS, Trace

DEFAULT_SHAPE = (6, 6)
Inputs = Sequence[Sequence[int] | torch.Tensor]
Condition = Callable[..., Any]


@overload
def rule(
    pattern: Function,
    *,
    inputs: Inputs | None = None,
    when: Condition | None = None,
    always: bool = False,
    name: str | None = None,
) -> Callable[[Function], Rule]: ...


@overload
def rule(
    pattern: egglog.RewriteOrRule,
    *,
    inputs: Inputs | None = None,
    when: Condition | None = None,
    always: bool = False,
    name: str,
) -> Rule: ...


def rule(
    pattern: Any,
    *,
    inputs: Inputs | None = None,
    when: Condition | None = None,
    always: bool = False,
    name: str | None = None,
) -> Any:
    """Declares that the decorated function equals `pattern`, and tests that on random inputs.

    Args:
        pattern: A function from tensors to one tensor. Or an egglog `rewrite` over
            `eqsat_fx.dsl.Tensor`, which holds both sides, so that there is nothing to decorate.
        inputs: An example of each argument: a tensor, or the shape of a float32 one. The functions
            always get tensors of these ranks. The default is a square matrix for each.
        when: Takes the same arguments, without their values, and says whether the rule applies.
        always: Prices the replacement at nothing, so that it is chosen wherever it applies.
        name: For reports. The default is the name of the decorated function.

    Raises:
        FalseRuleError: The two sides differ. It holds the counterexample.
    """
    if isinstance(pattern, egglog.RewriteOrRule):
        if name is None:
            raise TypeError("a rule in egglog's DSL needs name=")
        before, after, law = dsl.functions(pattern)
        return replace(_Law(name, before, after, when, always).declared(inputs), law=law)
    if not callable(pattern):
        raise TypeError(f"the pattern must be a function, not {type(pattern).__name__}")

    def declare(after: Function) -> Rule:
        if not callable(after):
            raise TypeError("@rule needs the pattern: write @rule(pattern) above the replacement")
        return _Law(name or after.__name__, pattern, after, when, always).declared(inputs)

    return declare


@dataclass(frozen=True)
class _Law:
    name: str
    before: Function
    after: Function
    when: Condition | None
    always: bool
    has_backward: bool = True

    def declared(self, inputs: Inputs | None) -> Rule:
        examples = self._examples(inputs)
        expected = self.before(*(x.clone() for x in examples))
        if not isinstance(expected, torch.Tensor):
            kind = type(expected).__name__
            raise TypeError(f"the pattern of rule {self.name} must give one tensor, not a {kind}")
        arguments = variables(examples)
        template = self._template(arguments)
        self._check_condition(arguments)
        trials = Trials(self.name, self.before, self.after, self.when)
        gradients = trials.run(examples, template.dims)
        try:
            replacement(self.after, arguments, self.name, self.always)
        except Refusal as refusal:
            raise ValueError(f"the replacement of {self.name} cannot be used: {refusal}") from None
        law = replace(self, has_backward=gradients != "missing")

        def compiled(spelling: Template) -> Rule:
            return Rule(
                name=self.name,
                family="user",
                phase="recognise",
                law=" = ".join(_formula(traced(f, arguments)) for f in (self.before, self.after)),
                example=Example(self.before, *(x.shape for x in examples)),
                patterns=(spelling.pattern,),
                apply=lambda *matched: law.applied(spelling, matched),
                keeps_gradients=gradients != "different",
            )

        return replace(compiled(template), variants=tuple(map(compiled, self._lowered(arguments))))

    def applied(self, template: Template, matched: Sequence[Term]) -> Term:
        needs_backward = matched[0].requires_grad
        require(self.has_backward or not needs_backward, "the replacement has no backward")
        for arguments, axes, root in template.bindings(matched):
            if self._holds_for(arguments):
                result = replacement(self.after, arguments, self.name, self.always).term
                require(result.facts[:3] == root.term.facts[:3], "the replacement has another type")
                return Indexed(result, axes).arranged(root.axes)
        raise Refusal("its condition is false")

    def _examples(self, inputs: Inputs | None) -> list[torch.Tensor]:
        if inputs is None:
            parameters = inspect.signature(self.after).parameters.values()
            inputs = [DEFAULT_SHAPE for p in parameters if p.default is p.empty]
        if not inputs or not all(isinstance(x, torch.Tensor | tuple | list) for x in inputs):
            raise TypeError(f"inputs must list a tensor or a shape for each argument: {inputs!r}")
        return [x.detach() if isinstance(x, torch.Tensor) else torch.ones(x) for x in inputs]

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
            if _formula(plain) == _formula(lowered):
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
            return thread.submit(self._probe, arguments, sizes).result()

    def _probe(self, arguments: Sequence[Shaped], hints: Mapping[Size, int]) -> bool:
        shape_env = ShapeEnv()
        mode = internals.FakeTensorMode(shape_env=shape_env)
        dynamic: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
        sizes: dict[Size, Any] = {}
        for size, value in hints.items():
            like = torch.empty(value, device="meta")
            sizes[size] = mode.from_tensor(like, symbolic_context=dynamic).size(0)
        with mode:
            tensors = [blank(x.term, [sizes.get(s, s) for s in x.shape]) for x in arguments]
            holds = bool(self.when(*tensors)) if self.when else True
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
        except Refusal:
            return f"the optimizer does not look inside {call.target}"
    return None


def _formula(trace: Trace) -> str:
    """The traced operators as one expression, in which the arguments are a, b and so on."""
    texts = {id(x): chr(ord("a") + i) for i, x in enumerate(trace.inputs)}

    def spelled(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spelled, value))}]"
        return texts.get(id(value), "?") if isinstance(value, torch.Tensor) else str(value)

    for call in trace.calls:
        text = f"{call.target.overloadpacket.__name__}({spelled(call.args)[1:-1]})"
        text = text if len(text) <= 200 else f"{text[:199]}…"
        if isinstance(call.result, list | tuple):
            texts.update((id(x), f"{text}[{i}]") for i, x in enumerate(call.result))
        else:
            texts[id(call.result)] = text
    return spelled(trace.result)
