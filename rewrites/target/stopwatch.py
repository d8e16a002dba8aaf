"""How long one ATen call takes on the actual device."""

import math
import time
from collections.abc import Callable, Mapping
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch

SAMPLE_SECONDS = 2e-3
"""Short kernels repeat to fill a sample."""


ENOUGH_SECONDS = 0.2


class Blank(NamedTuple):
    """A tensor without its contents."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def like(x: torch.Tensor) -> "Blank":
        strides = (stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True))
        return Blank(tuple(x.shape), tuple(strides), x.dtype, x.device)

    def filled(self) -> torch.Tensor:
        """Draws no random numbers. Flags are off, and floats are small but not subnormal."""
        length = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        value = 2**-4 if self.dtype.is_floating_point else 0
        data = torch.full([max(length, 0)], value, dtype=self.dtype, device=self.device)
        strides = [step if n > 1 else 1 for n, step in zip(self.shape, self.strides, strict=True)]
        return data.as_strided(self.shape, strides)


class Kernel(NamedTuple):
    """One ATen call. Its `repr` names it in the cache."""

    target: Callable[..., object]
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...] = ()

    def seconds(self, device: torch.device, samples: int = 7) -> float:
        """The best of several samples, since a busy machine only ever adds time."""
        args, kwargs = _filled(self.args), dict(_filled(self.kwargs))
        accelerators = [] if device.type == "cpu" else [device]

        def sample(repeats: int) -> float:
            start = time.perf_counter()
            for _ in range(repeats):
                self.target(*args, **kwargs)
            for each in accelerators:
                torch.accelerator.synchronize(each)
            return (time.perf_counter() - start) / repeats

        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng(accelerators, device_type=device.type),
        ):
            sample(1)
            best = sample(1)
            repeats = math.ceil(SAMPLE_SECONDS / best)
            count = min(samples, math.ceil(ENOUGH_SECONDS / (best * repeats)))
            return min(best, *(sample(repeats) for _ in range(count)))


def relative_speeds(
    calls: Mapping[str, Callable[[], object]], rounds: int = 11
) -> dict[str, float]:
    """On a CPU, whose speed may drift by more than two kernels differ. So they take turns."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    turns = [{name: seconds(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: median(geometric_mean(x.values()) / x[name] for x in turns) for name in calls}


def conditions(device: torch.device) -> str:
    """What a timing depends on, besides the kernel and the device."""
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    precision = backend.matmul.fp32_precision  # type: ignore[attr-defined]
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    return f"torch {torch.__version__}, {threads} threads, precision {precision}"


def _filled(value: Any) -> Any:
    if isinstance(value, Blank):
        return value.filled()
    return tuple(map(_filled, value)) if isinstance(value, tuple) else value
