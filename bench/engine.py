"""How the engine's own time and memory grow: with GPT-2's depth, and with the pieces of a split.

Each graph is taken from the hook where the backend's joint stage runs, decomposed and on fake
tensors, and is optimized in a process of its own. `start-up` is what a process pays once, to load
the rules; it is measured on a tiny graph and is not part of the other figures.
"""

import argparse

import torch
import torch.nn.functional as F
import transformers as hf
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.graph import CodeGen

from bench.isolated import in_fresh_process, usage
from bench.peers import use_threads
from bench.results import markdown


class Traced(Exception):
    """Ends a compile once its graph is in hand."""


class Capture(CustomGraphPass):
    def __call__(self, graph):
        self.module = graph.owning_module
        raise Traced

    def uuid(self):
        return None  # keeps Inductor's caches out of it


def trace(fn, *args):
    """The joint graph if anything needs a gradient, else the inference graph."""
    capture = Capture()
    torch.compiler.reset()
    with torch._inductor.config.patch(joint_custom_pre_pass=capture):
        try:
            torch.compile(fn, fullgraph=True, dynamic=False)(*args)
        except Exception:
            if not hasattr(capture, "module"):
                raise
    capture.module.graph.set_codegen(CodeGen())  # flat inputs, not (primals, tangents)
    capture.module.recompile()
    return capture.module


def gpt2(layers):
    config = hf.GPT2Config(n_layer=layers, use_cache=False, attn_implementation="eager")
    with torch.device("meta"):
        model = hf.GPT2Model(config)
    # Nothing runs, so the weights are never touched and take no resident memory.
    return trace(model.to_empty(device="cpu").train(), torch.zeros(1, 1024, dtype=torch.long))


def towers(pieces):
    def fn(x, weights, biases):
        features = [t.squeeze(1) for t in x.split(1, 1)]
        return torch.cat([F.linear(*tower).tanh() for tower in zip(features, weights, biases)], 1)

    weights, biases = ([torch.empty(s) for _ in range(pieces)] for s in ((16, 16), (16,)))
    return trace(fn, torch.empty(32, pieces, 16), weights, biases)


def norms(pieces):
    def fn(x):
        return torch.stack([F.layer_norm(t, (32,)).tanh() for t in x.split(32, 1)], 1)

    return trace(fn, torch.empty(256, pieces * 32))


GRAPHS = {"gpt2": gpt2, "towers": towers, "norms": norms}


def optimize(module):
    import eqsat_fx  # here, so that the import counts as start-up

    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    return eqsat_fx.optimize(module, inputs, strict=True)


def measure(name, size):
    use_threads(1)
    tiny, module = towers(2), GRAPHS[name](size)
    nodes = len(module.graph.nodes)
    with usage() as start_up:
        optimize(tiny)
    with usage() as used:
        result = optimize(module)
    return {
        "graph": f"{name} x {size}",
        "nodes": nodes,
        "nodes after": len(result.module.graph.nodes),
        "e-nodes": result.report.enodes,
        "seconds": round(used["seconds"], 2),
        "extra MB": round(used["megabytes"]),
        "start-up": "{seconds:.1f} s, {megabytes:.0f} MB".format(**start_up),
        "phases": ", ".join(f"{phase} {s:.2f}" for phase, s in result.report.seconds.items()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", default=list(GRAPHS), choices=GRAPHS)
    parser.add_argument("--layers", nargs="+", type=int, default=[12, 120])
    parser.add_argument("--pieces", nargs="+", type=int, default=[50, 150, 500])
    args = parser.parse_args()
    rows = []
    for name in args.graphs:
        for size in args.layers if name == "gpt2" else args.pieces:
            rows.append(in_fresh_process(measure, name, size))
            print(rows[-1], flush=True)
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
