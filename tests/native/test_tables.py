"""How a table chooses among a GPU's kernels. These tables hold plain functions, so they need no GPU."""

import pytest

from fusedops import gpu
from fusedops.gpu import Entry, Table
from fusedops.gpu.table import always


@pytest.fixture
def table():
    yield Table(
        "example",
        Entry("even", lambda rows: rows % 2 == 0, lambda rows: "even", pays=lambda rows: rows > 16),
        Entry("general", always, lambda rows: "general"),
    )
    del gpu.TABLES["example"]


def test_the_first_entry_that_accepts_and_pays_is_launched(table):
    before = gpu.launches.copy()
    assert [table(rows) for rows in (2, 17, 18)] == ["general", "general", "even"]
    assert gpu.launches - before == {("example", "general"): 2, ("example", "even"): 1}


def test_a_forced_entry_serves_only_what_it_accepts(table):
    with gpu.forced("example", "even"):
        assert [table(2), table(3)] == ["even", "general"]
        with gpu.forced("example", "general"):
            assert table(18) == "general"
        assert table(2) == "even"
    assert table(2) == "general"


@pytest.mark.parametrize(
    ("names", "message"), [(("other", "even"), "table must"), (("example", "odd"), "even, general")]
)
def test_an_unknown_name_is_refused(table, names, message):
    with pytest.raises(ValueError, match=message), gpu.forced(*names):
        pass
