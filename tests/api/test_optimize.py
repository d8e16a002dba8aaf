import copy
import io

import pytest
import torch
from torch import fx, nn
from torch.export import ExportedProgram, export
from torch.fx.experimental.proxy_tensor import make_fx

import eqsat_fx
from tests.api.models import (
    FREE,
    TAGGER_SIZES,
    Around,
    Chain,
    Tagger,
    assert_same,
    attention,
    calls,
    tagger_inputs,
)

FUSED = "scaled_dot_product"


def optimize(*args, **options):
    return eqsat_fx.optimize(*args, strict=True, **options)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def test_a_module_keeps_its_calling_convention_state_and_free_sizes():
    model = Tagger()
    original = copy.deepcopy(model)
    result = optimize(model, *tagger_inputs(), dynamic_shapes=TAGGER_SIZES, verify=True)
    assert isinstance(result.program, ExportedProgram)
    assert calls(result.module, FUSED) == 1 and not calls(result.module, "softmax")
    assert model.calls == 0 and model.project.weight.grad is None
    assert result.module.head.weight is result.module.embedding.weight
    for sizes in ((2, 128), (3, 5), (1, 7)):
        assert_same(result.module, original, *tagger_inputs(*sizes))


@pytest.mark.parametrize("functional", [False, True])
def test_an_exported_program_is_left_as_it_was(functional):
    model = Tagger()
    program = export(copy.deepcopy(model), *tagger_inputs(), dynamic_shapes=TAGGER_SIZES)
    program = program.run_decompositions({}) if functional else program
    before = str(program)
    result = optimize(program)
    assert str(program) == before
    assert calls(result.module, FUSED) == 1
    assert result.program.range_constraints == program.range_constraints
    assert reloaded(result.program).state_dict.keys() == model.state_dict().keys()
    assert_same(result.module, model, *tagger_inputs(3, 9))


def test_the_result_refuses_sizes_that_it_was_not_made_for():
    result = optimize(Chain(), torch.randn(4, 32))
    with pytest.raises((AssertionError, RuntimeError), match="4"):
        result.module(torch.randn(5, 32))


def test_an_fx_graph_comes_back_as_one_and_takes_keywords():
    graph = fx.symbolic_trace(lambda x, y: torch.cat(x.split(2, 1), 1) + y)
    before, x, y = graph.code, torch.randn(3, 4), torch.randn(4)
    result = optimize(graph, (x,), {"y": y})
    assert graph.code == before and result.program is result.module
    assert not calls(result.module, "cat")
    assert torch.equal(result.module(x, y=y), x + y)


def test_the_submodules_of_an_fx_graph_are_looked_into():
    model, x = Chain(), torch.randn(512, 32)
    result = optimize(fx.symbolic_trace(model), (x,), freeze=True)
    assert result.report.after.flops < result.report.before.flops / 4
    torch.testing.assert_close(result.module(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_function_is_traced():
    def function(a, b, v):
        return a @ b @ v

    args = torch.randn(128, 128), torch.randn(128, 128), torch.randn(128, 1) / 128
    result = optimize(function, args)
    assert result.report.after.flops < result.report.before.flops / 10
    torch.testing.assert_close(result.module(*args), function(*args), rtol=1e-4, atol=1e-4)


def test_the_joint_graph_trains_the_models_own_parameters():
    model, (args, kwargs) = Tagger(), tagger_inputs()
    original = copy.deepcopy(model)
    result = optimize(model, args, kwargs, joint=True, verify=True)
    assert result.report.stage == "joint" and result.check.gradient_error is not None
    assert calls(result.program, "flash_attention_for_cpu_backward") == 1
    assert_same(result.module, original, args, kwargs)
    assert model.project.weight.grad is not None
    args, kwargs = tagger_inputs(2, 5)
    with pytest.raises(ValueError, match="traced for"):
        result.module(*args, **kwargs)


def test_a_no_grad_block_is_optimized_and_still_stops_gradients():
    def forward(self, x, mask):
        with torch.no_grad():
            with torch.autocast("cpu", enabled=False):
                x = x.sin()
            teacher = attention(x, mask, self.project)
        return teacher, teacher @ self.weight

    model, args = Around(forward), (torch.randn(2, 128, 16), torch.randn(128, 128))
    result = optimize(copy.deepcopy(model), args)
    assert calls(result.module, FUSED) == 1
    assert_same(reloaded(result.program).module(), model, args)


def writes_in_a_block(self, x):
    before = self.state * 2
    with torch.no_grad():
        self.state.add_(x.mean(0))
    return x @ self.weight * before + self.state * 2


def writes_under_autocast(self, x):
    before = self.state * 2
    with torch.autocast("cpu", enabled=False):
        self.state.add_(x.mean(0))
    return x @ self.weight * before + self.state * 2


def sizes_depend_on_data(self, x):
    kept = (x @ self.weight)[x[:, 0] > 0]
    return torch.cat(kept.split(8, 1), 1).sum(0) * (x > 0).sum().item()


def branches(self, x):
    y = torch.cat((x @ self.weight).split(8, 1), 1)
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))


def returns_its_input_and_weight(self, x):
    return x, self.weight.T, self.weight * 2, x.shape[0], 3


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        writes_in_a_block,
        writes_under_autocast,
        sizes_depend_on_data,
        branches,
        returns_its_input_and_weight,
    ],
)
def test_awkward_programs_survive_saving_and_loading(forward, freeze):
    model = Around(forward)
    program = reloaded(export(model, (torch.randn(6, 16),), dynamic_shapes={"args": ({0: FREE},)}))
    module = reloaded(optimize(program, freeze=freeze).program).module()
    for rows in (6, 9):
        x = torch.randn(rows, 16)
        with torch.no_grad():
            torch.testing.assert_close(module(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("traced", [False, True], ids=["module", "fx"])
def test_freezing_stores_folded_weights_in_place_of_the_old(traced):
    model, x = Chain(), torch.randn(512, 32)
    program = make_fx(model, pre_dispatch=True)(x) if traced else model
    module = optimize(program, (x,), freeze=True, verify=True, numerics="fast").module
    assert sum(t.numel() for t in module.state_dict().values()) == 32 * 32 + 3 * 32
    assert not any(p.requires_grad for p in module.parameters())
    assert all(p.requires_grad for p in model.parameters())
    torch.testing.assert_close(module(x), model(x), rtol=1e-4, atol=1e-4)


def test_freezing_leaves_random_numbers_and_returned_tensors_fresh():
    def forward(self, x):
        return x + torch.rand_like(self.weight), self.weight * 2

    model, x = Around(forward), torch.zeros(16, 16)
    module = optimize(model, (x,), freeze=True).module
    noise, doubled = module(x)
    doubled.zero_()
    assert not torch.equal(module(x)[0], noise)
    assert torch.equal(module(x)[1], model.weight * 2)


def test_freezing_keeps_batch_norm_that_trains_and_folds_one_that_does_not():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), torch.randn(4, 3, 16, 16)
    module = optimize(copy.deepcopy(model), (x,), freeze=True).module
    torch.testing.assert_close(module(x), model(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(module.get_buffer("1.running_var"), model[1].running_var)
    module = optimize(model.eval(), (x,), freeze=True).module
    assert not calls(module, "batch_norm")
    torch.testing.assert_close(module(x), model(x), rtol=1e-4, atol=1e-4)


X = torch.randn(2, 32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optimize("model.pt2", (X,)), TypeError, "not str"),
        (lambda: optimize(Chain, (X,)), TypeError, "not the class Chain"),
        pytest.param(
            lambda: optimize(torch.jit.script(nn.ReLU()), (X,)),
            TypeError,
            "TorchScript",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch dropped it"),
        ),
        (lambda: optimize(Chain()), ValueError, "example_inputs is needed"),
        (lambda: optimize(Chain(), {"x": X}), TypeError, "example_kwargs"),
        (lambda: optimize(Chain(), X, joint=True, freeze=True), ValueError, "pass one"),
        (lambda: optimize(nn.ReLU(), X, joint=True), ValueError, "requires a gradient"),
        (lambda: optimize(export(Chain(), (X,)), (X, X)), ValueError, "do not fit"),
        (lambda: optimize(Chain(), X, frezee=True), ValueError, "Did you mean 'freeze'"),
    ],
)
def test_a_bad_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
