"""Keeps a compile's report in Inductor's cache folder, for the compiles that the cache serves."""

import hashlib
import pickle
from contextlib import suppress
from dataclasses import replace

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.fx.values import value_of
from eqsat_fx.internals import inductor
from eqsat_fx.report import Report
from eqsat_fx.rewrites.terms.tensors import tensors_in


class KeptReport:
    """Made before the stages change the graph. A report that cannot be kept costs only itself."""

    def __init__(self, module: fx.GraphModule, identity: str | None, *context: object) -> None:
        bodies = [x.code for x in module.modules() if isinstance(x, fx.GraphModule)]
        values = tensors_in([value_of(x) for x in module.graph.nodes])
        types = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in values if _is_dense(x)]
        key = hashlib.sha256(repr((identity, context, bodies, types)).encode()).hexdigest()
        self.path = identity and inductor.cache_folder() / "eqsat" / f"{key}.pickle"

    def store(self, report: Report) -> None:
        with suppress(OSError):
            if self.path:
                internals.write_whole(self.path, pickle.dumps(report))

    def served(self) -> Report:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            if self.path:
                return replace(pickle.loads(self.path.read_bytes()), stage="cached", cached=True)
        return Report("cached", cached=True)


def _is_dense(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested
