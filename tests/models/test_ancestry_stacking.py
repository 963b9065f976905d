import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import traitcast as tc
from traitcast.association.gwas import run_gwas
from traitcast.data.family import QUANTITATIVE
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.io.sumstats.sumstats_file import write_sumstats
from traitcast.models.cohort_ancestry import CohortAncestry
from traitcast.models.stacking_weights import StackingProblem

N_VARIANTS = 400
POPULATIONS = {"EUR": 0.0, "AFR": 1.0}  # the fraction of AFR ancestry
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class TwoPopulations:
    """Each allele has the frequency and the effect of the population that it came from."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        ancestral = self.rng.uniform(0.25, 0.75, N_VARIANTS)
        self.frequencies = self.rng.beta(9 * ancestral, 9 * (1 - ancestral), (2, N_VARIANTS))
        shared, *own = self.rng.normal(size=(3, N_VARIANTS)) / np.sqrt(0.8 * N_VARIANTS)
        self.effects = shared + own
        self.variants = tc.simulate_genotypes(1, N_VARIANTS, random_state=0).variants

    def simulate(self, fractions):
        shape = 2, len(fractions), N_VARIANTS
        origins = (self.rng.random(shape) < fractions[:, None]).astype(int), np.arange(N_VARIANTS)
        alleles = self.rng.random(shape) < self.frequencies[origins]
        values = np.sum((alleles - self.frequencies[origins]) * self.effects[origins], axis=(0, 2))
        genotypes = tc.Genotypes.from_array(alleles.sum(axis=0), variants=self.variants)
        return genotypes, values, values + self.rng.normal(size=len(values))


@pytest.fixture(scope="module")
def populations():
    return TwoPopulations()


@pytest.fixture(scope="module")
def directory(populations, tmp_path_factory):
    """Fit `model` to two GWAS and a cohort with no admixed sample."""
    directory = tmp_path_factory.mktemp("mixed")
    for name, fraction in POPULATIONS.items():
        genotypes, _, trait = populations.simulate(np.full(3000, fraction))
        write_sumstats(run_gwas(genotypes, trait), directory / f"{name}.tsv")
        write_plink1(genotypes[:1000], directory / name)
    genotypes, _, trait = populations.simulate(np.repeat([0.0, 1.0], [600, 400]))
    write_plink1(genotypes, directory / "cohort")
    genotypes.samples.with_columns(y=trait).write_csv(directory / "traits.tsv", separator="\t")
    tc.fit(**get_fit_options(directory), out=directory / "model")
    return directory


def get_fit_options(directory):
    return {
        "genotypes": directory / "cohort",
        "phenotypes": directory / "traits.tsv",
        "sumstats": [directory / f"{name}.tsv" for name in POPULATIONS],
        "ld": [directory / name for name in POPULATIONS],
        "populations": "EUR,AFR",
        "chains": 1,
        "iterations": 60,
    }


@pytest.fixture(scope="module")
def model(directory):
    return tc.load(directory / "model")


@pytest.fixture(scope="module")
def studies(directory):
    return [
        tc.GWASStudy(
            name,
            name,
            tc.read_sumstats(directory / f"{name}.tsv"),
            tc.measure_ld(tc.read_genotypes(directory / name)),
        )
        for name in POPULATIONS
    ]


def compute_r2(observed, predicted):
    return np.corrcoef(observed, predicted)[0, 1] ** 2


def fit_linear_stack(genotypes, trait, studies):
    auto = tc.Auto(linear=True, n_chains=1, n_iterations=60, random_state=0)
    return auto.fit(genotypes, trait, sumstats=studies)


@pytest.mark.parametrize("fraction", [0.0, 0.25, 1.0])
def test_weights_by_ancestry_beat_constant_weights_and_are_calibrated(populations, model, fraction):
    genotypes, values, _ = populations.simulate(np.full(2000, fraction))
    predicted = model.predict(genotypes)
    constant = model.breeding_values(genotypes)
    minimum_gain = 0.05 if fraction in POPULATIONS.values() else 0
    assert compute_r2(values, predicted) > compute_r2(values, constant) + minimum_gain
    assert np.polyfit(predicted, values, 1) == pytest.approx([1, 0], abs=0.2)


def test_prediction_is_independent_of_batch_and_allele_coding(populations, model):
    genotypes, _, _ = populations.simulate(np.linspace(0, 1, 20))
    expected = model.predict(genotypes)
    variants = genotypes.variants.with_columns(
        effect_allele="other_allele", other_allele="effect_allele"
    )
    swapped = tc.Genotypes.from_array(
        2 - np.asarray(genotypes)[:, ::-1], variants=variants.reverse()
    )
    assert model.predict(swapped) == pytest.approx(expected, abs=1e-5)
    assert model.predict(genotypes[7:8]) == pytest.approx(expected[7:8], abs=1e-5)
    (term,) = model.model_.terms
    dense = term.evaluate(np.asarray(genotypes, np.float32).T[term.columns])
    assert term.predict_values(genotypes) == pytest.approx(
        term.weight * (dense - term.centre), abs=1e-4
    )


def test_absent_variants_do_not_shrink_ancestry(populations, model):
    genotypes, _, _ = populations.simulate(np.ones(200))
    (term,) = model.model_.terms
    is_present = np.arange(N_VARIANTS) % 5 > 1
    term = replace(term, slopes=term.slopes * is_present[term.columns, None])
    actual = term.predict_values(genotypes[:, is_present], np.flatnonzero(is_present))
    assert np.polyfit(term.predict_values(genotypes), actual, 1)[0] == pytest.approx(1, abs=0.05)


def test_summary_and_report_have_each_gwas_and_group(directory, populations, model):
    summary = json.loads((directory / "model/summary.json").read_text())
    assert list(summary["gwas_by_name"]) == list(POPULATIONS)
    groups = summary["cross_validation"]["ancestry_groups"]
    assert [(group["population"], group["n_samples"]) for group in groups] == [
        ("EUR", 600),
        ("AFR", 400),
    ]
    for group, (name, fraction) in zip(groups, POPULATIONS.items(), strict=True):
        genotypes, _, trait = populations.simulate(np.full(2000, fraction))
        assert group["partial_r2"] == pytest.approx(
            compute_r2(trait, model.predict(genotypes)), abs=0.1
        )
        assert group["calibration_slope"] == pytest.approx(1, abs=0.2)
        gains = group["gwas_gains"]["by_gwas"]
        assert gains.pop(name) > max(gains.values()) + 0.05
    report = (directory / "model/report.html").read_text("utf-8")
    assert "Group 2 (like AFR)" in report
    assert "Whether the GWAS of AFR fits" in report
    checks = pl.read_csv(directory / "model/gwas_checks.tsv", separator="\t")
    assert set(checks["gwas"]) == set(POPULATIONS)


def test_stored_model_has_no_array_by_sample(directory):
    with np.load(directory / "model/model.traitcast") as archive:
        shapes = [getattr(archive[name], "shape", ()) for name in archive]
    assert (N_VARIANTS,) in shapes
    assert not {400 + 600, 600} & {size for shape in shapes for size in shape}


def test_export_writes_one_group_or_names_the_choices(directory, populations, model):
    out = directory / "score.txt"
    with pytest.raises(tc.InputError, match=r"one of 1 \(like EUR\), 2 \(like AFR\)"):
        tc.export(model=directory / "model", out=out)
    for number, fraction in enumerate(POPULATIONS.values(), 1):
        weights = tc.export(model=directory / "model", out=out, ancestry_group=number)
        genotypes, _, _ = populations.simulate(np.full(300, fraction))
        scores = np.asarray(genotypes) @ weights["effect_weight"].to_numpy()
        assert compute_r2(scores, model.predict(genotypes)) > 0.98


def test_mixed_cohort_corrects_the_mean_shift_of_scores(populations, studies):
    fractions = np.tile([0.0, 1.0], 1300)
    genotypes, values, trait = populations.simulate(fractions)
    model = fit_linear_stack(genotypes[:600], trait[:600] + 3 * fractions[:600], studies)
    errors = model.predict(genotypes[600:]) - (values + 3 * fractions)[600:]
    assert not model.model_.terms
    assert errors.reshape(-1, 2).mean(axis=0) == pytest.approx([0, 0], abs=0.2)


def test_few_phenotypes_select_the_score_of_their_population(populations, studies):
    genotypes, _, trait = populations.simulate(np.ones(30))
    assert fit_linear_stack(genotypes, trait, studies).members_ == {"joint_AFR": 1}


def test_gwas_of_opposite_sign_is_reversed(populations, studies, caplog):
    genotypes, values, trait = populations.simulate(np.zeros(1300))
    model = fit_linear_stack(genotypes[:300], -trait[:300], studies)
    assert "GWAS EUR: Its score predicts the opposite" in caplog.text
    assert np.corrcoef(model.predict(genotypes[300:]), -values[300:])[0, 1] > 0.8
    assert model.cross_validation_.get("ancestry_groups") is None


def test_invalid_combinations_of_several_gwas_raise(directory, populations, studies, tmp_path):
    options = get_fit_options(directory) | {"out": tmp_path / "model"}
    with pytest.raises(tc.InputError, match="several GWAS need --ld"):
        tc.fit(**options | {"ld": None})
    with pytest.raises(tc.InputError, match="--unlabeled goes with one GWAS"):
        tc.fit(**options, unlabeled=directory / "EUR")
    genotypes, _, trait = populations.simulate(np.zeros(60))
    with pytest.raises(tc.InputError, match="distinct names"):
        fit_linear_stack(genotypes, trait, studies[:1] * 2)


def test_axis_effects_match_least_squares():
    rng = np.random.default_rng(1)
    axes, scores = rng.normal(size=(2, 20_000, 2))
    scores += axes
    trait = 1 + axes @ [-2, 0.5] + scores @ [0.6, 0.3] + rng.normal(size=20_000)
    ancestry = CohortAncestry(np.zeros(0, int), np.zeros((0, 2)), axes, np.eye(2))
    predictions = dict(zip("ab", scores.T, strict=True))
    ones = np.ones(20_000)
    stack = StackingProblem(trait, 0 * ones, QUANTITATIVE, ones, predictions, ancestry)
    weights = stack.fit_weights({"a": 1, "b": 0})
    actual = [weights.intercept_shift, *weights.axis_effects, *weights.by_model.values()]
    expected = np.linalg.lstsq(np.column_stack([ones, axes, scores]), trait)[0]
    assert actual == pytest.approx(expected, abs=1e-3)


def test_provenance_lists_several_gwas_as_paths(directory, model):
    expected = f"{directory / 'EUR.tsv'},{directory / 'AFR.tsv'}"
    assert model.model_.summary.provenance["sumstats"] == expected
