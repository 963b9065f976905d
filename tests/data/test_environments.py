import polars as pl

from traitcast.data.environments import split_by_environment
from traitcast.data.sample_table import SampleTable


def test_environment_levels_ignore_letter_case():
    values = {"site": ["north", "North", "North", "South", None], "y": [*"1234", None]}
    table = SampleTable(pl.DataFrame({"IID": list("abcde")}), pl.DataFrame(values))
    table, names = split_by_environment(table, "site", ["y"])
    assert names == ["North", "South"]
    assert table.text("North").to_list() == ["1", "2", "3", None, None]
