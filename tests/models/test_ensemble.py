import numpy as np
import polars as pl
import pytest

import traitcast as tc
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.linalg.least_squares import fit_least_squares
from traitcast.metrics.accuracy import compute_correlation


@pytest.fixture(scope="module")
def biobank():
    return tc.simulate_biobank(
        n_labelled=500,
        n_unlabelled=1500,
        n_test=600,
        n_gwas=6000,
        n_variants=1280,
        n_chromosomes=2,
        random_state=0,
    )


@pytest.fixture(scope="module")
def fit_arguments(biobank):
    sample_table = biobank.people.filter(group="labelled")
    return {
        "X": biobank.group("labelled").load(),
        "y": sample_table["height"].to_numpy(),
        "covariates": (sample_table["sex"] == "male").to_numpy().astype(float),
        "sumstats": biobank.gwas("height"),
        "unlabeled": biobank.group("unlabelled").load(),
    }


def test_imputed_trait_improves_accuracy_and_model_round_trips(biobank, fit_arguments, tmp_path):
    model = tc.Ensemble(random_state=0).fit(**fit_arguments)
    test = biobank.group("test")
    truth = biobank.people.filter(group="test")["genetic_height"]
    observed_only_model = tc.XGBoost(preset="published", random_state=0)
    observed_only_model.fit(fit_arguments["X"], fit_arguments["y"], fit_arguments["covariates"])
    r2, observed_only_r2 = (
        compute_correlation(m.predict(test), truth.to_numpy()) ** 2
        for m in (model, observed_only_model)
    )
    assert r2 > observed_only_r2 + 0.1
    assert (
        compute_correlation(model.breeding_values(test), truth.to_numpy()) ** 2
        > observed_only_r2 + 0.1
    )
    assert model.model_.covariate_effects == pytest.approx([13], abs=1.5)

    tc.save(model, tmp_path / "stack.traitcast")
    write_plink1(test, tmp_path / "test")
    out = tmp_path / "scores.tsv"
    tc.predict(model=tmp_path / "stack.traitcast", genotypes=tmp_path / "test", out=out)
    scores = pl.read_csv(out, separator="\t")["prediction"].to_numpy()
    assert scores == pytest.approx(model.predict(test), abs=1e-4)
    assert tc.load(tmp_path / "stack.traitcast").members_ == model.members_


@pytest.mark.parametrize(("learner", "imputer"), [("prs-cs", "ls"), ("xgboost", "prs-cs")])
def test_stacking_weights_are_least_squares_fit_in_ensemble_set(fit_arguments, learner, imputer):
    rows = np.arange(500) >= 250
    model = tc.Ensemble(learner=learner, imputer=imputer, random_state=0)
    model.fit(**fit_arguments, for_blending=rows)
    predicted = model.predict(fit_arguments["X"][rows], fit_arguments["covariates"][rows])
    residuals = fit_arguments["y"][rows] - predicted
    for column in np.ones(250), fit_arguments["covariates"][rows], predicted - predicted.mean():
        assert residuals @ column / 250 == pytest.approx(0, abs=1e-4)


def test_constant_base_model_gets_zero_weight():
    x = np.random.default_rng(0).normal(size=50)
    intercept, slopes = fit_least_squares(np.column_stack([np.full(50, 0.1), x]), 3 + 2 * x)
    assert [intercept, *slopes] == pytest.approx([3, 0, 2])


def test_invalid_arguments_raise_input_error(fit_arguments):
    with pytest.raises(tc.InputError, match="a GWAS and unphenotyped samples"):
        tc.Ensemble().fit(fit_arguments["X"], fit_arguments["y"])
    with pytest.raises(tc.InputError, match="Choose from xgboost, gln, prs-cs"):
        tc.Ensemble(learner="forest").fit(**fit_arguments)
    with pytest.raises(tc.InputError, match="500 booleans"):
        tc.Ensemble().fit(**fit_arguments, for_blending=[1, 2, 3])
