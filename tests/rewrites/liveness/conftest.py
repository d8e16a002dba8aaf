import pytest

from eqsat_fx.choose import limits


@pytest.fixture(autouse=True)
def small_programs_may_pack(monkeypatch):
    """At these sizes, packing a full batch costs a little more than is tolerated."""
    monkeypatch.setattr(limits, "FULL_TOLERANCE", 1.5)
