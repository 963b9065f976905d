import gzip

import polars as pl
import pytest

import traitcast as tc
from traitcast.io.sumstats import sumstats_file
from traitcast.io.tables import id_lists, read_sample_table, sample_table, size_limits
from traitcast.io.tables.delimited_text import TextTable
from traitcast.runtime.context import use_memory

HEADER = "ID A1 A2 BETA SE"


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_limits_are_exact_and_checked_before_parsing(line_ending, tmp_path, monkeypatch):
    path = tmp_path / "table.txt.gz"
    lines = ["# comment", HEADER, *(f"rs{index} A G 0.1 0.2" for index in range(3))]
    path.write_bytes(gzip.compress(line_ending.join(lines).encode()))
    monkeypatch.setattr(sample_table, "MAX_TABLE_CELLS", 15)
    monkeypatch.setattr(sumstats_file, "MAX_ROWS", 3)
    assert len(read_sample_table(path)) == len(tc.read_sumstats(path)) == 3

    monkeypatch.setattr(sample_table, "MAX_TABLE_CELLS", 14)
    monkeypatch.setattr(sumstats_file, "MAX_ROWS", 2)
    monkeypatch.delattr(TextTable, "parse_block")
    for read in (read_sample_table, tc.read_sumstats):
        with pytest.raises(tc.InputError, match="the limit"):
            read(path)


def test_file_that_exceeds_the_memory_limit_is_refused(tmp_path, monkeypatch):
    rows = "".join(f"rs{index} A G 0.1 0.2\n" for index in range(20_000))
    (tmp_path / "table.txt").write_text(f"{HEADER}\n{rows}")
    (tmp_path / "list.txt").write_text(rows)
    monkeypatch.setattr(size_limits, "_MIN_CHECKED_BYTES", 0)
    with use_memory("401MB", None):
        for read in (read_sample_table, tc.read_sumstats):
            with pytest.raises(tc.InputError, match=r"table.txt needs 40\d MB .* has 401 MB"):
                read(tmp_path / "table.txt")
        with pytest.raises(tc.InputError, match=r"list\.txt needs"):
            id_lists.read_variant_mask(tmp_path / "list.txt", pl.DataFrame({"variant_id": ["rs1"]}))
