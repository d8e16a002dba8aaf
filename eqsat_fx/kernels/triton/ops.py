"""`torch.ops.eqsat.matmul_epilogue`, as Inductor, autograd, export and CUDA graphs see it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eqsat_fx.kernels.epilogues import FLOATS, parse
from eqsat_fx.kernels.triton import launch, reference
from eqsat_fx.kernels.triton.autotune import tuning
from eqsat_fx.kernels.triton.reference import Call


@torch.library.custom_op("eqsat::matmul_epilogue", mutates_args=())
def matmul_epilogue(
    x: Tensor,
    weights: Sequence[Tensor],
    extras: Sequence[Tensor],
    epilogue: str,
    tile: Sequence[int] | None = None,
) -> list[Tensor]:
    """What `epilogue` stores, from the products `x @ w` of one or two weights and from `extras`.

    A `tile` forces the kernel. Without one, the tuning for these very sizes and strides decides.
    """
    call = _checked(x, weights, extras, epilogue)
    with torch.autocast(x.device.type, enabled=False):
        if 0 in (*call.shape, x.size(-1)):
            return reference.evaluate(call)
        if tile is not None:
            return launch.fused(call, launch.Tile(*tile))
        found = tuning(launch.problem_of(call)) if launch.can_run(x.device, x.dtype) else None
        if found is None:
            return reference.evaluate(call)
        return launch.fused(call, found.tile) if found.pays else launch.unfused(call)


def _checked(x: Tensor, weights: Sequence[Tensor], extras: Sequence[Tensor], text: str) -> Call:
    """The kernel trusts these facts with raw pointers."""
    call = Call(x, weights, extras, parse(text))
    names = {f"p{i}" for i in range(len(weights))} | {f"e{i}" for i in range(len(extras))}
    if not weights or call.epilogue.operands != names:
        raise ValueError(
            f"the epilogue reads {sorted(call.epilogue.operands)}, "
            f"but got {len(weights)} weights and {len(extras)} extras"
        )
    if x.dtype not in FLOATS or any(w.dtype != x.dtype for w in weights):
        raise TypeError(f"x and the weights must have the same dtype, one of {FLOATS}")
    if any(extra.dtype not in (*FLOATS, torch.bool) for extra in extras):
        raise TypeError(f"an extra must be bool or one of {FLOATS}")
    if any(other.device != x.device for other in (*weights, *extras)):
        raise ValueError(f"every operand must be on {x.device}, as x is")
    if x.dim() not in (2, 3) or any(w.dim() != x.dim() for w in weights):
        raise ValueError("x and the weights must all be matrices, or all batches of matrices")
    if any(w.shape != (*x.shape[:-2], x.size(-1), call.shape[-1]) for w in weights):
        raise ValueError(f"cannot multiply {x.shape} by {[w.shape for w in weights]}")
    for extra in extras:
        sizes = zip(reversed(extra.shape), reversed(call.shape))
        if extra.dim() > x.dim() or any(own != size and own != 1 for own, size in sizes):
            raise ValueError(f"cannot broadcast an extra of {extra.shape} to {call.shape}")
    return call


@matmul_epilogue.register_fake
def _(x: Tensor, weights: Any, extras: Any, epilogue: str, tile: Any = None) -> list[Tensor]:
    call = _checked(x, weights, extras, epilogue)
    return [call.blank(name) for name in call.epilogue.stores]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    x, weights, extras, text, _ = inputs
    ctx.epilogue, ctx.products, ctx.extras = parse(text), len(weights), len(extras)
    stored = dict(zip(ctx.epilogue.stores, output, strict=True))
    ctx.kept = [name for name in ctx.epilogue.checkpoints if name in stored]
    ctx.save_for_backward(x, *weights, *extras, *(stored[name] for name in ctx.kept))
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, incoming: list[Tensor | None]) -> tuple[Any, ...]:
    weights, extras = [f"w{i}" for i in range(ctx.products)], [f"e{i}" for i in range(ctx.extras)]
    saved = dict(zip(["x", *weights, *extras, *ctx.kept], ctx.saved_tensors, strict=True))
    of_x, of_weights, of_extras, *rest = ctx.needs_input_grad
    needs = zip(["x", *weights, *extras], [of_x, *of_weights, *(of_extras or ())], strict=True)
    call = Call(saved["x"], [saved[w] for w in weights], [saved[e] for e in extras], ctx.epilogue)
    with torch.autocast(call.x.device.type, enabled=False):
        found = reference.gradients(
            call, {name: saved[name] for name in ctx.kept}, incoming, {x for x, n in needs if n}
        )
    lists = [[found.get(name) for name in names] for names in (weights, extras)]
    return found.get("x"), *lists, *[None] * len(rest)


matmul_epilogue.register_autograd(_backward, setup_context=_save)

# Saved programs may call it by its earlier name.
_EARLIER = torch.library.Library("eqsat_fx", "FRAGMENT")
_EARLIER.define(
    "matmul_epilogue(Tensor x, Tensor[] weights, Tensor[] extras, str epilogue, "
    "SymInt[]? tile=None) -> Tensor[]"
)
_EARLIER.impl("matmul_epilogue", matmul_epilogue, "CompositeImplicitAutograd")
