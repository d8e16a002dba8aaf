"""Time DAG extraction on generated models, or on e-graphs in the egraph-serialize format.

python bench/extraction.py                      # generated, at two sizes
python bench/extraction.py a.json b.json --time-limit 30
"""

import argparse
import math
import random
import time
from collections.abc import Callable
from pathlib import Path

from eqsat_fx.extract import serialize
from eqsat_fx.extract.graph import CostGraph, ENode
from eqsat_fx.extract.solve import extract

VIEW = 1e-10


class Model:
    """An e-graph shaped like a saturated training graph, with the program it started from."""

    def __init__(self, jitter: float, *, pairs: bool = False) -> None:
        self.nodes: list[ENode] = []
        self.roots: list[int] = []
        self.start: dict[int, int] = {}
        self._views: dict[int, int] = {}
        self._jitter = jitter
        self._pairs = pairs
        self._random = random.Random(0)

    def op(self, cost: float, *children: int) -> int:
        """A new e-class, with a slightly dearer twin that skips views."""
        eclass = len(self.nodes)
        self.start[eclass] = eclass
        cost *= 1 + self._jitter * self._random.random()
        self.offer(eclass, cost, *children)
        if children:
            self.offer(eclass, cost + VIEW / 4, *(self._views.get(c, c) for c in children))
        return eclass

    def view(self, child: int) -> int:
        eclass = self.op(VIEW, child)
        self._views[eclass] = self._views.get(child, child)
        return eclass

    def offer(self, eclass: int, cost: float, *children: int) -> None:
        self.nodes.append(ENode(eclass, children, cost))

    def batch(self, inputs: list[int], outputs: list[int], cost: float, *shared: int) -> None:
        """Offer each output as a slice of one operator on a concat, which can make cycles."""
        joined = self.op(1e-5, *inputs)
        batched = self.op(cost, joined, *shared)
        for before, after in zip(inputs, outputs, strict=True):
            self.offer(before, VIEW, joined)
            self.offer(after, VIEW, batched)

    def layer(self, x: int, mask: int) -> tuple[int, Callable[[int], int]]:
        """A transformer layer's output, and a function that adds its backward."""
        op, view = self.op, self.view
        normed = view(op(1e-4, x, op(0)))
        weights = [view(op(0)) for _ in range(3)]
        projections = [op(2e-3, normed, weight) for weight in weights]
        self.batch(weights, projections, 5.5e-3, normed)
        for i in range(3 if self._pairs else 0):
            pair = [weights[i - 1], weights[i]], [projections[i - 1], projections[i]]
            self.batch(*pair, 3.2e-3, normed, mask)
        q, k, v = (view(view(projection)) for projection in projections)
        probabilities = op(4e-3, op(1e-3, view(op(5e-3, q, k)), mask))
        attended = op(5e-3, view(probabilities), v)
        fused = op(9e-3, q, k, v)
        self.offer(attended, VIEW, fused)
        middle = op(1e-4, x, view(op(2e-3, view(view(attended)), view(op(0)))))
        hidden = op(1e-3, view(op(8e-3, view(op(1e-4, middle, op(0))), view(op(0)))))
        output = op(1e-4, middle, view(op(8e-3, view(hidden), view(op(0)))))

        def backward(gradient: int) -> int:
            d_hidden = op(1e-3, view(op(8e-3, view(gradient))), hidden)
            d_middle = op(1e-4, gradient, view(op(8e-3, view(d_hidden))))
            d_attended = view(view(op(2e-3, view(d_middle))))
            d_scores = view(op(4e-3, view(op(5e-3, d_attended, v)), probabilities))
            d_qkv = [op(5e-3, d_scores, k), op(5e-3, d_scores, q)]
            d_qkv.append(op(5e-3, view(probabilities), d_attended))
            fused_backward = op(2.2e-2, d_attended, fused, q, k, v)
            for each in d_qkv:
                self.offer(each, VIEW, fused_backward)
            self.roots += [view(op(2e-3, view(each), normed)) for each in d_qkv]
            self.roots += [op(8e-3, view(d_hidden), middle), op(8e-3, view(gradient), hidden)]
            steps = [view(op(2e-3, view(d), w)) for d, w in zip(d_qkv, weights, strict=True)]
            return op(1e-4, d_middle, *steps)

        return output, backward


def transformer(
    classes: int, *, jitter: float = 0.0, shared_mask: bool = False, pairs: bool = False
) -> Model:
    """Layers with their backward. A mask that fusion makes optional ties all layers together."""
    model = Model(jitter, pairs=pairs)
    x = model.op(0)
    mask = model.op(1e-4) if shared_mask else model.op(0)
    backwards = []
    for _ in range(max(classes // 92, 1)):
        x, backward = model.layer(x, mask)
        backwards.append(backward)
    for backward in reversed(backwards):
        x = backward(x)
    model.roots.append(x)
    return model


def siblings(classes: int, width: int = 500) -> Model:
    """Stages of small operators, each stage of which pays only if batched as a whole."""
    model = Model(jitter=0.1)
    x = model.op(0)
    for _ in range(max(classes // (2 * width), 1)):
        inputs = [model.op(1e-6, x) for _ in range(width)]
        outputs = [model.op(1e-5, each) for each in inputs]
        model.batch(inputs, outputs, 0.9e-5 * width)
        x = model.op(1e-4, *outputs)
    model.roots.append(x)
    return model


GENERATED = {
    "equal layers": transformer,
    "unequal layers": lambda classes: transformer(classes, jitter=0.1),
    "shared mask": lambda classes: transformer(classes, shared_mask=True),
    "shared mask, rival merges": lambda classes: transformer(classes, shared_mask=True, pairs=True),
    "500 siblings": siblings,
}


def report(name, graph, start, time_limit, efforts):
    classes = len({node.eclass for node in graph.nodes})
    row = f"| {name} | {classes:,} | {len(graph.nodes):,} |"
    for settings in [{"exact": False}, *({"effort": effort} for effort in efforts)]:
        began = time.process_time()
        found = extract(graph, start=start, time_limit=time_limit, **settings)
        proof = ", optimal" if found.optimal else ""
        row += f" {found.cost:.6f} in {time.process_time() - began:.2f} s{proof} |"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--classes", nargs="+", type=int, default=[6_000, 60_000])
    parser.add_argument("--time-limit", type=float, default=30)
    args = parser.parse_args()
    columns = ["Graph", "E-classes", "E-nodes", "Greedy", "Default"]
    columns += ["Whole time limit"] if args.files else []
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns))
    for path in args.files:
        report(path.stem, serialize.read(path).graph, None, args.time_limit, [1.0, math.inf])
    for name, generate in {} if args.files else GENERATED.items():
        for classes in args.classes:
            model = generate(classes)
            report(name, CostGraph(model.nodes, model.roots), model.start, args.time_limit, [1.0])


if __name__ == "__main__":
    main()
