"""One section of `bench.gpu`, which runs this in a process of its own. It writes a row a line."""

import argparse
import json
import statistics
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from bench import gpu_attention, gpu_rows
from bench.kernels import count_kernels
from bench.peers import own_frame
from bench.step import Step, error
from bench.timing import interleave, speedup
from bench.workloads import spellings
from eqsat_fx.backend import backend
from eqsat_fx.kernels.triton import autotune, trial
from tests import traps
from tests.oracle import differences

MODES = ("inference", "training")
PEERS = {
    # By its function, since an uninstalled checkout has no entry point. A cache hit would hide
    # which kernels were chosen.
    "eqsat": {"backend": backend, "options": {"strict": True, "fx_graph_cache": False}},
    "inductor": {},
    "max-autotune": {"mode": "max-autotune"},
}
STEPS_A_TURN = 4
"""Between two waits for the device, so that the host can run ahead as it does in a model."""


def gated_pair(x, a, b):
    return F.silu(F.linear(x, a)) * F.linear(x, b)


def gated_mlp(x, a, b, down):
    return F.linear(gated_pair(x, a, b), down.t())


def gelu_linear(x, w, b):
    return F.gelu(F.linear(x, w, b))


def gelu_mlp(x, w, b, down):
    return F.linear(gelu_linear(x, w, b), down.t())


# A function, its arguments after x (Weight or Bias), and the tokens, width and hidden size.
LAYERS = {
    "gated_mlp": (gated_mlp, "WWW", (8192, 2048, 5632)),
    "gated_pair": (gated_pair, "WW", (4096, 4096, 14336)),
    "gelu_linear": (gelu_linear, "WB", (16384, 768, 3072)),
    "gelu_mlp": (gelu_mlp, "WBW", (16384, 1024, 4096)),
    "gated_pair_decode": (gated_pair, "WW", (16, 4096, 14336)),
}
MODELS = ("llama_sdpa", "bert", "gpt2", "vit_classifier")
BATCH_FACTOR = 16
"""The models' inputs are sized for a CPU."""


def compiled(fn, peer="eqsat", **settings):
    return torch.compile(own_frame(fn), **PEERS[peer], **settings)


def check_trap(name, mode, device):
    return {"differences": differences(traps.CASES[name], compiled, mode == "training")}


def check_spelling(name, mode, device):
    make, training = spellings.CASES[name], mode == "training"
    torch.manual_seed(0)
    fn, args = make()
    ours = compiled(fn)
    found = differences(make, lambda _: ours, training)
    counts = count_kernels(partial(Step(fn, args, training), ours))
    fused = counts["fused_backward" if training else "fused_forward"] > 0
    return {"differences": found, "fused": fused}


def time_layer(name, mode, device):
    fn, kinds, sizes = LAYERS[name]
    tokens, width, hidden = sizes if device.type == "cuda" else (24, 16, 40)
    shapes = {"W": (hidden, width), "B": (hidden,)}
    args = [torch.randn(tokens, width, device=device)]
    args += [torch.randn(shapes[kind], device=device) / width**0.5 for kind in kinds]
    return timed(fn, [x.bfloat16().requires_grad_() for x in args], mode, device)


def time_model(name, mode, device):
    from bench.catalogue import build  # the other sections do without transformers

    program = build(name)
    args = [x.to(device, torch.bfloat16 if x.is_floating_point() else None) for x in program.args]
    if device.type == "cuda":
        args = [torch.cat([x] * BATCH_FACTOR) for x in args]
    else:
        args = [x[:1, :16] if x.dim() == 2 else x[:1] for x in args]
    return timed(program.fn.to(device, torch.bfloat16), args, mode, device)


def timed(fn, args, mode, device):
    step, known = Step(fn, args, mode == "training"), len(autotune.tunings())

    def once(version):
        torch.compiler.cudagraph_mark_step_begin()
        return step(version)

    def turn(version):
        for _ in range(STEPS_A_TURN):
            once(version)
        torch.get_device_module(device).synchronize()

    errors, turns = {}, {}
    for peer in PEERS:
        version = compiled(fn, peer, dynamic=False)
        errors[peer] = max(map(error, once(version), step.expected))
        turns[peer] = partial(turn, version)
        turns[peer]()
    samples = interleave(turns, rounds=9)
    # Eager in bfloat16 is inexact too, so Inductor's distance from it is the scale.
    close = errors["eqsat"] <= 2 * errors["inductor"] + torch.finfo(torch.bfloat16).eps
    return {
        "seconds": {peer: statistics.median(x) / STEPS_A_TURN for peer, x in samples.items()},
        "over": {peer: speedup(samples["eqsat"], samples[peer]) for peer in list(PEERS)[1:]},
        "errors": errors,
        "differences": [] if close else ["values"],
        "kernels": [kernel_row(*found) for found in autotune.tunings()[known:]],
    }


def kernel_row(problem, tuning):
    row = {"epilogue": problem.epilogue, "sizes": problem.sizes}
    if tuning is None:
        return row | {"chosen": False, "dropped": True}
    row |= tuning._asdict() | {"chosen": tuning.pays}
    if tuning.pays:
        again = trial.trial(problem)
        row["again_over_library"] = again.library_seconds / again.kernel_seconds
    return row


SECTIONS = {
    "attention": (gpu_attention.CASES, gpu_attention.check),
    "rows": (gpu_rows.CASES, gpu_rows.check),
    "spellings": (spellings.CASES, check_spelling),
    "traps": (traps.CASES, check_trap),
    "kernels": (LAYERS, time_layer),
    "models": (MODELS, time_model),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--cases", nargs="*", default=[])
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1))
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    names, measure = SECTIONS[args.section]
    names = [name for name in names if any(word in name for word in args.cases or [""])]
    if measure in (gpu_attention.check, gpu_rows.check, check_spelling, check_trap):
        torch.set_default_device(args.device)
        torch.backends.cudnn.allow_tf32 = False  # the oracle's tolerance is for float32
    with args.output.open("w") as file:
        for name in names[args.shard[0] :: args.shard[1]]:
            for mode in MODES:
                torch.compiler.reset()
                try:
                    row = measure(name, mode, args.device)
                except Exception:
                    row = {"error": traceback.format_exc(limit=-4)[-2000:]}
                print(json.dumps({"case": name, "mode": mode, **row}), file=file, flush=True)


if __name__ == "__main__":
    main()
