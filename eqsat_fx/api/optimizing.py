"""`optimize`: the engine on a model, with no compile after it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from eqsat_fx import internals
from eqsat_fx.api.double_backward import explain_double_backward
from eqsat_fx.checks.verify import Check, VerificationError, compare
from eqsat_fx.inputs.exported import Examples, ExportInput, exported
from eqsat_fx.inputs.graph import GraphInput
from eqsat_fx.inputs.job import Job
from eqsat_fx.options import Options
from eqsat_fx.pipeline import attempt, failed, without_collections
from eqsat_fx.report import Report
from eqsat_fx.warning import OptimizationWarning

Program = Callable[..., Any] | ExportedProgram


@dataclass(frozen=True)
class Result:
    module: nn.Module
    """Called as the program was, on the same parameters and buffers."""
    program: fx.GraphModule | ExportedProgram
    """An FX graph for an FX graph, the joint graph if asked for, or else an `ExportedProgram`."""
    report: Report
    check: Check | None = None
    """What `verify=True` found."""


class Prepared(Protocol):
    """A program as the engine takes it, and the way back."""

    job: Job

    @property
    def original(self) -> nn.Module: ...

    def finish(self, graph: fx.Graph | None) -> tuple[nn.Module, fx.GraphModule | ExportedProgram]:
        """The module and the program of a `Result`. With no graph, those of the job as it is."""


def optimize(
    program: Program,
    example_inputs: Sequence[Any] | torch.Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    joint: bool = False,
    freeze: bool = False,
    custom_ops: bool = False,
    **options: Any,
) -> Result:
    """Optimizes a module, a function, an FX graph or an exported program, and leaves it unchanged.

    A module is traced by `torch.export`, which gets `dynamic_shapes`. An exported program needs no
    examples. `joint` optimizes the forward and the backward as one graph. `freeze` gives up
    training, and computes now what depends on the weights alone. `custom_ops` allows our own
    operators in the result, which otherwise needs only torch.
    """
    chosen = Options.of(options, ("dynamic_shapes", "joint", "freeze", "custom_ops"))
    prepared = prepare(
        program,
        example_inputs,
        example_kwargs,
        dynamic_shapes=dynamic_shapes,
        joint=joint,
        freeze=freeze,
        custom_ops=custom_ops,
    )
    with internals.autocast_as({}), without_collections():
        graph, report = attempt(prepared.job, chosen)
        result = Result(*prepared.finish(graph), report)
        if prepared.job.stage == "forward":
            explain_double_backward(result.module, report)
        if not chosen.verify:
            return result
        examples = examples_for(program, example_inputs, example_kwargs)
        differentiable = joint or prepared.job.stage == "forward"
        return _verified(result, prepared, examples, differentiable, chosen)


def prepare(
    program: Program,
    example_inputs: Sequence[Any] | torch.Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    joint: bool = False,
    freeze: bool = False,
    custom_ops: bool = False,
) -> Prepared:
    """Traces `program` if it is no graph yet. The arguments are those of `optimize`."""
    examples = examples_for(program, example_inputs, example_kwargs)
    if joint and freeze:
        raise ValueError("joint=True is for training and freeze=True for inference: pass one")
    if dynamic_shapes is not None and (joint or _is_graph(program)):
        raise ValueError("dynamic_shapes is for a model that is yet to be traced, without joint")
    prepared = _input(program, examples, dynamic_shapes, joint, freeze)
    prepared.job = replace(prepared.job, portable=not custom_ops)
    return prepared


def _input(
    program: Program, examples: Examples | None, dynamic_shapes: Any, joint: bool, freeze: bool
) -> Prepared:
    if isinstance(program, ExportedProgram) and not joint:
        return ExportInput(program, examples, freeze)
    if examples is None:
        raise ValueError("example_inputs is needed: the program holds no examples of its own")
    if isinstance(program, fx.GraphModule) and _is_graph(program) and not joint:
        return GraphInput(program, *examples, freeze)
    if not isinstance(program, ExportedProgram):
        program = exported(program, examples, dynamic_shapes)
    if joint:
        from eqsat_fx.inputs.joint import JointInput

        return JointInput(program.module(check_guards=False), examples)
    return ExportInput(program, examples, freeze)


def _verified(
    result: Result, prepared: Prepared, examples: Examples | None, gradients: bool, options: Options
) -> Result:
    leaves = internals.pytree.tree_leaves(examples)
    if examples is None or any(_holds_no_data(x) for x in leaves):
        message = "eqsat did not verify the result: that needs example inputs that hold data"
        warnings.warn(message, OptimizationWarning, stacklevel=3)
        return result
    check = compare(
        prepared.original,
        result.module,
        *examples,
        gradients=gradients,
        padded=options.padding == "zero",
    )
    if not check.mismatch:
        return replace(result, check=check)
    reason = f"the result differs from the original: {check.mismatch}"
    if options.strict:
        raise VerificationError(reason)
    return Result(*prepared.finish(None), failed(prepared.job, reason), check)


def _holds_no_data(value: object) -> bool:
    return isinstance(value, internals.FakeTensor) or getattr(value, "is_meta", False)


def examples_for(program: Any, args: Any, kwargs: Any) -> Examples | None:
    """The arguments and keywords that were given, or else those that `program` holds."""
    if isinstance(program, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError("TorchScript cannot be optimized: pass the module that was scripted")
    if not (callable(program) or isinstance(program, ExportedProgram)) or isinstance(program, type):
        given = f"the class {program.__name__}" if isinstance(program, type) else None
        raise TypeError(
            "expected an nn.Module, a function, an fx.GraphModule or an ExportedProgram, "
            f"not {given or type(program).__name__}"
        )
    if args is None and kwargs is None:
        return program.example_inputs if isinstance(program, ExportedProgram) else None
    args = () if args is None else (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, list | tuple):
        raise TypeError(
            f"example_inputs must be a tuple of arguments, not {type(args).__name__}. "
            "Keywords go in example_kwargs."
        )
    return tuple(args), dict(kwargs or {})


def _is_graph(program: object) -> bool:
    """False too for an FX graph that calls submodules, which tracing has to look into."""
    if not isinstance(program, fx.GraphModule):
        return isinstance(program, ExportedProgram)
    return all(x.target == "_guards_fn" for x in program.graph.find_nodes(op="call_module"))
