"""The guides' examples, run as written on small simulated files that have the names they use."""

import gzip
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import traitcast as tc
from traitcast.cli import main
from traitcast.io.genotypes.plink1 import write_plink1

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
N_VARIANTS = 256


def extract_code_blocks(page):
    """Return (language, code) for each fenced shell or Python block."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_guide(guide):
    for language, code in extract_code_blocks(DOCS_DIRECTORY / "guides" / guide):
        if language == "python":
            exec(code, {})
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert (program, main(arguments)) == ("traitcast", 0), line


def read_tsv(path):
    return pl.read_csv(path, separator="\t", null_values="NA")


def write_vcf(genotypes, path):
    calls = np.array(["0/0", "0/1", "1/1"])[np.asarray(genotypes).astype(int).T]
    variants = genotypes.variants
    lines = [
        "##fileformat=VCFv4.2",
        *(f"##contig=<ID={name}>" for name in variants["chromosome"].unique()),
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        "\t".join(
            ["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *genotypes.samples["IID"]]
        ),
    ]
    sites = variants.select("chromosome", "position", "variant_id", "other_allele", "effect_allele")
    for site, row in zip(sites.rows(), calls, strict=True):
        lines.append("\t".join([*map(str, site), ".", ".", ".", "GT", *row]))
    Path(path).write_bytes(gzip.compress("\n".join([*lines, ""]).encode()))


def write_breeding_files():
    genotypes = tc.simulate_genotypes(200, N_VARIANTS, family_size=10, random_state=0).load()
    trait = tc.simulate_trait(genotypes, "III-10", pve=0.8, random_state=0).values
    lines = genotypes.samples.select(Line="IID", family="FID")
    calls = pl.from_numpy(np.asarray(genotypes).astype(int), list(genotypes.variants["variant_id"]))
    markers = lines.select("Line").hstack(calls)
    markers[:160].write_csv("markers.csv")
    markers[160:].write_csv("next_season.csv")
    rng = np.random.default_rng(0)
    rows = rng.integers(160, size=480)
    is_north = rng.random(480) < 0.5
    yields = {"yield": 8 + trait[rows] + is_north + rng.normal(0, 0.5, 480)}
    sites = np.where(is_north, "north", "south")
    plots = lines[rows].with_columns(site=sites, block=rng.integers(6, size=480), **yields)
    plots.write_excel("plots.xlsx")
    family = pl.col("family")
    lines[:160].select("Line", Female=family + "f", Male=family + "m").write_csv("pedigree.csv")
    lines[:160:40].select("Line").write_csv("crosses.csv")
    return lines.with_columns(truth=trait)


def write_cohort_and_gwas_files():
    genotypes = tc.simulate_genotypes(2600, N_VARIANTS, n_chromosomes=2, random_state=0).load()
    trait = tc.simulate_trait(genotypes, "III-10", pve=0.4, random_state=0).values
    status = (trait > np.quantile(trait, 0.7)).astype(int)
    sample_table = genotypes.samples.with_columns(cad=status, ldl=trait)
    cohort = genotypes[:300]
    panel = genotypes[300:600]
    gwas_genotypes = genotypes[600:]
    write_plink1(cohort, Path("cohort"))
    write_plink1(panel, Path("panel"))
    write_plink1(gwas_genotypes, Path("studied"))
    write_vcf(cohort, "cohort.vcf.gz")
    sample_table.write_csv("traits.tsv", separator="\t")
    sample_table.select("IID", age=40 + np.arange(2600) % 30).write_csv(
        "covariates.tsv", separator="\t"
    )
    for name in ("cad", "ldl"):
        out = f"{name}-gwas.tsv.gz"
        tc.gwas(genotypes="studied", phenotypes="traits.tsv", trait=name, out=out, report=False)
    return sample_table[:300]


def write_mixed_cohort_files():
    """Split the GWAS samples in two, which exercises the commands with one ancestry."""
    traits = read_tsv("traits.tsv").with_columns(ancestry=np.resize(["EUR", "AFR"], 2600))
    traits.write_csv("traits.tsv", separator="\t")
    studied = tc.read_genotypes("studied")
    for start, name in enumerate(["eur", "afr"]):
        panel = f"{name}-panel"
        write_plink1(studied[start::2], Path(panel))
        out = f"{name}-gwas.tsv.gz"
        tc.gwas(genotypes=panel, phenotypes="traits.tsv", trait="cad", out=out, report=False)
    write_vcf(tc.read_genotypes("panel")[:1], "new-patients.vcf.gz")


def write_biobank_files():
    sizes = {"samples": 200, "unlabeled_samples": 1000, "test_samples": 200, "gwas_samples": 4000}
    tc.simulate(scenario="biobank", variants=640, out="simulated", **sizes)
    for extension in ("bed", "bim", "fam"):
        for old, new in {"genotypes": "cohort", "unlabeled": "others", "test": "test"}.items():
            shutil.copy(f"simulated/{old}.{extension}", f"{new}.{extension}")
    read_tsv("simulated/gwas_lpa.tsv").write_csv("lpa-gwas.tsv", separator="\t", null_value="NA")
    shutil.copy("simulated/phenotypes.tsv", "traits.tsv")
    shutil.copy("simulated/covariates.tsv", "covariates.tsv")


def write_migration_files():
    pytest.importorskip("h5py")
    sample_table = write_cohort_and_gwas_files()
    tc.ld(genotypes="panel", layout="prs-cs", out="ldblk_1kg_eur")
    columns = {"SNP": "variant_id", "A1": "effect_allele", "A2": "other_allele"}
    columns |= {"BETA": "beta", "SE": "standard_error"}
    read_tsv("ldl-gwas.tsv.gz").select(**columns).write_csv("sumstats.txt", separator="\t")
    training_trait = pl.when(pl.int_range(300) < 240).then(
        "ldl"
    )  # as GEMMA marks the samples to predict
    fam = sample_table.select("FID", "IID", father=0, mother=0, sex=0, trait=training_trait)
    fam.write_csv("cohort.fam", separator=" ", include_header=False, null_value="NA")
    return sample_table


@pytest.fixture(autouse=True)
def _chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_breeding_guide_ranks_new_lines():
    lines = write_breeding_files()
    run_guide("breeding.md")
    lines = lines.rename({"Line": "IID"})
    tested = read_tsv("ranking.tsv").join(lines, on="IID")
    assert len(tested) == 160
    assert len(read_tsv("progeny.tsv")) == 6
    assert np.corrcoef(tested["breeding_value"], tested["truth"])[0, 1] > 0.8
    ranking = read_tsv("scores.tsv").join(lines, on="IID").sort("breeding_value", descending=True)
    assert len(ranking) == 40
    assert ranking["truth"][:10].mean() > ranking["truth"][-10:].mean() + 0.5


def test_risk_score_guide_reports_auc(capsys):
    write_cohort_and_gwas_files()
    write_mixed_cohort_files()
    run_guide("risk-score.md")
    assert 0 < read_tsv("new-scores.tsv")["prediction"].item() < 1
    assert float(re.search(r"AUC +([\d.]+)", capsys.readouterr().out)[1]) > 0.7


def test_biobank_guide_reports_gain_per_source():
    write_biobank_files()
    run_guide("biobank.md")
    sources = json.loads(Path("combined/summary.json").read_text())["cross_validation"]["sources"]
    assert list(sources) == ["labels", "gwas", "nonlinear", "unlabelled"]
    assert len(read_tsv("scores.tsv")) == 200
    assert Path("linear/weights.tsv").exists()


def test_migration_guide_scores_predict_trait():
    sample_table = write_migration_files()
    run_guide("migrating.md")
    for scores in ("prscs-scores.tsv", "dpr-scores.tsv"):
        assert (
            np.corrcoef(read_tsv(scores)["prediction"][240:], sample_table["ldl"][240:])[0, 1] > 0.3
        )


SELF_CONTAINED_EXAMPLES = [
    pytest.param(code, id=page.stem)
    for page in sorted(DOCS_DIRECTORY.glob("*.md"))
    for language, code in extract_code_blocks(page)
    if language == "python" and "import traitcast as tc" in code and "tc.simulate_" in code
]


@pytest.mark.parametrize("code", SELF_CONTAINED_EXAMPLES)
def test_self_contained_example_fits_model(code):
    namespace = {}
    exec(code, namespace)
    assert namespace["model"].model_.n_samples > 0
