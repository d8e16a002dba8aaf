"""Remembers each trial: in this process, and on disk for the next."""

import hashlib
import threading
import warnings

import diskcache
import torch

from eqsat_fx.kernels.epilogues import Problem
from eqsat_fx.kernels.triton import launch
from eqsat_fx.kernels.triton.source import source
from eqsat_fx.kernels.triton.trial import Tuning, trial
from eqsat_fx.timings import cache_folder
from eqsat_fx.warning import KernelWarning

_KNOWN: dict[tuple[Problem, str], Tuning | None] = {}
_ONE_AT_A_TIME = threading.Lock()


def pays(problem: Problem) -> bool:
    """With no such device at hand, the operator decides when it runs."""
    if not launch.can_run(problem.device, problem.dtype):
        return True
    found = tuning(problem)
    return found is not None and found.pays


def tuning(problem: Problem) -> Tuning | None:
    """None if the kernel was dropped, if a graph is capturing, or if no clock may have a say."""
    if torch.are_deterministic_algorithms_enabled():
        return None
    key = problem._replace(sizes=tuple(map(_bucket, problem.sizes))), launch.precision()
    if key not in _KNOWN:
        if problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        with _ONE_AT_A_TIME:
            if key not in _KNOWN:
                _KNOWN[key] = _decided(problem, key[0])
    return _KNOWN[key]


def tunings() -> list[tuple[Problem, Tuning | None]]:
    """Those that this process has used, with the sizes that stand for their buckets."""
    return [(problem, found) for (problem, _), found in _KNOWN.items()]


def _bucket(size: int) -> int:
    """Four to a doubling, so that a dynamic size meets few trials.

    A size that is no multiple of 16 gets slower loads, so it shares with its like only.
    """
    step = 1 << max((size - 1).bit_length() - 3, 0)
    rounded = -(-size // step) * step
    return rounded - (size % 16 != 0 and rounded % 16 == 0)


def _decided(problem: Problem, bucket: Problem) -> Tuning | None:
    """A failure is not written down, since its cause may be this process's alone."""
    try:
        with diskcache.Cache(
            str(cache_folder().with_name("kernels")), disk=diskcache.JSONDisk
        ) as cache:
            key = _key(bucket)
            if (found := cache.get(key)) is None:
                with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
                    found = cache[key] = trial(problem)
        return Tuning(launch.Tile(*found[0]), *found[1:])
    except Exception as error:
        warnings.warn(
            f"eqsat dropped the Triton kernel for {problem.epilogue!r} in {problem.dtype} at "
            f"(batch, m, n, k) = {problem.sizes}, and uses PyTorch's operators instead. "
            f"{type(error).__name__}: {error}",
            KernelWarning,
            stacklevel=2,
        )
        return None


def _key(problem: Problem) -> str:
    import triton

    device = "interpreter" if launch.interpreting() else torch.cuda.get_device_name(problem.device)
    varies = tuple(varies for _, varies in problem.extras)
    code = source(problem.epilogue, problem.dtype, len(problem.transposed) - 1, varies)
    versions = torch.__version__, triton.__version__
    facts = device, versions, problem[3:], problem.dtype, launch.precision(), launch.tiles(problem)
    return hashlib.sha256(f"{facts} {problem.epilogue} {code}".encode()).hexdigest()
