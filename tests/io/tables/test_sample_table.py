import gzip

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from traitcast import InputError
from traitcast.io.tables import delimited_text, sample_table
from traitcast.io.tables.id_lists import read_sample_mask, read_variant_mask
from traitcast.io.tables.sample_table import read_sample_table

NAN = np.nan
SAMPLES = pl.DataFrame({"FID": ["f1", "f1", "f2", "f3"], "IID": ["007", "b", "c", "d"]})


@pytest.fixture
def write_table_file(tmp_path):
    def write(content, name="table.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read_numeric_column(write_table_file):
    def read_column(values, separator="\t", **options):
        rows = "".join(f"s{row}{separator}{value}\n" for row, value in enumerate(values))
        return read_sample_table(write_table_file(f"IID{separator}y\n{rows}"), **options).numeric(
            "y"
        )

    return read_column


TABLE_LAYOUTS = {
    "tabs": "IID\ty\tz\nc\t-2.5\t1\n007\t1.25\t2\nb\tNA\t3\n",
    "aligned": "  IID    y  z\n    c -2.5  1 \n  007 1.25  2\n    b   na  3",
    "mixed blanks": "FID IID\ty z\nf2\tc -2.5 1\nf1 007\t1.25 2\nf1 b\t.\t3\n",
    "commas": "IID,y,z\nc,-2.5,1\n007,1.25,2\nb,,3\n",
    "padded commas": "IID , y, z\nc , -2.5, 1\n007, 1.25, 2\nb, , 3\n",
    "decimal commas": "IID;y;z\nc;-2,5;1\n007;1,25;2\nb;#N/A;3\n",
    "decimal commas, blanks": "IID y z\nc -2,5 1\n007 1,25 2\nb NaN 3\n",
    "decimal commas, quoted": 'IID,y,z\nc,"-2,5",1\n007,"1,25",2\nb,,3\n',
    "Windows": "\ufeffiid\tY\tz\r\nc\t\u22122.5\t1\r\n007\t1.25\t2\r\nb\t-\t3\r\n",
    "old Mac": "IID\ty\tz\rc\t-2.5\t1\r007\t1.25\t2\rb\tNA\t3\r",
    "quotes": '"IID" "y" "z"\n"c" "-2.5" "a b"\n"007" "1.25" "x"\n"b" "" "x"\n',
    "cell of two lines": 'IID,y,z\nc,-2.5,"one\ntwo"\n007,1.25,"x, ""y"""\nb,,3\n',
    "empty rows": "\n,,\nIID,y,z\n\nc,-2.5,1\n,,\n007,1.25,2\nb,,3\n,,\n\n",
    "empty columns": ",IID,y,z,,\n,c,-2.5,1,,\n,007,1.25,2,,\n,b,,3,,\n",
    "title": "Sample weights, 2024\nBy plot,,\n\nIID,y,z\nc,-2.5,1\n007,1.25,2\nb,,3\n",
    "title as wide": "Sample weights 2024\nIID y z\nc -2.5 1\n007 1.25 2\nb NA 3\n",
    "comments": "# IID then y\n#FID\tIID\ty\nf2\tc\t-2.5\n# a\tb\tc\nf1\t007\t1.25\nf1\tb\tNA\n",
    "footnotes": "IID,y,z\nc,-2.5,1\n007,1.25,2\nb,,3\n\nend of report\n",
    "two files joined": "IID y\nc -2.5\nIID y\n007 1.25\nb NA\n",
    "other ID heading": "z\tSample ID\ty\n1\tc\t-2.5\n2\t007\t1.25\n3\tb\t\n",
    "a heading's word as a value": "IID role y\nc sample -2.5\n007 check 1.25\nb check NA\n",
    "the same, with commas": "IID,role,y\nb,sample,\nc,sample,-2.5\n007,check,1.25\n",
    "R row numbers, unquoted": "IID\ty\n1\tc\t-2.5\n2\t007\t1.25\n3\tb\tNA\n",
    "IDs first": "Variety,y\nc,-2.5\n007,1.25\nb,NA\n",
    "IDs second": "Trial,Variety,y\nT1,c,-2.5\nT1,007,1.25\nT2,b,NA\n",
    "merged cells above": "Entry,Harvest,\nLine,y,z\nc,-2.5,1\n007,1.25,2\nb,NA,3\n",
    "R write.csv": '"","y"\n"c",-2.5\n"007",1.25\n"b",NA\n',
    "R write.table": '"y" "z"\n"c" -2.5 1\n"007" 1.25 2\n"b" NA 3\n',
    "R row names, unquoted": "y\tz\nc\t-2.5\t1\n007\t1.25\t2\nb\tNA\t3\n",
    "R row numbers": '"IID" "y"\n"1" "c" -2.5\n"2" "007" 1.25\n"3" "b" NA\n',
    "another FID": "FID IID y\n0 c -2.5\n0 007 1.25\n0 b NA\n",
}


@pytest.mark.parametrize("layout", TABLE_LAYOUTS)
def test_values_are_identical_across_table_layouts(write_table_file, layout):
    table = read_sample_table(write_table_file(TABLE_LAYOUTS[layout])).align(SAMPLES)
    np.testing.assert_array_equal(table.numeric("y"), [1.25, NAN, -2.5, NAN])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pheno", "f2 c 2.5 1\nf1 007 1.25 2\nf1 b -9 3\n"),
        ("a.txt", "c 2.5\n007 1.25\nb NA\n"),
        ("a.txt", "c 2.5 1\n007 1.25 2\nb NA 3\n"),
        ("a.fam", "f2 c 0 0 1 2.5\nf1 007 0 0 2 1.25\nf1 b 0 0 0 -9\n"),
    ],
)
def test_headerless_files_get_plink_column_names(write_table_file, name, content):
    table = read_sample_table(write_table_file(content, name)).align(SAMPLES)
    np.testing.assert_array_equal(table.numeric("PHENO1"), [1.25, NAN, 2.5, NAN])


def test_plink_phenotypes_with_no_numeric_id(write_table_file):
    table = read_sample_table(write_table_file("f1 b 1\nf2 c 2\n")).align(SAMPLES)
    np.testing.assert_array_equal(table.numeric("PHENO1"), [NAN, 1, 2, NAN])


def test_numeric_headings_are_detected(write_table_file):
    assert read_sample_table(write_table_file("Line,2019,2020\na,1.5,2\nb,3,4\n")).columns == [
        "2019",
        "2020",
    ]


def test_zero_is_missing_in_a_case_control_fam(write_table_file):
    table = read_sample_table(write_table_file("f a 0 0 1 2\nf b 0 0 0 1\nf c 0 0 2 0\n", "a.fam"))
    np.testing.assert_array_equal(table.numeric("PHENO1"), [2, 1, NAN])
    assert table.text("sex").to_list() == ["1", None, "2"]


@given(
    values=st.lists(st.none() | st.floats(0, 1e12), min_size=2, max_size=30),
    separator=st.sampled_from(["\t", ";", " ", "  "]),
    decimal_mark=st.sampled_from(".,"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
)
def test_numbers_round_trip_across_layouts_and_block_boundaries(
    tmp_path_factory, values, separator, decimal_mark, line_ending
):
    strings = [
        "NA" if value is None else f"{value:.17e}".replace(".", decimal_mark) for value in values
    ]
    lines = [
        f"IID{separator}y",
        *(f"{row:03}{separator}{string}" for row, string in enumerate(strings)),
    ]
    path = tmp_path_factory.mktemp("layout") / "table.gz"
    path.write_bytes(gzip.compress(line_ending.join(lines).encode()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited_text, "_BLOCK_LENGTH", 150)
        table = read_sample_table(path)
    assert table.ids["IID"].to_list() == [f"{row:03}" for row in range(len(values))]
    np.testing.assert_array_equal(table.numeric("y"), np.array(values, float))


@pytest.mark.parametrize(
    ("strings", "separator", "expected"),
    [
        (["1,234.5", "2,000"], "\t", [1234.5, 2000]),
        (["1.234,5", "2.000"], ";", [1234.5, 2000]),
        (["1 234,5", "12"], "\t", [1234.5, 12]),
        (["1,234", "0,125"], "\t", [1.234, 0.125]),
        (["1.234", "2.125"], ";", [1.234, 2.125]),
        (["1E-3", "+2"], ",", [0.001, 2]),
    ],
)
def test_locale_number_formats_are_parsed(read_numeric_column, strings, separator, expected):
    np.testing.assert_array_equal(read_numeric_column(strings, separator), expected)


def test_ambiguous_separator_raises_input_error(read_numeric_column):
    with pytest.raises(InputError, match="'1,234' could mark decimals or thousands"):
        read_numeric_column(["1,234", "2,125"])
    with pytest.raises(InputError, match=r"'8\.450' could mark decimals or thousands"):
        read_numeric_column(["8.450", "987"], ";")
    with pytest.raises(InputError, match=r"'8\.450' could mark decimals or thousands"):
        read_numeric_column(["8.450", "987"])


def test_decimal_mark_is_inferred_from_other_columns(write_table_file):
    table = read_sample_table(write_table_file("IID\ty\tz\na\t8.451\t0,5\nb\t12.003\t1,25\n"))
    assert table.numeric("y").tolist() == [8451, 12003]


def test_sample_ids_match_across_unicode_normalization_forms(write_table_file):
    samples = pl.DataFrame({"FID": ["0", "0"], "IID": ["Ren\xe9", "b"]})
    assert read_sample_mask(write_table_file("Rene\u0301\n"), samples).tolist() == [True, False]


class TestMissingCodeInference:
    rng = np.random.default_rng(0)

    @pytest.mark.parametrize(
        "other_values",
        [
            [1, 2, 2, 1],
            rng.normal(size=200),
            rng.normal(0, 10, 200),
            rng.normal(170, 9, 50).round(),
        ],
        ids=["case-control", "far outside", "inside, but too round", "positive"],
    )
    def test_code_is_missing_when_inconsistent_with_distribution(
        self, read_numeric_column, caplog, other_values
    ):
        assert np.isnan(read_numeric_column([-9, *other_values])[0])
        assert "read as missing" in caplog.text

    def test_code_is_kept_when_consistent_with_distribution(self, read_numeric_column, caplog):
        assert read_numeric_column([-9, *self.rng.integers(-20, 20, 100)])[0] == -9
        assert "kept" in caplog.text

    def test_code_is_missing_when_overrepresented(self, read_numeric_column):
        assert np.isnan(read_numeric_column([-9] * 30 + list(self.rng.integers(-20, 20, 100)))[0])

    def test_ambiguous_code_requires_missing_option(self, read_numeric_column):
        values = [-9, -7, -3, 0, 2, 5, 8]
        with pytest.raises(InputError, match=r"`missing`=-9 .* `missing`=NA"):
            read_numeric_column(values)
        assert read_numeric_column(values, missing="NA")[0] == -9
        assert np.isnan(read_numeric_column(["-9.0", "x", *values], missing="-9,x")[:3]).all()

    def test_multiple_codes_are_detected_in_one_column(self, read_numeric_column):
        np.testing.assert_array_equal(
            read_numeric_column([-999, 1.5, -0.5, -9]), [NAN, 1.5, -0.5, NAN]
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("IID\ty\n", "no rows"),
        ("IID\nb\nc\n", "IDs but no values"),
        ("IID y\nb 1\nc 2\nb 3\n", "repeats 1 sample IDs: 'b'"),
        ("FID IID y\nf1 b 1\nf1 b 3\n", "'f1 b'"),
        ("0.5\nNA\n1.5\n", "no sample IDs"),
        ("1 NA 0.2\n1 NA 0.4\nNA 0 0.3\n", "no sample IDs"),
        ("IID y y\nb 1 2\n", "several columns called 'y'"),
        ("IID y z\nb 1 2\nc 2\nd 3 4\n", "Line 3 .* 3 cells"),
        ("IID,y,z\nb,1\nc,2\n", "Line 2 .* 3 cells"),
        ("IID\ty\nb\t1\t5\nc\t2\t6\n", "Line 2 .* 2 cells"),
        ("IID,y\nb,1\nc,2,5\nd,3\n", "Line 3"),
        ("IID,y\nb,1\n,2\n", "Line 3 .* no sample ID"),
        ("IID y\nb 1\nc tall\n", "sample 'c' has 'tall'"),
        ("IID y\nb 1\nc inf\n", "finite numbers"),
        ("IID height\nb 1\n", "no column 'y'. Choose from 'height'"),
        ("IID y\nx 1\nz 2\n", "'x', 'z' and the genotyped IDs like '007', 'b'"),
        ('IID,y\nb,"1\nc,2\n', "quotation mark"),
        ("IID y\nb 1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_table_raises_input_error_with_cause(write_table_file, content, message):
    with pytest.raises(InputError, match=message):
        read_sample_table(write_table_file(content)).align(SAMPLES).numeric("y")


def test_missing_or_corrupt_file_raises_input_error(write_table_file, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_sample_table(tmp_path / "absent.tsv")
    with pytest.raises(InputError, match="cut short"):
        read_sample_table(write_table_file(gzip.compress(b"IID y\nb 1\n")[:-9], "cut.gz"))
    with pytest.raises(InputError, match="not gzip"):
        read_sample_table(write_table_file(gzip.compress(b"")[:10] + b"\xff" * 30, "damaged.gz"))


def test_size_limits_are_enforced(write_table_file, monkeypatch):
    monkeypatch.setattr(sample_table, "MAX_TABLE_CELLS", 3)
    with pytest.raises(InputError, match="more than 3 cells"):
        read_sample_table(write_table_file("IID y\na 1\nb 2\n"))
    monkeypatch.setattr(delimited_text, "MAX_LINE_LENGTH", 10)
    with pytest.raises(InputError, match="line of over 10"):
        read_sample_table(write_table_file("IID " + "y" * 20))


def test_fid_disambiguates_duplicate_iids(write_table_file):
    samples = pl.DataFrame({"FID": ["f", "g"], "IID": ["1", "1"]})
    table = read_sample_table(write_table_file("FID IID y\ng 1 5\nf 1 6\n"))
    np.testing.assert_array_equal(table.align(samples).numeric("y"), [6, 5])
    with pytest.raises(InputError, match="Several genotyped samples are called '1'"):
        read_sample_table(write_table_file("IID y\n1 5\n")).align(samples)


def test_join_logs_unmatched_samples_of_both_tables(write_table_file, caplog):
    caplog.set_level("INFO")
    read_sample_table(write_table_file("IID y\n7 1\nb 2\n")).align(SAMPLES)
    assert "1 of 4 genotyped samples" in caplog.text
    assert "1 of its rows have no genotypes ('7')" in caplog.text
    assert "leading zeros" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "007\nc\nc\nabsent\n",
        "f1 007\nf2\tc\n",
        "#FID\tIID\nf1\t007\nf2\tc\n",
        "\ufeffIID\r\n007\r\n\r\nc \r\n",
        "f1 007 0 0 1 -9\nf2 c 0 0 1 -9\n",
        "Lines to keep\nf1,007\nf2,c\n",
    ],
)
def test_keep_list_layouts(write_table_file, content):
    assert read_sample_mask(write_table_file(content), SAMPLES).tolist() == [
        True,
        False,
        True,
        False,
    ]


def test_keep_list_allows_spaces_in_ids(write_table_file):
    samples = pl.DataFrame({"FID": ["0"] * 3, "IID": ["A", "Line 2", "Line 3"]})
    assert read_sample_mask(write_table_file("A\nLine 3\nLine 4\n"), samples).tolist() == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "rs1\nrs3\nrs9\n"),
        ("a.txt", "rs1 rs3\n"),
        ("a.txt", "rs1 rs9 rs8\nrs3\nrs7 rs6\n"),
        ("a.tsv", "CHR\tSNP\tP\n2\trs1\t0.1\n2\trs3\t0.2\n"),
        ("a.bim", "2 rs1 0 5 A G\n2 rs3 0 6 A G\n"),
    ],
)
def test_extract_list_layouts(write_table_file, name, content):
    variants = pl.DataFrame({"variant_id": ["rs1", "2", "rs3", None]})
    assert read_variant_mask(write_table_file(content, name), variants).tolist() == [
        True,
        False,
        True,
        False,
    ]


def test_extract_without_matches_raises_input_error(write_table_file):
    with pytest.raises(InputError, match=r"'1:5'.*'rs1'"):
        read_variant_mask(write_table_file("1:5\n"), pl.DataFrame({"variant_id": ["rs1"]}))


def test_fid_iid_concatenated_ids_match_in_both_directions(write_table_file):
    concatenated_samples = SAMPLES.select(FID=pl.col("FID") + "_" + pl.col("IID")).with_columns(
        IID="FID"
    )
    separate_id_table = read_sample_table(write_table_file("FID IID y\nf2 c 5\nf1 007 6\nf9 d 7\n"))
    np.testing.assert_array_equal(
        separate_id_table.align(concatenated_samples).numeric("y"), [6, NAN, 5, NAN]
    )
    concatenated_id_table = read_sample_table(write_table_file("IID y\nf2_c 5\nf1_007 6\n"))
    np.testing.assert_array_equal(
        concatenated_id_table.align(SAMPLES).numeric("y"), [6, NAN, 5, NAN]
    )
    assert read_sample_mask(write_table_file("f1 b\nf3 d\n"), concatenated_samples).tolist() == [
        False,
        True,
        False,
        True,
    ]
    doubled = pl.DataFrame({"FID": ["a_a", "b_b"], "IID": ["a_a", "b_b"]})
    assert read_sample_mask(write_table_file("b\n"), doubled).tolist() == [False, True]


def test_outlying_999_requires_missing_option(read_numeric_column):
    heights = [1.5 + i / 100 for i in range(30)]
    with pytest.raises(InputError, match="`missing`=999 if"):
        read_numeric_column([999, *heights])
    assert np.isnan(read_numeric_column([999, -9, *heights], missing="999")[:2]).all()
    assert read_numeric_column([999, -9, *heights], missing="999,NA")[1] == -9
    assert read_numeric_column([99, *range(60, 90)])[0] == 99
