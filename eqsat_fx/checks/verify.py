"""Runs a program and its optimized form on copies of the same inputs, and compares the two."""

import copy
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from eqsat_fx import internals
from eqsat_fx.options import Options
from eqsat_fx.warning import OptimizationWarning

TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""By the coarsest dtype in sight: the error of an element, over its size plus a typical one's."""
_MASKING = 1e8
"""Values past this stand for minus infinity, and say nothing of a typical element."""


class VerificationError(RuntimeError):
    """The optimized program does not do what the original does."""


@dataclass(frozen=True)
class Check:
    """What running both programs showed."""

    mismatch: str | None = None
    """The first difference that is more than rounding."""
    error: float = 0.0
    """The largest absolute difference in an output, or in an input or buffer that was written."""
    gradient_error: float | None = None
    """The same for gradients. None if there were none to compare."""
    random: tuple[str, ...] = ()
    """Values that depend on random numbers and came out otherwise, so were not compared."""


def compare(
    original: Callable[..., Any],
    optimized: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    gradients: bool = True,
    padded: bool = False,
) -> Check:
    """Leaves the inputs, the modules' state and the random number generators as they were.

    With `padded`, a row of an output may be zero.
    """
    inputs = (tuple(args), dict(kwargs or {}))
    want = _observe(original, inputs, gradients, seed=0)
    try:
        got = _observe(optimized, inputs, gradients, seed=0)
    except Exception as error:
        return Check(f"it raises {type(error).__name__}: {error}")
    if got.structure != want.structure:
        return Check("it returns another structure")
    if padded:
        want = _observe(original, inputs, gradients, seed=0, like=got.values)
    tolerance = _tolerance([*want.values.values(), *want.state.values()])
    faults = dict(_faults(want, got, tolerance))
    random: dict[str, str] = {}
    if faults and want.drew:
        random = dict(_faults(want, _observe(original, inputs, gradients, seed=1), tolerance))
    excused = tuple(name for name in faults if name in random and faults[name].startswith("is off"))
    first = next((f"{name} {fault}" for name, fault in faults.items() if name not in excused), None)
    errors = [
        max(
            (_error(a[name], b[name]) for name in a if name in b and name not in excused), default=0
        )
        for a, b in (
            (want.values | want.state, got.values | got.state),
            (want.gradients, got.gradients),
        )
    ]
    return Check(first, errors[0], errors[1] if want.gradients else None, excused)


def checked_on_first_call(
    compiled: Callable[..., Any], original: Callable[..., Any], options: Options
) -> Callable[..., Any]:
    """`compiled` if it agrees with `original` on the first inputs, and otherwise `original`."""
    trusted: Callable[..., Any] | None = None

    def run(*args: Any) -> Any:
        nonlocal trusted
        if trusted is None:
            # A Dynamo graph takes its parameters as inputs, so there is no other state to copy.
            check = compare(
                lambda *x: original(*x),
                compiled,
                args,
                gradients=torch.is_grad_enabled(),
                padded=options.padding == "zero",
            )
            if check.mismatch and options.strict:
                raise VerificationError(f"the compiled graph differs from eager: {check.mismatch}")
            if check.mismatch:
                message = (
                    f"eqsat runs a graph uncompiled, as it differs from eager: {check.mismatch}"
                )
                warnings.warn(message, OptimizationWarning, stacklevel=2)
            trusted = original if check.mismatch else compiled
        return trusted(*args)

    return run


@dataclass(frozen=True)
class _Observation:
    structure: list[str]
    values: dict[str, object]
    """The outputs, and the inputs after the call."""
    state: dict[str, Tensor]
    gradients: dict[str, Tensor]
    drew: bool


def _observe(
    program: Callable[..., Any],
    inputs: Any,
    gradients: bool,
    seed: int,
    like: Mapping[str, object] | None = None,
) -> _Observation:
    """The rows of its outputs that are zero in `like` are zeroed."""
    state: dict[str, Tensor] = {}
    if isinstance(program, nn.Module):
        state |= program.named_parameters(remove_duplicate=False)
        state |= program.named_buffers(remove_duplicate=False)
    tensors = _tensors(internals.pytree.tree_leaves((inputs, state)))
    with torch.set_grad_enabled(gradients), _seeded(tensors, seed) as drew:
        copies = _Copies()
        state = {name: copies.weight(x) for name, x in state.items()}
        args, kwargs = internals.pytree.tree_map_only(Tensor, copies.argument, inputs)
        if isinstance(program, nn.Module):
            result = torch.func.functional_call(program, state, args, kwargs, tie_weights=False)
        else:
            result = program(*args, **kwargs)
        outputs, given = _named("output", result), _named("input", args) | _named("input", kwargs)
        outputs |= {name: _zeroed(x, like[name]) for name, x in outputs.items() if like}
        sources = {
            f"the gradient of {name}": copies.leaves[id(x)]
            for name, x in (given | state).items()
            if id(x) in copies.leaves
        }
        found = _gradients(_tensors(outputs.values()), sources) if gradients else {}
        return _Observation(list(outputs), outputs | given, state, found, drew())


class _Copies:
    """Copies that share storage as their originals do. `leaves` collect their gradients."""

    def __init__(self) -> None:
        self.leaves: dict[int, Tensor] = {}
        self._made: dict[Hashable, Tensor] = {}
        self._memo: dict[int, object] = {}

    def argument(self, x: Tensor) -> Tensor:
        return self._copy(x, id(x))

    def weight(self, x: Tensor) -> Tensor:
        """Tied weights are one tensor, also where loading made two objects of them."""
        dense = x.layout == torch.strided and type(x) in (Tensor, nn.Parameter) and x.numel()
        return self._copy(x, (x.data_ptr(), x.shape, x.stride(), x.dtype) if dense else id(x))

    def _copy(self, x: Tensor, key: Hashable) -> Tensor:
        if key not in self._made:
            leaf = copy.deepcopy(x.detach(), self._memo).requires_grad_(x.requires_grad)
            self._made[key] = made = leaf if x.is_leaf else _Writable.apply(leaf)
            if x.requires_grad:
                self.leaves[id(made)] = leaf
        return self._made[key]


class _Writable(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, and so may be written to."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *gradients: Tensor) -> Tensor:
        return gradients[0]


@contextmanager
def _seeded(tensors: Iterable[Tensor], seed: int) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether random numbers were drawn since."""
    gpus = sorted({x.device.index for x in tensors if x.is_cuda})
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)]
    with torch.random.fork_rng(gpus):
        before = [generator.manual_seed(seed).get_state() for generator in generators]
        yield lambda: not all(map(torch.equal, before, (g.get_state() for g in generators)))


def _zeroed(x: Any, like: Any) -> Any:
    is_rows = isinstance(x, Tensor) and x.is_floating_point() and x.dim() and x.numel()
    if not is_rows or getattr(like, "shape", None) != x.shape:
        return x
    blank = (like == 0).all(-1, True) if x.dim() > 2 else like == 0
    return x.clone().masked_fill_(blank, 0) if blank.any() else x


def _named(prefix: str, tree: object) -> dict[str, object]:
    pairs, _ = internals.pytree.tree_flatten_with_path(tree)
    return {prefix + internals.pytree.keystr(path): leaf for path, leaf in pairs}


def _tensors(values: Iterable[object]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


def _gradients(outputs: list[Tensor], sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    roots = [x for x in outputs if x.requires_grad]
    if not roots or not sources:
        return {}
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(x.shape, generator=generator).to(x.device, x.dtype) for x in roots]
    try:
        found = torch.autograd.grad(roots, list(sources.values()), seeds, materialize_grads=True)
    except RuntimeError:
        return {}  # a model for inference may use an operator that has no derivative
    return {name: x.to_dense() for name, x in zip(sources, found, strict=True)}


def _tolerance(values: Iterable[object]) -> float:
    tensors = _tensors(values)
    dtypes = {x.dtype.to_real() for x in tensors} | set(internals.autocasting().values())
    # torch's older getter for all backends raises once one backend has been set on its own.
    onednn: Any = torch.backends.mkldnn
    on_cpu = {kind.fp32_precision for kind in (onednn.matmul, onednn.conv, onednn.rnn)}
    if on_cpu - {"none", "ieee"} or any(x.is_cuda for x in tensors):
        dtypes.add(torch.float16)  # TF32, which cuDNN uses unasked, has as few digits
    return max(
        (TOLERANCES[x] for x in dtypes if x in TOLERANCES), default=TOLERANCES[torch.float32]
    )


def _faults(want: _Observation, got: _Observation, tolerance: float) -> Iterator[tuple[str, str]]:
    kept = {name: x for name, x in want.state.items() if name in got.state}
    actual = got.values | got.state
    for name, expected in (want.values | kept).items():
        fault = _kind_fault(expected, actual[name], is_output=name in want.structure)
        if not fault and not _is_close(expected, actual[name], tolerance):
            fault = f"is off by {_error(expected, actual[name]):.3g}"
        if fault:
            yield name, fault
    # A norm forgives the few ReLUs that rounding flips. The floor forgives a gradient that is zero
    # but for rounding, such as that of a key's bias.
    norms = {name: _wide(x[x.isfinite()]).norm().item() for name, x in want.gradients.items()}
    floor = 1e-3 * max(norms.values(), default=0)
    for name, expected in want.gradients.items():
        if name not in got.gradients:
            yield name, "is missing"
            continue
        off = (_wide(got.gradients[name]) - _wide(expected))[expected.isfinite()].norm().item()
        if not off <= min(10 * tolerance, 0.25) * (norms[name] + floor):
            yield name, f"is off by {_error(expected, got.gradients[name]):.3g}"


def _kind_fault(expected: object, actual: object, is_output: bool) -> str | None:
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return None if type(expected) is type(actual) else f"is a {type(actual).__name__}"
    for name in ("shape", "dtype", *(("requires_grad",) if is_output else ())):
        if getattr(actual, name) != getattr(expected, name):
            return f"has {name} {getattr(actual, name)}, not {getattr(expected, name)}"
    return None


def _is_close(expected: Any, actual: Any, tolerance: float) -> bool:
    if isinstance(expected, float):
        expected, actual = torch.tensor(expected), torch.tensor(actual)
    if not isinstance(expected, Tensor):
        return not isinstance(expected, int | str) or expected == actual
    expected, actual = expected.detach().to_dense(), actual.detach().to_dense()
    if torch.equal(expected, actual):
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    expected, actual = _wide(expected), _wide(actual)
    sizes = expected.abs()
    typical = sizes[(sizes > 0) & (sizes < _MASKING)].mean().nan_to_num().item()
    return torch.allclose(actual, expected, tolerance, tolerance * (typical + 1e-3), equal_nan=True)


def _error(expected: Any, actual: Any) -> float:
    """The largest difference, where the expected value is finite and no mask's filling."""
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return abs(expected - actual) if isinstance(expected, int | float) else 0.0
    expected, actual = expected.detach().to_dense(), actual.detach().to_dense()
    if expected.shape != actual.shape or torch.equal(expected, actual):
        return 0.0
    off = (_wide(actual) - _wide(expected))[_wide(expected).abs() < _MASKING].abs()
    return off.nan_to_num(torch.inf, torch.inf).max().item() if off.numel() else 0.0


def _wide(x: Tensor) -> Tensor:
    return x if x.is_complex() or x.dtype == torch.float64 else x.float()
