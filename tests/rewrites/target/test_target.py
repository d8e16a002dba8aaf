"""Rules and costs know the machine through one description, which can be saved."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import eqsat_fx
from eqsat_fx import Target, local_target
from eqsat_fx.backend import _identity
from eqsat_fx.options import Options
from eqsat_fx.rewrites.target import calibration
from eqsat_fx.rewrites.target.calibration import rates as calibrated
from eqsat_fx.rewrites.target.description import reference
from tests.rebuilt import Rebuilt

CPU = reference("cpu")


def having(**rates):
    return replace(CPU, kernels=("onednn",), rates=replace(CPU.rates, **rates))


@pytest.fixture
def real_rates(monkeypatch, tmp_path):
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))
    monkeypatch.setattr(calibration, "rates", calibrated)
    calibration._stored.cache_clear()
    yield
    calibration._stored.cache_clear()


def test_calibration_runs_once_for_each_number_of_threads(real_rates, monkeypatch):
    state, first = torch.get_rng_state(), local_target()
    assert torch.equal(state, torch.get_rng_state()) and first.threads == 1
    runs = []
    monkeypatch.setattr(calibration, "calibrate", lambda *given: runs.append(given) or CPU.rates)
    calibration._stored.cache_clear()
    assert local_target() == first and not runs
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    tied = replace(CPU.rates, native=CPU.rates.float32, native_thin=CPU.rates.float32)
    assert (local_target().threads, local_target().rates, len(runs)) == (3, tied, 1)


def test_our_matmul_is_timed_once_it_builds_and_again_when_it_changes(real_rates, monkeypatch):
    def rate_in_a_new_process(failure, calibrate):
        calibration._stored.cache_clear()
        monkeypatch.setattr(calibration.build, "failure", lambda *_: failure)
        monkeypatch.setattr(calibration, "calibrate", calibrate)
        return local_target().rates.native

    assert rate_in_a_new_process("no compiler", lambda *_: CPU.rates) == CPU.rates.float32
    assert rate_in_a_new_process("no compiler", None) == CPU.rates.float32
    timed = replace(CPU.rates, native=2e11, native_thin=2e11)
    assert rate_in_a_new_process(None, lambda *_: timed) == 2e11
    assert rate_in_a_new_process(None, None) == 2e11
    monkeypatch.setattr(calibration.build, "source", lambda *_: "that of a later release")
    assert rate_in_a_new_process(None, lambda *_: replace(timed, native=3e11)) == 3e11


def test_arithmetic_is_timed_on_one_thread_and_the_callers_count_stays(monkeypatch, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    counts = {}

    def seconds(operator, *_):
        counts.setdefault(operator, set()).add(torch.get_num_threads())
        return 1.0

    monkeypatch.setattr(calibration, "_seconds", seconds)
    calibration.calibrate(replace(CPU, threads=3), torch.device("cpu"))
    assert counts[torch.ops.aten.mm.default] == {1} and counts[torch.ops.aten.add.Tensor] == {1, 3}
    assert (
        torch.get_num_threads() == ThreadPoolExecutor().submit(torch.get_num_threads).result() == 3
    )


def test_a_file_without_the_rates_of_our_matmul_is_read(tmp_path):
    fields = json.loads(CPU.to_json())
    del fields["rates"]["native"], fields["rates"]["native_thin"]
    (tmp_path / "t.json").write_text(json.dumps(fields))
    assert Target.load(tmp_path / "t.json") == CPU


@pytest.mark.parametrize("noise", [0.8, 1, 1.25])
def test_noise_is_rounded_away(noise, monkeypatch):
    found = {x: noise * rate for x, rate in vars(CPU.rates).items() if rate and x != "onednn"}
    found["float32"] *= 2
    for shape, lead in zip(calibration._LINEAR_LAYERS, (2.1, 2.7)):
        found |= {f"torch {shape}": noise, f"onednn {shape}": noise * lead}
        found[f"native {shape}"] = noise * lead * 1.02
    thin = {"torch": 0.5, "onednn": 1, "native": 1.97}
    found |= {f"{x} {calibration._THIN_LAYER}": speed for x, speed in thin.items()}
    monkeypatch.setattr(calibration, "_best", lambda *_: dict(found))
    expected = replace(CPU.rates, float32=1.68e11, onednn=3.36e11)
    expected = replace(expected, native=3.36e11, native_thin=6.72e11)
    assert calibration.calibrate(CPU, torch.device("cpu")) == expected
    found[f"torch {calibration._THIN_LAYER}"] = 0.7  # oneDNN leads by less there
    assert calibration.calibrate(CPU, torch.device("cpu")).native_thin == pytest.approx(
        4.75e11, 0.01
    )


def test_no_clock_is_read_under_deterministic_algorithms(monkeypatch):
    monkeypatch.setattr(calibration, "rates", None)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert local_target().rates == CPU.rates


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("lead", "calls"), [(1, 0), (1.41, 1)])
def test_the_rates_alone_decide_on_onednn(lead, calls):
    rebuilt = Rebuilt(target=having(onednn=lead * CPU.rates.float32))
    x, w = torch.randn(2, 512, 512)
    torch.testing.assert_close(rebuilt(lambda x, w: x @ w)(x, w), x @ w, atol=1e-4, rtol=1e-4)
    assert rebuilt.operators["onednn_matmul"] == calls


def test_the_backend_calls_no_kernel_that_this_machine_lacks(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    rebuilt = Rebuilt(target=having(onednn=1e12))
    rebuilt(lambda x, w: x @ w)(*torch.randn(2, 512, 512))
    assert rebuilt.operators["mm"] == 1


def test_threads_shorten_large_kernels_and_not_small_ones():
    rates = {name: 8 * rate for name, rate in vars(CPU.rates).items() if rate}
    many = replace(having(**rates), threads=8)

    def speedup(n):
        x = torch.randn(n, n)
        one, eight = (eqsat_fx.explain(torch.mm, x, x, options={"target": t}) for t in (CPU, many))
        return one.before.seconds / eight.before.seconds

    assert speedup(1024) == pytest.approx(8, 0.05) and speedup(16) == pytest.approx(1, 0.05)


def test_a_saved_target_serves_as_the_option_and_shows_in_the_report(tmp_path):
    far = replace(having(float32=1e12), name="<b>another</b> machine")
    far.save(tmp_path / "far.json")
    options = {"target": tmp_path / "far.json"}
    report = eqsat_fx.explain(torch.mm, *torch.randn(2, 8, 8), options=options)
    assert report.target == far and f"for {far.name}, 1 thread, 1,000 GFLOP/s" in str(report)
    assert "&lt;b&gt;another" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["target"]["rates"]["float32"] == 1e12


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_is_read(encoding, tmp_path):
    (tmp_path / "t.json").write_text(CPU.to_json(), encoding=encoding, newline="\r\n")
    assert Target.load(tmp_path / "t.json") == CPU


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:-5], "Expecting"),
        (lambda text: "[]", "version"),
        (lambda text: text.replace('"threads": 1', '"threads": 0'), "threads must be"),
        (lambda text: text.replace('"memory"', '"memry"'), "memry"),
        (lambda text: text.replace("50000000000.0", '"fast"'), "the rate cache must be"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(edit, cause, tmp_path):
    (tmp_path / "t.json").write_text(edit(CPU.to_json()))
    with pytest.raises(ValueError, match=cause):
        Options(target=tmp_path / "t.json")


def test_a_target_for_a_device_that_the_program_does_not_use_is_refused():
    with pytest.raises(ValueError, match="the target describes cuda, but the program runs on cpu"):
        eqsat_fx.optimize(torch.mm, list(torch.randn(2, 8, 8)), target=reference("cuda"))


def test_it_is_part_of_the_key_of_inductors_caches():
    targets = CPU, replace(CPU, threads=2), having(), having(memory=1e9)
    assert len({_identity(Options(target=x)) for x in targets}) == 4
