"""The `rows` section of `bench.gpu`: each form that live rows take, on every kind of mask."""

from functools import partial

import torch

from bench.gpu_attention import compiled
from tests.rewrites.attention.attention_cases import ALLOWED, excess
from tests.rewrites.liveness.cuda_cases import CASES, by_products, given


def check(name, mode, device):
    (make, operator), training = CASES[name], mode == "training"
    first, *others = (partial(make, mask) for mask in given())
    ours = compiled(first()[0], cost=by_products)
    found = [excess(first, lambda _: ours, training)]
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        found += [excess(each, lambda _: ours, training) for each in others]
    called = {event.name.partition("::")[2] for event in profile.events()}
    faults = {
        "values": max(found) > ALLOWED,
        "unpacked": device.type == "cuda" and operator not in called,
    }
    return {"excess": min(max(found), 1e30), "differences": [x for x in faults if faults[x]]}
