"""Translates recorded ATen calls into terms."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from eqsat_fx import internals
from eqsat_fx.rewrites import setting
from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.modules import modules_of
from eqsat_fx.rewrites.operators.constants import constant
from eqsat_fx.rewrites.operators.foreign import foreign, is_named
from eqsat_fx.rewrites.operators.pointwise import is_pointwise, translate_pointwise
from eqsat_fx.rewrites.terms.sizes import Size, are_equal, hint, normal, product, shape_of
from eqsat_fx.rewrites.terms.tensors import is_plain, strides_of, tensors_in
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.rewrites.terms.translators import MOVES_DATA, TRANSLATORS, Call, Shaped, unchanged
from eqsat_fx.rewrites.tracing import Recorded, Trace, out_of_place

modules_of("eqsat_fx.rewrites.operators")
modules_of("eqsat_fx.rewrites.attention")

aten = torch.ops.aten
Translation = Term | Sequence[Term | None]
_DROPOUT = [aten.empty_like.default, aten.bernoulli_.float, aten.div_.Scalar, aten.mul.Tensor]
_INVERSE = [aten.linalg_inv_ex.default, aten._linalg_check_errors.default]
_FALSE_STRIDES = {"copysign", "heaviside", "ldexp", "logaddexp", "logaddexp2", "xlogy"}
_FALSE_STRIDES |= {"logit_backward", "special_xlog1py"}
"""Pointwise operators whose fake results do not follow the strides of their operands."""


def translate(
    trace: Trace, inputs: Sequence[Term], is_known: Callable[[Size], bool]
) -> Translation:
    """The terms of a node's results, given those of its inputs. Raises `Refusal` if it has none."""
    translator = _Translation(is_known)
    for value, term in zip(trace.inputs, inputs, strict=True):
        if isinstance(value, torch.SymFloat):
            translator.terms[str(value)] = term
        else:
            translator.terms[id(value)] = term
    # The steps around a matmul, as in an einsum, hand their strides to nobody.
    has_matmul = any(call.target is aten.bmm.default for call in trace.calls)
    for call in _with_whole_operators(trace.calls):
        is_hidden = has_matmul and call.result is not trace.result
        require(is_hidden or not has_false_strides(call), "its strides could not be restored")
        translator.add(call)
    if isinstance(trace.result, list | tuple):
        return [translator.terms.get(id(x)) for x in trace.result]
    require(isinstance(trace.result, torch.Tensor), "it gives no tensor")
    result = translator.argument(trace.result)
    return unchanged(result) if result.term.number >= 0 else result.term


def _with_whole_operators(calls: Sequence[Recorded]) -> list[Recorded]:
    """On a CPU, torch's dropout is four calls. An inverse is two."""
    found: list[Recorded] = []
    for call in calls:
        found.append(call)
        if [x.target for x in found[-2:]] == _INVERSE:
            args, (inverse, _) = found[-2].args, found[-2].result
            found[-2:] = [Recorded(aten.linalg_inv.default, args[:1], {}, inverse)]
        if [x.target for x in found[-4:]] == _DROPOUT:
            blank, noise, scaled, product = found[-4:]
            x = blank.args[0]
            kept = noise.args[1] if len(noise.args) > 1 else 0.5  # a default is left out
            if scaled.args[1] == kept and product.args[0] is x and not noise.kwargs:
                arguments, results = (x, round(1 - kept, 15), True), (product.result, blank.result)
                found[-4:] = [Recorded(aten.native_dropout.default, arguments, {}, results)]
    return found


def scalar_constant(tensor: torch.Tensor) -> Term:
    """The term of a real tensor that was written as a literal."""
    with internals.real_tensors():
        literal = type(tensor) is torch.Tensor and tensor.numel() == 1 and not tensor.is_complex()
        require(literal and tensor.device.type != "meta", "it is not a single number")
        return constant(tensor.item(), tensor.dtype, tensor.device).term


class _Translation:
    def __init__(self, is_known: Callable[[Size], bool]) -> None:
        self.is_known = is_known
        """True for a size that follows from those of the graph's inputs."""
        self.terms: dict[int | str, Term | None] = {}

    def add(self, call: Recorded) -> None:
        target, results = call.target, tensors_in(call.result)
        require(results and is_plain(results[0]), "it gives no plain tensor")
        if target is aten.empty.memory_format and shape_of(results[0]) == (0,):
            return  # batch norm reserves it, and never reads it
        if target is aten.lift_fresh.default:
            self.terms[id(call.result)] = scalar_constant(call.args[0])
            return
        if internals.schema(target).is_mutable:
            # Only a temporary of a composite operator gets here, and it has no other reader.
            target = out_of_place(target)
            require(target and not internals.is_view(call.args[0]), "it writes to a tensor")
        translator = TRANSLATORS.get(target) or (
            translate_pointwise if is_pointwise(target) else None
        )
        is_known = translator or is_named(target)
        require(
            is_known, "it is unknown, and is random, a view or a collective, or is in no pattern"
        )
        require(setting.current().rounding or target in MOVES_DATA, "it computes")
        require(not call.kwargs.get("pin_memory"), "it pins memory")
        # A symbolic float is an operand, for which only an elementwise operator has a place.
        attributes = [*call.kwargs.values(), *(() if is_pointwise(target) else call.args)]
        require(not any(isinstance(x, torch.SymFloat) for x in attributes), "a float is symbolic")
        first = results[0]
        shape = self.argument(first.shape)
        args, kwargs = self.argument(_with_defaults(target, call.args, call.kwargs))
        empty = any(isinstance(x, Shaped) and x.term.numel == 0 for x in args) or 0 in shape
        require(not empty, "a tensor is empty")
        # Fake tensors would treat such a size as they treat it in the example, at all sizes.
        sizes = [n for x in (*results, *tensors_in(call.args)) for n in shape_of(x)]
        require(not any(map(self._is_small_by_chance, sizes)), "a size is below 2 in the example")
        count = len(call.result) if isinstance(call.result, list | tuple) else 1
        if translator:
            translated = translator(
                Call(target, tuple(shape), first.dtype, first.device, count), *args, **kwargs
            )
        else:
            require(
                len(results) == count and all(map(is_plain, results)), "it gives no plain tensor"
            )
            types = [(tuple(self.argument(x.shape)), x.dtype) for x in results]
            translated = foreign(target, (args, kwargs), types)
        terms = [translated] if isinstance(translated, Term) else translated
        given = call.result if isinstance(call.result, list | tuple) else [call.result]
        for value, term in zip(given, terms, strict=False):
            if term is not None:
                expected = product(shape_of(value)), value.dtype, value.device
                require(term.facts[:3] == expected, "the size, dtype or device differs")
            self.terms[id(value)] = term

    def _is_small_by_chance(self, size: Size) -> bool:
        if type(size) is int or not self.is_known(size):
            return False
        return hint(size) < 2 and not are_equal(size, 1)

    def argument(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            term = self.terms.get(id(value))
            if term is None or term.dtype is None:
                raise Refusal("an argument has no term")
            return Shaped(term, tuple(self.argument(shape_of(value))))
        if isinstance(value, list | tuple):
            return [self.argument(item) for item in value]
        if isinstance(value, dict):
            return {name: self.argument(item) for name, item in value.items()}
        if isinstance(value, torch.SymFloat):
            if (term := self.terms.get(str(value))) is None:
                raise Refusal("a symbolic float has no node")
            return Shaped(term, ())
        require(not isinstance(value, torch.SymBool | complex), "an argument is unusual")
        if isinstance(value, torch.SymInt) or hasattr(value, "free_symbols"):
            require(self.is_known(normal(value)), "a size depends on data")
            return normal(value)
        return value


def has_false_strides(call: Recorded) -> bool:
    """True if a real result may be transposed, as an operand is, where the fake one is not."""
    if call.target in (aten.index.Tensor, aten._unsafe_index.Tensor):
        steps = [[hint(n) for n in strides_of(x) if n != 0] for x in tensors_in(call.args[1])]
        return any(strides != sorted(strides, reverse=True) for strides in steps)
    if any(map(_has_one_channel_last, tensors_in(call.result))):
        return True
    if call.target is aten.convolution.default:
        return any(map(_has_one_channel_last, call.args[:2]))
    if call.kwargs.get("rounding_mode") == "floor":
        return call.result.is_floating_point()
    return call.target.overloadpacket.__name__.removesuffix("_") in _FALSE_STRIDES


def _has_one_channel_last(x: torch.Tensor) -> bool:
    """Such an image is contiguous too. Which layout a convolution sees in it hangs on the stride
    of its channel, where fake tensors and real ones often differ."""
    shape = shape_of(x)
    if not is_plain(x) or len(shape) not in (4, 5) or shape[1] != 1 or shape[-1] == 1:
        return False
    return normal(x.stride(1)) == normal(x.stride(-1)) == 1


@cache
def _parameters(target: internals.OpOverload) -> list[tuple[str, bool, object]]:
    return [(p.name, p.kwarg_only, p.default_value) for p in internals.schema(target).arguments]


def _with_defaults(
    target: internals.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[object], dict[str, object]]:
    args, kwargs = list(args), dict(kwargs)
    for name, keyword_only, default in _parameters(target)[len(args) :]:
        if keyword_only:
            kwargs.setdefault(name, default)
        else:
            args.append(kwargs.pop(name, default))
    return args, kwargs
