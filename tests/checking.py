"""What the tests of set-ups share: work that the rules improve, and the comparison with eager."""

import torch

import eqsat_fx
from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.soundness.costs import random_costs


def attend(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1) @ v


def block(x, a, b):
    """Attention and a chain of matmuls, both of which the analytic cost model rewrites."""
    return attend(x, x.tanh(), x.sin()) + x.mT.contiguous().mT @ (a @ b)


def block_inputs(length=64, width=32, grad=True):
    shapes = (2, length, width), (width, 1), (1, width)
    return [(torch.randn(shape) * 0.5).requires_grad_(grad) for shape in shapes]


class NewReports:
    """The backend's reports since this was made."""

    def __init__(self):
        self.known = {id(report): report for report in eqsat_fx.reports()}

    def __iter__(self):
        return (report for report in eqsat_fx.reports() if id(report) not in self.known)

    @property
    def rules(self):
        return {rule for report in self for rewrite in report.rewrites for rule in rewrite.rules}


def check(function, inputs=block_inputs, grad=True, fires="fuse_attention", **options):
    """Asserts that `function` equals eager under costs that take nearly every rewrite on offer."""
    rebuilt, reports = Rebuilt(**{"extraction": "greedy", **options}), NewReports()
    with random_costs(0, favoured="fuse_attention"):
        assert not differences(lambda: (function, inputs()), rebuilt, grad)
    assert fires is None or fires in reports.rules, list(map(str, reports))
    return rebuilt
