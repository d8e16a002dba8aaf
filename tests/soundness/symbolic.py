"""A function traced once with symbolic sizes, to be called again at others."""

import sympy
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext


def tracer(function, decompositions=None, **how):
    """`make_fx` for a graph that is differentiated later.

    Given no table, torch 2.14 turns each `detach` into an alias, which lets gradients by.
    """
    return make_fx(function, decompositions or {}, **how)


class GuardFails(Exception):
    """The graph that torch traced does not hold at these sizes."""


class SymbolicTrace:
    """Each size for which `varies` is true is a symbol, and equal sizes share one."""

    def __init__(self, function, args, varies=lambda size: True, decompositions=None):
        known = ShapeEnv()
        mode = FakeTensorMode(shape_env=known)

        def fake(x):
            kinds = [DimDynamic.DUCK if n and varies(n) else DimDynamic.STATIC for n in x.shape]
            context = StatelessSymbolicContext(dynamic_sizes=kinds)
            return mode.from_tensor(x, symbolic_context=context)

        self.module = tracer(function, decompositions, tracing_mode="symbolic")(*map(fake, args))
        self.guards = [guard.expr for guard in known.guards]
        self.guards += [sympy.Eq(*pair) for pair in known.replacements.items()]
        self.hints = dict(known.backed_var_to_val)

    def require(self, resized):
        """Raises unless the graph holds when each size `n` has become `resized(n)`."""
        sizes = {symbol: resized(int(hint)) for symbol, hint in self.hints.items()}
        if not all(guard.subs(sizes) for guard in self.guards):
            raise GuardFails
