import json
import re
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
from simulated_gwas import get_simulated_gwas

import traitcast as tc
from traitcast.cli import main
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.io.sumstats.sumstats_file import write_sumstats

FIT = "fit --sumstats gwas.tsv --method lmm --no-report"
needs_h5py = pytest.mark.skipif(not find_spec("h5py"), reason="h5py is not installed")
PRSCS = "prscs --ref_dir=ldblk_1kg/ --bim_prefix test --sst_file=plain.txt --n_gwas=6000 --seed=1"
SHORT_CHAIN_FLAGS = "--n_iter=60 --n_burnin 20"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gwas")
    data = get_simulated_gwas()
    write_plink1(data.panel, directory / "panel")
    write_plink1(data.test, directory / "test")
    write_plink1(data.test[:, 100:], directory / "fewer")
    write_sumstats(data.stats, directory / "gwas.tsv")
    plain = data.stats.table.select(
        SNP="variant_id", A1="effect_allele", A2="other_allele", BETA="beta", SE="standard_error"
    )
    plain.write_csv(directory / "plain.txt", separator=" ")
    plain.rename({"SNP": "x", "A1": "y", "A2": "w"}).write_csv(directory / "odd.txt", separator=" ")
    tc.ld(genotypes=directory / "panel", out=directory / "panel.ld")
    if find_spec("h5py"):
        tc.ld(genotypes=directory / "panel", out=directory / "ldblk_1kg", layout="prs-cs")
    return directory


@pytest.fixture
def run_command(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)
    return lambda command: main(command.split())


def read_weights(directory):
    return pl.read_csv(directory / "weights.tsv", separator="\t")["effect_weight"].to_numpy()


def read_prscs_effects(prefix, chromosome=1):
    path = f"{prefix}_pst_eff_a1_b0.5_phiauto_chr{chromosome}.txt"
    return pl.read_csv(path, separator="\t", has_header=False)


def test_ld_reference_links_gwas_ids_to_cohort_positions(run_command, tmp_path):
    cohort = get_simulated_gwas().test[:, 100:]
    cohort.variants = cohort.variants.with_columns(variant_id="chr" + pl.col("position").cast(str))
    write_plink1(cohort, tmp_path / "unnamed")
    command = "fit --sumstats plain.txt --n-gwas 6000 --ld panel.ld --method lmm --no-report"

    assert run_command(f"{command} --genotypes fewer --out {tmp_path}/by-id") == 0
    assert (
        run_command(f"{command} --genotypes {tmp_path}/unnamed --out {tmp_path}/by-position") == 0
    )

    np.testing.assert_array_equal(
        read_weights(tmp_path / "by-position"), read_weights(tmp_path / "by-id")
    )
    assert len(read_weights(tmp_path / "by-id")) <= cohort.n_variants


def test_gwas_fit_writes_predictions_and_report(run_command, tmp_path):
    assert (
        run_command(f"fit --sumstats gwas.tsv --ld panel.ld --trait height --out {tmp_path}") == 0
    )
    assert (
        run_command(f"predict --model {tmp_path} --genotypes test --out {tmp_path}/scores.tsv") == 0
    )

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["method"], summary["n_samples"], summary["converged"]) == ("auto", 6000, True)
    assert summary["n_variants"] + sum(summary["dropped_variants"].values()) == len(
        get_simulated_gwas().stats
    )
    assert "pip" in pl.read_csv(tmp_path / "weights.tsv", separator="\t")
    assert "Whether the GWAS fits the LD reference" in (tmp_path / "report.html").read_text()
    scores = pl.read_csv(tmp_path / "scores.tsv", separator="\t")["prediction"]
    assert np.corrcoef(scores, get_simulated_gwas().true_genetic_values)[0, 1] ** 2 > 0.7


@needs_h5py
def test_all_ld_formats_give_same_weights(run_command, tmp_path):
    ld_flags = ["--ld panel.ld", "--ld panel", "--genotypes panel", "--ld ldblk_1kg"]
    for k, ld_flag in enumerate(ld_flags):
        assert run_command(f"{FIT} {ld_flag} --out {tmp_path}/{k}") == 0
    stored, *others, panel = (read_weights(tmp_path / str(k)) for k in range(4))

    np.testing.assert_array_equal([stored, stored], others)
    assert np.corrcoef(stored, panel)[0, 1] > 0.99  # a panel does not record its size


def test_target_genotypes_restrict_variants(run_command, tmp_path):
    assert run_command(f"{FIT} --ld panel.ld --genotypes fewer --out {tmp_path}") == 0

    dropped = json.loads((tmp_path / "summary.json").read_text())["dropped_variants"]
    assert dropped["not matched in --genotypes"] == 100


def test_provided_block_boundaries_are_used(run_command, tmp_path):
    (tmp_path / "blocks").write_text("chr1 0 1000000\nchr1 1000000 9000000\n")

    assert run_command(f"ld --genotypes panel --blocks {tmp_path}/blocks --out {tmp_path}/ld") == 0

    ld = tc.read_ld(tmp_path / "ld")
    first = ld.variants.filter(chromosome="1")["position"]
    assert ld.edges[:3].tolist() == [0, (first < 1e6).sum(), len(first)]


@needs_h5py
def test_prscs_output_matches_original_format(run_command, tmp_path):
    flags = "--chrom=1,3 --phi=1e-2 --write_psi=TRUE --write_pst true --thin=10"
    assert run_command(f"{PRSCS} {SHORT_CHAIN_FLAGS} {flags} --out_dir={tmp_path}/eur") == 0

    names = [
        f"eur_pst_{kind}_a1_b0.5_phi1e-02_chr{c}.txt" for kind in ("eff", "psi") for c in (1, 3)
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    number = r"\t-?\d\.\d{6}e[-+]\d\d"
    assert re.match(
        rf"3\t\S+\t\d+\t[ACGT]\t[ACGT]({number}){{4}}\n", (tmp_path / names[1]).read_text()
    )
    assert re.match(rf"\S+{number}\n", (tmp_path / names[2]).read_text())


@needs_h5py
def test_prscs_uses_bim_alleles_for_palindromic_variants(run_command, data_directory, tmp_path):
    def read_with_palindromic_alleles(name, columns):
        rows = [line.split() for line in (data_directory / name).read_text().splitlines()]
        for row in rows:
            if first in row:
                row[columns] = "AT"
        return rows

    first = get_simulated_gwas().ld.variants["variant_id"][0]
    (tmp_path / "ldblk_1kg_chr1.hdf5").symlink_to(data_directory / "ldblk_1kg/ldblk_1kg_chr1.hdf5")
    bim = read_with_palindromic_alleles("test.bim", slice(4, 6))
    files = {
        "snpinfo_1kg_hm3": read_with_palindromic_alleles("ldblk_1kg/snpinfo_1kg_hm3", slice(3, 5)),
        "gwas.txt": read_with_palindromic_alleles("plain.txt", slice(1, 3)),
        "swapped.bim": [[*row[:4], row[5], row[4]] for row in bim[::-1]],
    }
    for name, rows in files.items():
        (tmp_path / name).write_text("".join("\t".join(row) + "\n" for row in rows))
    inputs = f"--ref_dir {tmp_path} --bim_prefix {tmp_path}/swapped --sst_file {tmp_path}/gwas.txt"

    assert run_command(f"{PRSCS} {SHORT_CHAIN_FLAGS} --out_dir={tmp_path}/a --threads 2") == 0
    assert (
        run_command(
            f"prscs {inputs} --n_gwas 6000 --seed 1 {SHORT_CHAIN_FLAGS} --out_dir={tmp_path}/b"
        )
        == 0
    )

    plain = read_prscs_effects(tmp_path / "a")
    swapped = read_prscs_effects(tmp_path / "b")
    assert swapped.row(0)[3:5] == ("T", "A")
    assert swapped[1:, 3].to_list() == plain[1:, 4].to_list()
    assert swapped[:, 5].to_list() == (-plain[:, 5]).to_list()


@needs_h5py
def test_prscs_reads_positional_columns_and_supports_beta_std(run_command, tmp_path):
    renamed_columns_command = PRSCS.replace("plain.txt", "odd.txt")
    assert run_command(f"{PRSCS} {SHORT_CHAIN_FLAGS} --chrom 2 --out_dir={tmp_path}/a") == 0
    assert (
        run_command(
            f"{renamed_columns_command} {SHORT_CHAIN_FLAGS} --chrom 2 --beta_std=True "
            f"--out_dir={tmp_path}/b"
        )
        == 0
    )

    means = get_simulated_gwas().ld.means[get_simulated_gwas().ld.by_chromosome()["2"]]
    ratios = (
        read_prscs_effects(tmp_path / "b", 2)[:, 5] / read_prscs_effects(tmp_path / "a", 2)[:, 5]
    )
    np.testing.assert_allclose(ratios, np.sqrt(means * (1 - means / 2)), rtol=1e-5)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit", "or --sumstats and --ld"),
        (FIT, "needs --ld"),
        (f"{FIT} --ld panel --genotypes test --phenotypes gwas.tsv", "To use both, leave out"),
        (f"{FIT} --ld panel.ld --covariates gwas.tsv", "--covariates is for phenotyped"),
        (f"{FIT} --ld panel.ld --maf 0.1", "is for phenotyped"),
        (f"{FIT} --ld panel.ld --pcs 2", "holds no samples"),
        (f"{FIT} --ld panel.ld --phi 0.1", "has no --phi"),
        (f"{FIT} --ld nowhere", "nowhere is neither a file that traitcast ld wrote"),
        (f"{FIT} --ld .", "not a PRS-CS panel"),
        ("fit --sumstats plain.txt --ld panel.ld", "Pass --n-gwas"),
        ("fit --sumstats gwas.tsv --ld panel.ld --method enet", "needs phenotyped samples"),
        ("fit --sumstats gwas.tsv --ld panel.ld --method clump --p-value 2", "at most 1"),
        ("fit --genotypes test --phenotypes gwas.tsv --n-gwas 5", "goes with a GWAS"),
        ("ld --genotypes panel --max-block 1", "--max-block must be"),
        ("ld --genotypes panel --blocks plain.txt", "unlike line 2"),
        (f"{PRSCS} --n_iter 400", "burn-in is part of"),
        (f"{PRSCS} --chrom 9", "no chromosome '9'"),
        (f"{PRSCS.replace('6000', '60')} {SHORT_CHAIN_FLAGS}", "times as much as the trait"),
        (f"{PRSCS} --phi 0", "positive number"),
        (f"{PRSCS} --beta_std maybe", "True or False"),
    ],
)
def test_invalid_input_exits_with_error_and_writes_nothing(
    run_command, tmp_path, capsys, command, message
):
    if command.startswith("prscs") or "PRS-CS panel" in message:
        pytest.importorskip("h5py")
    flag = "--out_dir" if command.startswith("prscs") else "--out"

    assert run_command(f"{command} {flag} {tmp_path}/out") == 2

    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_ld_does_not_overwrite_other_file_types(run_command, capsys):
    assert run_command("ld --genotypes panel --out panel.bed") == 2
    assert "is not an LD reference" in capsys.readouterr().err
