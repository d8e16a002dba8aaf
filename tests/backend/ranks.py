"""One of two gloo ranks: `python -m tests.backend.ranks RANK FOLDER` writes FOLDER/RANK.json."""

import copy
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from eqsat_fx import local_target
from tests.checking import NewReports, block, block_inputs
from tests.rebuilt import Rebuilt
from tests.soundness.costs import random_costs


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        _, self.a, self.b = map(nn.Parameter, block_inputs())
        self.kept, self.dropped = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        # The rules delete `dropped`, whose gradient of zero the other rank still waits for.
        both = torch.cat([self.kept(x), self.dropped(x)], -1)
        return block(both[..., :32], self.a, self.b)


class Stack(nn.Module):
    """Under DDP, Dynamo splits it where the first bucket of gradients is full."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))

    def forward(self, x):
        x = x.repeat(1, 1, 8)
        for layer in self.layers:
            x = x + layer(x.sin()).tanh() / 8
        return x


def gradient_error(parallel, rank, kind=Layer):
    """Against eager on the batches of both ranks."""
    torch.manual_seed(0)
    reference, batches = kind(), torch.randn(2, 2, 2, 64, 32)
    model = copy.deepcopy(reference)
    run = parallel(model)
    for batch in batches:
        reference(batch.flatten(0, 1)).square().mean().backward()
        run(batch[rank]).square().mean().backward()
    whole = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
    return max((g - p.grad).abs().max().item() for g, p in zip(whole, reference.parameters()))


def ddp(model):
    return Rebuilt(share_layers=True)(nn.parallel.DistributedDataParallel(model))


def fsdp(model):
    model.forward = Rebuilt(share_layers=True)(model.forward)
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def exchanging(x, a, b):
    group = dist.group.WORLD
    first = collectives.all_reduce(block(x, a, b), "sum", group)
    second, again = (collectives.all_reduce(x[0] @ a @ b, "sum", group) for _ in range(2))
    third = collectives.all_gather_tensor(a * 1, 0, group)
    return third.sin(), (again + second) @ a, first[:, -1] * 2


def collective_order(rank, **options):
    torch.manual_seed(rank)
    inputs, rebuilt = block_inputs(grad=False), Rebuilt(**options)
    torch.testing.assert_close(rebuilt(exchanging)(*inputs), exchanging(*inputs))
    calls = [x for x in rebuilt.graphs[0].graph.nodes if "c10d" in str(x.target)]
    return [f"{x.target.__name__} {list(x.meta['val'].shape)}" for x in calls]


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    found = {}
    for parallel in (ddp, fsdp):
        reports = NewReports()
        found[parallel.__name__] = gradient_error(parallel, rank), sorted(reports.rules)
        reports = NewReports()
        error = gradient_error(parallel, rank, Stack)
        copies = [x.copies for each in reports if each.stage == "joint" for x in each.shared]
        found[f"{parallel.__name__} stack"] = error, copies
    found["as written"] = collective_order(rank, stages=())
    found["measured"] = collective_order(rank, cost="measured")
    machine = local_target()
    rates = replace(machine.rates, **{("float32", "memory")[rank]: 1e7, "onednn": 1e7})
    found["machines differ"] = collective_order(rank, target=replace(machine, rates=rates))
    with random_costs(rank):
        found["ranks disagree on costs"] = collective_order(rank)
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
