"""Runs a program, and tells a difference between its sides from rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from eqsat_fx.checks.operands import GENERATOR, Draw, drawing, draws
from eqsat_fx.checks.program import Call, NewSideError, Program, Value
from eqsat_fx.checks.sizes import UncheckableError
from eqsat_fx.checks.stand_ins import STAND_INS
from eqsat_fx.rewrites.laws.trials import TOLERANCE, mismatches
from eqsat_fx.rewrites.terms.tensors import tensors_in
from eqsat_fx.rewrites.tracing import TRACING_ERRORS

_NOISE_MARGIN = 4
"""A fault is so many times larger than the program's own rounding error."""
_MASKING = 1e3
"""Rounding in a value past this, which may be a mask, says nothing about the others."""


@dataclass(frozen=True)
class Difference:
    what: str
    program: Program | None = None
    """None if the new side could not even be traced."""
    draw: Draw = Draw(True)  # noqa: RUF009
    result: int = 0
    """Counts the outputs, then the gradients."""
    operands: Sequence[Tensor] = ()


class _Run(NamedTuple):
    operands: list[Tensor]
    expected: list[Tensor]
    found: list[Tensor]
    """The outputs, then the gradients."""
    is_tame: Callable[[], bool]
    """False if the old side met a NaN or overflowed, which the new side may then spread."""


def difference(program: Program, charge: Callable[[], None]) -> Difference | None:
    """None if the sides agree. `charge` is called for each run."""
    for want, got in zip(program.expected, program.found, strict=True):
        if want.dtype != got.dtype:
            return Difference(f"gives {got.dtype}, not {want.dtype}", program)
    agreed, reason = False, "no random operands suit it"
    choices = draws(program)
    for draw in choices:

        def run(least: torch.dtype | None, draw: Draw = draw) -> _Run:
            charge()
            return _run(program, draw, least)

        try:
            single = run(torch.float32)
            if any(x.any() for x in _wrong(single, TOLERANCE[4])):
                if found := _confirmed(program, draw, run(None), run(torch.float64)):
                    return found
            if all(x.isfinite().all() for x in single.expected):
                return None
            agreed |= all(x.isfinite().any() or not x.numel() for x in single.expected)
        except NewSideError as error:
            if draw is not choices[-1] and _reads_other_integers(program):
                continue
            if not _raises_as_written(program, draw):
                raise UncheckableError("it cannot be run in a wider dtype") from error
            return Difference(str(error), program, draw)
        except TRACING_ERRORS:
            continue
    if not agreed:
        raise UncheckableError(reason)
    return None


def _reads_other_integers(program: Program) -> bool:
    """An index of a neighbouring rewrite: the old side does not show how far it may reach."""
    read = {x for call in program.old for x in call.inputs}
    return any(not x.dtype.is_floating_point and x not in read for x in program.operands)


def _raises_as_written(program: Program, draw: Draw) -> bool:
    try:
        _run(program, draw, None)
    except NewSideError:
        return True
    except TRACING_ERRORS:
        pass
    return False


def _wrong(run: _Run, tolerance: float) -> list[Tensor]:
    pairs = list(zip(run.expected, run.found, strict=True))
    wrong = [mismatches(want, got, tolerance) for want, got in pairs]
    if any(x.any() for x in wrong) and not run.is_tame():
        return [x & got.isfinite() for x, (_, got) in zip(wrong, pairs, strict=True)]
    return wrong


def _confirmed(program: Program, draw: Draw, written: _Run, double: _Run) -> Difference | None:
    """Rounding goes away in float64. What only shows there is a rule's use of rounding."""
    dtypes = {x.dtype for call in program.calls for x in (*call.inputs, *call.results)}
    width = min((x.itemsize for x in dtypes if x.is_floating_point), default=4)
    tolerance = TOLERANCE[min(max(width, 2), 4)]
    both = zip(_wrong(written, tolerance), _wrong(double, tolerance), strict=True)
    for i, (as_written, in_double) in enumerate(both):
        exact, wrong = double.expected[i].double(), as_written & in_double
        errors = (written.expected[i].double() - exact).abs().nan_to_num(torch.inf)
        moderate = errors[(exact.abs() < _MASKING) & errors.isfinite()]
        noise = errors.clamp(min=moderate.max().item() if moderate.numel() else 0)
        wrong &= ~((double.found[i].double() - exact).abs() <= _NOISE_MARGIN * noise)
        if wrong.any():
            place = wrong.nonzero()[0].tolist()
            want, got = (x[i][tuple(place)].item() for x in (written.expected, written.found))
            what = "a result" if i < len(program.expected) else "a gradient"
            what = f"gives {got:.6g} in place of {want:.6g}, at {place} of {what}"
            return Difference(what, program, draw, i, written.operands)
    return None


def _run(program: Program, draw: Draw, least: torch.dtype | None) -> _Run:
    """Computes in at least the dtype `least`, on operands that do not depend on it."""
    machine = _Machine()
    machine.run(list(drawing(program, draw)))
    machine.least = least
    held = machine.held
    for x in program.operands:
        held[x] = held[x].to(machine.widened(x.dtype)).requires_grad_(x.requires_grad)
    operands = [held[x] for x in program.operands]
    machine.run(program.old)
    steps = [held[x] for call in program.old for x in call.results if x in held]
    expected = [held[x] for x in program.expected]
    seeds = [
        torch.randn(x.shape, generator=machine.generator).to(x.dtype) for x in program.expected
    ]
    expected += _gradients(expected, operands, seeds)
    try:
        machine.run(program.new)
        found = [held[x] for x in program.found]
        found += _gradients(found, operands, seeds)
    except TRACING_ERRORS as error:
        raise NewSideError(f"raises {error!r}") from error
    if [x.shape for x in expected] != [x.shape for x in found]:
        raise NewSideError("gives another shape")

    def is_tame() -> bool:
        return all((x < torch.inf).all() for x in (*steps, *expected) if x.is_floating_point())

    return _Run(operands, [x.detach() for x in expected], [x.detach() for x in found], is_tame)


def _gradients(outputs: list[Tensor], operands: list[Tensor], seeds: list[Tensor]) -> list[Tensor]:
    leaves = [x for x in operands if x.requires_grad]
    pairs = [(x, s.to(x.dtype)) for x, s in zip(outputs, seeds, strict=True) if x.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in leaves]
    roots, incoming = zip(*pairs, strict=True)
    return list(torch.autograd.grad(roots, leaves, incoming, True, materialize_grads=True))


class _Machine:
    def __init__(self) -> None:
        self.held: dict[Value, Tensor] = {}
        self.generator = torch.Generator().manual_seed(0)
        self.least: torch.dtype | None = None

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        is_usual = dtype.is_floating_point and dtype.itemsize > 1
        return torch.promote_types(dtype, self.least) if self.least and is_usual else dtype

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            function = STAND_INS.get(call.name, call.target)
            if function is call.target and _draws(call):
                raise UncheckableError(f"{call.name} draws random numbers")
            try:
                results = tensors_in(self._call(call, function))
            except NotImplementedError:
                raise UncheckableError(f"{call.name} does not run on a CPU") from None
            for value, result in zip(call.results, results, strict=False):
                self.held[value] = result.to(self.widened(value.dtype))

    def _call(self, call: Call, function: Callable[..., Any]) -> Any:
        # A custom kernel takes the dtypes that it was called with, and perhaps no others.
        is_custom = call.target.namespace not in ("aten", "prims") and function is call.target
        as_written = is_custom or call.target is torch.ops.aten.view.dtype

        def given(x: Any) -> Any:
            if isinstance(x, Value):
                if x not in self.held:
                    raise UncheckableError("it reads what only a GPU's kernel gives")
                return self.held[x].to(x.dtype) if as_written else self.held[x]
            if isinstance(x, torch.dtype) and not as_written:
                return self.widened(x)
            return self.generator if x is GENERATOR else x

        args, kwargs = fx.node.map_aggregate((call.args, call.kwargs), given)  # type: ignore[misc]
        return function(*args, **kwargs)


def _draws(call: Call) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(call.target, "tags", ())
    return is_seeded and "generator" not in call.kwargs and "attention" not in call.name
