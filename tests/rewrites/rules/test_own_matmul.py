"""Our C++ matmul and convolution: where they are chosen, and that the result equals eager's."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import eqsat_fx
from eqsat_fx.rewrites.operators import native, native_matmul
from eqsat_fx.rewrites.operators.native_matmul import HANDLING
from eqsat_fx.rewrites.target import calibration
from eqsat_fx.rewrites.target.description import reference
from tests.oracle import differences
from tests.rebuilt import Optimized, Rebuilt
from tests.targets import rates_with

pytestmark = pytest.mark.usefixtures("own_matmul")


def mlp(x, a, b, bias):
    return F.linear(F.gelu(F.linear(x, a, bias)), b) + x


def mlp_inputs(rows=64, dtype=torch.float32):
    shapes = (2, rows, 128), (160, 128), (128, 160), (160,)
    return [(torch.randn(shape, dtype=dtype) / 8).requires_grad_() for shape in shapes]


def epilogues(rebuilt):
    nodes = [node for graph in rebuilt.graphs for node in graph.graph.nodes]
    return [node.args[3] for node in nodes if "eqsat.fused_" in str(node.target)]


def compiled(**options):
    return lambda fn: torch.compile(fn, backend="eqsat", options={"strict": True, **options})


def called(fast, model, x):
    """The operators that `fast` calls, once it is seen to equal `model`."""
    with torch.no_grad():
        with torch.profiler.profile() as profile:
            found = fast(x)
        torch.testing.assert_close(found, model(x), atol=1e-4, rtol=1e-4)
    return [x.name for x in profile.events()]


def test_bias_activation_and_residual_run_in_the_matmuls():
    rebuilt = Rebuilt()
    assert differences(lambda: (mlp, mlp_inputs()), rebuilt, False) == []
    assert set(rebuilt.operators) <= {"fused_matmul", "view", "permute"}
    assert len(epilogues(rebuilt)) == 2


@pytest.mark.parametrize("wrapped", [mlp, lambda *x: checkpoint(mlp, *x, use_reentrant=False)])
def test_a_training_step_runs_on_it_too(wrapped):
    rebuilt = Rebuilt()
    assert differences(lambda: (wrapped, mlp_inputs()), rebuilt, True) == []
    assert rebuilt.operators["fused_matmul"] >= 6 and not rebuilt.operators["mm"]


def test_a_gated_pair_is_one_call_that_stores_what_is_returned():
    def gated(x, a, b):
        gate = F.linear(x, a)
        return F.silu(gate) * F.linear(x, b), gate

    rebuilt = Rebuilt()
    shapes = (40, 512), (640, 512), (640, 512)
    assert differences(lambda: (gated, [torch.randn(x) / 8 for x in shapes]), rebuilt, False) == []
    (epilogue,) = epilogues(rebuilt)
    assert "p1" in epilogue and "p0" in epilogue.partition("->")[2]


@pytest.mark.parametrize(
    ("wrap", "given"),
    [
        (Rebuilt(), {"rows": 1}),
        (Rebuilt(), {"dtype": torch.float64}),
        (Rebuilt(skip=["epilogue"]), {}),
        (Rebuilt(numerics="exact"), {}),
        (Optimized(custom_ops=True), {}),
    ],
)
def test_it_stays_out(wrap, given):
    assert differences(lambda: (mlp, mlp_inputs(**given)), wrap, False) == []
    assert not wrap.operators["fused_matmul"]


@pytest.mark.parametrize(("lead", "calls"), [(None, 0), (0.5, 0), (1.2, 2)])
def test_the_rates_decide(lead, calls):
    target = eqsat_fx.local_target()
    rate = lead and lead * target.rates.float32
    rates = replace(target.rates, native=rate, native_thin=rate)
    rebuilt = Rebuilt(target=replace(target, rates=rates))
    assert differences(lambda: (mlp, mlp_inputs(rows=256)), rebuilt, False) == []
    assert rebuilt.operators["fused_matmul"] == calls


def test_without_a_compiler_torchs_matmul_runs(monkeypatch):
    monkeypatch.setattr(native, "builds", lambda kernel, dtype: False)
    rebuilt = Rebuilt()
    assert differences(lambda: (mlp, mlp_inputs()), rebuilt, False) == []
    assert not rebuilt.operators["fused_matmul"]


def test_a_step_in_half_precision_is_left_to_inductor():
    def rounded(x, a, b, bias):
        return F.linear(x, a, bias).half().relu()

    rebuilt = Rebuilt()
    assert differences(lambda: (rounded, mlp_inputs()), rebuilt, False) == []
    assert epilogues(rebuilt) == ["-> p0"]


def test_one_compile_serves_all_sizes_and_sees_a_weight_change():
    model = nn.Sequential(nn.Linear(300, 400), nn.SiLU(), nn.Linear(400, 300))
    fast = torch.compile(model, backend="eqsat", options={"strict": True}, dynamic=True)
    assert called(fast, model, torch.randn(70, 300)).count("eqsat::fused_matmul") >= 2
    model[0].weight.data.mul_(-2)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 5, 1200):
            assert called(fast, model, torch.randn(rows, 300)).count("eqsat::fused_matmul") == 2


def test_frozen_weights_are_packed_once():
    model, x = nn.Sequential(nn.Linear(300, 70), nn.GELU()).eval(), torch.randn(40, 300)
    with torch._inductor.config.patch(freezing=True):
        fast = compiled(freezing=True)(model)
        assert "eqsat::packed_weight" in called(fast, model, x)
        later = called(fast, model, x)
    assert "eqsat::fused_matmul" in later and "eqsat::packed_weight" not in later


class Bottleneck(nn.Module):
    def __init__(self, groups=1):
        super().__init__()
        shapes = (3, 32, 3, 2, 1), (32, 64, 1), (64, 64, 3, 1, 2, 2, groups), (64, 32, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(*shape, bias=i % 2), nn.BatchNorm2d(shape[1]))
            for i, shape in enumerate(shapes)
        )
        for _, norm in self.layers:
            for values in (norm.weight, norm.running_var):
                nn.init.uniform_(values, 0.5, 2)

    def forward(self, x):
        stem, reduce, middle, expand = self.layers
        x = stem(x).relu()
        return (expand(middle(reduce(x).relu()).relu()) + x).relu()


def images(batch=2):
    return [torch.randn(batch, 3, 40, 36)]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(("groups", "left"), [(1, 0), (4, 1)])
def test_convolutions_take_batch_norm_residual_and_activation(batch, groups, left):
    model, rebuilt = Bottleneck(groups).eval(), Rebuilt()
    assert differences(lambda: (model, images(batch)), rebuilt, False) == []
    found = rebuilt.operators
    assert (found["fused_convolution"], found["convolution"]) == (4 - left, left)
    assert found["relu"] == left and not found["mm"] and not found["bmm"]


@pytest.mark.parametrize("training", [False, True])
def test_convolutions_equal_eagers_through_inductor_at_changing_sizes(one_build, training):
    model = Bottleneck(groups=4).eval()
    fast = compiled()(model)
    for shape in ((2, 3, 40, 36), (3, 3, 40, 36), (3, 3, 21, 50)):

        def make(shape=shape):
            return model, [torch.randn(shape).requires_grad_(training)]

        assert differences(make, lambda _: fast, training) == []
        with torch.set_grad_enabled(training), torch.profiler.profile() as profile:
            fast(*make()[1])
        is_ours = any(x.name == "eqsat::fused_convolution" for x in profile.events())
        assert is_ours == (shape[2] == 40)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_with_freezing_filters_are_packed_once_and_a_grouped_one_keeps_inductors_fusion():
    model, (x,) = Bottleneck(groups=4).eval(), images()
    with torch._inductor.config.patch(freezing=True):
        fast = compiled(freezing=True)(model)
        assert "eqsat::packed_filters" in called(fast, model, x)
        names = called(fast, model, x)
    assert names.count("eqsat::fused_convolution") == 3 and "eqsat::packed_filters" not in names
    assert names.count("mkldnn::_convolution_pointwise") == 1


@pytest.mark.parametrize(
    ("layer", "options", "is_taken"),
    [
        ((128, 128, 3, 1, 1), {}, True),
        ((128, 128, 3, 1, 0), {}, True),
        ((128, 128, 3, 1, 1), {"skip": ["winograd"]}, False),
        ((128, 128, 3, 2, 1), {}, False),
        ((128, 128, 3, 1, 2, 2), {}, False),
        ((3, 128, 3, 1, 1), {}, False),
    ],
)
def test_winograds_method_is_taken_where_it_fits_and_pays(layer, options, is_taken):
    model, rebuilt = nn.Sequential(nn.Conv2d(*layer), nn.ReLU()), Rebuilt(**options)
    assert differences(lambda: (model, [torch.randn(2, layer[0], 21, 24)]), rebuilt, False) == []
    (call,) = (x for x in rebuilt.graphs[-1].graph.nodes if "fused_conv" in str(x.target))
    assert (call.args[6:] == (True,)) == is_taken


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("training", [False, True])
def test_half_precision_runs_on_it_and_is_as_exact_as_eager(dtype, training):
    def results(fn, dtype):
        inputs = [x.detach().to(dtype).requires_grad_(training) for x in given]
        y = fn(*inputs)
        return y, *(torch.autograd.grad(y, inputs, torch.ones_like(y)) if training else ())

    given, rebuilt = mlp_inputs(dtype=dtype), Rebuilt()
    found = results(rebuilt(mlp), dtype), results(mlp, dtype), results(mlp, torch.float64)
    assert len(epilogues(rebuilt)) == (6 if training else 2)
    for ours, eager, exact in zip(*found, strict=True):
        assert ours.dtype == dtype and (ours - exact).norm() <= 1.5 * (eager - exact).norm()


def test_half_precision_is_left_to_torch_where_the_processor_has_instructions_for_it(monkeypatch):
    rate = reference("cpu").rates.float32
    monkeypatch.setattr(calibration, "rates", rates_with(native=rate, bfloat16=rate))
    rebuilt = Rebuilt()
    rebuilt(mlp)(*(x.detach() for x in mlp_inputs(dtype=torch.bfloat16)))
    assert rebuilt.graphs and not epilogues(rebuilt)


def test_a_shortcut_is_finished_in_its_own_convolution_and_stays_channels_last():
    shapes = (8, 64, 3), (64, 256, 1), (64, 64, 1), (64, 256, 1)
    stem, shortcut, reduce, expand = (nn.Conv2d(*shape) for shape in shapes)

    def block(images):
        x = stem(images).relu()
        return (shortcut(x) + expand(reduce(x).relu())).relu()

    rebuilt = Rebuilt()
    assert differences(lambda: (block, [torch.randn(1, 8, 30, 30)]), rebuilt, False) == []
    assert rebuilt.operators["fused_convolution"] == 4 and not rebuilt.operators["add"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("geometry", [(3, 1, 1), (3, 2, 1), (4, 3, 5, 7)])
def test_a_convolution_along_one_dimension_is_ours_too(geometry, training):
    model, rebuilt = nn.Sequential(nn.Conv1d(48, 80, *geometry), nn.GELU()), Rebuilt()

    def make():
        return model, [torch.randn(2, 48, 300, requires_grad=training)]

    assert differences(make, rebuilt, training) == []
    assert rebuilt.operators["fused_convolution"] == 1


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_gelu_that_inductor_took_apart_is_one_step_of_the_epilogue(is_masked):
    def block(x, a, b, mask):
        h = F.linear(x, a)
        y = F.linear(h * 0.5 * (1 + (h * 0.5**0.5).erf()), b)
        return (y * mask).sum(1) if is_masked else y

    shapes, rebuilt = ((8, 128, 256), (1024, 256), (256, 1024)), Rebuilt()
    args = *(torch.randn(shape) / 8 for shape in shapes), torch.rand(8, 128, 1) > 0.5
    assert differences(lambda: (block, args), rebuilt, False) == []
    assert epilogues(rebuilt)[0] == "t0=gelu.float32(p0) -> t0"
    assert bool(rebuilt.operators["nonzero"]) == is_masked


@pytest.mark.parametrize("trainable", [False, True])
def test_the_weights_of_a_norm_are_no_mask_of_channels(trainable, without_native):
    model = nn.Sequential(nn.Conv2d(512, 512, 1), nn.Conv2d(512, 512, 1), nn.BatchNorm2d(512))
    model.eval().requires_grad_(trainable)
    rebuilt = Rebuilt()
    assert differences(lambda: (model, [torch.randn(1, 512, 28, 28)]), rebuilt, False) == []
    assert not rebuilt.operators["nonzero"]


@pytest.mark.parametrize(
    ("depth", "width", "is_ours"),
    [(8, 16, False), (768, 512, True), (384, 64, True), (32, 16, False)],
)
def test_a_small_lead_does_not_pay_for_short_sums(depth, width, is_ours, monkeypatch):
    rate = reference("cpu").rates.float32
    monkeypatch.setattr(native_matmul, "HANDLING", HANDLING)
    monkeypatch.setattr(calibration, "rates", rates_with(native=1.2 * rate, native_thin=rate))
    rebuilt, args = Rebuilt(), (torch.randn(2**18 // width, depth), torch.randn(depth, width) / 32)
    assert not differences(lambda: (lambda x, w: (x @ w).relu(), args), rebuilt, False)
    assert bool(rebuilt.operators["fused_matmul"]) == is_ours


def test_a_long_sum_of_products_is_added_up_as_it_is_computed():
    def summed(*operands):
        return sum(x @ w for x, w in zip(operands[:8], operands[8:]))

    def make():
        return summed, [*torch.randn(8, 8192, 64), *torch.randn(8, 64, 512) / 8]

    rebuilt = Rebuilt(skip=["batch"])
    assert differences(make, rebuilt, False) == []
    calls = [x for x in rebuilt.graphs[0].graph.nodes if "eqsat.fused_" in str(x.target)]
    assert [len(x.args[2]) for x in calls] == [0] + [1] * 7 and not rebuilt.operators["add"]


@pytest.mark.parametrize("training", [False, True])
def test_a_near_miss_of_a_gelu_keeps_its_erf(training):
    def block(x, a, b, bias):
        h = F.linear(x, a, bias)
        return F.linear(h * 0.5 * (1 + (h * 0.7).erf()), b)

    rebuilt = Rebuilt()
    assert differences(lambda: (block, mlp_inputs()), rebuilt, training) == []
    steps = " ".join(epilogues(rebuilt))
    assert "gelu" not in steps and ("erf" in steps or rebuilt.operators["erf"])


def test_two_products_are_not_interleaved_for_a_loop_that_broadcasts_them(own_matmul):
    """That loop would run without vectors."""

    def pairs(x, w):
        both = torch.cat([x[:, None].expand(192, 192, 64), x[None].expand(192, 192, 64)], -1)
        return F.linear(both, w).tanh()

    rebuilt, args = Rebuilt(), (torch.randn(192, 64), torch.randn(32, 128) / 11)
    torch.testing.assert_close(rebuilt(pairs)(*args), pairs(*args))
    (total,) = rebuilt.graphs[0].graph.find_nodes(
        op="call_function", target=torch.ops.aten.add.Tensor
    )
    assert [x.meta["val"].stride(-1) for x in total.all_input_nodes] == [1, 1]
