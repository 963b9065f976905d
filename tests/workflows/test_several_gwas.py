"""`fit` with several GWAS: its outputs, its gain, sample overlap and its options."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from simulated_gwas import make_ld_reference, simulate_correlation_matrix, to_dense_matrix

import traitcast as tc
from traitcast.association.gwas import run_gwas
from traitcast.cli import main
from traitcast.errors import InputError
from traitcast.inference.joint_gwas.sampling import JointRun
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.io.sumstats.sumstats_file import write_sumstats
from traitcast.ld_statistics.sample_overlap import estimate_error_correlations
from traitcast.models.dpr import DPR
from traitcast.runtime.serialization import deserialize_value, serialize_value
from traitcast.workflows.gwas_inputs import parse_gwas_sources

LARGE = slice(5000)
SMALL = slice(5000, 6000)
TEST = slice(6000, 6600)


@cache
def get_genotypes():
    return tc.simulate_genotypes(8600, 900, n_chromosomes=3, random_state=2).load()


@cache
def get_genetic_values(seed):
    """Return the values of a trait with 60 causal variants, and a variance of 0.3."""
    rng = np.random.default_rng(seed)
    values = get_genotypes().centred() @ (rng.normal(size=900) * (rng.random(900) < 60 / 900))
    return values * 0.3**0.5 / values.std()


def draw_errors(seed):
    return np.random.default_rng(seed).normal(0, 0.7**0.5, 8600)


def simulate_gwas(rows, trait):
    return run_gwas(get_genotypes()[rows], trait[rows])


def compute_r2(model, genetic_values):
    test = get_genotypes()[TEST]
    is_used = test.variants["variant_id"].is_in(model.variants["variant_id"].implode())
    return np.corrcoef(model.predict(test[:, is_used.to_numpy()]), genetic_values[TEST])[0, 1] ** 2


@cache
def get_ld():
    return tc.measure_ld(get_genotypes()[6600:]).load()


def fit_studies(*all_stats, **settings):
    studies = [tc.GWASStudy(str(i), None, stats, get_ld()) for i, stats in enumerate(all_stats)]
    return DPR(**{"random_state": 0, "n_iterations": 120} | settings).fit_gwas_models(studies)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Three GWAS of one trait. The second panel has other blocks, alleles and variants."""
    directory = tmp_path_factory.mktemp("several_gwas")
    genotypes = get_genotypes()
    trait = get_genetic_values(0) + draw_errors(10)
    for name, rows in {"a": slice(4000), "b": slice(4000, 5000), "c": SMALL}.items():
        write_sumstats(simulate_gwas(rows, trait), directory / f"{name}.tsv")
    (directory / "copy.tsv").write_bytes((directory / "a.tsv").read_bytes())
    write_plink1(genotypes[6600:7600], directory / "panel")
    subset = genotypes[7600:][:, np.arange(900) % 10 > 0]
    variants = subset.variants.with_columns(
        effect_allele="other_allele", other_allele="effect_allele"
    )
    swapped = tc.Genotypes.from_array(2 - np.asarray(subset))
    swapped.variants = variants
    write_plink1(swapped, directory / "swapped")
    tc.ld(genotypes=directory / "swapped", out=directory / "swapped.ld", max_block=200)
    write_plink1(genotypes[TEST], directory / "test")
    return directory


def test_command_writes_a_model_for_each_population(data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(data_directory)
    inputs = "--sumstats a.tsv,b.tsv,c.tsv --ld panel,swapped.ld,panel --populations EUR,AFR,EUR"

    assert main(f"fit {inputs} --n-gwas NA,1000,NA --iterations 120 --out {tmp_path}".split()) == 0

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert list(summary["models"]) == ["EUR", "AFR", "EUR_2"]
    assert summary["genetic_correlations"]["EUR"]["AFR"] > 0.6
    assert summary["error_correlations"]["EUR"]["EUR_2"] == 0
    assert summary["variance_components"]["EUR"]["genetic"] == pytest.approx(0.3, abs=0.06)
    assert (tmp_path / "AFR/report.html").exists()
    tc.fit(sumstats="b.tsv", ld="swapped.ld", out=tmp_path / "alone", report=False)
    r2 = {}
    for name in ("AFR", "alone"):
        scores = tc.predict(model=tmp_path / name, genotypes="test", out=tmp_path / "scores.tsv")
        r2[name] = np.corrcoef(scores["prediction"], get_genetic_values(0)[TEST])[0, 1] ** 2
    assert r2["AFR"] > r2["alone"] + 0.15


def test_unrelated_gwas_cost_no_accuracy_even_with_the_same_samples():
    errors = draw_errors(10)
    stats = simulate_gwas(LARGE, get_genetic_values(0) + errors)
    second_trait = get_genetic_values(1) + 0.7 * errors + 0.51**0.5 * draw_errors(11)
    second = simulate_gwas(LARGE, second_trait)
    second = replace(second, table=second.table.filter(pl.int_range(len(second)) % 5 > 0))

    fit = fit_studies(stats, second, simulate_gwas(SMALL, draw_errors(12)))

    for index, alone in enumerate([stats, second]):
        values = get_genetic_values(index)
        r2_alone = compute_r2(fit_studies(alone).models[0], values)
        assert compute_r2(fit.models[index], values) > 0.985 * r2_alone
        assert fit.models[index].heritability == pytest.approx(0.3, abs=0.06)
    expected = np.corrcoef(get_genetic_values(0), get_genetic_values(1))[0, 1]
    assert fit.genetic_correlations[0, 1] == pytest.approx(expected, abs=0.15)
    assert fit.error_correlations[0, 1] > 0.2  # of 0.53, which 720 variants measure roughly
    assert np.isnan(fit.genetic_correlations[0, 2])


def test_gwas_of_fewer_variants_does_not_weaken_a_later_one_of_the_same_samples():
    trait = get_genetic_values(0) + draw_errors(10)
    stats = simulate_gwas(LARGE, trait)
    related = simulate_gwas(LARGE, trait + 0.6 * draw_errors(11))
    first_part, second_part = (
        replace(related, table=table) for table in related.table.iter_slices(450)
    )

    fit = fit_studies(first_part, second_part, stats)

    assert fit.error_correlations[2, :2] == pytest.approx(1.25**-0.5, abs=0.12)
    r2_alone = compute_r2(fit_studies(stats).models[0], get_genetic_values(0))
    assert compute_r2(fit.models[2], get_genetic_values(0)) > 0.98 * r2_alone


@pytest.mark.parametrize("has_ld", [True, False])
@pytest.mark.parametrize("correlation", [0, 0.6, -0.4])
def test_error_correlation_is_not_confused_with_genetic_correlation(correlation, has_ld):
    rng = np.random.default_rng(0)
    block = simulate_correlation_matrix(100, rng) if has_ld else np.eye(100)
    ld = make_ld_reference(*[block] * 100)
    matrix = to_dense_matrix(make_ld_reference(block))
    errors = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], (100, 100))
    effects = rng.normal(0, 5, (100, 100, 1)) * (rng.random((100, 100, 1)) < 0.02)
    z = matrix @ effects + np.linalg.cholesky(matrix) @ errors

    estimate = estimate_error_correlations(ld, z.reshape(-1, 2).T)[0, 1]

    assert estimate == pytest.approx(
        correlation, abs=(0.05 if has_ld else 0.15) * bool(correlation)
    )


def test_fit_does_not_depend_on_threads_or_on_restoring_its_state(monkeypatch):
    monkeypatch.setattr("traitcast.inference.joint_gwas.schedule._STEPS_PER_PARTITION", 200)
    traits = (get_genetic_values(0) + draw_errors(seed) for seed in range(3))
    all_stats = [simulate_gwas(SMALL, trait) for trait in traits]
    expected = fit_studies(*all_stats, n_threads=1, n_iterations=40, n_draws=0)
    iter_segments = JointRun.iter_segments

    def restore_and_continue(run):
        run.run_sweeps(7)
        state = deserialize_value(serialize_value(run.get_state()))
        run.run_sweeps(2)
        run.set_state(state)
        return iter_segments(run)

    monkeypatch.setattr(JointRun, "iter_segments", restore_and_continue)

    fit = fit_studies(*all_stats, n_threads=2, n_iterations=40, n_draws=0)

    assert np.array_equal(fit.models[2].weights, expected.models[2].weights)
    assert np.array_equal(fit.genetic_correlations, expected.genetic_correlations, equal_nan=True)


def test_each_gwas_is_checked_against_its_ld():
    stats = simulate_gwas(LARGE, get_genetic_values(0) + draw_errors(10))
    signs = pl.Series(np.random.default_rng(0).choice([-1, 1], len(stats)))
    scrambled = replace(stats, table=stats.table.with_columns(pl.col("beta", "z") * signs))

    with pytest.raises(InputError, match="LD reference"):
        fit_studies(stats, scrambled)


@pytest.mark.parametrize(
    ("populations", "trait", "expected"),
    [
        (None, None, ["bmi", "bmi_2", "height"]),
        (None, "x,y,../z", ["x", "y", "___z"]),
        ("EUR", None, ["EUR", "EUR_2", "EUR_3"]),
        (["EUR_2", "EUR", "eur"], "bmi", ["EUR_2", "EUR", "eur_3"]),
    ],
)
def test_models_get_distinct_directories(populations, trait, expected):
    sources = parse_gwas_sources("a/bmi.tsv.gz,b/bmi.tsv,height.txt", "ld", populations, {}, trait)

    assert [source.name for source in sources] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a.tsv,a.tsv --ld panel", "names a file twice"),
        ("a.tsv,copy.tsv --ld panel", "nearly the same"),
        ("a.tsv,b.tsv,c.tsv --ld panel,panel", "--ld has 2 values for the 3 GWAS"),
        ("a.tsv,b.tsv --ld panel --n-gwas 4000", "--n-gwas needs 2 comma-separated values"),
        ("a.tsv --ld panel --n-gwas 4000,1000", "must be one number"),
        ("a.tsv,b.tsv --ld panel --method lmm", "takes one GWAS"),
        ("a.tsv,b.tsv --ld panel --preset published", "need the default --preset"),
        ("a.tsv,b.tsv --ld panel --populations EUR --prevalence 0.1", "is of one trait"),
    ],
)
def test_bad_options_are_explained(options, message, data_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(data_directory)

    assert main(f"fit --sumstats {options} --out {tmp_path}/out".split()) == 2

    assert message in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "out").exists()
