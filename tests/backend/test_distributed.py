"""DDP, FSDP2 and collectives inside the graph, on two gloo ranks over loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_two_ranks(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.backend.ranks", str(rank), tmp_path],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "EQSAT_FX_CACHE": str(cache)},
            cwd=Path(__file__).parents[2],
        )
        for rank, cache in enumerate([tmp_path / "one machine", tmp_path / "another"])
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    written = results[0]["as written"]
    assert sum("all_" in call for call in written) == 4
    for found in results:
        for error, rules in (found["ddp"], found["fsdp"]):
            assert error == pytest.approx(0, abs=1e-5)
            assert {"fuse_attention", "slice_of_concat"} & set(rules)
        for (error, copies), graphs in ((found["ddp stack"], 2), (found["fsdp stack"], 1)):
            assert error == pytest.approx(0, abs=1e-5) and len(copies) == graphs
        assert found["machines differ"] == written
        assert found["measured"] == found["ranks disagree on costs"] == written
