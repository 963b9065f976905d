"""The copies of its effect allele that a scoring file is given, for every ploidy and site."""

import logging
import shutil
import subprocess
from pathlib import Path

import pytest

import traitcast as tc

requires_plink2 = pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_vcf(*records):
    """Each record is CHROM POS ID REF ALT, FORMAT and the samples."""
    rows = [record.split() for record in records]
    names = [f"s{i}" for i in range(len(rows[0]) - 6)]
    lines = [
        "##fileformat=VCFv4.3",
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="">',
        "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t" + "\t".join(names),
        *("\t".join([*row[:5], ".", ".", ".", *row[5:]]) for row in rows),
    ]
    Path("calls.vcf").write_text("\n".join(lines) + "\n")


def compute_scores(*terms, genotypes="calls.vcf", **options):
    header = "chr_name chr_position effect_allele other_allele effect_weight"
    Path("weights.tsv").write_text("\n".join([header, *terms, ""]).replace(" ", "\t"))
    scores = tc.predict(model="weights.tsv", genotypes=genotypes, out="out.tsv", **options)
    return scores["prediction"].to_list()


@pytest.mark.parametrize(
    "records",
    [
        ["1 100 rs1 A G,C GT 0/0 0/1 0/2 2/2 1/2"],
        ["1 100 a A G GT 0/0 0/1 0/0 0/0 1/0", "1 100 b A C GT 0/0 0/0 0/1 1/1 0/1"],
    ],
)
@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (["1 100 A G 1"], [2, 1, 1, 0, 0]),
        (["1 100 A . 1"], [2, 1, 1, 0, 0]),
        (["1 100 G A 1"], [0, 1, 0, 0, 1]),
        (["1 100 A G 1", "1 100 C A 10"], [2, 1, 11, 20, 10]),
    ],
)
def test_multiallelic_site_scores_the_named_allele(records, terms, expected):
    write_vcf(*records)

    assert compute_scores(*terms) == pytest.approx(expected, abs=1e-6)


@requires_plink2
def test_multiallelic_pgen_scores_ref():
    pytest.importorskip("pgenlib")
    write_vcf("1 100 rs1 A G,AT GT 0/0 0/1 0/2 2/2 1/2 ./.")
    command = ["plink2", "--vcf", "calls.vcf", "--make-pgen", "--out", "set"]
    subprocess.run(command, check=True, capture_output=True)

    scores = compute_scores("1 100 A G 1", genotypes="set")

    assert scores == pytest.approx([2, 1, 1, 0, 0, 0.8], abs=1e-6)


def test_separate_indel_at_the_same_position_is_not_subtracted():
    write_vcf("1 100 snp A G GT 0/0 0/1", "1 100 insertion A AT GT 1/1 0/1")

    assert compute_scores("1 100 A G 1") == pytest.approx([2, 1])


@pytest.mark.parametrize(
    ("term", "haploid_copies", "expected", "message"),
    [
        ("X 500 C A 1", 2, [1.9, 0.2, 1.1], "count twice"),
        ("X 500 C A 1", 1, [0.95, 0.1, 1.1], "count once"),
        ("X 500 A C 1", 1, [0.05, 0.9, 0.9], "count once"),
    ],
)
def test_haploid_copies_sets_the_coding(caplog, term, haploid_copies, expected, message):
    write_vcf("X 500 rs1 A C GT:DS 1:0.95 0:0.1 0|1:1.1")

    with caplog.at_level(logging.INFO, "traitcast"):
        scores = compute_scores(term, haploid_copies=haploid_copies)

    assert scores == pytest.approx(expected, abs=1e-4)
    assert message in caplog.text


def test_haploid_copies_applies_to_kept_samples_and_missing_calls():
    write_vcf("1 9 a A C GT 0/0 0/0 0/1 1/1", "X 500 b A C GT 0 1 . 0/0")
    Path("keep.txt").write_text("s1\ns2\ns3\n")

    scores = compute_scores("1 9 C A 10", "X 500 C A 1", haploid_copies=1, keep="keep.txt")

    assert scores == pytest.approx([1, 10.5, 20])
