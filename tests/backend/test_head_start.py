import threading

import pytest
import torch

from eqsat_fx.backend import head_start
from eqsat_fx.internals import inductor


@pytest.mark.parametrize("least_nodes, probes", [(1, 1), (100, 0)])
def test_one_probe_runs_and_if_it_fails_it_leaves_no_trace(monkeypatch, least_nodes, probes):
    threads = []

    def probe():
        threads.append(threading.current_thread())
        raise ImportError("it has moved")

    monkeypatch.setattr(inductor, "probe_instruction_sets", probe)
    monkeypatch.setattr(head_start, "LEAST_NODES", least_nodes)
    monkeypatch.setattr(head_start.HeadStart, "_has_probed", False)
    with torch._inductor.config.patch(fx_graph_cache=False):
        compiled = torch.compile(lambda x: x @ x, backend="eqsat", options={"strict": True})
        for x in (torch.randn(4, 4), torch.randn(4, 4).double()):
            torch.testing.assert_close(compiled(x), x @ x)
    assert [thread.is_alive() for thread in threads] == [False] * probes
