import signal

import torch
from torch import nn

from tests.api.models import TAGGER_SIZES, Chain, Tagger, tagger_inputs


def chain():
    print("a factory may print")
    torch.manual_seed(0)
    return Chain(), (torch.randn(512, 32),)


def tagger():
    torch.manual_seed(0)
    return Tagger(), *tagger_inputs(), TAGGER_SIZES


def split_and_joined():
    class Joined(nn.Module):
        def forward(self, x):
            return torch.cat(x.split(8, 1), 1).sin()

    return Joined(), {"x": torch.randn(4, 16, requires_grad=True)}


def no_inputs():
    return Chain()


def wrong_inputs():
    return Chain(), (torch.randn(4, 5),)


def raises():
    raise KeyError("checkpoint")


def terminated():
    signal.raise_signal(signal.SIGTERM)
