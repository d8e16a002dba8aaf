import subprocess
import sys

import diskcache
import pytest

from eqsat_fx.timings import Timings, cache_folder


def script(body):
    start = "import sys, pathlib; from eqsat_fx.timings import Timings\n"
    return [sys.executable, "-c", f"{start}timings = Timings(pathlib.Path(sys.argv[1]))\n{body}"]


def test_the_environment_names_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))
    assert cache_folder().parent == tmp_path
    monkeypatch.delenv("EQSAT_FX_CACHE")
    assert "eqsat-fx" in cache_folder().parts


def test_concurrent_writers_all_get_the_first_timing(tmp_path):
    command = script("print([timings.add(str(i), float(sys.argv[2])) for i in range(40)])")
    writers = [
        subprocess.Popen([*command, tmp_path, seconds], stdout=subprocess.PIPE, text=True)
        for seconds in "1234"
    ]
    seen = {writer.communicate()[0].strip() for writer in writers}
    reader = Timings(tmp_path)
    assert seen == {str([reader.get(str(i)) for i in range(40)])}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
    ],
    ids=["overwritten", "truncated", "bad pages"],
)
@pytest.mark.parametrize("already_open", [False, True])
def test_a_damaged_database_is_rebuilt(tmp_path, damage, already_open):
    first = Timings(tmp_path)
    first.add("old", 1.0)
    database, bystander = tmp_path / "cache.db", tmp_path / "notes.txt"
    database.write_bytes(damage(database.read_bytes()))
    bystander.write_text("kept")
    assert (first if already_open else Timings(tmp_path)).add("new", 2.0) == 2.0
    assert Timings(tmp_path).get("new") == 2.0
    assert bystander.read_text() == "kept"


@pytest.mark.parametrize("entry", ["fast", -1.0, float("inf"), None])
def test_an_entry_that_is_no_timing_is_replaced(tmp_path, entry):
    with diskcache.Cache(tmp_path) as cache:
        cache.set("key", entry)
    assert Timings(tmp_path).get("key") is None
    assert Timings(tmp_path).add("key", 2.0) == Timings(tmp_path).get("key") == 2.0


def test_a_folder_that_cannot_be_made_leaves_timings_in_memory(tmp_path, capsys):
    (tmp_path / "file").touch()
    timings = Timings(tmp_path / "file" / "timings")
    assert timings.add("a", 1.0) == timings.get("a") == 1.0
    assert timings.get("b") is None
    assert capsys.readouterr().err.count("cannot keep timings") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_not_fatal_and_loses_nothing(tmp_path):
    Timings(tmp_path).add("old", 1.0)
    body = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    body += "print(timings.add('new', 2.0), timings.get('new'))"
    done = subprocess.run([*script(body), tmp_path], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["2.0", "2.0"]
    assert "cannot keep timings" in done.stderr
    assert Timings(tmp_path).get("old") == 1.0
