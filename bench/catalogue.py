"""Every workload of the suite in one form, by group. No figure is averaged across groups."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from bench.workloads import (
    applications,
    convolutions,
    deep,
    fragments,
    in_use,
    models,
    published,
    requested,
    vision,
)


@dataclass(frozen=True)
class Program:
    """`fn(*args)` is one tensor. `reference` is the rewritten or sdpa form, on the same weights."""

    fn: Callable[..., torch.Tensor]
    args: tuple[torch.Tensor, ...]
    reference: Callable[..., torch.Tensor] | None = None


class Positional(torch.nn.Module):
    """A `transformers` model as a function from positional tensors to its first output."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, tuple(names)

    def forward(self, *args):
        return self.model(**dict(zip(self.names, args)))[0]


def from_fragment(make):
    as_written, rewritten, args = make()
    return Program(as_written, args, rewritten)


def from_application(make):
    return Program(*make())


def from_model(make):
    model, inputs, _ = make()
    reference = None
    if "attention" in inspect.signature(make).parameters:
        twin = make(attention="sdpa")[0]
        twin.load_state_dict(model.state_dict(keep_vars=True), assign=True)
        reference = Positional(twin, inputs).eval()
    return Program(Positional(model, inputs).eval(), tuple(inputs.values()), reference)


GROUPS = {
    "fragments": (fragments.CASES, from_fragment),
    "convolutions": (convolutions.CASES, from_fragment),
    "requested": (requested.CASES, from_fragment),
    "mirrors": (fragments.MIRRORS, from_fragment),
    "unfused": (models.UNFUSED, from_model),
    "tuned": (models.TUNED, from_model),
    "applications": (applications.CASES, from_application),
    "published-unfused": (published.UNFUSED, from_model),
    "published-tuned": (published.TUNED, from_model),
    "published-deep": (published.DEEP, from_model),
    "deep": (deep.CASES, from_model),
    "vision": (vision.CASES, from_application),
    "served": (in_use.SERVED, from_application),
    "trained": (in_use.TRAINED, from_application),
}
GROUP_OF = {case: group for group, (cases, _) in GROUPS.items() for case in cases}


def build(case, **sizes):
    """The same weights and inputs in every process."""
    cases, adapt = GROUPS[GROUP_OF[case]]
    torch.manual_seed(0)
    return adapt(partial(cases[case], **sizes))
