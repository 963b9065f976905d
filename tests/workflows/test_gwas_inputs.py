"""The lists, genome builds and output names of `fit` with several GWAS."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from simulated_gwas import get_simulated_gwas

import traitcast as tc
from traitcast.association.gwas import run_gwas
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.io.sumstats.sumstats_file import write_sumstats
from traitcast.workflows.gwas_inputs import parse_gwas_sources
from traitcast.workflows.path_lists import split_paths

FAST_OPTIONS = {"ld": "panel", "chains": 1, "iterations": 30, "report": False}
BUILD_SHIFT = 1234
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = get_simulated_gwas()
    rng = np.random.default_rng(0)
    write_sumstats(data.stats, tmp_path / "a.tsv")
    write_sumstats(run_gwas(data.panel, rng.normal(size=len(data.panel))), tmp_path / "b.tsv")
    write_plink1(data.panel, tmp_path / "panel")
    write_plink1(data.test, tmp_path / "cohort")
    trait = data.true_genetic_values + rng.normal(size=len(data.test))
    data.test.samples.with_columns(y=trait).write_csv("traits.tsv", separator="\t")


def write_cohort_on_other_build():
    cohort = get_simulated_gwas().test[:, :]
    position = pl.col("position") + BUILD_SHIFT
    cohort.variants = cohort.variants.with_columns(
        position, variant_id=pl.format("{}:{}", "chromosome", position)
    )
    write_plink1(cohort, Path("lifted"))
    size = 10**9
    Path("lift.chain").write_text(
        "".join(
            f"chain 1 chr{name} {size} + 0 {size} chr{name} {2 * size} + {BUILD_SHIFT} "
            f"{size + BUILD_SHIFT} 1\n{size}\n\n"
            for name in cohort.variants["chromosome"].unique()
        )
    )


def test_path_list_allows_spaces_and_commas_in_names():
    Path("c,d.tsv").touch()

    actual = split_paths("a.tsv, b.tsv,c,d.tsv, absent")

    assert list(map(str, actual)) == ["a.tsv", "b.tsv", "c,d.tsv", "absent"]


def test_missing_size_ignores_case():
    sources = parse_gwas_sources("a.tsv,b.tsv", None, None, {"n_gwas": "na, 500"})

    assert [source.options["n_gwas"] for source in sources] == [None, "500"]


def test_scores_are_named_after_populations_and_stale_models_are_reported(caplog):
    tc.fit(sumstats="a.tsv,b.tsv", populations="EUR,AFR", out="model", **FAST_OPTIONS)

    assert {"EUR", "AFR"} < {*tc.predict(model="model", genotypes="cohort", out="s.tsv").columns}

    tc.fit(sumstats="a.tsv,b.tsv", populations="EUR,EAS", out="model", **FAST_OPTIONS)

    assert "also holds the models 'AFR'" in caplog.text


def test_report_names_its_population_and_the_other_gwas():
    options = FAST_OPTIONS | {"report": True}

    tc.fit(sumstats="a.tsv,b.tsv", populations="EUR,AFR", out="model", **options)

    assert "model for AFR, fitted jointly with EUR" in Path("model/AFR/report.html").read_text()


def test_gwas_with_disjoint_variants_have_no_genetic_correlation():
    stats = get_simulated_gwas().stats
    halves = stats.table[: len(stats) // 2], stats.table[len(stats) // 2 :]
    ld = get_simulated_gwas().ld
    studies = [
        tc.GWASStudy(str(index), None, replace(stats, table=table), ld)
        for index, table in enumerate(halves)
    ]

    fit = tc.DPR(n_chains=1, n_iterations=30, random_state=0).fit_gwas_models(studies)

    np.testing.assert_array_equal(fit.genetic_correlations, [[1, np.nan], [np.nan, 1]])


@pytest.mark.parametrize(
    ("sumstats", "absent_columns"),
    [("a.tsv", []), ("a.tsv,b.tsv", ["variant_id"]), ("a.tsv", ["chromosome", "position"])],
)
@pytest.mark.parametrize("phenotypes", [None, "traits.tsv"])
def test_chain_lifts_gwas_and_ld_to_the_cohort(sumstats, absent_columns, phenotypes):
    write_cohort_on_other_build()
    table = get_simulated_gwas().stats.table.drop(absent_columns)
    columns = {*table.columns} & {"variant_id", "chromosome", "position"}
    table.select(*columns, "effect_allele", "other_allele", "z", "n").write_csv(
        "a.tsv", separator="\t"
    )
    options = FAST_OPTIONS | {"sumstats": sumstats, "phenotypes": phenotypes, "linear": True}
    tc.fit(genotypes="cohort", out="expected", **options)

    tc.fit(genotypes="lifted", chain="lift.chain", out="actual", **options)

    expected = tc.predict(model="expected", genotypes="cohort", out="expected.tsv")
    actual = tc.predict(model="actual", genotypes="lifted", out="actual.tsv")
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], atol=1e-4)
    repeated = tc.predict(model="actual", genotypes="lifted", chain="lift.chain", out="again.tsv")
    assert repeated.equals(actual)
