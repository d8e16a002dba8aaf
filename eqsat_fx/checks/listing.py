"""Prints a difference as a Python program that shows it."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.checks.operands import GENERATOR, drawing
from eqsat_fx.checks.program import Call, Value
from eqsat_fx.checks.stand_ins import STAND_INS
from eqsat_fx.checks.trial import Difference


def listing(difference: Difference) -> str:
    """It draws the very operands of the check, and ends in the error or a failed assertion."""
    program = difference.program
    if program is None:
        return ""
    printer = _Printer()
    lines = ["generator = torch.Generator().manual_seed(0)"]
    lines += printer.calls(list(drawing(program, difference.draw)))
    leaves = [x for x in program.operands if x.requires_grad]
    lines += [f"{printer.text(x)}.requires_grad_()" for x in leaves]
    lines += ["# as written", *printer.calls(program.old)]
    lines += ["# as rewritten", *printer.calls(program.new)]
    lines += [f"old, new = {printer.text(program.expected)}, {printer.text(program.found)}"]
    if leaves:
        lines += [
            "seeds = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in old]",
            "for results in old, new:",
            "    loss = sum((y * seed).sum() for y, seed in zip(results, seeds))",
            f"    results += torch.autograd.grad(loss, {printer.text(leaves)}, "
            "retain_graph=True, materialize_grads=True)",
        ]
    i = difference.result
    lines += [f"torch.testing.assert_close(new[{i}], old[{i}], equal_nan=True)"]
    return "\n".join([*sorted(printer.imports, reverse=True), "aten = torch.ops.aten", *lines])


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.imports = {"import torch"}
        self.definitions: list[str] = []

    def calls(self, calls: Sequence[Call]) -> Iterator[str]:
        for call in calls:
            given = [self.text(x) for x in call.args]
            given += [f"{name}={self.text(x)}" for name, x in call.kwargs.items()]
            yield from self.definitions
            self.definitions.clear()
            names = [self.names.setdefault(x, f"v{len(self.names)}") for x in call.results]
            names = names if _gives_several(call) else names[:1]
            left = ", ".join([*names, "*_"] if names and _gives_several(call) else names) or "_"
            yield f"{left} = {self._function(call)}({', '.join(given)})"

    def _function(self, call: Call) -> str:
        if call.name in STAND_INS:
            self.imports.add("from eqsat_fx.checks import stand_ins")
            return f"stand_ins.{STAND_INS[call.name].__name__}"
        if call.target.namespace != "aten":
            self.imports.add("import eqsat_fx.backend")  # it registers the operators
        return ("" if call.target.namespace == "aten" else "torch.ops.") + str(call.target)

    def text(self, x: object) -> str:
        if isinstance(x, Value):
            return self.names.get(x, "None")
        if isinstance(x, list | tuple):
            return f"[{', '.join(map(self.text, x))}]"
        if isinstance(x, torch.Tensor):
            return f"torch.tensor({self.text(x.tolist())}, dtype={x.dtype})"
        if isinstance(x, float) and not math.isfinite(x):
            return f"float('{x}')"
        if isinstance(x, fx.GraphModule):
            name = f"body{len(self.names)}_{len(self.definitions)}"
            self.imports |= {"from math import inf", "from torch import device"}
            self.definitions.append(x.code.strip().replace("forward(self, ", f"{name}(", 1))
            return name
        if isinstance(x, torch.device):
            return "'cpu'"
        return "generator" if x is GENERATOR else repr(x)


def _gives_several(call: Call) -> bool:
    if call.name in STAND_INS:
        return call.name == "native_dropout"
    returns = internals.schema(call.target).returns
    return len(returns) > 1 or isinstance(returns[0].type, torch.ListType)
