"""A device as plain data, which can be saved on one machine and used on another."""

import json
import math
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

VERSION = 1
THIN_ROWS = 32


@dataclass(frozen=True)
class Rates:
    """Of all the threads together. Only their ratios matter to extraction."""

    float64: float
    float32: float
    float16: float
    bfloat16: float
    """FLOPs a second in a large matmul, as are the three above."""
    onednn: float
    """The same for oneDNN's matmul in float32."""
    vectors: float
    """Additions of whole vectors a second."""
    cache: float
    memory: float
    fresh_memory: float
    """Bytes a second: from cache, from memory, and of pages that the system has yet to map."""
    native: float | None = None
    native_thin: float | None = None
    """The faster of `float32` and `onednn`, times the lead of our own matmul over that one: on many
    rows, and on `THIN_ROWS`. Without them ours is not offered."""

    def __post_init__(self) -> None:
        for name, rate in vars(self).items():
            if rate is None and name.startswith("native"):
                continue
            if type(rate) not in (int, float) or not 0 < rate < math.inf:
                raise ValueError(f"the rate {name} must be a positive number, not {rate!r}")

    def matmul(self, dtype: torch.dtype) -> float:
        return getattr(self, dtype_name(dtype), self.float32)


@dataclass(frozen=True)
class Target:
    """One device. `eqsat_fx.local_target()` describes this machine's."""

    device: str
    """Its type, such as "cpu" or "cuda"."""
    name: str
    vector_bytes: int
    threads: int
    """That share a kernel. A GPU counts as one."""
    kernels: tuple[str, ...]
    """Those that not every such device has: a name, or `name:dtype` for one dtype alone."""
    rates: Rates

    def __post_init__(self) -> None:
        for name in ("vector_bytes", "threads"):
            if type(count := getattr(self, name)) is not int or count < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
        if not isinstance(self.kernels, list | tuple):
            raise ValueError(f"kernels must be a list of names, not {self.kernels!r}")
        if not all(isinstance(x, str) for x in (self.device, self.name, *self.kernels)):
            raise ValueError("the device, its name and its kernels must be text")
        object.__setattr__(self, "kernels", tuple(sorted(self.kernels)))

    def has(self, kernel: str, dtype: torch.dtype) -> bool:
        return kernel in self.kernels or f"{kernel}:{dtype_name(dtype)}" in self.kernels

    def on(self, device: torch.device) -> "Target":
        """Itself, or for a stray value on another type of device, the reference for that."""
        return self if device.type == self.device else reference(device.type)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json(), encoding="utf-8")

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Target":
        try:
            fields = json.loads(Path(path).read_bytes())
            if not isinstance(fields, dict) or fields.pop("version", None) != VERSION:
                raise ValueError(f'it has no "version": {VERSION}')
            return Target(rates=Rates(**fields.pop("rates", {})), **fields)
        except OSError as error:
            raise ValueError(f"the target {path} cannot be read: {error.strerror}") from error
        except (TypeError, ValueError) as error:
            reason = str(error).rpartition("__init__() ")[2]
            raise ValueError(f"{path} is no target from `eqsat-fx target`: {reason}") from error

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" * (self.device == "cpu")
        return f"{self.name}{threads}, {self.rates.float32 / 1e9:,.0f} GFLOP/s in float32"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def reference(device: str) -> Target:
    """A fixed description, for a device that is absent or must not be timed."""
    return {"cpu": _CPU, "cuda": _GPU}.get(device) or replace(_GPU, device=device, kernels=())


_CPU = Target(
    "cpu",
    "a reference CPU",
    vector_bytes=32,
    threads=1,
    kernels=(),
    rates=Rates(4.2e10, 8.4e10, 8.4e10, 8.4e10, 8.4e10, 3.125e9, 5e10, 1.4e10, 1.55e9),
)
"""One AVX2 core."""

_GPU = Target(
    "cuda",
    "a reference GPU",
    vector_bytes=128,
    threads=1,
    kernels=("efficient_attention", "flash_attention", "flex_attention", "wide_flash_backward"),
    rates=Rates(1e12, 5e13, 6e14, 6e14, 5e13, 6.25e11, 5e12, 2.6e12, 1e18),
)
"""Published peak rates of a data-centre GPU, but as slow in float64 as most others."""
