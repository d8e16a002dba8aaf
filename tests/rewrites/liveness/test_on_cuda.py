"""Live rows in CUDA's forms, with a CPU standing in for its kernels."""

from functools import partial

import pytest

from tests.rebuilt import Rebuilt
from tests.rewrites.attention import cuda_stand_in
from tests.rewrites.attention.attention_cases import ALLOWED, excess
from tests.rewrites.liveness.cuda_cases import CASES, by_products, given


@pytest.mark.parametrize("name", CASES)
def test_one_compile_is_as_accurate_as_eager_on_any_mask(name):
    (make, operator), rebuilt = CASES[name], Rebuilt(cost=by_products)
    compiled = rebuilt(make(given()[0])[0])
    with cuda_stand_in.standing_in() as launches:
        for mask in given():
            assert excess(partial(make, mask), lambda _: compiled, True) <= ALLOWED
    assert rebuilt.compiles == 1 and rebuilt.operators[operator]
    is_ragged = operator == "sequence_attention" and name != "static_cache"
    assert bool(launches) == is_ragged
