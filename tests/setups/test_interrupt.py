"""Ctrl-C during extraction."""

import signal
import threading

import highspy
import pytest

from eqsat_fx.extract.solve import extract
from tests.setups.test_faults import TANGLED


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
