"""Random programs, as Python source. A statement runs as it is drawn, so its shape is known."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.soundness.tensors import LAYOUTS, laid_out

N = 7
"""The size that is symbolic under dynamic shapes. Source spells it `n`."""
MAX_ELEMENTS = 6000
HOSTILE_DTYPES = [torch.float32] * 2 + [torch.float16, torch.bfloat16]
NAMESPACE = {"torch": torch, "F": F, "inf": math.inf}


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str = "contiguous"
    requires_grad: bool = False
    low: int = 0
    high: int = 2
    """The range of an integer."""
    dead_row: bool = False
    """A mask whose first row is all False."""
    empty_item: bool = False
    """A mask whose first item is all False."""
    scale: float = 0.7
    shift: float = 0
    zeros: float = 0
    """The share of a float's elements that are 0."""

    def tensor(self, seed, n=N):
        rng = torch.Generator().manual_seed(seed)
        shape = [size // N * n if size % N == 0 else size for size in self.shape]
        if self.dtype.is_floating_point:
            x = torch.randn(shape, generator=rng, dtype=torch.float64) * self.scale + self.shift
            x = x.clamp(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max)
            x = x * (torch.rand(shape, generator=rng) >= self.zeros) if self.zeros else x
        elif self.dtype == torch.bool:
            x = torch.rand(shape, generator=rng) < 0.7
        else:
            x = torch.randint(self.low, self.high, shape, generator=rng)
        if self.dead_row and x.dim() > 1:
            x[..., :1, :] = False
        if self.empty_item and x.dim():
            x[:1] = False
        return laid_out(x.to(self.dtype), self.layout)


@dataclass(frozen=True)
class Program:
    inputs: dict[str, tuple[int, Input]]
    """The seed and the description of each argument."""
    lines: tuple[str, ...]
    outputs: tuple[str, ...]
    dtype: torch.dtype = torch.float64
    autocast: torch.dtype | None = None

    @property
    def coarsest(self):
        return self.autocast or self.dtype

    def source(self, dynamic=False):
        names = ["sized"] * dynamic + list(self.inputs)
        size = f"n = {'sized.shape[0]' if dynamic else N}"
        body = [size, *self.lines, f"return ({', '.join(self.outputs)},)"]
        if self.autocast:
            body = [f"with torch.autocast('cpu', {self.autocast}):", *(f"    {x}" for x in body)]
        return "\n    ".join([f"def program({', '.join(names)}):", *body])

    def function(self, dynamic=False):
        scope = dict(NAMESPACE)
        exec(self.source(dynamic), scope)
        return scope["program"]

    def arguments(self, grad, n=N):
        return [
            x.tensor(seed, n).requires_grad_(grad and x.requires_grad)
            for seed, x in self.inputs.values()
        ]

    def in_float64(self):
        """For arguments in float64. Its constants and its lossy casts stay as they are."""
        own = re.compile(rf"(?<=to\(){self.dtype}|(?<=dtype=){self.dtype}")
        lines = tuple(own.sub("torch.float64", line) for line in self.lines)
        return replace(self, lines=lines, autocast=None)

    def pruned(self):
        """Without the statements and inputs that no output or write depends on."""
        needed, lines = set(self.outputs), []
        for line in reversed(self.lines):
            if line.split(" = ")[0] in needed or re.search(r"\w_\(", line):
                lines.insert(0, line)
                needed.update(re.findall(r"\b[iv]\d+\b", line))
        inputs = {name: x for name, x in self.inputs.items() if name in needed}
        return replace(self, inputs=inputs or dict([*self.inputs.items()][:1]), lines=tuple(lines))

    def smaller(self):
        """Programs that are one step simpler."""
        for i, line in enumerate(self.lines):
            name, expression = line.split(" = ", 1)
            if self.outputs != (name,):
                yield replace(self, outputs=(name,), lines=self.lines[: i + 1]).pruned()
            for operand in dict.fromkeys(re.findall(r"\b[iv]\d+\b", expression)):
                if operand != expression:
                    lines = (*self.lines[:i], f"{name} = {operand}", *self.lines[i + 1 :])
                    yield replace(self, lines=lines).pruned()
        for i in range(len(self.outputs) * (len(self.outputs) > 1)):
            yield replace(self, outputs=self.outputs[:i] + self.outputs[i + 1 :]).pruned()

    def __str__(self):
        notes = [
            f"# {name}: {list(x.shape)} {x.dtype} {x.layout}"
            + " requires_grad" * x.requires_grad
            + f" {x.scale:g} * normal + {x.shift:g}" * ((x.scale, x.shift) != (0.7, 0))
            for name, (_, x) in self.inputs.items()
        ]
        return "\n".join([*notes, self.source()])


class Rejected(Exception):
    """The statement does not run, or its result is too large."""


class Value(NamedTuple):
    name: str
    tensor: torch.Tensor

    @property
    def shape(self):
        return list(self.tensor.shape)

    @property
    def rank(self):
        return self.tensor.dim()

    def __format__(self, _):
        return self.name


class Draft:
    """A program that is being written. `rng` is a `random.Random`."""

    def __init__(self, rng, hostile=False):
        self.rng, self.hostile = rng, hostile
        self.dtype = rng.choice(
            HOSTILE_DTYPES if hostile else [torch.float64] * 3 + [torch.float32]
        )
        self.scope = dict(NAMESPACE, n=N)
        self.inputs, self.lines, self.values, self.masks = {}, [], [], []

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        if self.hostile and self.chance(0.08):
            return self.one_of(40, 300)  # long enough for a sum to go wrong
        return 0 if self.chance(0.004) else self.one_of(2, 3, 4, 4, 6, 8, 12, 1, N, N)

    def sizes(self, rank):
        return [self.size() for _ in range(rank)]

    def dim(self, x):
        if not x.rank:
            raise Rejected
        return self.rng.randrange(-x.rank, x.rank)

    def input(self, shape, dtype=None, **traits):
        dtype, name = dtype or self.dtype, f"i{len(self.inputs)}"
        if math.prod(shape) > MAX_ELEMENTS:
            raise Rejected
        layout = self.rng.choice(LAYOUTS) if self.chance(0.3) else "contiguous"
        trainable = traits.pop("requires_grad", dtype.is_floating_point and self.chance(0.8))
        traits |= self._hostile_traits(dtype, traits) if self.hostile else {}
        described = Input(tuple(shape), dtype, layout, trainable, **traits)
        self.inputs[name] = len(self.inputs), described
        self.scope[name] = described.tensor(len(self.inputs) - 1).requires_grad_(trainable)
        return Value(name, self.scope[name])

    def _hostile_traits(self, dtype, traits):
        if dtype == torch.bool:
            return {"empty_item": self.chance(0.3)}
        if not dtype.is_floating_point:  # repeated indices
            high = min(traits.get("high", 2), traits.get("low", 0) + self.one_of(1, 2))
            return {"high": high} if self.chance(0.4) else {}
        if self.chance(0.55):
            return {}
        limits = torch.finfo(dtype)
        far = 0.05 / limits.eps if dtype == torch.float32 else 0.3 / limits.eps
        huge, tiny = (200, 1e-3) if dtype == torch.float16 else (1e6, 1e-6)
        offsets = [{"shift": self.one_of(far, -far, far**0.5)}] * 3
        extremes = [{"scale": x} for x in (huge, tiny, huge**0.5)]
        if dtype == torch.float16:
            extremes += [{"scale": limits.max / 8}, {"scale": limits.tiny}]
        return self.one_of(*offsets, *extremes, {"zeros": 0.3})

    def let(self, expression):
        name = f"v{len(self.lines)}"
        try:
            result = eval(expression, self.scope)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError) as error:
            raise Rejected from error
        if isinstance(result, torch.Tensor) and (result.numel() > MAX_ELEMENTS or result.dim() > 6):
            raise Rejected
        self.scope[name] = result
        self.lines.append(f"{name} = {expression}")
        if isinstance(result, tuple):
            return [self.let(f"{name}[{i}]") for i in range(len(result))]
        self.values.append(Value(name, result))
        return self.values[-1]

    def floats(self):
        return [x for x in self.values if x.tensor.dtype == self.dtype]

    def value(self, rank=1):
        """A float with at least this rank: mostly the latest, so that steps build on each other."""
        fit = [x for x in self.floats() if x.rank >= rank]
        if not fit or self.chance(0.05):
            return self.input(self.sizes(max(rank, self.one_of(1, 2, 2, 3, 3, 4))))
        return fit[-1] if self.chance(0.75) else self.rng.choice(fit)

    def like(self, shape):
        """A float of this shape: one that the program has, or a new input."""
        inputs = [Value(name, self.scope[name]) for name in self.inputs]
        fit = [x for x in self.values + inputs if (x.shape, x.tensor.dtype) == (shape, self.dtype)]
        return self.rng.choice(fit) if fit and self.chance(0.4) else self.input(shape)

    def broadcastable(self, shape):
        kept = [size if self.chance(0.6) else 1 for size in shape]
        return kept[self.rng.randint(0, len(kept)) if self.chance(0.4) else 0 :]

    def finished(self):
        last = self.values[-1] if self.values else self.let(f"{self.value()}.sin()")
        read = set(re.findall(r"v\d+", " ".join(line.split(" = ")[1] for line in self.lines)))
        loose = [x for x in self.values[:-1] if x.name not in read and self.chance(0.6)]
        middle = [self.rng.choice(self.values) for _ in range(self.one_of(0, 0, 0, 1, 1, 2))]
        outputs = tuple(x.name for x in (last, *loose, *middle))
        return Program(self.inputs, tuple(self.lines), outputs, self.dtype).pruned()


def spelled(sizes):
    """Sizes as source, in terms of `n` where they are multiples of it."""
    if isinstance(sizes, int):
        return f"{sizes // N} * n" if sizes > 0 and sizes % N == 0 else str(sizes)
    return f"[{', '.join(map(spelled, sizes))}]"
