import pytest

from bench import results
from bench.__main__ import main, parse


def row(case, speedup=None, group="fragments", matches=True, **parts):
    if speedup:
        parts["time"] = {
            "seconds": 1 / speedup,
            "over": {"inductor": {"median": speedup, "low": speedup, "high": speedup}},
            "matches": matches,
            "output_error": 0.0 if matches else 1.0,
            "gradient_error": 0.0,
            "fused_forward": 0,
            "fused_backward": 0,
        }
    key = {"group": group, "mode": "inference", "threads": 1, "case": case, "peer": "eqsat"}
    return key | parts


def test_a_new_measurement_replaces_only_its_own_part(tmp_path):
    path = tmp_path / "bench.json"
    results.merge(path, [row("a", 2, compile={"cold": 5}), row("b", 3)])
    results.merge(path, [row("a", 4)])
    assert results.load(path)["rows"] == [row("a", 4, compile={"cold": 5}), row("b", 3)]


def test_means_keep_groups_apart_and_name_what_failed():
    rows = [
        row("a", 2),
        row("b", 8),
        row("wrong", 100, matches=False),
        row("crashed", time={"error": "RuntimeError"}),
        row("c", 1.5, group="tuned"),
    ]
    fragments, tuned = results.document(rows, results.summary).split("## tuned")
    assert "4.00 (2; a 2.00)" in fragments and "wrong crashed" in fragments
    assert "1.50 (1; c 1.50)" in tuned


def test_report_writes_a_table_and_a_chart(tmp_path):
    path = tmp_path / "bench.json"
    results.merge(path, [row("a", 2), row("b", 0.5, group="tuned")])
    assert main(["--report", "--output", str(path)]) == 0
    assert "2.00 (2.00-2.00)" in path.with_suffix(".md").read_text()
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_cases_groups_and_variants_add_up():
    args = parse("--cases bert dlrm --groups applications --peers no-fold".split())
    assert args.cases == ["bert", "dlrm", "unet_block", "graph_network"]
    assert args.peers["no-fold"].options == {"strict": True, "skip": ["fold"]}
    variant = parse(["--variant", "exact", '{"numerics": "exact"}']).peers["eqsat-exact"]
    assert variant.options["numerics"] == "exact"


@pytest.mark.parametrize("argv", ["--cases brt", "--rounds 1", "--variant x [1]"])
def test_bad_arguments_are_named(argv, capsys):
    with pytest.raises(SystemExit):
        parse(argv.split())
    assert argv.split()[0] in capsys.readouterr().err.splitlines()[-1]
