"""A function that calls a model is optimized on that model's own parameters."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import eqsat_fx
from eqsat_fx.inputs.closures import modules_of

NET, UNUSED = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4)


def helper(x):
    return [NET(x) for _ in range(2)][1]


class Service:
    def __init__(self):
        self.net, self.spare = NET, UNUSED

    def __call__(self, x):
        return self.net(x)


def closing(held, call):
    return lambda x: call(held, x)


SPELLINGS = {
    "global": lambda x: NET(x) + NET[0](x),
    "helper": lambda x: helper(x),
    "decorated": torch.enable_grad()(helper),
    "closure": closing(NET, lambda net, x: net(x)),
    "list": closing([NET, NET[0]], lambda nets, x: nets[0](x)),
    "attribute": (lambda job: lambda x: job.net(x))(SimpleNamespace(net=NET, spare=UNUSED)),
    "default": lambda x, net=NET: net(x),
    "partial": partial(lambda net, x: net(x), NET),
    "method": NET.forward,
    "object": Service(),
    "its method": Service().__call__,
}


@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
def test_the_parameters_get_their_gradients(function):
    assert list(modules_of(function).values()) == [NET]
    x, weights = torch.randn(3, 4), list(NET.parameters())
    result = eqsat_fx.optimize(function, (x,), strict=True)
    got, want = (torch.autograd.grad(f(x).sum(), weights) for f in (result.module, function))
    torch.testing.assert_close(got, want)


def test_modules_are_named_as_in_the_code_where_they_can_be():
    encoder, forward = nn.Linear(4, 4), nn.Linear(4, 4)
    result = eqsat_fx.optimize(lambda x: forward(encoder(x)), (torch.randn(3, 4),), strict=True)
    assert {name.partition(".")[0] for name in result.program.state_dict} == {
        "encoder",
        "forward_1",
    }
