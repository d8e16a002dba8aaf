"""The ways to run a program that the suite compares."""

import copy
import logging
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from types import FunctionType

import torch
import torch._inductor.config

FAMILIES = """
    noop concat batch softmax attention algebra relative activation narrow fold store epilogue
    onednn loss linear convolution order structured
""".split()


@dataclass(frozen=True)
class Peer:
    """`backend` is a torch.compile backend, or "eager" or a runtime, which bypass Dynamo."""

    backend: str
    options: dict = field(default_factory=dict)
    runs_reference: bool = False

    @property
    def frozen(self):
        return self.backend in RUNTIMES or self.options.get("freezing", False)

    def applies(self, program, training):
        return not (training and self.frozen or self.runs_reference and program.reference is None)

    def prepare(self, program):
        """Returns the peer's version of `program.fn`, which may compile on its first call."""
        fn = program.reference if self.runs_reference else program.fn
        if self.backend == "eager":
            return fn
        if self.backend in RUNTIMES:
            return RUNTIMES[self.backend](as_onnx(fn, tuple(program.args)))
        return torch.compile(
            own_frame(fn), backend=self.backend, options=self.options or None, dynamic=False
        )

    def compiling(self):
        """The context for the first call: Dynamo reads `freezing` before it reaches a backend."""
        return torch._inductor.config.patch(freezing=self.frozen)


def own_frame(fn):
    """Dynamo keeps compiled graphs on the code object; a copy keeps each peer's to itself."""

    def call(*args):
        return fn(*args)

    return FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)


def use_threads(count):
    torch.set_num_threads(count)
    # Generated C++ depends on the count, so it has to be part of Inductor's cache key.
    torch._inductor.config.cpp.threads = count


class AsModule(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


@lru_cache(maxsize=1)
def as_onnx(fn, args):
    """The runtimes share one export."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # Exporting replaces some of a model's attributes, which the other peers' guards hold.
    module = AsModule(copy.deepcopy(fn)).eval()
    with torch.no_grad():
        exported = torch.onnx.export(module, tuple(a.detach() for a in args), verbose=False)
    return exported.model_proto.SerializeToString()


def on_onnxruntime(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle workers would otherwise spin through the next peer's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [i.name for i in session.get_inputs()]

    def run(*args):
        feed = {name: a.detach().numpy() for name, a in zip(names, args, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def on_openvino(model):
    """Left to itself it would compute in bfloat16, and pin the thread that the peers share."""
    sys.modules.setdefault("openvino_telemetry", None)  # or importing it reports to its makers
    import openvino

    core, threads = openvino.Core(), torch.get_num_threads()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()

    def run(*args):
        return torch.from_numpy(request.infer([a.detach().numpy() for a in args])[0])

    return run


RUNTIMES = {"onnxruntime": on_onnxruntime, "openvino": on_openvino}


def eqsat(**options):
    return Peer("eqsat", {"strict": True, **options})


def enabled(passes):
    return {name: {} for name in passes.split()}


OPT_IN_PASSES = {
    "pre_grad_fusion_options": enabled("""
        batch_linear batch_linear_lhs batch_layernorm batch_tanh batch_sigmoid batch_relu
        normalization_pass remove_split_with_size_one_pass merge_getitem_cat_pass
        merge_stack_tahn_unbind_pass merge_splits_pass mutate_cat_pass split_cat_pass
        unbind_stack_pass split_cat_to_slices_pass unbind_cat_to_view_pass
        split_stack_to_cats_pass unbind_stack_to_slices_pass move_reshape_out_of_split_stack_pass
    """),
    "post_grad_fusion_options": enabled("""
        normalization_aten_pass unbind_stack_aten_pass split_cat_aten_pass select_cat_aten_pass
        move_view_after_cat_aten_pass
    """),
}

PEERS = {
    "eager": Peer("eager"),
    "inductor": Peer("inductor"),
    "eqsat": eqsat(),
    "reference": Peer("inductor", runs_reference=True),
    "onnxruntime": Peer("onnxruntime"),
    "openvino": Peer("openvino"),
    "inductor-passes": Peer("inductor", OPT_IN_PASSES),
    "inductor-frozen": Peer("inductor", OPT_IN_PASSES | {"freezing": True}),
    "eqsat-flat": eqsat(share_layers=False),
    "eqsat-frozen": eqsat(freezing=True),
}
ABLATIONS = {f"no-{family}": eqsat(skip=[family]) for family in FAMILIES}
