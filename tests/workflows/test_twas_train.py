import gzip
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from expression_study import VARIANTS_PER_GENE, execute_sql, simulate_expression_study, write_rows

import traitcast as tc
from traitcast.cli import main
from traitcast.twas.gene_training import GeneTask, sparsify_weights

FAST_SETTINGS = {"method": "lmm", "report": False, "threads": 1}


@pytest.fixture
def study():
    return simulate_expression_study(150, 5)


def test_models_recover_eqtls_and_store_sample_covariances(study, tmp_path):
    study.expression[4] = np.random.default_rng(1).normal(size=150)
    files = study.write_files(tmp_path)
    options = [f"--{name}={path}" for name, path in files.items()]

    assert main(["twas", "train", *options, f"--out={tmp_path / 'out'}", "--threads=1"]) == 0

    genes = pl.read_csv(tmp_path / "out/genes.tsv", separator="\t", null_values="NA")
    assert genes["status"].to_list() == ["modelled"] * 4 + ["not predictable"]
    assert genes["n_variants"].to_list() == [VARIANTS_PER_GENE] * 5
    assert genes["r2"][:4].min() > 0.25
    rows = execute_sql(tmp_path / "out/models.db", "SELECT rsid, weight, eff_allele FROM weights")
    ids, weights, alleles = zip(*rows, strict=True)
    assert list(alleles) == study.genotypes.variants["effect_allele"][:48].to_list()
    assert np.reshape(weights, (4, -1)).argmax(axis=1).tolist() == [3] * 4
    assert np.reshape(weights, (4, -1)).argmin(axis=1).tolist() == [8] * 4
    header, *lines = gzip.decompress(
        (tmp_path / "out/covariances.txt.gz").read_bytes()
    ).splitlines()
    assert header == b"GENE RSID1 RSID2 VALUE"
    assert len(set(lines)) == len(lines) == 4 * VARIANTS_PER_GENE * (VARIANTS_PER_GENE + 1) // 2
    covariance = np.cov(study.counts.T)
    for _, first, second, value in (line.decode().split() for line in lines):
        assert float(value) == pytest.approx(
            covariance[ids.index(first), ids.index(second)], abs=1e-6
        )
    assert "DPR predicts 4 of 5 genes" in (tmp_path / "out/report.html").read_text()
    assert not any(b"s-17" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_singleton_variant_is_excluded_from_covariances_and_ld(study, tmp_path):
    study.counts[:, 5] = np.arange(150) == 17
    study.genotypes = tc.Genotypes.from_array(
        study.counts, study.genotypes.samples, study.genotypes.variants
    )
    files = study.write_files(tmp_path)
    singleton_id = study.genotypes.variants["variant_id"][5]
    tc.twas_train(**files, out=tmp_path / "out", **FAST_SETTINGS)
    reference = tc.ld(genotypes=files["genotypes"], out=tmp_path / "panel.ld")

    written = execute_sql(
        tmp_path / "out/models.db", "SELECT rsid FROM weights WHERE gene = 'G000'"
    )
    assert len(written) == VARIANTS_PER_GENE - 1
    assert (singleton_id,) not in written
    assert len(reference) == 5 * VARIANTS_PER_GENE - 1


def test_gene_result_is_independent_of_threads_and_other_genes(study, tmp_path):
    files = study.write_files(tmp_path) | {"report": False}
    all_genes = tc.twas_train(**files, out=tmp_path / "a", threads=2).genes
    single_result = tc.twas_train(**files, out=tmp_path / "b", threads=1, genes="G003").genes

    assert single_result["r2"].to_list() == [all_genes["r2"][3]]
    weights = "SELECT weight FROM weights WHERE gene = 'G003'"
    assert execute_sql(tmp_path / "a/models.db", weights) == execute_sql(
        tmp_path / "b/models.db", weights
    )


def test_null_genes_are_rarely_modelled(tmp_path):
    study = simulate_expression_study(100, 40)
    study.expression[:] = np.random.default_rng(2).normal(size=(40, 100))
    genes = tc.twas_train(
        **study.write_files(tmp_path), out=tmp_path / "out", **FAST_SETTINGS
    ).genes
    assert (genes["status"] == "modelled").sum() <= 5


@pytest.mark.parametrize("error_type", [np.linalg.LinAlgError, IndexError])
def test_failed_genes_are_reported_without_aborting(error_type, tmp_path, monkeypatch):
    study = simulate_expression_study(60, 8)
    study.expression[0] = 1.5
    study.expression[1, :30] = 0
    study.expression[2, :30] = np.nan
    study.expression[7, :5] = np.nan
    study.counts[:, 3 * VARIANTS_PER_GENE : 4 * VARIANTS_PER_GENE] = 1
    study.genotypes = tc.Genotypes.from_array(
        study.counts, study.genotypes.samples, study.genotypes.variants
    )
    files = study.write_files(tmp_path)
    files["expression"].write_text(
        files["expression"].read_text().replace("chr1\t5000000", "chr2\t5000000")
    )
    train = GeneTask._validate_and_fit

    def train_or_raise(task, *arguments):
        if task.gene == "G005":
            raise error_type("Singular matrix")
        return train(task, *arguments)

    monkeypatch.setattr(GeneTask, "_validate_and_fit", train_or_raise)
    genes = tc.twas_train(**files, out=tmp_path / "out", **FAST_SETTINGS).genes

    assert genes["status"].to_list() == [
        "constant expression",
        "zero in half of the samples or more",
        "missing in half of the samples or more",
        "no variant in the window varies",
        "no variant in the window",
        "the fit failed: Singular matrix",
        "modelled",
        "modelled",
    ]
    assert genes["n_samples"][7] == 55


def test_interrupted_run_resumes(study, tmp_path, monkeypatch):
    files = study.write_files(tmp_path)
    train_gene = GeneTask.train_gene
    started = []
    expected = tc.twas_train(**files, out=tmp_path / "whole", **FAST_SETTINGS).genes

    def interrupt_once(task):
        started.append(task.gene)
        if len(started) == 4:
            raise KeyboardInterrupt
        return train_gene(task)

    monkeypatch.setattr(GeneTask, "train_gene", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        tc.twas_train(**files, out=tmp_path / "out", **FAST_SETTINGS)
    assert not (tmp_path / "out/models.db").exists()

    assert tc.twas_train(**files, out=tmp_path / "out", **FAST_SETTINGS).genes.equals(expected)
    assert started[4:] == ["G003", "G004"]
    assert (tmp_path / "out/models.db").read_bytes() == (tmp_path / "whole/models.db").read_bytes()


def test_expression_matrix_with_gtf_covariates_and_populations(study, tmp_path):
    files = study.write_files(tmp_path)
    batch = np.random.default_rng(0).normal(size=150)
    baseline = tc.twas_train(**files, out=tmp_path / "plain", **FAST_SETTINGS).genes
    population = np.arange(150) % 2
    values = study.expression + 5 * batch + 4 * population
    rows = [
        ["gene", *study.sample_ids],
        *([gene, *row] for gene, row in zip(study.gene_ids, values, strict=True)),
    ]
    records = [
        [
            1,
            ".",
            "gene",
            n * 10**6,
            n * 10**6 + 9,
            ".",
            "+",
            ".",
            f'gene_id "{gene}"; gene_type "{kind}";',
        ]
        for n, gene, kind in zip(
            range(1, 5), study.gene_ids, ["lncRNA"] * 3 + ["miRNA"], strict=False
        )
    ]
    files |= {
        "expression": write_rows(tmp_path / "matrix.csv", rows, ","),
        "gtf": write_rows(tmp_path / "genes.gtf", records),
        "covariates": write_rows(
            tmp_path / "c.txt", [["id", *study.sample_ids], ["batch", *batch], ["pop", *population]]
        ),
    }

    genes = tc.twas_train(**files, populations="pop", out=tmp_path / "out", **FAST_SETTINGS).genes

    assert genes["r2"][:3].to_numpy() == pytest.approx(baseline["r2"][:3].to_numpy(), abs=0.07)
    assert genes["status"][3:].to_list() == ["not of --gene-types", "its position is unknown"]


def test_sumstats_select_and_rename_variants(study, tmp_path):
    rows = [
        [f"gwas{position}", 1, position, other, effect, 0.1, 0.1]
        for _, _, position, effect, other in study.genotypes.variants[1::2].iter_rows()
    ]
    gwas = write_rows(
        tmp_path / "gwas.txt", [["SNP", "CHR", "BP", "A1", "A2", "BETA", "SE"], *rows]
    )

    genes = tc.twas_train(
        **study.write_files(tmp_path), sumstats=gwas, out=tmp_path / "out", **FAST_SETTINGS
    ).genes

    assert genes["n_variants"].to_list() == [VARIANTS_PER_GENE // 2] * 5
    assert execute_sql(tmp_path / "out/models.db", "SELECT rsid FROM weights") == [
        (r[0],) for r in rows
    ]


def test_methods_use_same_splits(study, tmp_path):
    files = study.write_files(tmp_path) | {"splits": 3, "genes": "G000,G001", "threads": 1}
    both = tc.twas_train(**files, method="bvsr,lmm", out=tmp_path / "both")
    single_result = tc.twas_train(**files, method="lmm", out=tmp_path / "alone", report=False)

    assert both.by_method["lmm"].equals(single_result.genes)
    assert both.thresholds.filter(r2=0.1).row(0) == (0.1, 2, 2)
    assert json.loads((tmp_path / "both/summary.json").read_text())["settings"]["splits"] == 3
    assert (tmp_path / "both/lmm/models.db").is_file()
    assert "BVSR against LMM" in (tmp_path / "both/report.html").read_text()


def test_stale_method_outputs_are_removed_and_user_files_preserved(study, tmp_path):
    out = tmp_path / "out"
    options = (
        study.write_files(tmp_path) | FAST_SETTINGS | {"genes": "G000", "folds": 2, "out": out}
    )
    tc.twas_train(**options | {"method": "lmm,bvsr,dpr"})
    (out / "dpr/notes.txt").touch()
    (out / "enet").mkdir()
    (out / "enet/models.db").touch()

    tc.twas_train(**options)

    assert not (out / "bvsr").exists()
    assert sorted(out.glob("*/*")) == [out / "dpr/notes.txt", out / "enet/models.db"]


def test_gene_names_are_escaped_and_unnamed_variants_get_keys(study, tmp_path):
    names = ["=1+1", "x'); DROP TABLE weights;--", "<script>alert(1)</script>", "HLA A", "$\\nope$"]
    study.genotypes.variants = study.genotypes.variants.with_columns(variant_id=pl.lit("."))
    files = study.write_files(tmp_path)
    text = files["expression"].read_text()
    for gene, name in zip(study.gene_ids, names, strict=True):
        text = text.replace(gene, name)
    files["expression"].write_text(text)
    trait = write_rows(
        tmp_path / "y.tsv",
        [["IID", "y"], *zip(study.sample_ids, study.expression.sum(0), strict=True)],
    )
    tc.gwas(genotypes=files["genotypes"], phenotypes=trait, out=tmp_path / "gwas.tsv", report=False)
    out = tmp_path / "out"

    tc.twas_train(**files, out=out, method="lmm")
    tested = tc.twas_test(
        models=out,
        sumstats=tmp_path / "gwas.tsv",
        covariance=out / "covariances.txt.gz",
        out=out / "y.tsv",
    )

    assert sorted(tested.filter(status="tested")["gene"]) == sorted(names)
    assert execute_sql(out / "models.db", "SELECT count(DISTINCT rsid) FROM weights") == [
        (5 * VARIANTS_PER_GENE,)
    ]
    assert all("\n'=1+1\t" in (out / name).read_text() for name in ("genes.tsv", "y.tsv"))
    assert all("<script>" not in (out / name).read_text() for name in ("report.html", "y.html"))


def test_sparsification_preserves_predictions():
    genotypes = tc.simulate_genotypes(300, 400, random_state=0)
    centred = np.asarray(genotypes) - np.asarray(genotypes).mean(axis=0)
    weights = np.random.default_rng(0).standard_t(3, 400) * genotypes.moments.is_polymorphic

    sparse_weights = sparsify_weights(genotypes, weights, 150)

    expected = centred @ weights
    sparse_prediction = centred[:, sparse_weights.columns] @ sparse_weights.values
    top_indices = np.argsort(-np.abs(weights) * centred.std(axis=0))[:150]
    assert len(sparse_weights.columns) == 150
    assert sparse_weights.fidelity == pytest.approx(
        np.corrcoef(expected, sparse_prediction)[0, 1] ** 2, abs=1e-4
    )
    assert np.var(expected - sparse_prediction) < 0.5 * np.var(
        expected - centred[:, top_indices] @ weights[top_indices]
    )
    assert sparsify_weights(genotypes, weights, 0).values.tolist() == weights[weights != 0].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "xgboost"}, "needs a linear method"),
        ({"folds": 3, "splits": 3}, "not both"),
        ({"genes": "nope"}, "no gene 'nope'"),
        ({"factors": 5}, "`factors` must be from 0 to 4"),
        ({"memory": "50MB"}, r"needs \d+ MB"),
        ({"window": -1}, "--window"),
        ({"scale": "counts"}, "requires non-negative values"),
        ({"populations": "pop"}, "not a file"),
        ({"folds": 151}, "No gene could be trained"),
    ],
)
def test_invalid_options_raise_and_write_nothing(options, message, study, tmp_path):
    with pytest.raises(tc.InputError, match=message):
        tc.twas_train(**study.write_files(tmp_path), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_twas_help_imports_no_numerical_library():
    code = (
        "import sys; from traitcast.cli import main; main(['twas', '--help']); "
        "sys.exit(bool({'numba', 'polars', 'sklearn'} & set(sys.modules)))"
    )
    assert (
        b"train"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    )
