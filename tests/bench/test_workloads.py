from functools import partial

import pytest
import torch

from bench.catalogue import build
from bench.peers import Peer
from bench.spellings import check
from bench.step import Step
from bench.workloads import convolutions, fragments, requested, spellings


@pytest.mark.parametrize(
    "case", fragments.CASES | fragments.MIRRORS | convolutions.CASES | requested.CASES
)
def test_a_rewritten_fragment_equals_the_one_as_written(case):
    program = build(case)
    step = Step(program.fn, program.args, training=True)
    assert step.compare(step(program.reference))["matches"]


@pytest.mark.parametrize("make", spellings.CASES.values(), ids=spellings.CASES)
def test_a_spelling_takes_its_length_from_its_arguments(make):
    (built_for_another_length, _), (fn, args) = make(64), make(32)
    torch.testing.assert_close(built_for_another_length(*args), fn(*args))


def test_the_spellings_benchmark_tells_fused_from_unfused():
    def written_fused(length=32):
        return torch.nn.functional.scaled_dot_product_attention, spellings.qkv(1, 2, length, 8)

    run = partial(check, setting="static", training=True, peer=Peer("aot_eager"))
    assert run(written_fused) == {"fused": True, "matches": True, "differences": []}
    assert not run(partial(spellings.textbook, 32))["fused"]
