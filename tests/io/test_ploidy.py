"""Haploid calls, and dosages that contradict their calls."""

import shutil
import subprocess

import numpy as np
import pytest

import traitcast as tc
from traitcast.io.genotypes import genotype_cache
from traitcast.io.genotypes.haploid_calls import read_haploid_mask

HEADER = """\
##fileformat=VCFv4.3
##contig=<ID=1>
##contig=<ID=X>
##FORMAT=<ID=GT,Number=1,Type=String,Description="">
##FORMAT=<ID=DS,Number=A,Type=Float,Description="">
"""


def write_sites(directory, chromosome, sites, suffix=".vcf"):
    names = " ".join(f"s{i}" for i in range(len(sites[0].split())))
    lines = [f"#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT {names}"]
    lines += [f"{chromosome} {j + 1}000 v{j} A G . . . GT:DS {x}" for j, x in enumerate(sites)]
    path = directory / "sites.vcf"
    path.write_text(HEADER + "\n".join(lines).replace(" ", "\t") + "\n")
    if suffix == ".bcf":
        cyvcf2 = pytest.importorskip("cyvcf2")
        reader = cyvcf2.VCF(str(path))
        path = path.with_suffix(suffix)
        writer = cyvcf2.Writer(str(path), reader, mode="wb")
        for record in reader:
            writer.write_record(record)
        writer.close()
    return path


@pytest.mark.parametrize("suffix", [".vcf", ".bcf"])
@pytest.mark.parametrize(
    ("chromosome", "site", "expected", "is_haploid"),
    [
        ("X", "1:0.98 .:0.85 .:0.3 ./.:1.2", [1.96, 1.7, 0.6, 1.2], [1, 1, 1, 0]),
        ("X", ".:0.85 0/1:1.2", [1.7, 1.2], [1, 0]),
        ("X", "1:1.9 .:0.8 0/1:1", [1.9, 0.8, 1], [1, 1, 0]),
        ("X", ".:1.7 .:0.8 0/1:1", [1.7, 0.8, 1], [0, 0, 0]),
        ("1", ".:0.85 0/1:1.2", [0.85, 1.2], [0, 0]),
        ("1", "./././.:3 0/0/0/1:1", [1.5, 0.5], [0, 0]),
    ],
)
def test_missing_call_keeps_its_ploidy(tmp_path, suffix, chromosome, site, expected, is_haploid):
    path = write_sites(tmp_path, chromosome, [site], suffix)

    np.testing.assert_allclose(np.ravel(tc.read_genotypes(path)), expected, atol=1e-4)
    np.testing.assert_array_equal(np.ravel(read_haploid_mask(path)), is_haploid)


@pytest.mark.parametrize("suffix", [".vcf", ".bcf"])
@pytest.mark.parametrize(
    "sites",
    [
        ["1/1:0 0/1:1 0/0:2 " * 3],
        ["1/1:0.1", "0/1:1", "0/0:1.9"] * 3,
        ["1:0 0:1 0:0.9 " * 2],
        ["0/0:0 " * 5 + "1/1:2"] * 3 + ["0/0:2 " * 5 + "1/1:0"],
    ],
)
def test_dosage_of_ref_raises(tmp_path, suffix, sites):
    with pytest.raises(tc.InputError, match="DS contradicts GT"):
        np.asarray(tc.read_genotypes(write_sites(tmp_path, "1", sites, suffix)))


def test_isolated_discordant_dosage_is_accepted(tmp_path):
    path = write_sites(tmp_path, "1", ["0/0:2 0/0:0 1/1:2"])

    np.testing.assert_array_equal(np.ravel(tc.read_genotypes(path)), [2, 0, 2])


@pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")
@pytest.mark.parametrize("options", ["--make-bed", "--make-pgen"])
def test_plink_haploid_mask_follows_sex(tmp_path, options):
    if options == "--make-pgen":
        pytest.importorskip("pgenlib")
    path = write_sites(tmp_path, "X", ["1:1 0/1:1 0:0"])
    (tmp_path / "sex.txt").write_text("#IID SEX\ns0 1\ns1 2\ns2 1\n")
    command = ["plink2", "--vcf", path, "--update-sex", "sex.txt", "--out", "set", options]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    np.testing.assert_array_equal(np.ravel(read_haploid_mask(tmp_path / "set")), [1, 0, 1])


def test_bgen_haploid_mask_follows_ploidy(tmp_path):
    bgen = pytest.importorskip("bgen")
    with bgen.BgenWriter(tmp_path / "x.bgen", 2, samples=["a", "b"]) as writer:
        probabilities = np.array([[0, 1, np.nan], [0, 1, 0]])
        ploidy = np.array([1, 2], np.uint8)
        writer.add_variant("v", "v", "X", 1, ["A", "G"], probabilities, ploidy=ploidy)

    np.testing.assert_array_equal(np.ravel(read_haploid_mask(tmp_path / "x.bgen")), [1, 0])


def test_cache_of_another_decoder_version_is_discarded(tmp_path, monkeypatch):
    monkeypatch.setattr(genotype_cache, "MIN_CACHED_FILE_BYTES", 0)
    monkeypatch.delenv(genotype_cache.CACHE_ENVIRONMENT_VARIABLE, raising=False)
    path = write_sites(tmp_path, "X", ["1:1"])
    stale_directory = genotype_cache.get_cache_directory(path)
    monkeypatch.setattr(genotype_cache, "DECODER_VERSION", genotype_cache.DECODER_VERSION + 1)

    assert genotype_cache.get_cache_directory(path) != stale_directory
    assert not stale_directory.exists()
