import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import eqsat_fx
from eqsat_fx.cli import demo_model
from eqsat_fx.cli.model import Model
from tests.api.models import Chain, assert_same, calls, tagger_inputs
from tests.cli import factories

CHAIN, TAGGER = "tests.cli.factories:chain", "tests.cli.factories:tagger"
JOINED = "tests.cli.factories:split_and_joined"
OWN_RULE = """
import torch
import eqsat_fx

@eqsat_fx.rule(lambda x: torch.relu(torch.relu(x)))
def relu_once(x):
    return torch.relu(x)

def model():
    return (lambda x: x.relu().relu()), (torch.randn(512, 512),)
"""


def test_help_warns_of_code_in_files_and_loads_nothing_heavy():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'egglog', 'numpy', 'highspy']));"
        "from eqsat_fx.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "optimize", "--help"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Loading a .pt2 file runs code" in " ".join(said.split())


def test_optimize_sums_up_and_writes_a_program_that_trains(cli):
    said = cli("optimize", TAGGER, "-o", "out.pt2", "--html", "report.html").stdout
    for expected in ("fuse_attention", "kernels", "FLOPs", "bytes", "largest error", "gradients"):
        assert expected in said
    assert sorted(os.listdir()) == ["out.pt2", "report.html"]
    module = torch.export.load("out.pt2").module()
    assert module.head.weight.data_ptr() == module.embedding.weight.data_ptr()
    module.head.weight = module.embedding.weight  # torch loads tied weights as two objects
    assert_same(module, factories.tagger()[0], *tagger_inputs(3, 8))


def test_json_is_all_that_is_printed_and_freezing_folds(cli):
    said = json.loads(cli("optimize", CHAIN, "-o", "out.pt2", "--freeze", "--json").stdout)
    assert said["version"] == 1 and said["check"]["mismatch"] is None
    assert said["report"]["after"]["flops"] < said["report"]["before"]["flops"] / 4
    assert "first.weight" not in torch.export.load("out.pt2").state_dict


def test_a_file_with_spaces_and_accents_is_optimized_in_place_with_its_extras(cli):
    path = Path("mes modèles: v2", "modèle final.pt2")
    path.parent.mkdir()
    model, inputs = factories.split_and_joined()
    with path.open("wb") as file:
        program = torch.export.export(model, (), inputs)
        torch.export.save(program, file, extra_files={"labels.txt": "chat, chien"})
    path.chmod(0o640)
    cli("optimize", path, "-o", path)
    extras = {"labels.txt": ""}
    with path.open("rb") as file:
        assert not calls(torch.export.load(file, extra_files=extras), "cat")
    assert extras == {"labels.txt": "chat, chien"} and path.stat().st_mode & 0o777 == 0o640


def test_a_file_without_examples_is_said_to_be_unchecked(cli):
    program = torch.export.export(Chain(), (torch.randn(4, 32),))
    program.example_inputs = None
    torch.export.save(program, "in.pt2")
    said = cli("optimize", "in.pt2", "-o", "out.pt2").stdout
    assert "not checked: in.pt2 holds no example inputs" in said
    assert torch.export.load("out.pt2").module()(torch.randn(4, 32)).shape == (4, 32)


def test_dynamic_frees_the_sizes_of_a_factory(cli):
    cli("optimize", CHAIN, "-o", "out.pt2", "--dynamic")
    assert_same(torch.export.load("out.pt2").module(), factories.chain()[0], (torch.randn(3, 32),))


def test_a_saved_egraph_extracts_to_the_cost_that_was_chosen(cli):
    said = cli(
        "explain", CHAIN, "--freeze", "--json", "--save-egraph", "e.json", "--html", "r.html"
    )
    report = json.loads(said.stdout)["report"]
    found = json.loads(cli("extract", "e.json", "--time-limit", 5, "--json").stdout)
    nodes = json.loads(Path("e.json").read_text())["nodes"]
    assert found["cost"] == pytest.approx(sum(nodes[n]["cost"] for n in found["choices"].values()))
    assert found["cost"] == pytest.approx(report["after"]["seconds"], rel=0.05)
    assert report["rewrites"][0]["rule"] in Path("r.html").read_text()


def test_explain_takes_the_joint_graph_and_the_options(cli):
    assert cli("explain", JOINED, "--joint").stdout.startswith("joint graph")
    assert json.loads(cli("explain", JOINED, "--json").stdout)["report"]["rewrites"]
    said = cli("explain", JOINED, "--json", "--skip", "all").stdout
    assert not json.loads(said)["report"]["rewrites"]


def test_rules_of_ones_own_are_listed_and_used(cli):
    Path("my rules.py").write_text(OWN_RULE)
    listed = json.loads(cli("rules", "--rules-from", "my rules.py", "--json").stdout)["rules"]
    assert {"relu_once", "fuse_attention"} <= {rule["name"] for rule in listed}
    command = ("explain", "my rules.py:model", "--rules-from", "my rules.py")
    assert "relu_once" in cli(*command).stdout
    assert "relu_once" not in cli(*command, "--skip", "relu_once").stdout


def test_rules_lists_a_family_or_the_catalogue(cli):
    said = cli("rules", "attention").stdout
    assert "fuse_attention" in said and "identity_view" not in said
    assert "identity_view" in cli("rules", "--markdown").stdout


def test_the_demo_model_gains_fused_attention():
    model = demo_model.reranker()
    result = eqsat_fx.optimize(
        model.program, *model.examples, freeze=True, strict=True, verify=True
    )
    assert calls(result.module, "scaled_dot_product") >= 1
    assert result.report.after.bytes < result.report.before.bytes


def test_demo_and_bench_show_rewrites_though_the_cache_is_warm(cli, monkeypatch):
    module, inputs = factories.split_and_joined()
    monkeypatch.setattr(demo_model, "reranker", lambda: Model("small", module, ((), inputs)))
    said = json.loads(cli("bench", JOINED, "--training", "--rounds", 1, "--json").stdout)
    assert list(said["seconds"]) == ["eager", "inductor", "eqsat"]
    assert said["check"]["mismatch"] is None and said["check"]["gradient_error"] is not None
    torch.compiler.reset()
    shown = cli("demo", "--rounds", 1).stdout
    assert said["reports"][0]["rewrites"][0]["rule"] in shown
    assert "Matches eager" in shown and "inductor" in shown


def test_the_check_of_rewrites_can_be_turned_off(cli, monkeypatch):
    seen = []

    def explain_job(job, options):
        seen.append(options.check)
        return eqsat_fx.Report(job.stage, declined="it is not run")

    monkeypatch.setattr("eqsat_fx.cli.offline.explain_job", explain_job)
    for flags in ([], ["--no-check"]):
        cli("explain", "tests.cli.factories:split_and_joined", *flags)
    assert seen == [True, False]


def test_a_described_machine_is_optimized_for(cli, tmp_path):
    described = json.loads(cli("target").stdout)
    assert (described["device"], described["version"]) == ("cpu", 1)
    (tmp_path / "far.json").write_text(json.dumps(described | {"name": "far away"}))
    assert "for far away" in cli("explain", CHAIN, "--target", str(tmp_path / "far.json")).stdout
