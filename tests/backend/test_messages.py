import functools
import logging

import pytest
import torch
from torch._dynamo.exc import Unsupported

import eqsat_fx.backend


class Logger(logging.Logger):
    @functools.cache  # noqa: B019
    def warning_once(self, message):
        self.warning(message)


def program(method):
    logger, said = Logger("once"), []
    logger.addFilter(lambda record: said.append(record.getMessage()))

    def function(x, kind=None):
        y = x + 1
        getattr(logger, method)(f"the kind {kind} is unknown")
        return y * 2

    torch.compiler.reset()
    return function, said


def test_a_message_that_is_logged_once_is_logged_and_ends_no_graph():
    function, said = program("warning_once")
    compiled = torch.compile(function, backend=eqsat_fx.backend.backend, fullgraph=True)
    assert [compiled(torch.ones(())).item() for _ in range(2)] == [4, 4]
    assert said == ["the kind None is unknown"]


@pytest.mark.parametrize(("method", "backend"), [("warning", "eqsat"), ("warning_once", "eager")])
def test_other_messages_and_other_backends_are_left_alone(method, backend):
    function, said = program(method)
    with pytest.raises(Unsupported):
        torch.compile(function, backend=backend, fullgraph=True)(torch.ones(()))
    assert not said
