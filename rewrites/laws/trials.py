"""Tests a user's rule on random inputs."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch

from eqsat_fx.rewrites.laws.numbers import Given
from eqsat_fx.rewrites.terms.axes import Axes, leaves
from eqsat_fx.rewrites.terms.tensors import type_name
from eqsat_fx.rewrites.tracing import TRACING_ERRORS

TOLERANCE = {8: 1e-7, 4: 1e-4, 2: 3e-2}
"""By the bytes in an element. Relative to the element, or to a typical one if that is more."""

Gradients = Literal["equal", "different", "missing"]

_DRAWS: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda x: x,
    lambda x: x.abs() + 0.1,
    lambda x: x * 5,
    lambda x: x / 20,
    lambda x: x.round(),
]
"""From a normal sample: as it is, positive, large, small, and with ties and zeros."""


class FalseRuleError(ValueError):
    """The two sides of a rule differ on `inputs`."""

    def __init__(self, message: str, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__(message)
        self.inputs = tuple(x.detach() for x in inputs)


class Trials:
    def __init__(
        self, name: str, before: Given, after: Given, when: Given | None, tolerance: float
    ) -> None:
        self.name, self.before, self.after, self.when = name, before, after, when
        self.tolerance = tolerance
        self.generator = torch.Generator().manual_seed(0)

    def run(self, examples: Sequence[torch.Tensor], dims: Sequence[Axes]) -> Gradients:
        """Raises unless the values agree, on the examples' sizes and on others along `dims`."""
        tested = []
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            own, numbers = [list(x.shape) for x in examples], self.before.numbers
            cases = [(shapes, numbers) for shapes in (own, *_resized(dims))]
            for shapes, values in (*cases, *((own, others) for others in _varied(numbers))):
                self.before, self.after = self.before.at(values), self.after.at(values)
                self.when = self.when and self.when.at(values)
                for draw in _DRAWS:
                    inputs = [self._sample(x, shape, draw) for x, shape in zip(examples, shapes)]
                    if not self.when or self.when(*inputs):
                        # At a tie or a kink, either subgradient is right.
                        tested.append(self._compare(inputs, smooth=draw is not _DRAWS[-1]))
        if not any(tested):
            raise ValueError(f"the pattern of rule {self.name} gave no finite value to test with")
        return (
            "different" if "different" in tested else "missing" if "missing" in tested else "equal"
        )

    def _sample(
        self, like: torch.Tensor, shape: Sequence[int], draw: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        if like.is_floating_point():
            values = draw(torch.randn(shape, generator=self.generator)).to(like.device, like.dtype)
            return values.requires_grad_()
        # An index must stay in range, so these are drawn from the example's own elements.
        picks = torch.randint(like.numel(), shape, generator=self.generator)
        return like.flatten()[picks.to(like.device)]

    def _compare(self, inputs: list[torch.Tensor], smooth: bool) -> Gradients | None:
        """None if the pattern has nothing to say on these inputs."""
        try:
            expected = self.before(*(x.clone() for x in inputs))
        except TRACING_ERRORS:
            return None
        given = [x.clone() for x in inputs]
        try:
            found = self.after(*given)
        except TRACING_ERRORS as error:
            raise self._false(f"the replacement raises {error!r}", inputs) from error
        if not all(map(torch.equal, given, inputs)):
            raise self._false("the replacement writes to an argument", inputs)
        if type_name(found) != type_name(expected) or found.device != expected.device:
            kinds = type_name(expected), type_name(found) or type(found).__name__
            raise self._false("the pattern gives {} and the replacement {}".format(*kinds), inputs)
        if wrong := self._mismatches(expected, found).nonzero().tolist():
            values = (x[tuple(wrong[0])].item() for x in (expected, found))
            sides = "the pattern gives {:.6g} and the replacement {:.6g}".format(*values)
            raise self._false(f"at {wrong[0]}, {sides}", inputs)
        if not expected.isfinite().any():
            return None
        return self._gradients(expected, found, inputs) if smooth else "equal"

    def _gradients(
        self, expected: torch.Tensor, found: torch.Tensor, inputs: list[torch.Tensor]
    ) -> Gradients:
        if not (expected.requires_grad and found.requires_grad):
            return "equal" if expected.requires_grad == found.requires_grad else "different"
        floats = [x for x in inputs if x.requires_grad]
        seed = torch.randn(expected.shape, generator=self.generator).to(expected)
        try:
            wanted = torch.autograd.grad(expected, floats, seed, materialize_grads=True)
            got = torch.autograd.grad(found, floats, seed, materialize_grads=True)
        except RuntimeError:
            return "missing"
        agree = not any(self._mismatches(a, b).any() for a, b in zip(wanted, got, strict=True))
        return "equal" if agree else "different"

    def _mismatches(self, expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
        wrong = mismatches(expected, found)
        if self.tolerance and expected.is_floating_point():
            wrong &= ~torch.isclose(found, expected, rtol=self.tolerance, atol=self.tolerance)
        return wrong

    def _false(self, what: str, inputs: list[torch.Tensor]) -> FalseRuleError:
        shown = "\n".join(f"  {type_name(x)} {_listed(x)}" for x in inputs)
        shown += "".join(f"\n  {n}" for n in self.before.numbers)
        return FalseRuleError(
            f"rule {self.name} is false: {what}, for the inputs\n{shown}\n"
            "If it holds for some sizes or dtypes only, say which with when=. If it is an "
            "approximation, give tolerance=.",
            inputs,
        )


def _varied(numbers: Sequence[float]) -> Iterator[tuple[float, ...]]:
    for i, n in enumerate(numbers):
        for other in (n + 1, 2 * n + 3, -n, *[n / 7, 0.37] * isinstance(n, float)):
            yield (*numbers[:i], other, *numbers[i + 1 :])


def _resized(dims: Sequence[Axes]) -> Iterator[list[list[int]]]:
    """Other shapes, in which dimensions that the pattern lines up are still equal."""
    choice = random.Random(0)
    axes = list(dict.fromkeys(leaves(itertools.chain(*dims))))
    trials = [{axis: 1 if axis is one else axis.size for axis in axes} for one in axes]
    trials += [{axis: axis.size + (axis is one) for axis in axes} for one in axes]
    trials += [{axis: axis.size * choice.randint(1, 3) for axis in axes} for _ in range(2)]
    for sizes in trials:
        yield [
            [math.prod(sizes[axis] for axis in leaves([dim])) for dim in shape] for shape in dims
        ]


def mismatches(expected: torch.Tensor, found: torch.Tensor, tolerance: float = 0) -> torch.Tensor:
    """Where the pattern overflows or is undefined, the replacement may give anything."""
    if not expected.is_floating_point():
        return expected != found
    finite, tolerance = expected.isfinite(), tolerance or TOLERANCE[max(expected.dtype.itemsize, 2)]
    expected, found = expected.detach().double(), found.detach().double()
    typical = expected[finite].abs().mean().clamp(max=1e3).nan_to_num().item()
    floor = max(tolerance * typical, tolerance / 100)
    return finite & ~torch.isclose(found, expected, rtol=tolerance, atol=floor)


def _listed(x: torch.Tensor, most: int = 12) -> str:
    values = [f"{value:.4g}" for value in x.flatten()[:most].tolist()]
    return f"[{', '.join(values)}{', ...' * (x.numel() > most)}]"
