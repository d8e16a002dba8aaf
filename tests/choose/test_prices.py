"""Extraction and the forecast for other sizes charge a term alike."""

from contextlib import closing

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from eqsat_fx.choose.forecast import Forecast
from eqsat_fx.choose.prices import FLOOR, choose
from eqsat_fx.choose.probes import Probe
from eqsat_fx.engine import Engine
from eqsat_fx.extract.cost import estimate
from eqsat_fx.inputs.graph import job_for
from eqsat_fx.options import Options
from eqsat_fx.rewrites.operators.slices import Slice


def test_a_strided_slice_that_is_broadcast_costs_the_same_in_both():
    def pairs(x, a, b):
        return ((x @ a)[:, None] + (x @ b)[None]).tanh()

    args = torch.randn(192, 64), torch.randn(64, 2), torch.randn(64, 2)
    job = job_for(make_fx(pairs, pre_dispatch=True)(*args), args, inference=True)
    with closing(Engine(job, Options())) as engine, engine.active("extract"):
        engine.encode()
        list(engine.saturation)
        choice = choose(engine.price(), 1)
        forecast = Forecast(engine.egraph, engine.encoded, choice, estimate, freezing=False)
        slices = [x for x in choice.costs if isinstance(x.op, Slice) and x.op.is_thin]
        assert slices
        for term in slices:
            seconds = forecast.seconds([term], Probe({}))
            assert seconds == pytest.approx(choice.costs[term], rel=0.01, abs=2 * FLOOR)
