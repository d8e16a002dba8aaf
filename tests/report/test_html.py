import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
from PIL import Image
from torch import nn

import eqsat_fx
from eqsat_fx.report import drawing
from tests.costs import favouring_fusion

MARKUP = "<b id='injected'>&amp;\\N</b>"


class Attention(nn.Module):
    def __init__(self, capped=False):
        super().__init__()
        self.project, self.capped = nn.Linear(32, 32), capped

    def forward(self, x):
        scores = self.project(x) @ x.mT
        return (scores.tanh() if self.capped else scores).softmax(-1) @ x  # <b id='injected'>


def report_of(layers):
    """The last layer cannot be fused. The first has markup for a name."""
    model = nn.Sequential()
    for i in range(layers):
        model.add_module(str(i) if i else "<b id='injected'>", Attention(i == layers - 1))
    options = {"strict": True, "cost": favouring_fusion}
    return eqsat_fx.explain(model.requires_grad_(False), torch.randn(2, 256, 32), options=options)


@pytest.fixture(scope="module")
def small():
    return report_of(2)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_chromium_shows_the_report(small, tmp_path):
    path, shot = tmp_path / "a report é.html", tmp_path / "shot.png"
    small.save(path)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1100,1400"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = ["chromium", *flags, f"--screenshot={shot}", "--dump-dom", path.as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    for part in ("1 × fuse_attention", "saves", "test_html.py:", "cap scores", "E-graph growth"):
        assert part in page.text
    assert "<b id='injected'>" in page.text and ("id", "injected") not in page.attributes
    counts = Image.open(shot).convert("RGB").getcolors(1 << 24)
    pixels = {"#{:02x}{:02x}{:02x}".format(*colour): count for count, colour in counts}
    assert min(pixels.get(x["fillcolor"], 0) for x in (drawing.REMOVED, drawing.ADDED)) > 2000


def test_the_file_refers_to_nothing_outside_it(small, tmp_path):
    small.save(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(text)
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name.endswith(("href", "src"))]
    assert not re.search(r"@import|url\(", text)


def test_names_are_escaped_in_pictures_too(small):
    before, after = small.graphs
    renamed = [x._replace(name=MARKUP, type=MARKUP) if x is before[0] else x for x in before]
    page = Page(replace(small, graphs=(renamed, after))._repr_html_())
    assert ("id", "injected") not in page.attributes
    assert page.text.count(MARKUP) == 4  # the name and the type, drawn and listed


def test_a_deep_model_is_shown_one_kind_of_rewrite_at_a_time():
    report = report_of(12)
    page = Page(report._repr_html_())
    assert "11 × fuse_attention" in page.text and "1 × not fused" in page.text
    drawn = page.attributes.count(("class", "node"))
    assert 0 < drawn < report.before.nodes / 2
    assert page.tags["del"] == sum(len(rewrite.removed) for rewrite in report.rewrites)


def test_a_report_with_no_run_says_why():
    cached = eqsat_fx.Report("cached", cached=True)
    assert "Inductor's cache" in str(cached) and "Inductor's cache" in cached._repr_html_()
    assert MARKUP in Page(eqsat_fx.Report("joint", declined=MARKUP)._repr_html_()).text
