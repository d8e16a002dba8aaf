"""Measures one workload, in one mode, under several peers."""

import contextlib
import statistics
import traceback
from functools import partial

import torch

from bench import isolated
from bench.kernels import count_kernels
from bench.step import Step
from bench.timing import interleave, speedup

BASELINES = ("inductor", "reference", "onnxruntime", "openvino", "inductor-frozen", "eqsat")


@contextlib.contextmanager
def recording_failure(results, name):
    """One peer's crash is its result, and the others go on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-3)
        results[name] = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]}


def measure_time(program, peers, training, rounds, flops_per_second):
    """Checks each peer against eager, then times them together. Ratios are all from this run."""
    torch.compiler.reset()
    step = Step(program.fn, program.args, training)
    results, calls = {}, {}
    # Frames after a graph break are shared, and hold one entry for each peer. Past the limit
    # Dynamo would quietly run them in eager.
    limits = {"recompile_limit": 8 * len(peers), "fail_on_recompile_limit_hit": True}
    for name, peer in peers.items():
        with recording_failure(results, name), torch._dynamo.config.patch(limits):
            with peer.compiling():
                call = partial(step, peer.prepare(program))
                results[name] = step.compare(call())
            with torch.compiler.set_stance("fail_on_recompile"):
                kernels = count_kernels(call)
            flops = kernels.pop("flops")
            results[name] |= kernels
            if not peer.frozen:  # prepacked kernels do not tell the profiler their sizes
                results[name] |= {"flops": flops, "floor_seconds": flops / flops_per_second}
            calls[name] = call
    with torch.compiler.set_stance("fail_on_recompile"):
        samples = interleave(calls, rounds)
    for name, times in samples.items():
        ratios = {b: speedup(times, samples[b]) for b in BASELINES if b in samples}
        results[name] |= {"seconds": statistics.median(times), "rounds": rounds, "over": ratios}
    return results


def measure_compile(case, peers, training, threads, measures, repeats):
    """The median seconds of each peer, and every run. The peers take turns to go first."""
    runs = {name: [] for name, peer in peers.items() if peer.backend != "eager"}
    failed = {}
    for turn in range(repeats):
        for name in [name for name in runs if name not in failed][:: (-1) ** turn]:
            with recording_failure(failed, name):
                seconds = isolated.compile_seconds(peers[name], case, training, threads, measures)
                runs[name].append(seconds)

    def medians(own):
        return {state: statistics.median(run[state] for run in own) for state in own[0]}

    return {name: failed.get(name) or medians(own) | {"runs": own} for name, own in runs.items()}


def measure_memory(case, peers, training, threads):
    results = {}
    for name, peer in peers.items():
        with recording_failure(results, name):
            results[name] = isolated.peak_memory(peer, case, training, threads)
    return results
