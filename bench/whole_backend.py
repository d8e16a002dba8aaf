"""Calls of one model at changing sizes, through the whole backend, against eager."""

import contextlib
import copy
import gc
from collections import defaultdict

import torch
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental import _config as shapes_config

from bench.one_library import kernels_built_together
from eqsat_fx.backend import backend

PRODUCTS = ("aten::linear", "aten::matmul", "aten::addmm", "aten::bmm", "aten::convolution")
IN_A_GRAPH = "in a graph"
LEFT = "products left to eager"


@contextlib.contextmanager
def cheap_compiles():
    """A compile makes many lasting objects, and each collection of garbage walks them all."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        with kernels_built_together():
            yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def tracing():
    """Changing sizes end at wholly symbolic graphs, so the static ones before are skipped.

    Each input has symbols of its own, as it has then, and not one symbol for each value.
    """
    with (
        torch._dynamo.config.patch(assume_static_by_default=False, specialize_float=True),
        torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, suppress_errors=False),
        shapes_config.patch(use_duck_shape=False),
    ):
        yield


def eqsat(module, inputs):
    return backend(module, inputs, options={"strict": True})


class Watched:
    """A backend that notes the symbolic sizes at which each of its graphs runs."""

    def __init__(self, compiler):
        self.compiler, self.sizes = compiler, defaultdict(set)

    def __call__(self, module, inputs):
        compiled = self.compiler(module, inputs)

        def run(*args):
            self.sizes[run].add(tuple(x for x in args if isinstance(x, int)))
            with torch.profiler.record_function(IN_A_GRAPH):
                return compiled(*args)

        return run


def eager_products(call, model):
    """How many matrix products of a call run outside the compiled graphs."""

    def is_compiled(event):
        return event is not None and (event.name == IN_A_GRAPH or is_compiled(event.cpu_parent))

    with torch.profiler.profile() as profile:
        call(model)
    return sum(x.name in PRODUCTS and not is_compiled(x) for x in profile.events())


def compared(compiler, model, calls, wanted):
    """Raises unless each call gives what is wanted. Counts what a graph break leaves to eager."""
    torch.compiler.reset()
    model, watched = copy.deepcopy(model), Watched(compiler)
    # `generate` calls the encoder by itself.
    for part in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        part.forward = torch.compile(part.forward, backend=watched)
    uncompiled = 0
    for (label, call), want in zip(calls.items(), wanted, strict=True):
        with tracing():
            torch.testing.assert_close(
                call(model), want, rtol=1e-4, atol=1e-4, msg=f"at {label}: {{}}".format
            )
            uncompiled += eager_products(call, model)
    if all(len(sizes) < 2 for sizes in watched.sizes.values()):
        raise AssertionError("no graph ran at more than one size")
    return {"graphs": len(watched.sizes), LEFT: uncompiled}


def described(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def verdict(model, calls):
    """`calls` are functions of the model, by label. Where we fail, stock Inductor is tried too.

    We fail if we leave more products to eager than it does.
    """
    try:
        wanted = [call(model) for call in calls.values()]
    except Exception as error:
        return {"equal": None, "eager": described(error)}
    try:
        ours = compared(eqsat, model, calls, wanted)
        if ours[LEFT] and ours[LEFT] > (theirs := compared(compile_fx, model, calls, wanted)[LEFT]):
            error = f"{ours[LEFT]} {LEFT}, where stock Inductor leaves {theirs}"
            return {"equal": False, "error": error, "inductor": "equals eager"}
        return {"equal": True, **ours}
    except Exception as error:
        row = {"equal": False, "error": described(error), "inductor": "equals eager"}
    try:
        compared(compile_fx, model, calls, wanted)
    except Exception as error:
        row["inductor"] = described(error)
    return row
