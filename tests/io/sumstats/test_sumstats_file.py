import csv
import math

import bed_reader
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.stats import norm

from traitcast import InputError
from traitcast.io.sumstats import sumstats_file as reader
from traitcast.io.sumstats.sumstats_file import SumstatsOptions, read_sumstats
from traitcast.workflows.sumstats import sumstats


@pytest.fixture
def read_sumstats_text(tmp_path):
    def read_text(text, name="gwas.txt", **options):
        (tmp_path / name).write_text(text.replace("|", "\n"))
        return read_sumstats(tmp_path / name, SumstatsOptions(**options))

    return read_text


def get_first_row(stats, *columns):
    return stats.table.select(columns).row(0)


def test_public_files_parse_and_round_trip_through_gwas_ssf(real_data, tmp_path):
    directory = real_data / "sumstats"
    names = {"se": "standard_error", "n_eff": "n_effective"}
    with (directory / "expected.tsv").open() as stream:
        rows = list(csv.DictReader(stream, delimiter="\t"))
    assert len(rows) == 30
    for row in rows:
        name = row.pop("file")
        _ = row.pop("derived")
        stats = sumstats(directory / name, out=tmp_path / "standard.tsv")
        for column, text in row.items():
            (actual,) = get_first_row(stats, names.get(column, column))
            if isinstance(actual, float):
                assert actual == pytest.approx(float(text), rel=1e-6), (name, column)
            else:
                assert (actual or "NA") == text, (name, column)
        expected = stats.table.with_columns(
            pl.col("chromosome").str.strip_prefix("chr"),
            pl.col("n").round(),
            pl.col("info").clip(0, 1),
        )
        assert_frame_equal(read_sumstats(tmp_path / "standard.tsv").table, expected)


Z = 2.5
P = 2 * norm.sf(Z)
LOW, HIGH = -0.5 + np.array([-0.2, 0.2]) * norm.ppf(0.975)


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("BETA SE", "-0.5 0.2"),
        ("BETA SE", "-0,5 0,2"),
        ("BETA SE P", f"-0,5 0,2 {P:e}"),
        ("BETA P", f"-0.5 {P}"),
        ("BETA LOG10P", f"-0.5 {-math.log10(P)}"),
        ("BETA Z", f"-0.5 {Z}"),
        ("Z SE", f"{-Z} 0.2"),
        ("OR SE", f"{math.exp(-0.5)} 0.2"),
        ("beta odds_ratio se", f"NA {math.exp(-0.5)} 0.2"),
        ("OR L95 U95", f"{math.exp(-0.5)} {math.exp(LOW)} {math.exp(HIGH)}"),
        ("beta ci_lower ci_upper", f"-0.5 {LOW} {HIGH}"),
    ],
)
def test_missing_statistics_are_derived_from_any_two(read_sumstats_text, header, values):
    stats = read_sumstats_text(f"SNP A1 A2 {header}|rs1 a g {values}")
    actual = get_first_row(stats, "effect_allele", "beta", "standard_error", "z", "p_value")
    assert actual == pytest.approx(("A", -0.5, 0.2, -Z, P))


def test_underflowing_p_value_is_preserved(read_sumstats_text, tmp_path):
    stats = read_sumstats_text("SNP A1 A2 BETA P|rs1 A G -1 2.5E-400")
    (z,) = get_first_row(stats, "z")
    assert (norm.logcdf(z) + math.log(2)) / math.log(10) == pytest.approx(math.log10(2.5) - 400)
    reader.write_sumstats(stats, tmp_path / "out.tsv")
    assert "\t2.5e-400\t" in (tmp_path / "out.tsv").read_text()


@pytest.mark.parametrize(
    ("header", "first_allele", "second_allele"),
    [
        ("SNP CHR BP A1 A2 FRQ BETA SE", "A1", "A2"),
        ("SNP CHR BP Allele1 Allele2 FRQ BETA SE", "Allele1", "Allele2"),
        ("SNP CHR POS A1 A2 FREQ_A2 BETA SE", "A1", "A2"),
    ],
)
def test_ambiguous_effect_allele_requires_option(
    read_sumstats_text, header, first_allele, second_allele
):
    text = f"{header}|rs1 1 100 A G 0.2 0.5 0.1"
    with pytest.raises(InputError, match=f"`effect_allele` {second_allele}"):
        read_sumstats_text(text)
    columns = "effect_allele", "other_allele", "beta"
    assert get_first_row(read_sumstats_text(text, effect_allele=first_allele), *columns) == (
        "A",
        "G",
        0.5,
    )
    assert get_first_row(
        read_sumstats_text(text, effect_allele=second_allele.lower()), *columns
    ) == ("G", "A", 0.5)


def test_format_option_sets_and_logs_effect_allele(read_sumstats_text, caplog):
    caplog.set_level("INFO")
    stats = read_sumstats_text(
        "SNP CHR BP A1 A2 FRQ BETA SE|rs1 1 1e+05 A G 0.2 0.5 0.1", format="MungeSumstats"
    )
    assert stats.variants.row(0) == ("rs1", "1", 100_000, "G", "A")
    assert "the effect allele is A2" in caplog.text


def test_effect_allele_defaults_to_alt(read_sumstats_text):
    text = "#CHROM POS REF ALT BETA SE|1 5 A G 0.5 0.1"
    assert read_sumstats_text(text).variants.row(0) == (None, "1", 5, "G", "A")
    assert read_sumstats_text(text, effect_allele="REF").variants.row(0) == (None, "1", 5, "A", "G")


def test_columns_option_maps_unknown_headings(read_sumstats_text):
    text = "Probe Risk Base Slope Err|rs1 A G 0.5 0.1"
    with pytest.raises(InputError, match="`columns` variant_id=HEADING"):
        read_sumstats_text(text)
    columns = "variant_id=Probe, beta=Slope,standard_error=err,other_allele=Base"
    with pytest.raises(InputError, match="`effect_allele` HEADING"):
        read_sumstats_text(text, columns=columns)
    stats = read_sumstats_text(text, columns=columns, effect_allele="Risk")
    assert get_first_row(stats, "effect_allele", "other_allele", "z") == ("A", "G", 5)


def test_every_dropped_row_is_counted(read_sumstats_text):
    stats = read_sumstats_text(
        "SNP A1 A2 BETA SE|a A G 1 1|SNP A1 A2 BETA SE|a A G 1 1"
        "|b A G 1 1|b A G 2 1|c A G NA 1|d A G 1 0"
        "|e A G 1|. A G 1 1|f NA G 1 1|g A A 1 1|a A T 1 1"
    )
    assert stats.table["other_allele"].to_list() == ["G", "T"]
    assert stats.dropped == {
        "with too few or too many cells": 1,
        "with no ID or position": 1,
        "with no effect allele": 1,
        "with the same allele twice": 1,
        "with an impossible value": 1,
        "with no effect or no precision": 1,
        "repeating another row": 1,
        "contradicting another row": 2,
    }


def test_sample_sizes_are_derived_or_overridden(read_sumstats_text, caplog):
    caplog.set_level("INFO")
    text = "SNP A1 A2 Z N_CASES N_CONTROLS|a A G 1 100 300|b A G 1 100 300|c A G 1 10 30"
    assert get_first_row(read_sumstats_text(text), "n", "n_effective") == pytest.approx((400, 300))
    assert "far below the usual for 1 variants" in caplog.text
    assert read_sumstats_text(text, n_gwas=50).sample_sizes.to_list() == [50] * 3
    assert get_first_row(
        read_sumstats_text(text, n_cases=20, n_controls=20), "n", "n_effective"
    ) == (40, 40)
    assert get_first_row(read_sumstats_text("SNP A1 A2 Z Neff_half|a A G 1 50"), "n_effective") == (
        100,
    )
    with pytest.raises(InputError, match="both `n_cases` and `n_controls`"):
        read_sumstats_text(text, n_cases=5)


@pytest.mark.parametrize(
    ("header", "values", "message"),
    [
        ("Effect SE", np.linspace(0.8, 1.2, 30), "`columns` odds_ratio=Effect"),
        ("OR SE", np.linspace(-0.2, 0.2, 30), "`columns` beta=OR"),
        ("P BETA", np.linspace(0, 3, 30), "`columns` neg_log_10_p_value=P"),
        ("Z N", np.linspace(0, 3, 200), "never negative"),
        ("BETA SE", ["0.1", "(0.2)"], r"Line 3 .* '\(0.2\)' under 'BETA'"),
        ("P N", [0.5], "no column of signed effects"),
        ("BETA N", [0.5], "no column of standard errors"),
        ("BETA SE", ["NA"], "no usable rows: 1 with no effect"),
        ("BETA SE", [], "no usable rows"),
    ],
)
def test_implausible_or_missing_columns_raise_input_error(
    read_sumstats_text, header, values, message
):
    rows = "".join(f"|rs{row} A G {value} 0.1" for row, value in enumerate(values))
    with pytest.raises(InputError, match=message):
        read_sumstats_text(f"SNP A1 A2 {header}{rows}")


def test_qassoc_requires_bim(read_sumstats_text, tmp_path):
    text = "CHR SNP BP NMISS BETA SE R2 T P|1 rs1 5 100 0.5 0.1 0.2 5 1e-6"
    with pytest.raises(InputError, match="`bim`"):
        read_sumstats_text(text, "run.qassoc")
    (tmp_path / "other.bim").write_text("1 rs0 0 4 C T\n1 rs1 0 5 G A\n")
    stats = read_sumstats_text(text, "run.qassoc", bim=tmp_path / "other.bim")
    assert stats.variants.row(0) == ("rs1", "1", 5, "G", "A")


def test_qassoc_rejects_bim_with_major_allele_first(read_sumstats_text, tmp_path):
    bed_reader.to_bed(tmp_path / "run.bed", np.array([[2.0], [2], [1]]), {"sid": ["rs1"]})
    with pytest.raises(InputError, match="--keep-allele-order"):
        read_sumstats_text(
            "CHR SNP BP NMISS BETA SE R2 T P|1 rs1 5 3 0.5 0.1 0.2 5 1e-6", "run.qassoc"
        )


def test_row_limit_is_enforced(read_sumstats_text, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="more than 1 rows"):
        read_sumstats_text("SNP A1 A2 Z|a A G 1|b A G 1")


def test_unknown_option_raises_type_error(read_sumstats_text):
    with pytest.raises(TypeError, match="no option called 'n_gwass'"):
        read_sumstats_text("SNP A1 A2 BETA SE|rs1 A G 0.1 0.05", n_gwass=1000)
