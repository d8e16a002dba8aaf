import time

import pytest

from bench.gpu import Part, is_wrong


@pytest.mark.parametrize(
    ("source", "wrong"),
    [("import pytest; pytest.importorskip('absent')", False), ("import absent", True)],
)
def test_a_skipped_file_is_no_fault_but_a_broken_one_is(tmp_path, source, wrong):
    file = tmp_path / "test_kernel.py"
    file.write_text(source)
    part = Part("tests", "tests-0", ["pytest", "-p", "no:cacheprovider", str(file)], tmp_path)
    assert any(map(is_wrong, part.finish(time.monotonic() + 300))) == wrong
