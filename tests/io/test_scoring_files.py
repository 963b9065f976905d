import polars as pl
import pytest
from polars.testing import assert_frame_equal

from traitcast import InputError
from traitcast.io.scoring_files import read_scoring_file, write_pgs_catalog


@pytest.fixture
def read_score_text(tmp_path):
    def read_text(text):
        (tmp_path / "score.txt").write_text(text.replace("|", "\n"))
        return read_scoring_file(tmp_path / "score.txt")

    return read_text


@pytest.mark.parametrize(
    ("text", "variant"),
    [
        ("22\trs1\t100\tA\tG\t-2.5e-01", ("rs1", "22", 100, "A", "G")),
        ("rs1 A -0.25", ("rs1", None, None, "A", None)),
        ("17 1 -0.25", ("17", None, None, "1", None)),
        ("rs1 a g -0.25", ("rs1", None, None, "A", "G")),
        ("Probe Counted Slope|rs1 A -0.25", ("rs1", None, None, "A", None)),
        ("SNP;A2;A1;BETA;SE|rs1;G;A;-0,25;0,1", ("rs1", None, None, "A", "G")),
        ("CHR POS REF ALT weight|1 5 G A -0.25", (None, "1", 5, "A", "G")),
        (
            "variant_id chromosome position effect_allele other_allele effect_weight pip"
            "|rs1 1 -9 A G -0.25 0.5",
            ("rs1", "1", None, "A", "G"),
        ),
        (
            "rsID,chr_name,chr_position,effect_allele,effect_weight,hm_rsID,hm_chr,hm_pos,"
            "hm_inferOtherAllele|rs1,1,5,A,-0.25,rs2,1,,C/G",
            ("rs2", "1", None, "A", None),
        ),
    ],
)
def test_scoring_file_layouts_are_detected(read_score_text, text, variant):
    actual = read_score_text(text)
    assert actual.variants.rows() == [variant]
    assert actual.weights.to_dict(as_series=False) == {"score": [-0.25]}


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("", ["SCORE1", "SCORE2"]),
        ("ID A1 1 2|", ["1", "2"]),
        ("ID A1 height bmi|", ["height", "bmi"]),
        ("rsID effect_allele effect_weight_a effect_weight_b|", ["a", "b"]),
    ],
)
def test_multiple_weight_columns_are_named(read_score_text, header, names):
    weights = read_score_text(f"{header}rs1 A 1 NA|rs2 C 3 4").weights
    assert (weights.columns, weights.rows()) == (names, [(1, 0), (3, 4)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SNP A1 BETA|rs1 A 1|rs2 C NA", "Line 3 .* 'NA' where the weight"),
        ("SNP A1 BETA|rs1 NA 1", "Line 2 .* no effect allele"),
        ("SNP A1 OR|rs1 A 1.1", "logarithm of an odds ratio"),
        ("SNP A1|rs1 A", "effect_weight"),
        ("SNP Allele1 Allele2 BETA|rs1 A G 1", "does not say which allele"),
        ("IID height|a 1.5", "not a model or a scoring file"),
        ("IID height bmi|a 1.5 22.5", "not a model or a scoring file"),
    ],
)
def test_invalid_scoring_file_raises_input_error(read_score_text, text, message):
    with pytest.raises(InputError, match=message):
        read_score_text(text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("PGS000001.txt.gz", ("rs78540526", "11", None, "T", "C")),
        ("PGS000001_hmPOS_GRCh38.txt.gz", ("rs78540526", "11", 69516650, "T", "C")),
        ("OPGS002493.txt.gz", ("rs75288020", "4", 74151217, "A", "G")),
        ("PGS001229_22.txt", ("rs5746679", "22", 17080378, "G", "A")),
        ("PGS000802_hmPOS_GRCh37.txt", ("rs10936599", "3", 169492101, "T", "C")),
        ("PGS004255_hmPOS_GRCh38.txt.gz", (None, "6", 32609603, "G", "A")),
        ("complex_variants_PGS000021.txt", "3 haplotypes .* 5 diplotypes"),
    ],
)
def test_pgs_catalog_files_are_read_or_rejected(real_data, name, expected):
    path = real_data / "pgs_catalog" / name
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_scoring_file(path)
    else:
        assert read_scoring_file(path).variants.row(0) == expected


@pytest.mark.parametrize("name", ["mine.txt", "mine.txt.gz"])
def test_pgs_catalog_file_round_trips(read_score_text, tmp_path, name):
    original = read_score_text("22 rs1 100 A G 0.1234567890123|X rs2 200 CT C -1e-9")
    table = original.variants.with_columns(
        effect_weight=original.weights["score"], effect_allele_frequency=pl.Series([0.25, None])
    )
    write_pgs_catalog(table, tmp_path / name, {"trait_reported": "two\nlines"})
    actual = read_scoring_file(tmp_path / name)
    assert_frame_equal(actual.variants, original.variants)
    assert actual.weights["mine"].to_list() == [0.1234567890123, -1e-9]
    assert actual.frequencies.to_list() == [0.25, None]
