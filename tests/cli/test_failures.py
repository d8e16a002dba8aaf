"""Every failure is one line, and leaves the folder as it was."""

import io
import json
import os
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

from eqsat_fx.cli import archive, offline

FACTORY = "tests.cli.factories"


def saved(save, value):
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


@cache
def good():
    return saved(torch.export.save, torch.export.export(nn.Linear(4, 4), (torch.randn(2, 4),)))


def zipped(entries):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as new:
        for name, content in entries.items():
            new.writestr(name, content)
    return file.getvalue()


def edited(edit):
    with zipfile.ZipFile(io.BytesIO(good())) as old:
        entries = {name: old.read(name) for name in old.namelist()}
    (name,) = (name for name in entries if name.endswith("models/model.json"))
    document = json.loads(entries[name])
    edit(document)
    return zipped(entries | {name: json.dumps(document)})


def from_a_later_torch(document):
    document["schema_version"]["major"] += 1
    document["torch_version"] = "9.0.0"


def with_an_unknown_operator(document):
    document["graph_module"]["graph"]["nodes"][0]["target"] = "torch.ops.mine.linear.default"


def with_a_flipped_bit():
    with zipfile.ZipFile(io.BytesIO(good())) as old:
        weights = old.read(next(x for x in old.namelist() if x.endswith("weight_0")))
    return good().replace(weights, bytes([weights[0] ^ 1]) + weights[1:])


def one_line(result):
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: good()[:-200], "cut short"),
        (with_a_flipped_bit, "damaged"),
        (lambda: saved(torch.save, nn.Linear(2, 2).state_dict()), "state dict"),
        pytest.param(
            lambda: saved(torch.jit.save, torch.jit.script(nn.ReLU())),
            "TorchScript",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch dropped it"),
        ),
        (lambda: b"\x08\x0a\x12\x07pytorch\x1a\x062.13.0", "ONNX"),
        (lambda: b'\x30\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda: b"hello", "not a .pt2"),
        (lambda: zipped({"notes.txt": ""}), "no exported program"),
        (lambda: zipped({"version": "8.7", "serialized_exported_program.json": "{}"}), "older"),
        (lambda: edited(from_a_later_torch), "from torch 9.0.0"),
        (lambda: edited(with_an_unknown_operator), "--import"),
    ],
)
def test_a_file_that_is_no_program(cli, content, cause):
    Path("mon modèle.pt2").write_bytes(content())
    line = one_line(cli("optimize", "mon modèle.pt2", "-o", "out.pt2", code=2))
    assert line.startswith("error: mon modèle.pt2: ") and cause in line
    assert os.listdir() == ["mon modèle.pt2"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["missing.pt2"], "missing.pt2: no such file"),
        (["."], "is a directory"),
        (["missing.py:make"], "missing.py: no such file"),
        (["model.py"], "model.py:FACTORY"),
        (["no_such_package.models:make"], "No module named"),
        ([f"{FACTORY}:taggr"], "Did you mean 'tagger'"),
        ([f"{FACTORY}:raises"], "KeyError: 'checkpoint'"),
        ([f"{FACTORY}:no_inputs"], "Return (model, args)"),
        ([f"{FACTORY}:wrong_inputs"], "cannot be traced"),
        ([f"{FACTORY}:tagger", "--length", "8"], "are for hf:NAME"),
        ([f"{FACTORY}:tagger", "--skip", "atention"], "Did you mean 'attention'"),
        ([f"{FACTORY}:tagger", "--rules-from", FACTORY], "defines no rule"),
        ([f"{FACTORY}:tagger", "--html", "nowhere/report.html"], "cannot be written"),
        ([f"{FACTORY}:tagger", "--html", "out.pt2"], "same path"),
        (["hf:."], "cannot be loaded"),
    ],
)
def test_a_bad_argument(cli, args, cause):
    assert cause in one_line(cli("optimize", *args, "-o", "out.pt2", code=2))
    assert os.listdir() == []


def raising(error):
    def save(program, path, extra_files):
        path.write_bytes(b"half")
        raise error

    return archive, "save", save


def miscompiling():
    def attempt(job, options, attempt=offline.attempt):
        graph, report = attempt(job, options)
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
        node.target = torch.ops.aten.cos.default
        return graph, report

    return offline, "attempt", attempt


@pytest.mark.parametrize(
    ("factory", "fault", "code", "cause"),
    [
        ("split_and_joined", raising(KeyboardInterrupt()), 130, ""),
        ("terminated", raising(AssertionError("not reached")), 130, ""),
        (
            "split_and_joined",
            raising(OSError(28, "No space left")),
            2,
            "out.pt2: cannot be written",
        ),
        ("split_and_joined", raising(AssertionError("a bug")), 1, "a bug"),
        ("split_and_joined", miscompiling(), 3, "output is off by"),
    ],
)
def test_an_existing_output_outlives_a_failure(cli, monkeypatch, factory, fault, code, cause):
    monkeypatch.setattr(*fault)
    Path("out.pt2").write_bytes(b"shipped")
    result = cli("optimize", f"{FACTORY}:{factory}", "-o", "out.pt2", code=code)
    assert cause in result.stderr and "Traceback" not in result.stderr
    assert os.listdir() == ["out.pt2"] and Path("out.pt2").read_bytes() == b"shipped"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ('{"nodes": {', "not valid JSON"),
        ('{"nodes": {"n": {"eclass": "c", "children": ["n"]}}, "root_eclasses": ["c"]}', "acyclic"),
    ],
)
def test_an_egraph_that_cannot_be_extracted(cli, text, cause):
    if text:
        Path("e.json").write_text(text)
    line = one_line(cli("extract", "e.json", "--json", code=2))
    assert line.startswith("error: e.json: ") and cause in line
