"""The loss's operator by itself: what the rules' tests cannot reach."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from eqsat_fx.kernels.cpu.blocked_loss import blocked_loss


def operands(rows):
    shapes = (rows, 6), (11, 6), (11,)
    trained = [torch.randn(shape, requires_grad=True) for shape in shapes]
    labels = torch.randint(11, (rows,))
    return [*trained, labels, *(torch.rand(rows) for _ in range(4))]


def reference(hidden, weight, bias, labels, picked, spread, scale, cap):
    logits = cap[:, None] * (scale[:, None] * F.linear(hidden, weight, bias)).tanh()
    logp = logits.log_softmax(1)
    return (picked * logp.gather(1, labels[:, None])[:, 0] + spread * logp.sum(1)).sum()


@pytest.mark.parametrize("rows", [0, 1, 13])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
def test_it_equals_the_plain_formula(small_blocks, rows, early, onednn):
    given = operands(rows)
    losses = blocked_loss(*given, True, [early] * 3, onednn)[0], reference(*given)
    torch.testing.assert_close(*((x, *torch.autograd.grad(2 * x, given[:3])) for x in losses))


def test_an_infinite_gradient_stops_at_rows_without_a_share():
    *given, picked, _, _, _ = operands(4)
    loss, *_ = blocked_loss(*given, 0 * picked, None, None, None, True, [True] * 3, False)
    assert not any(x.any() for x in torch.autograd.grad(loss / 0, given[:3]))


@pytest.mark.parametrize(("summed", "early"), [(True, True), (False, False)])
def test_the_number_of_rows_may_depend_on_data(summed, early):
    shape_env = ShapeEnv()
    with FakeTensorMode(shape_env=shape_env):
        given = operands(torch.empty(9).nonzero().size(0))
        loss, *_ = blocked_loss(*given, summed, [early] * 3, False)
        gradients = torch.autograd.grad(loss.sum(), given[:3])
    assert [str(x.shape) for x in gradients] == [str(x.shape) for x in given[:3]]
