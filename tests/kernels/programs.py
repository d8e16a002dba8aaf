"""Matmuls with an epilogue, as a model would write them, for tests with and without Triton."""

from itertools import combinations

import torch
import torch.nn.functional as F

from eqsat_fx.kernels.epilogues import parse
from eqsat_fx.kernels.triton import launch

DEVICE = torch.device("cuda" if torch.cuda.is_available() and not launch.interpreting() else "cpu")
OPERATOR = torch.ops.eqsat.matmul_epilogue.default
SUBSETS = [kept for n in (1, 2, 3) for kept in combinations(("product", "sum", "result"), n)]
X, W, B, Y = (2, 9, 20), (20, 35), (35,), (2, 9, 35)


def case(fn, *shapes, dtype=torch.float32, device="cpu"):
    def make():
        args = [(torch.randn(shape) / 3).to(device, dtype) for shape in shapes]
        return fn, [x.requires_grad_() for x in args]

    return make


def gelu_keeping(kept):
    def fn(x, w, b):
        values = {"product": x @ w}
        values["sum"] = values["product"] + b
        values["result"] = F.gelu(values["sum"])
        return tuple(values[name] for name in kept)

    return fn


def after_linear(activation):
    return lambda x, w, b: activation(F.linear(x, w, b)), X, W[::-1], B


PROGRAMS = {
    "scale": (lambda x, w, s: x @ w * 0.3 * s, X, W, B),
    "residual": (lambda x, w, b, r: r + (x @ w + b), X, W, B, Y),
    "row_scale": (lambda x, w, s: (x @ w / (s * s + 1)).tanh(), X, W, (2, 9, 1)),
    "relu": after_linear(F.relu),
    "silu": after_linear(F.silu),
    "gelu_tanh": after_linear(lambda y: F.gelu(y, approximate="tanh")),
    "leaky_relu": after_linear(lambda y: F.leaky_relu(y, 0.2)),
    "relu6": after_linear(lambda y: F.relu6(y * 9)),
    "squared_relu": after_linear(lambda y: y.relu().square()),
    "quick_gelu": after_linear(lambda y: y * torch.sigmoid(1.702 * y)),
    "new_gelu": after_linear(lambda y: 0.5 * y * (1 + (0.8 * (y + 0.044715 * y**3)).tanh())),
    "two_results": after_linear(lambda y: (y.relu(), 1 - y.sigmoid())),
    "transposed": (lambda x, w, b: (x.t() @ w + b).t().tanh(), (20, 9), W, B),
    "batched": (lambda x, w, b: F.gelu(x @ w + b), X, (2, *W), (2, 1, 35)),
    "swiglu": (lambda x, a, b: F.silu(x @ a) * (x @ b), X, W, W),
    "geglu": (lambda x, a, b, c, d: F.gelu(x @ a + c) * (x @ b + d), X, W, W, B, B),
}


def kernels(graphs):
    """The epilogue of each kernel call."""
    nodes = [node for module in graphs for node in module.graph.nodes]
    return [parse(node.args[3]) for node in nodes if node.target is OPERATOR]


def matmuls(module):
    """How many products the graph computes, in the library or in a kernel."""
    names = ("mm", "bmm", "addmm", "baddbmm")
    library = [getattr(torch.ops.aten, name).default for name in names]
    return sum(
        len(node.args[1]) if node.target is OPERATOR else node.target in library
        for node in module.graph.nodes
    )
