import sympy
from torch.utils._sympy.functions import FloorDiv

from eqsat_fx.rewrites.terms.sizes import normal

n = sympy.Symbol("n", integer=True, positive=True)


def test_an_exact_division_is_carried_out():
    assert normal(4 * n * FloorDiv(n**2, n, evaluate=False)) == 4 * n**2


def test_an_inexact_division_stays():
    for size in (FloorDiv(n + 1, 2), FloorDiv(n**2 + n, 2), FloorDiv(7, n)):
        assert [normal(size).subs(n, i) for i in (2, 3)] == [size.subs(n, i) for i in (2, 3)]
        assert normal(size).has(FloorDiv)
