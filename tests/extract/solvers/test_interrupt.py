"""Ctrl-C during extraction."""

import json
import signal
import subprocess
import sys
import threading

import highspy
import pytest

from eqsat_fx.extract.solve import extract
from tests.test_faults import TANGLED


@pytest.mark.parametrize("listens", [True, False])
def test_ctrl_c_cancels_the_solver_and_does_not_wait_for_it(monkeypatch, listens):
    cancelled, returned, ended = threading.Event(), threading.Event(), threading.Event()
    run, cancel, seen = highspy.Highs.run, highspy.Highs.cancelSolve, []

    def interrupted(self):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        seen.append((cancelled if listens else returned).wait(60))
        outcome = run(self)
        seen.append(self.getModelStatus())
        ended.set()
        return outcome

    monkeypatch.setattr(highspy.Highs, "run", interrupted)
    monkeypatch.setattr(highspy.Highs, "cancelSolve", lambda self: (cancel(self), cancelled.set()))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            extract(TANGLED, time_limit=600)
    finally:
        signal.signal(signal.SIGINT, handler)
    returned.set()
    assert ended.wait(60) and seen == [True, highspy.HighsModelStatus.kInterrupt]


DEAF = """
import signal, threading, highspy
def run(self):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    threading.Event().wait()
highspy.Highs.run = run
signal.signal(signal.SIGINT, signal.default_int_handler)
from eqsat_fx.cli import main
main()
"""


def test_the_command_ends_though_the_solver_does_not(tmp_path):
    nodes = {
        f"n{i}": {
            "eclass": str(x.eclass),
            "children": [f"n{c}" for c in x.children],
            "cost": x.cost,
        }
        for i, x in enumerate(TANGLED.nodes)
    }
    path = tmp_path / "egraph.json"
    path.write_text(json.dumps({"nodes": nodes, "root_eclasses": list(map(str, TANGLED.roots))}))
    ran = subprocess.run([sys.executable, "-c", DEAF, "extract", path], timeout=120)
    assert ran.returncode == 130
