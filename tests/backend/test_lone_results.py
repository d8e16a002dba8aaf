"""Our operators under Inductor's C++ wrapper."""

import torch
import torch.nn.functional as F

from eqsat_fx.backend.lone_results import TWINS
from tests.oracle import differences


def test_every_operator_that_returns_a_list_has_a_twin():
    ours = [x for x in torch._C._jit_get_all_schemas() if x.name.startswith("eqsat::")]
    assert {x.name for x in ours if str(x).endswith("[]")} == {op.name() for op in TWINS}


def test_a_training_step_runs_under_the_cpp_wrapper(own_matmul):
    def fn(x, w, k):
        return (F.linear(x, w) @ k.mT / 8).softmax(-1) @ k

    def make():
        w = (torch.randn(64, 64) / 8).requires_grad_()
        return fn, (torch.randn(4, 1024, 64), w, torch.randn(4, 1024, 64))

    options = {"strict": True, "cpp_wrapper": True}
    with torch.profiler.profile() as profile:
        found = differences(make, torch.compile(backend="eqsat", options=options), True)
    twins = {"eqsat::first_of_fused_matmul", "eqsat::first_of_attention_backward"}
    assert found == [] and twins <= {x.name for x in profile.events()}
