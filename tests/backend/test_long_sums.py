"""A long sum of products is added up as it is computed, also where `addmm` may not do that."""

import re

import torch
from torch._inductor.utils import run_and_get_code


def summed(xs, w):
    products = [x @ w for x in xs]
    return (sum(products[1:5], products[0]) + (products[5] + products[6]), products[2])


def test_at_symbolic_sizes_and_sparing_a_product_that_is_read_again():
    options = {"strict": True, "skip": ["batch", "algebra", "epilogue", "onednn"]}
    compiled = torch.compile(summed, backend="eqsat", dynamic=True, options=options)
    w, xs = torch.randn(8, 24), [torch.randn(70, 8) for _ in range(7)]
    found, (code,) = run_and_get_code(compiled, xs, w)
    torch.testing.assert_close(found, summed(xs, w))
    assert "addmm(" not in code
    assert len(re.findall(r"^ +buf\d+ = empty_strided_cpu", code, re.M)) <= 4
    xs = [torch.randn(3, 8) for _ in xs]
    torch.testing.assert_close(compiled(xs, w), summed(xs, w))
