import os
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]


def test_the_tutorial_runs(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "tutorial.ipynb", as_version=4)
    client = nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    )
    client.execute(env=os.environ | {"OMP_NUM_THREADS": "1"})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = {kind for output in outputs for kind in output.get("data", {})}
    assert {"text/html", "image/svg+xml"} <= shown
    printed = "".join(output.get("text", "") for output in outputs)
    for part in ("x fuse_attention", "not fused", "is false", "x fused_rms_norm", "x exp_of_sum"):
        assert part in printed
    assert 'padding="zero" would save' in printed and "x skip_discarded_rows" in printed
    assert "mixed = (weights @ v)" in printed, "a rewrite does not show its line in the cell"
    assert "OptimizationWarning" not in printed
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("page", ["notebooks.md", "writing-rules.md"])
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "page"})
