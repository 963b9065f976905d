import logging
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.optimize import nnls
from scipy.special import ndtr

import traitcast as tc
from traitcast.association.gwas import run_gwas
from traitcast.data.family import BINARY, QUANTITATIVE
from traitcast.models.base_models import BaseModel, SubstituteBaseModel
from traitcast.models.corrections import CORRECTIONS
from traitcast.models.external_models import fit_external_models
from traitcast.models.stack_selection import OutOfFoldPredictions
from traitcast.models.stacking_weights import StackingProblem
from traitcast.models.weighted_sum import compute_weighted_sum
from traitcast.nonlinear.interactions import fit_pairwise_interactions
from traitcast.nonlinear.top_variants import TopVariants
from traitcast.report.stacking_text import format_stacking_summary

TRAIN = slice(600)
TEST = slice(600, 2600)
GWAS = slice(2600, 5600)
UNPHENOTYPED = slice(5600, None)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def compute_r2(observed, predicted):
    return np.corrcoef(observed, predicted)[0, 1] ** 2


LINEAR_BASE_MODEL = BaseModel("dpr", "labels", 1.0, is_linear=True)


def make_fast_auto(**settings):
    return tc.Auto(n_chains=1, n_iterations=60, random_state=0, **settings)


@pytest.fixture(scope="module")
def genotypes():
    return tc.simulate_genotypes(6600, 1000, random_state=1).load()


@pytest.fixture(scope="module")
def traits(genotypes):
    rng = np.random.default_rng(2)
    counts = np.asarray(genotypes, float)
    common = np.flatnonzero(np.abs(counts.mean(axis=0) - 1) < 0.3)
    a, b, c = (counts[:, common[[5, len(common) // 2, -5]]] - 1).T
    polygenic = counts @ (rng.normal(size=1000) * (rng.random(1000) < 0.2))
    additive = (polygenic - polygenic.mean()) / polygenic.std() + rng.normal(size=len(a))
    interacting = 0.6 * (a + b + c + 1.5 * a * b + 1.5 * (c == 0)) + 0.5 * additive
    return {"additive": additive, "interacting": interacting}


@pytest.fixture(scope="module")
def nonlinear_model(genotypes, traits):
    return make_fast_auto().fit(genotypes[TRAIN], traits["interacting"][TRAIN])


def test_auto_detects_interactions_and_reports_calibrated_accuracy(
    genotypes, traits, nonlinear_model
):
    y = traits["interacting"]
    linear = make_fast_auto(linear=True).fit(genotypes[TRAIN], y[TRAIN])
    actual = compute_r2(y[TEST], nonlinear_model.predict(genotypes[TEST]))
    assert linear.members_ == {"dpr": 1}
    breeding_values = nonlinear_model.model_.compute_breeding_values(genotypes[TEST])
    assert breeding_values == pytest.approx(linear.genetic_values(genotypes[TEST]), abs=1e-6)
    assert actual > compute_r2(y[TEST], linear.predict(genotypes[TEST])) + 0.1
    low, high = nonlinear_model.cross_validation_["r2_interval"]
    assert low - 0.03 < actual < high + 0.06  # a fold trains on 20% fewer samples
    assert np.polyfit(nonlinear_model.predict(genotypes[TEST]), y[TEST], 1) == pytest.approx(
        [1, 0], abs=0.12
    )


def test_stacked_model_is_invariant_to_saving_and_allele_swaps(
    genotypes, nonlinear_model, tmp_path
):
    tc.save(nonlinear_model, tmp_path / "stack.traitcast")
    loaded = tc.load(tmp_path / "stack.traitcast")
    test_genotypes = genotypes[TEST][:50]
    swapped = test_genotypes.variants.with_columns(
        effect_allele="other_allele", other_allele="effect_allele"
    )
    swapped_genotypes = tc.Genotypes.from_array(
        2 - np.asarray(test_genotypes)[:, ::-1], variants=swapped.reverse()
    )
    assert loaded.model_.terms
    assert loaded.members_ == nonlinear_model.members_
    assert loaded.predict(swapped_genotypes) == pytest.approx(
        nonlinear_model.predict(test_genotypes), abs=1e-6
    )
    assert loaded.predict(test_genotypes[7:8]) == pytest.approx(
        nonlinear_model.predict(test_genotypes)[7:8], abs=1e-6
    )


def test_weighted_sum_aligns_alleles_across_models(genotypes, traits, nonlinear_model):
    subset = genotypes[GWAS][:500, 200:]
    swapped = subset.variants.with_columns(
        effect_allele="other_allele", other_allele="effect_allele"
    )
    swapped_genotypes = tc.Genotypes.from_array(2 - np.asarray(subset), variants=swapped)
    first = tc.LMM(n_draws=0).fit(swapped_genotypes, traits["additive"][GWAS][:500])
    summed = tc.Auto().set_fitted_model(
        compute_weighted_sum([first.model_, nonlinear_model.model_], [0.3, 0.6])
    )
    test_genotypes = genotypes[TEST][:50]
    expected = 0.3 * first.predict(test_genotypes) + 0.6 * nonlinear_model.predict(test_genotypes)
    assert summed.predict(test_genotypes) == pytest.approx(expected, abs=1e-6)


def test_stacking_is_independent_of_thread_count(genotypes, traits, nonlinear_model):
    single_thread_model = make_fast_auto(n_threads=1).fit(
        genotypes[TRAIN], traits["interacting"][TRAIN]
    )
    assert np.array_equal(
        single_thread_model.predict(genotypes[TEST]), nonlinear_model.predict(genotypes[TEST])
    )


def test_gwas_in_other_units_improves_linear_stack(genotypes, traits, caplog):
    y = traits["additive"]
    stats = run_gwas(genotypes[GWAS], 100 * y[GWAS])
    model = make_fast_auto(linear=True).fit(genotypes[TRAIN], y[TRAIN], sumstats=stats)
    gwas_only_model = make_fast_auto().fit_summary(stats, tc.measure_ld(genotypes[TRAIN]))
    predicted = model.predict(genotypes[TEST])
    assert "gwas" in model.members_
    assert (
        compute_r2(y[TEST], predicted)
        > compute_r2(y[TEST], gwas_only_model.predict(genotypes[TEST])) - 0.005
    )
    assert np.polyfit(predicted, y[TEST], 1) == pytest.approx([1, 0], abs=0.15)
    weighted = np.asarray(genotypes[TEST], float) @ model.coef_ + model.intercept_
    assert predicted == pytest.approx(weighted, abs=1e-5)
    sources = model.cross_validation_["sources"]
    assert sources["gwas"]["r2"] > sources["labels"]["r2"] + 0.05
    assert "seem to be in the GWAS" not in caplog.text


def test_unrelated_gwas_and_imputed_model_get_low_weights(genotypes, traits):
    noise = np.random.default_rng(0).permutation(traits["additive"][GWAS])
    unrelated = noise + np.asarray(genotypes[GWAS, ::50]) @ np.append(
        2.5, np.resize([0.3, -0.3], 19)
    )
    model = make_fast_auto().fit(
        genotypes[TRAIN],
        traits["interacting"][TRAIN],
        sumstats=run_gwas(genotypes[GWAS], unrelated),
        unlabeled=genotypes[UNPHENOTYPED],
    )
    assert [*model.cross_validation_["sources"]] == ["labels", "gwas", "nonlinear", "unlabelled"]
    assert model.members_.get("gwas", 0) + model.members_.get("imputed", 0) < 0.2


@pytest.mark.parametrize(
    ("major_effect", "n_phenotypes", "reason"),
    [(0, 300, "unless one locus has 50%"), (2, 1000, "1,000 or more phenotypes"), (2, 300, None)],
)
def test_trait_is_imputed_only_with_major_locus_and_few_phenotypes(
    genotypes, traits, caplog, major_effect, n_phenotypes, reason
):
    genotypes = genotypes[:, ::4].load()
    major = np.asarray(genotypes[:, [genotypes.moments.variance.argmax()]])[:, 0]
    y = traits["additive"] + major_effect * major
    with caplog.at_level(logging.INFO):
        models = fit_external_models(
            genotypes[:n_phenotypes],
            run_gwas(genotypes[GWAS], y[GWAS]),
            None,
            genotypes[UNPHENOTYPED],
            tc.DPR(n_chains=1, n_iterations=60, random_state=0),
            linear=False,
        )
    assert (models.imputed_trait_model is None) == bool(reason)
    assert (reason or "Imputing the trait of 1,000") in caplog.text


def test_sample_overlap_with_gwas_is_detected(genotypes, traits, caplog):
    y = traits["additive"]
    stats = run_gwas(genotypes[:2000], y[:2000])
    with caplog.at_level(logging.WARNING):
        model = make_fast_auto(linear=True).fit(genotypes[TRAIN], y[TRAIN], sumstats=stats)
    assert "seem to be in the GWAS" in caplog.text
    assert "seem to be in the GWAS" in model.model_.details["warnings"][-1]


@pytest.mark.parametrize("sign", [1, -1])
def test_reversed_gwas_signs_are_detected(genotypes, traits, caplog, sign):
    y = traits["additive"]
    stats = run_gwas(genotypes[GWAS, :200], sign * y[GWAS])
    make_fast_auto(linear=True).fit(genotypes[TRAIN, :200], y[TRAIN], sumstats=stats)
    assert ("the opposite of the trait" in caplog.text) == (sign < 0)


def test_negatively_correlated_predictions_have_zero_r2():
    rng = np.random.default_rng(7)
    y, noise = rng.normal(size=(2, 200))
    stack = StackingProblem(y, noise - y, QUANTITATIVE, np.ones(200), {"dpr": 0.01 * noise})
    summary = OutOfFoldPredictions(stack, 5, [LINEAR_BASE_MODEL]).get_summary()
    assert (summary.accuracy.r2, summary.r2_interval) == (0, (0, 0))


def test_nonlinear_base_models_require_cross_validated_gain():
    rng = np.random.default_rng(8)
    variance = np.ones(400)
    n_rejected = 0
    for _ in range(20):
        dpr, pairs, trees, noise = rng.normal(size=(4, 400))
        base_predictions = {"dpr": dpr, "pairs": 0.3 * pairs, "trees": 0.3 * trees}
        folds = OutOfFoldPredictions(
            StackingProblem(
                dpr + 0.12 * trees + noise, np.zeros(400), QUANTITATIVE, variance, base_predictions
            ),
            5,
            [LINEAR_BASE_MODEL, *CORRECTIONS],
        )
        before, after = (entry.r2 for entry in folds.get_summary().by_source.values())
        if folds.fit_stacking_weights().by_model == {"dpr": 1}:
            assert after == before
            n_rejected += (
                len(
                    folds.stack.fit_weights(
                        {model.name: model.prior_weight for model in folds.base_models}
                    ).by_model
                )
                > 1
            )
        else:
            assert round(after - before, 3) > 0
    assert n_rejected  # the deviance criterion alone would have selected these


@pytest.mark.parametrize(("noise_sd", "expected_fraction"), [(0.1, 0.2), (3, 0)])
def test_substitute_takes_fixed_fraction_unless_refuted(noise_sd, expected_fraction):
    rng = np.random.default_rng(10)
    dpr, gwas, error, noise = rng.normal(size=(4, 300))
    imputed = gwas + 5 + noise_sd * error
    predictions = {"dpr": 0.01 * dpr, "gwas": gwas, "imputed": imputed}
    stack = StackingProblem(gwas + noise, np.zeros(300), QUANTITATIVE, np.ones(300), predictions)
    substitute = SubstituteBaseModel(
        "imputed", "unlabelled", 0, False, None, imputed, replaced_name="gwas", fraction=0.2
    )
    base_models = [LINEAR_BASE_MODEL, BaseModel("gwas", "gwas", 1, is_linear=True), substitute]
    weights = OutOfFoldPredictions(stack, 5, base_models).fit_stacking_weights()
    imputed_weight = weights.by_model.get("imputed", 0)
    actual_fraction = imputed_weight / (imputed_weight + weights.by_model["gwas"])
    assert actual_fraction == pytest.approx(expected_fraction)
    assert stack.compute_predictor(weights).mean() == pytest.approx(stack.trait.mean())


def test_members_without_signal_are_rarely_admitted():
    rng = np.random.default_rng(9)
    variance = np.ones(300)
    admitted_count = 0
    for _ in range(60):
        dpr, pairs, trees, noise = rng.normal(size=(4, 300))
        base_predictions = {"dpr": dpr, "pairs": 0.15 * pairs, "trees": 0.15 * trees}
        folds = OutOfFoldPredictions(
            StackingProblem(dpr + noise, np.zeros(300), QUANTITATIVE, variance, base_predictions),
            5,
            [LINEAR_BASE_MODEL, *CORRECTIONS],
        )
        admitted_count += folds.fit_stacking_weights().by_model != {"dpr": 1}
    assert admitted_count <= 1


def test_additive_trait_selects_linear_model(genotypes, traits):
    model = make_fast_auto().fit(genotypes[TRAIN], traits["additive"][TRAIN])
    assert (model.members_, model.model_.terms) == ({"dpr": 1}, ())


def test_small_ld_sample_logs_warning(genotypes, traits, caplog):
    y = traits["additive"]
    stats = run_gwas(genotypes[GWAS, :200], y[GWAS])
    make_fast_auto(linear=True).fit(genotypes[:40, :200], y[:40], sumstats=stats)
    assert "LD is measured in only 40 samples" in caplog.messages[0]


def test_small_sample_falls_back_to_polygenic_score(genotypes, traits):
    y = traits["additive"]
    stats = run_gwas(genotypes[GWAS], y[GWAS])
    ld = tc.measure_ld(genotypes[UNPHENOTYPED])
    model = make_fast_auto().fit(genotypes[:30], y[:30], sumstats=stats, ld=ld)
    assert (model.members_, model.cross_validation_) == ({"gwas": 1}, None)
    assert "The model is the GWAS's score." in format_stacking_summary(model.model_.summary)[0]
    assert compute_r2(y[TEST], model.predict(genotypes[TEST])) > 0.3


def test_risks_are_calibrated_with_covariates_and_nonlinear_terms(genotypes, traits):
    age = np.random.default_rng(3).normal(size=len(genotypes))
    liability = traits["interacting"] + 0.5 * age
    cases = (liability > np.quantile(liability, 0.8)).astype(float)
    model = make_fast_auto(trait_type="binary").fit(genotypes[GWAS], cases[GWAS], age[GWAS])
    risks = model.predict(genotypes[TEST], age[TEST])
    observed = cases[TEST]
    assert model.model_.terms
    assert model.cross_validation_["auc"] > 0.85
    for rows in np.array_split(np.argsort(risks), 5):
        assert observed[rows].mean() == pytest.approx(risks[rows].mean(), abs=0.05)


def test_fit_succeeds_when_covariate_is_constant_in_one_fold(genotypes, traits):
    rare = (np.arange(200) == 3).astype(float)
    model = make_fast_auto().fit(genotypes[:200], traits["additive"][:200] + 50 * rare, rare)
    assert model.model_.covariate_effects == pytest.approx([50], abs=5)


def test_pair_model_recovers_interaction_without_fitting_noise(genotypes):
    rng = np.random.default_rng(4)
    subset = genotypes[:3000, ::100].load()
    means = subset.moments.mean
    variances = subset.moments.variance
    standardized = (np.asarray(subset) - means) / np.sqrt(variances)
    top_variants = TopVariants(
        subset, variances**-0.5 * rng.uniform(0.05, 0.1, 10), means, variances
    )
    interaction = 0.5 * standardized[:, 2] * standardized[:, 7]
    noise = rng.normal(size=3000)
    ones = np.ones(3000)
    assert (
        compute_r2(
            interaction,
            fit_pairwise_interactions(top_variants, interaction + noise, ones).predict_values(
                subset
            ),
        )
        > 0.95
    )
    assert fit_pairwise_interactions(top_variants, noise, ones).predict_values(subset).var() < 0.005


def test_pair_model_does_not_fit_offset_as_dominance(genotypes):
    carriers = tc.Genotypes.from_array(np.asarray(genotypes[:200, ::20]).clip(max=1))
    means = carriers.moments.mean
    variances = carriers.moments.variance
    top_variants = TopVariants(carriers, np.full(50, 0.1), means, variances)
    noise = np.random.default_rng(4).normal(size=200)
    assert (
        fit_pairwise_interactions(top_variants, noise + 0.3, np.ones(200))
        .predict_values(genotypes[TEST, ::20])
        .std()
        < 0.2
    )


def test_stacking_matches_nnls_in_large_sample():
    rng = np.random.default_rng(5)
    base_predictions = rng.normal(size=(20_000, 4))
    y = base_predictions @ [0.7, 0.4, 0, -0.3] + 2 + rng.normal(size=20_000)
    variance = np.ones(20_000)
    stack = StackingProblem(
        y,
        np.zeros(20_000),
        QUANTITATIVE,
        variance,
        dict(zip("abcd", base_predictions.T, strict=True)),
    )
    weights = stack.fit_weights({"a": 1, "b": 0, "c": 0, "d": 0})
    expected = nnls(base_predictions - base_predictions.mean(axis=0), y - y.mean())[0]
    assert weights.by_model == pytest.approx({"a": expected[0], "b": expected[1]}, abs=1e-3)
    assert weights.intercept_shift == pytest.approx(2, abs=0.03)

    cases = (rng.random(20_000) < ndtr(base_predictions[:, :2] @ [0.7, 0.4] - 1)).astype(float)
    probit = replace(stack, trait=cases, family=BINARY)
    weights = probit.fit_weights({"a": 1, "b": 0, "c": 0})
    assert weights.by_model == pytest.approx({"a": 0.7, "b": 0.4}, abs=0.04)
    assert weights.intercept_shift == pytest.approx(-1, abs=0.04)


def test_cross_validated_stacking_has_no_selection_bias():
    rng = np.random.default_rng(6)
    gains = []
    for _ in range(10):
        base_predictions = rng.normal(size=(12, 100))
        y = rng.normal(size=100)
        variance = np.ones(100)
        stack = StackingProblem(
            y,
            np.zeros(100),
            QUANTITATIVE,
            variance,
            {str(k): entry for k, entry in enumerate(base_predictions)},
        )
        priors = dict.fromkeys(stack.base_predictions, 0.0)
        in_sample = stack.compute_predictor(stack.fit_weights(priors))
        out_of_fold = stack.cross_validate(priors)
        gains.append([np.corrcoef(y, entry)[0, 1] for entry in (in_sample, out_of_fold)])
    in_sample_correlation, out_of_fold = np.mean(gains, axis=0)
    assert in_sample_correlation > 0.12
    assert out_of_fold < 0.07


def test_fit_command_uses_all_sources_and_removes_stale_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"unlabeled_samples": 1000, "test_samples": 300, "gwas_samples": 2000}
    tc.simulate(out=".", scenario="biobank", samples=800, variants=1000, **sizes)
    options = {"genotypes": "genotypes", "phenotypes": "phenotypes.tsv", "trait": "lpa"}
    options |= {"sumstats": "gwas_lpa.tsv", "out": "model", "chains": 1, "iterations": 60}
    tc.fit(**options, linear=True, report=False)
    scores = [
        tc.predict(model=model, genotypes="test", out="scores.tsv")["prediction"]
        for model in ("model", "model/weights.tsv")
    ]
    assert np.ptp((scores[0] - scores[1]).to_numpy()) < 1e-4

    model = tc.fit(**options, unlabeled="unlabeled")
    assert not (tmp_path / "model/weights.tsv").exists()
    assert "from the unphenotyped" in (tmp_path / "model/report.html").read_text("utf-8")
    tc.predict(model="model", genotypes="test", out="scores.tsv")
    written = pl.read_csv("scores.tsv", separator="\t")["prediction"].to_numpy()
    assert written == pytest.approx(model.predict(tc.read_genotypes("test")), abs=1e-4)
    with pytest.raises(tc.InputError, match="--linear"):
        tc.export(model="model", out="score.txt")
    with pytest.raises(tc.InputError, match="leave out --method"):
        tc.fit(**options, method="lmm")


def test_predict_rejects_genotypes_missing_nonlinear_variants(genotypes, traits):
    model = tc.XGBoost(max_variants=40, random_state=0)
    model.fit(genotypes[TRAIN], traits["interacting"][TRAIN])
    term_variants = np.concatenate([term.columns for term in model.model_.terms])
    with pytest.raises(tc.InputError, match=r"only 0 of the .* nonlinear terms"):
        model.predict(genotypes[TEST][:, np.setdiff1d(np.arange(1000), term_variants)])


def test_overfitted_rare_variants_give_bounded_pair_predictions():
    rng = np.random.default_rng(7)
    all_genotypes = tc.Genotypes.from_array(rng.binomial(2, 0.01, (5200, 3000)).astype(np.int8))
    training = all_genotypes[:200].load()
    noise = rng.normal(size=200)
    weights = 0.01 * (training.centred().T @ noise)
    top_variants = TopVariants(training, weights, training.moments.mean, training.moments.variance)
    pairs = fit_pairwise_interactions(
        top_variants, noise - training.centred() @ weights, np.ones(200)
    )
    assert np.abs(pairs.predict_values(all_genotypes[200:])).max() < 1
