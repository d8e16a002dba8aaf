"""Every failure is one line, and leaves the folder as it was."""

import io
import json
import os
import subprocess
import sys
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


@pytest.mark.parametrize(
    "command",
    [
        "explain m.pt2 --html m.pt2",
        "explain m.pt2 --save-egraph ./folder/../m.pt2",
        "explain m.pt2 --html soft",
        "optimize soft -o out.pt2 --html hard",
        "optimize f.py:build -o f.py",
        "optimize f:build -o f.py",
        "optimize folder.inner:build -o folder/inner.py",
        "explain m.pt2 --import f.py --html f.py",
        "explain m.pt2 --rules-from f --save-egraph f.py",
        "explain hf:folder --html folder/config.json",
        "explain f.py:build --html hard --save-egraph m.pt2",
        "explain f.py:build --html dangling --save-egraph new.json",
    ],
)
def test_an_output_that_is_another_file_of_the_command_is_refused_at_once(cli, command):
    Path("folder").mkdir()
    files = [Path(x) for x in ("m.pt2", "f.py", "folder/inner.py", "folder/config.json")]
    for path in files:
        path.write_text("raise SystemExit('work began')")
    os.symlink("m.pt2", "soft"), os.link("m.pt2", "hard"), os.symlink("new.json", "dangling")
    before = sorted(os.listdir())
    assert "of its own" in one_line(cli(*command.split(), code=2))
    assert sorted(os.listdir()) == before and all("work began" in x.read_text() for x in files)


def test_an_output_that_a_factory_imports_is_refused(cli):
    Path("its_layers.py").write_text(source := f"from {FACTORY} import tagger")
    Path("its_factory.py").write_text("from its_layers import tagger")
    line = one_line(cli("optimize", "its_factory.py:tagger", "-o", "its_layers.py", code=2))
    assert "the same file" in line and Path("its_layers.py").read_text() == source


FULL = """
import resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
from eqsat_fx.cli import main
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs limits on files, and /dev/full")
def test_a_full_disk(tmp_path):
    def run(*args, **streams):
        command = [sys.executable, "-B", "-c", FULL, *args]
        ran = subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **streams)
        assert ran.returncode == 2, ran.stderr
        return ran.stderr

    program = torch.export.export(nn.Linear(256, 256), (torch.randn(2, 256),))
    torch.export.save(program, tmp_path / "m.pt2")
    (tmp_path / "out.pt2").write_bytes(b"shipped")
    said = run("optimize", "m.pt2", "-o", "out.pt2", "--html", "report.html")
    assert said.startswith("error: out.pt2: cannot be written (File too large)")
    assert sorted(os.listdir(tmp_path)) == ["m.pt2", "out.pt2"]
    assert (tmp_path / "out.pt2").read_bytes() == b"shipped"
    with open("/dev/full", "w") as full:
        assert run("--version", stdout=full) == (
            "error: stdout cannot be written (No space left on device).\n"
        )


def test_no_output_is_replaced_until_all_are_on_the_disk(cli, monkeypatch):
    def fsync(file, calls=iter([None])):  # noqa: B008
        if next(calls, "full"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    files = [Path("out.pt2"), Path("report.html")]
    for path in files:
        path.write_text("shipped")
    args = f"{FACTORY}:split_and_joined", "-o", "out.pt2", "--html", "report.html"
    assert "report.html: cannot be written" in one_line(cli("optimize", *args, code=2))
    assert [path.read_text() for path in files] == ["shipped"] * 2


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
