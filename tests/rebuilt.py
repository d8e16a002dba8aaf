"""Runs the backend's stages and then the rebuilt graphs as they are, with no Inductor compile."""

from collections import Counter

import torch
import torch._inductor.lowering  # some of the decompositions consult it
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.proxy_tensor import make_fx

import eqsat_fx
from eqsat_fx.backend.compilation import Compilation
from eqsat_fx.backend.handover import decompositions
from eqsat_fx.options import Options
from eqsat_fx.sharing.aliases import expose_aliases
from eqsat_fx.sharing.calls import calls_in

FUSED = "_scaled_dot_product_flash_attention_for_cpu"


def with_bodies(graph):
    """Its nodes, and those of a shared layer once for each call."""
    return [*graph.nodes, *(x for call in calls_in(graph) for x in call.body.graph.nodes)]


def operators(*graphs):
    """How often each operator is called. Our attention kernel also counts as torch's."""
    nodes = [node for graph in graphs for node in with_bodies(graph.graph)]
    found = Counter(
        n.target.overloadpacket.__name__ for n in nodes if hasattr(n.target, "overloadpacket")
    )
    ours = {FUSED: found["attention"] + found["trained_attention"]}
    return found + Counter(ours | {f"{FUSED}_backward": found["attention_backward"]})


def unlinked(x):
    """Inductor's results may share storage, but autograd takes none of them for a view."""
    return x.data if isinstance(x, torch.Tensor) and x._is_view() else x


class Rebuilt:
    """`Rebuilt()(fn)` is `fn` compiled by both stages, under `strict`."""

    def __init__(self, stages=("forward", "joint"), dynamic=None, **options):
        self.stages, self.dynamic = stages, dynamic
        self.options = Options.of({"strict": True, **options})
        self.graphs, self.compiles = [], 0

    def __call__(self, fn):
        torch.compiler.reset()
        return torch.compile(fn, backend=self._backend, dynamic=self.dynamic)

    @property
    def operators(self):
        return operators(*self.graphs)

    def _backend(self, module, inputs):
        self.compiles += 1
        compilation = Compilation(module, self.options)
        if "forward" in self.stages:
            compilation.forward_stage(module.graph)

        def joint(graph):
            if "joint" in self.stages:
                expose_aliases(graph.graph)
                compilation.joint_stage(graph.graph)
            return graph

        def run(graph, _):
            self.graphs.append(graph)
            return make_boxed_func(lambda *inputs: list(map(unlinked, graph(*inputs))))

        def partition(graph, *args, **kwargs):
            return min_cut_rematerialization_partition(joint(graph), *args, **kwargs)

        compiler = aot_autograd(
            fw_compiler=run,
            inference_compiler=lambda graph, inputs: run(joint(graph), inputs),
            partition_fn=partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
        try:
            return compiler(module, inputs)
        except Exception as error:
            if not compilation.retreats(error):
                raise
            return compiler(module, inputs)
        finally:
            compilation.layers.settings.close()


class Optimized:
    """`Optimized()(fn)` is `fn` traced to ATen and given to `optimize`, under `strict`."""

    def __init__(self, **options):
        self.options = options

    def __call__(self, fn):
        def run(*args):
            copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
            self.traced = make_fx(fn, pre_dispatch=True)(*copies)
            self.result = eqsat_fx.optimize(self.traced, args, strict=True, **self.options)
            return self.result.module(*args)

        return run

    @property
    def operators(self):
        return operators(self.result.module)
