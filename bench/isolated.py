"""Measurements that need a process of their own: compile time and peak memory."""

import contextlib
import gc
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import eqsat_fx
from bench.catalogue import build
from bench.peers import RUNTIMES, use_threads
from bench.step import Step
from bench.timing import seconds

# glibc then hands freed tensors back to the system, so resident memory follows live memory.
EAGER_FREE = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def in_fresh_process(fn, *args, env=()):
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, env), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(fn, *args).result()


def status_megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024 / 1e6


@contextlib.contextmanager
def usage():
    """Fills a dict with the block's seconds and its peak resident MB above the start (Linux)."""
    gc.collect()
    eqsat_fx.release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's high-water mark
    used, resident, start = {}, status_megabytes("VmRSS"), time.perf_counter()
    yield used
    used["seconds"] = time.perf_counter() - start
    used["megabytes"] = max(0.0, status_megabytes("VmHWM") - resident)


def set_up(case, training, threads, sizes):
    use_threads(threads)
    program = build(case, **sizes)
    return program, Step(program.fn, program.args, training)


def first_step_seconds(peer, case, training, threads):
    program, step = set_up(case, training, threads, {})
    start = time.perf_counter()
    with peer.compiling():
        fn = peer.prepare(program)
        step(fn)
    return time.perf_counter() - start - seconds(lambda: step(fn))


def step_megabytes(peer, case, training, threads, sizes):
    program, step = set_up(case, training, threads, sizes)
    with peer.compiling():
        fn = peer.prepare(program)
        # A runtime keeps what its first run allocates, and has nothing left to compile.
        if peer.backend not in RUNTIMES:
            step(fn)
    with usage() as used:
        results = step(fn)
    return {"megabytes": used["megabytes"], **step.compare(results)}


def compile_seconds(peer, case, training, threads, measures):
    """The first step's extra time with an empty Inductor cache, then with what that run cached.

    For "first", what we keep for a machine is gone as well: its rates, and our built kernels.
    """
    with tempfile.TemporaryDirectory() as folder:
        envs = dict.fromkeys(["cold", "warm"], {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cold"})
        if peer.backend == "eqsat":
            envs["first"] = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/first", "EQSAT_FX_CACHE": folder}
        return {
            state: in_fresh_process(first_step_seconds, peer, case, training, threads, env=env)
            for state, env in envs.items()
            if state in ("cold", *measures)
        }


def peak_memory(peer, case, training, threads, **sizes):
    """What one step needs beyond its weights and inputs."""
    return in_fresh_process(step_megabytes, peer, case, training, threads, sizes, env=EAGER_FREE)
