"""The comparison behind `bench.architectures --whole` must not pass when it has checked nothing."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bench import whole_backend
from bench.one_library import kernels_built_together


class Model(torch.nn.Linear):
    config = SimpleNamespace(is_encoder_decoder=False)

    def __init__(self):
        super().__init__(4, 4)
        self.requires_grad_(False)

    def forward(self, x):
        return super().forward(x.sin()).cos()


class PartlyEager(Model):
    def forward(self, x):
        return torch.compiler.disable(torch.matmul)(x.sin(), self.weight)


class Specialised(Model):
    def forward(self, x):
        return super().forward(torch.stack([row + i for i, row in enumerate(x)]))


def verdict(model, lengths=(1, 3, 5)):
    calls = {n: partial(lambda model, x: model(x), x=torch.randn(n, 4)) for n in lengths}
    return whole_backend.verdict(model, calls)


@pytest.fixture
def no_compilers(monkeypatch):
    for name in ("eqsat", "compile_fx"):
        monkeypatch.setattr(whole_backend, name, lambda module, inputs: module)


def test_a_model_passes_with_its_kernels_built_together():
    with kernels_built_together():
        assert verdict(Model()) == {"equal": True, "graphs": 2, "products left to eager": 0}


def test_a_fault_at_a_later_size_is_ours(no_compilers, monkeypatch):
    def faulty(module, inputs):
        return lambda *args: [y + (len(y) == 5) for y in module(*args)]

    monkeypatch.setattr(whole_backend, "eqsat", faulty)
    row = verdict(Model())
    assert (row["equal"], row["inductor"]) == (False, "equals eager")
    assert "at 5: Tensor-likes are not close" in row["error"]


def test_what_is_left_to_eager_is_counted(no_compilers):
    assert verdict(PartlyEager())["products left to eager"] > 0


def test_leaving_more_to_eager_than_inductor_does_fails(monkeypatch):
    def compared(compiler, *_):
        return {whole_backend.LEFT: 3 * (compiler is whole_backend.eqsat)}

    monkeypatch.setattr(whole_backend, "compared", compared)
    row = verdict(Model())
    assert row["equal"] is False
    assert row["error"] == "3 products left to eager, where stock Inductor leaves 0"


@pytest.mark.parametrize(
    ("model", "lengths", "error"),
    [
        (Specialised, (1, 3, 5), "no graph ran at more than one size"),
        (Specialised, range(1, 12), "recompile"),
    ],
)
def test_falling_back_fails(no_compilers, model, lengths, error):
    row = verdict(model(), lengths)
    assert row["equal"] is False
    assert error in row["error"]
    assert error in row["inductor"]


def test_what_eager_cannot_do_is_set_apart():
    row = whole_backend.verdict(Model(), {"wide": lambda model: model(torch.randn(9))})
    assert row["equal"] is None
    assert "shapes cannot be multiplied" in row["eager"]
