"""A prepared program as the call that the backend would meet."""

from torch import fx

from eqsat_fx import internals
from eqsat_fx.advice.prediction import Call
from eqsat_fx.api.optimizing import Prepared, prepare
from eqsat_fx.inputs.exported import ExportInput
from eqsat_fx.inputs.graph import GraphInput


def call_of(prepared: Prepared, is_trained: bool) -> Call:
    """A training step needs something that takes a gradient. A joint graph's is always one."""
    if not isinstance(prepared, ExportInput | GraphInput):
        return call_of(prepare(prepared.original, *prepared.examples), True)  # type: ignore[attr-defined]
    graph = internals.copy_graph(prepared.job.module.graph)
    graph.set_codegen(fx.graph.CodeGen())
    graph.output_node().args = (graph.output_node().all_input_nodes,)
    module = fx.GraphModule(prepared.job.module, graph)
    tensors = [*prepared.inputs, *module.parameters()]
    training = is_trained and any(getattr(x, "requires_grad", False) for x in tensors)
    training &= prepared.job.stage != "joint"  # an FX graph that holds its backward already
    return Call(
        module, prepared.inputs, prepared.weights, training, autocast=internals.autocasting()
    )
