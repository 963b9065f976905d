import gzip
import os
import shlex
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from expression_study import VARIANTS_PER_GENE, execute_sql, simulate_expression_study, write_rows
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit, log_expit

import traitcast as tc
from traitcast.cli import main
from traitcast.io.genotypes.plink1 import write_plink1

PUBLISHED_DATABASES = ["TW_Whole_Blood_0.5.db", "mashr_Liver_nolnc_subset.db"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Write 60 gene models, a second cohort whose traits depend on gene 0, and its GWAS."""
    directory = tmp_path_factory.mktemp("twas")
    study = simulate_expression_study(1650, 60)
    write_rows(directory / "keep.txt", [[name] for name in study.sample_ids[:150]])
    tc.twas_train(
        **study.write_files(directory),
        keep=directory / "keep.txt",
        method="lmm",
        folds=2,
        out=directory,
        report=False,
    )
    rng = np.random.default_rng(1)
    age = rng.normal(size=1500)
    y = 0.3 * study.expression[0, 150:] + rng.normal(size=1500)
    traits = zip(study.sample_ids[150:], y, (y + age > 1).astype(int), strict=True)
    write_rows(directory / "traits.tsv", [["IID", "y", "ill"], *traits])
    write_rows(
        directory / "age.tsv", [["IID", "age"], *zip(study.sample_ids[150:], age, strict=True)]
    )
    # The cohort counts the other allele of every third variant.
    swapped = np.arange(60 * VARIANTS_PER_GENE) % 3 == 0
    variants = study.genotypes.variants
    effect = variants["effect_allele"]
    other = variants["other_allele"]
    variants = variants.with_columns(
        effect_allele=other.zip_with(pl.Series(swapped), effect),
        other_allele=effect.zip_with(pl.Series(swapped), other),
    )
    counts = np.where(swapped, 2 - study.counts, study.counts)
    write_plink1(
        tc.Genotypes.from_array(counts, study.genotypes.samples, variants)[150:],
        directory / "cohort",
    )
    tc.gwas(**get_cohort_options(directory), trait="y", out=directory / "gwas.tsv", report=False)
    weights = np.array(
        execute_sql(directory / "models.db", "SELECT weight FROM weights WHERE gene = 'G000'")
    )
    np.save(directory / "first.npy", study.counts[150:, :VARIANTS_PER_GENE] @ weights[:, 0])
    return directory


def get_cohort_options(directory):
    return {"genotypes": directory / "cohort", "phenotypes": directory / "traits.tsv"}


def run_twas_test(directory, **options):
    options = {"models": directory, "out": directory / "tested.tsv", "report": False} | options
    return tc.twas_test(**options).sort("gene")


def test_chain_lifts_models_to_the_cohort(data_directory, tmp_path):
    cohort = tc.read_genotypes(data_directory / "cohort")
    variants = cohort.variants.with_columns(
        pl.col("position") + 7, variant_id=pl.lit(None, pl.String)
    )
    write_plink1(
        tc.Genotypes.from_array(np.asarray(cohort), cohort.samples, variants), tmp_path / "new"
    )
    size = 10**9
    (tmp_path / "lift.chain").write_text(
        "".join(
            f"chain 1 {name} {size} + 0 {size} {name} {size + 7} + 7 {size + 7} 1\n{size}\n\n"
            for name in variants["chromosome"].unique()
        )
    )
    options = get_cohort_options(data_directory) | {"trait": "y", "method": "regression"}

    expected = run_twas_test(data_directory, **options)
    options |= {"genotypes": tmp_path / "new", "chain": tmp_path / "lift.chain"}

    np.testing.assert_allclose(
        run_twas_test(data_directory, **options)["zscore"], expected["zscore"]
    )


def test_quantitative_trait_matches_linear_regression(data_directory):
    actual = run_twas_test(data_directory, **get_cohort_options(data_directory), trait="y").row(
        0, named=True
    )

    y = pl.read_csv(data_directory / "traits.tsv", separator="\t")["y"]
    expected = stats.linregress(np.load(data_directory / "first.npy"), y)
    assert actual["effect_size"] == pytest.approx(expected.slope, rel=1e-5)
    assert actual["zscore"] == pytest.approx(expected.slope / expected.stderr, rel=1e-5)
    assert actual["p_value"] == pytest.approx(expected.pvalue, rel=1e-3, abs=0)


def test_binary_trait_matches_logistic_regression(data_directory):
    actual = run_twas_test(
        data_directory,
        **get_cohort_options(data_directory),
        trait="ill",
        covariates=data_directory / "age.tsv",
    )

    signs = 2 * pl.read_csv(data_directory / "traits.tsv", separator="\t")["ill"].to_numpy() - 1
    age = pl.read_csv(data_directory / "age.tsv", separator="\t")["age"]
    design = np.column_stack([np.ones(1500), age, np.load(data_directory / "first.npy")])
    fit = minimize(lambda b: -log_expit(signs * (design @ b)).sum(), np.zeros(3)).x
    probabilities = expit(design @ fit)
    error = np.sqrt(np.linalg.inv(design.T * probabilities * (1 - probabilities) @ design)[2, 2])
    assert actual["zscore"][0] == pytest.approx(fit[2] / error, rel=1e-3)
    assert stats.kstest(actual["p_value"][1:], "uniform").pvalue > 0.01


def test_individual_and_summary_tests_agree_and_are_uniform_under_null(data_directory):
    individual = run_twas_test(data_directory, **get_cohort_options(data_directory), trait="y")
    in_sample = run_twas_test(
        data_directory, sumstats=data_directory / "gwas.tsv", ld=data_directory / "cohort"
    )
    summary = run_twas_test(data_directory, sumstats=data_directory / "gwas.tsv")

    z = individual["zscore"].to_numpy()
    assert in_sample["zscore"].to_numpy() == pytest.approx(z, rel=0.03, abs=0.01)
    assert np.corrcoef(summary["zscore"], z)[0, 1] > 0.99
    for table in (individual, summary):
        assert stats.kstest(table["p_value"][1:], "uniform").pvalue > 0.01
        assert table.filter("bonferroni", "fdr")["gene"].to_list() == ["G000"]


def test_covariance_file_matches_database_covariances(data_directory):
    stored = run_twas_test(data_directory, sumstats=data_directory / "gwas.tsv")
    text = run_twas_test(
        data_directory,
        sumstats=data_directory / "gwas.tsv",
        covariance=data_directory / "covariances.txt.gz",
    )
    assert text["zscore"].to_numpy() == pytest.approx(stored["zscore"].to_numpy(), abs=1e-5)


def test_unmatched_gene_has_status_and_single_variant_gene_has_its_z(data_directory, tmp_path):
    gwas = pl.read_csv(data_directory / "gwas.tsv", separator="\t", null_values="NA")
    pl.concat([gwas[VARIANTS_PER_GENE + 8], gwas[2 * VARIANTS_PER_GENE :]]).write_csv(
        tmp_path / "few.csv"
    )
    out = tmp_path / "genes.tsv"

    assert (
        main(
            [
                "twas",
                "test",
                f"--models={data_directory}",
                f"--sumstats={tmp_path / 'few.csv'}",
                f"--out={out}",
            ]
        )
        == 0
    )

    actual = pl.read_csv(out, separator="\t", null_values="NA").sort("gene")
    assert actual.select("zscore", "n_variants_used", "coverage", "status").row(0) == (
        *(None, 0, 0, "no variant is in the GWAS"),
    )
    assert actual["zscore"][1] == pytest.approx(-gwas["z"][VARIANTS_PER_GENE + 8])
    assert 0 < actual["coverage"][1] < 1
    assert "no variant is in the GWAS" in (tmp_path / "genes.html").read_text()


def prepare_published_database(database, directory):
    """Copy a database, simulate its covariances and a GWAS; return the expected z scores."""
    rng = np.random.default_rng(0)
    key = "varID" if "mashr" in database.name else "rsid"
    shutil.copy(database, directory / database.name)
    rows = execute_sql(
        directory / database.name,
        f"SELECT gene, {key}, rsid, weight, eff_allele, ref_allele FROM weights ORDER BY gene",
    )
    table = pl.DataFrame(rows, ["gene", "key", "rsid", "weight", "A1", "A2"], orient="row")
    gwas = table.unique("rsid", keep="first", maintain_order=True)[3:]
    gwas = gwas.with_columns(BETA=rng.normal(0, 2, len(gwas)), SE=1.0)
    lines = ["GENE RSID1 RSID2 VALUE"]
    expected = {}
    for (gene,), model in table.group_by("gene", maintain_order=True):
        matrix = np.atleast_2d(np.cov(rng.binomial(2, 0.3, (len(model), 50))))
        for i, j in np.transpose(np.triu_indices(len(model))).tolist():
            lines.append(f"{gene} {model['key'][i]} {model['key'][j]} {matrix[i, j]}")
        used = model.with_row_index().join(gwas, "rsid")
        if len(used):
            w = used["weight"].to_numpy()
            covariance = matrix[np.ix_(used["index"], used["index"])]
            expected[gene] = (
                (w * np.sqrt(covariance.diagonal()))
                @ used["BETA"].to_numpy()
                / np.sqrt(w @ covariance @ w)
            )
    (directory / database.name).with_suffix(".txt.gz").write_bytes(
        gzip.compress("\n".join(lines).encode())
    )
    swapped = gwas[::2].with_columns(A1="A2", A2="A1", BETA=-pl.col("BETA"))
    gwas = pl.concat([swapped, gwas[1::2]]).select("A1", "A2", "BETA", "SE", "key", SNP="rsid")
    gwas.write_csv(directory / "gwas.tsv", separator="\t")
    return expected


def get_z_scores(table, column="uncalibrated_zscore"):
    return dict(table.select("gene", column).drop_nulls().iter_rows())


@pytest.mark.parametrize("name", PUBLISHED_DATABASES)
def test_published_databases_are_read_in_both_layouts(name, real_data, tmp_path):
    expected = prepare_published_database(real_data / "predictdb" / name, tmp_path)
    actual = run_twas_test(tmp_path, sumstats=tmp_path / "gwas.tsv", report=True)
    assert get_z_scores(actual) == pytest.approx(expected)
    assert not actual["gene_name"].has_nulls()


def run_metaxcan(database, covariances, gwas, columns, *flags):
    """Run the command in $SPREDIXCAN, such as ``python MetaXcan/software/SPrediXcan.py``."""
    if not (command := os.environ.get("SPREDIXCAN")):
        pytest.skip("SPREDIXCAN does not name MetaXcan's S-PrediXcan")
    roles = ("snp", "effect_allele", "non_effect_allele", "beta", "se")
    out = gwas.with_name("metaxcan.csv")
    arguments = [f"--{role}_column={name}" for role, name in zip(roles, columns, strict=True)]
    arguments += [
        f"--model_db_path={database}",
        f"--covariance={covariances}",
        f"--gwas_file={gwas}",
    ]
    arguments += [f"--output_file={out}", "--overwrite", "--throw", *flags]
    subprocess.run([*shlex.split(command), *arguments], check=True, capture_output=True)
    return get_z_scores(pl.read_csv(out, null_values="NA"), "zscore")


@pytest.mark.parametrize("flags", [[], ["--stream_covariance"]])
def test_metaxcan_reads_exported_models_and_agrees(flags, data_directory):
    columns = ("variant_id", "effect_allele", "other_allele", "beta", "standard_error")
    expected = run_metaxcan(
        data_directory / "models.db",
        data_directory / "covariances.txt.gz",
        data_directory / "gwas.tsv",
        columns,
        *flags,
    )
    assert get_z_scores(
        run_twas_test(data_directory, sumstats=data_directory / "gwas.tsv")
    ) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", PUBLISHED_DATABASES)
def test_metaxcan_agrees_on_published_models(name, real_data, tmp_path):
    prepare_published_database(real_data / "predictdb" / name, tmp_path)
    database = tmp_path / name
    gwas = tmp_path / "gwas.tsv"
    flags = ["--model_db_snp_key=varID", "--keep_non_rsid"] * ("mashr" in name)
    expected = run_metaxcan(
        database, database.with_suffix(".txt.gz"), gwas, ("key", "A1", "A2", "BETA", "SE"), *flags
    )
    assert get_z_scores(run_twas_test(tmp_path, sumstats=gwas)) == pytest.approx(expected, abs=1e-4)


def test_invalid_input_raises_input_error(data_directory, tmp_path):
    gwas = {"sumstats": data_directory / "gwas.tsv"}
    database_without_covariances = tmp_path / "bare.db"
    shutil.copy(data_directory / "models.db", database_without_covariances)
    execute_sql(database_without_covariances, "DROP TABLE covariances")
    header = ["GENE", "RSID1", "RSID2", "VALUE"]

    def write_covariances(name, *rows):
        return gwas | {"covariance": write_rows(tmp_path / name, [header, *rows], " ")}

    first = ["G000", "rs1", "rs1", 0.5]
    second = ["G001", "rs13", "rs13", 0.5]
    cases = {
        "Give either --sumstats": {},
        "Reference genotypes go in --ld": gwas | {"genotypes": data_directory / "cohort"},
        "not a PredictDB database": gwas | {"models": data_directory / "gwas.tsv"},
        "needs the covariances": gwas | {"models": database_without_covariances},
        "would overwrite data": gwas | {"out": data_directory / "models.db"},
        "genes.tsv would overwrite": gwas | {"out": data_directory / "genes.tsv"},
        "start again at line 4": write_covariances("a", first, second, first),
        "two values": write_covariances("b", first, [*first[:3], 0.4]),
        "Line 3 .* is not a gene": write_covariances("c", first, [*second[:3], "x"]),
        "the covariances lack its variants: 60": write_covariances("d", ["other", *first[1:]]),
    }
    for message, options in cases.items():
        with pytest.raises(tc.InputError, match=message):
            run_twas_test(data_directory, **options)


def test_covariance_file_is_not_overwritten(data_directory, tmp_path):
    shutil.copy(data_directory / "models.db", tmp_path / "Liver.db")
    shutil.copy(data_directory / "covariances.txt.gz", tmp_path / "Liver.txt.gz")
    with pytest.raises(tc.InputError, match="would overwrite data"):
        run_twas_test(tmp_path, sumstats=data_directory / "gwas.tsv", out=tmp_path / "Liver.txt.gz")


def test_reference_genotypes_distinguish_duplicate_variant_ids(data_directory, tmp_path):
    options = {
        "sumstats": data_directory / "gwas.tsv",
        "ld": data_directory / "cohort",
        "out": tmp_path / "z.tsv",
    }
    shutil.copy(data_directory / "models.db", tmp_path)
    execute_sql(tmp_path / "models.db", "UPDATE weights SET varID = 'NA'")
    assert get_z_scores(run_twas_test(tmp_path, **options)) == pytest.approx(
        get_z_scores(run_twas_test(data_directory, **options))
    )


def test_stale_report_is_removed_and_user_file_is_preserved(data_directory, tmp_path):
    options = {"sumstats": data_directory / "gwas.tsv", "out": tmp_path / "z.tsv"}
    report_path = tmp_path / "z.html"
    report_path.write_text("Notes")
    run_twas_test(data_directory, **options)
    with pytest.raises(tc.InputError, match=r"already holds 'z\.html'"):
        run_twas_test(data_directory, **options, report=True)
    assert report_path.read_text() == "Notes"
    report_path.unlink()
    run_twas_test(data_directory, **options, report=True)
    run_twas_test(data_directory, **options)
    assert not report_path.exists()
