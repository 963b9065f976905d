import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

import traitcast as tc
from traitcast.cli import main
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.metrics.accuracy import compute_liability_r2


@pytest.fixture
def sample_table(tmp_path):
    """Write scores for 200 samples, and the traits of the last 150 in reverse order."""
    age, genetic, noise = np.random.default_rng(0).normal(size=(3, 200))
    table = pl.DataFrame(
        {
            "FID": "f",
            "IID": [f"{number:03}" for number in range(200)],
            "age": age,
            "prediction": 2 * age + genetic,
            "genetic_value": genetic,
            "height": 2 * age + genetic + noise,
            "sick": np.where(genetic + noise > 1, "case", "control"),
        }
    )
    table["FID", "IID", "prediction", "genetic_value"].write_csv(
        tmp_path / "scores", separator="\t"
    )
    table["IID", "height", "sick"][50:].reverse().write_csv(tmp_path / "traits")
    table["IID", "age"].write_csv(tmp_path / "covariates")
    return table[50:]


@pytest.fixture
def run_evaluate(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(arguments, status=0):
        command = f"evaluate --predictions scores --phenotypes traits {arguments}"
        assert main(command.split()) == status
        return capsys.readouterr()

    return run_command


def test_evaluation_without_keep_logs_training_sample_caveat(sample_table, run_evaluate, tmp_path):
    assert "If the model was fitted to any of them" in run_evaluate("--trait height").err
    sample_table["FID", "IID"].write_csv(tmp_path / "test")
    assert "fitted to any" not in run_evaluate("--trait height --keep test").err


def test_genetic_r2_is_separated_from_covariates(sample_table, run_evaluate):
    result = json.loads(run_evaluate("--trait height --covariates covariates --json").out)

    def compute_r2(*columns):
        design = sample_table.select(columns).to_numpy()
        return (
            LinearRegression()
            .fit(design, sample_table["height"])
            .score(design, sample_table["height"])
        )

    assert result["n"] == 150
    assert result["dropped_samples"] == {"no value for the trait": 50}
    assert result["r2"] == pytest.approx(compute_r2("prediction"))
    assert result["r2_interval"][0] < result["r2"] < result["r2_interval"][1]
    assert result["mse"] == pytest.approx(
        ((sample_table["height"] - sample_table["prediction"]) ** 2).mean()
    )
    assert result["genetic_r2"] == pytest.approx(compute_r2("genetic_value"))
    gain = compute_r2("age", "genetic_value") - compute_r2("age")
    assert result["incremental_r2"] == pytest.approx(gain)
    assert result["partial_r2"] == pytest.approx(gain / (1 - compute_r2("age")))


def test_binary_trait_metrics(sample_table, run_evaluate):
    arguments = "--trait sick --column genetic_value --prevalence 0.24"
    result = json.loads(run_evaluate(f"{arguments} --json").out)
    expected_auc = roc_auc_score(sample_table["sick"] == "case", sample_table["genetic_value"])
    assert result["auc"] == pytest.approx(expected_auc)
    # the scores are not probabilities
    assert result["brier"] is result["mse"] is result["slope"] is None
    case_fraction = result["n_cases"] / 150
    assert result["liability_r2"] == pytest.approx(
        compute_liability_r2(result["r2"], case_fraction, 0.24)
    )
    assert f"{expected_auc:.3f}  (95% interval" in run_evaluate(arguments).out


def test_discrimination_matches_logistic_regression(sample_table, run_evaluate):
    result = json.loads(run_evaluate("--trait sick --covariates covariates --json").out)

    is_case = (sample_table["sick"] == "case").to_numpy()
    design = sample_table["age", "genetic_value"].to_numpy()
    baseline = LogisticRegression(alpha=1e-9).fit(design[:, :1], is_case)
    combined = LogisticRegression(alpha=1e-9, tol=1e-8).fit(design, is_case)
    covariates_auc = roc_auc_score(is_case, baseline.decision_function(design[:, :1]))
    combined_auc = roc_auc_score(is_case, combined.decision_function(design))
    adjusted_sd = design[:, 1].std() * np.sqrt(1 - np.corrcoef(design.T)[0, 1] ** 2)
    assert result["genetic_auc"] == pytest.approx(roc_auc_score(is_case, design[:, 1]))
    assert result["covariates_auc"] == pytest.approx(covariates_auc)
    assert result["incremental_auc"] == pytest.approx(combined_auc - covariates_auc, abs=1e-3)
    assert 0 < result["incremental_auc_interval"][0] < result["incremental_auc"]
    assert result["odds_ratio_per_sd"] == pytest.approx(
        np.exp(combined.coef_[0, 1] * adjusted_sd), rel=1e-3
    )
    expected_risks = is_case[np.argsort(design[:, 1])].reshape(10, 15).mean(axis=1)
    assert [row["risk"] for row in result["quantiles"]] == pytest.approx(expected_risks)


def test_calibration_by_group_shows_miscalibrated_group(run_evaluate, tmp_path):
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-1, 1, 6002)
    site = np.repeat(["a", "b", "c"], [3000, 3000, 2])
    true_risk = expit(np.where(site == "b", log_odds / 2, log_odds))
    table = pl.DataFrame(
        {"IID": np.arange(6002), "prediction": expit(log_odds), "site": site},
    ).with_columns(sick=pl.Series(rng.binomial(1, true_risk)))
    table["IID", "prediction"].write_csv(tmp_path / "scores")
    table["IID", "sick"].write_csv(tmp_path / "traits")
    table["IID", "site"].write_csv(tmp_path / "covariates")
    arguments = "--trait sick --covariates covariates --by site"

    groups = json.loads(run_evaluate(f"{arguments} --json").out)["groups"]

    assert groups["a"]["log_odds_slope"] == pytest.approx(1, abs=0.12)
    assert groups["a"]["observed_expected_ratio"] == pytest.approx(1, abs=0.06)
    assert groups["b"]["log_odds_slope"] == pytest.approx(0.5, abs=0.12)
    assert groups["b"]["observed_expected_ratio"] > 1.15
    assert groups["b"]["covariates_auc"] == 0.5
    assert groups["c"].keys() == {"n", "n_cases"}
    assert "site = b\nSamples" in run_evaluate(arguments).out


def test_copies_within_a_family_do_not_narrow_intervals(sample_table, run_evaluate, tmp_path):
    def evaluate_copies(copy_count):
        table = pl.concat([sample_table.with_columns(FID="IID")] * copy_count)
        table = table.with_columns(IID=pl.int_range(pl.len()))
        table["FID", "IID", "prediction"].write_csv(tmp_path / "scores")
        table["FID", "IID", "sick"].write_csv(tmp_path / "traits")
        return json.loads(run_evaluate("--trait sick --json").out)

    expected = evaluate_copies(1)
    actual = evaluate_copies(5)

    for key in ("r2_interval", "auc_interval", "odds_ratio_per_sd_interval"):
        assert np.ptp(actual[key]) == pytest.approx(np.ptp(expected[key]), rel=0.15)


def test_genotypes_give_relatives_without_fid_the_intervals_of_their_families(
    run_evaluate, tmp_path
):
    genotypes = tc.simulate_genotypes(200, 3000, family_size=10, random_state=0).load()
    write_plink1(genotypes, tmp_path / "cohort")
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20, 2)).repeat(10, axis=0) + rng.normal(0, 0.5, (200, 2))
    table = genotypes.samples.with_columns(prediction=values[:, 0], height=values.sum(axis=1))
    table["IID", "height"].write_csv(tmp_path / "traits")
    table["FID", "IID", "prediction"].write_csv(tmp_path / "scores")
    expected = json.loads(run_evaluate("--trait height --json").out)["r2_interval"]
    table["IID", "prediction"].reverse().write_csv(tmp_path / "scores")
    (tmp_path / "cohort.fam").write_text("".join(f"0 {iid} 0 0 0 -9\n" for iid in table["IID"]))

    independent = run_evaluate("--trait height --json")
    actual = json.loads(run_evaluate("--trait height --json --genotypes cohort").out)

    assert "assume unrelated samples" in independent.err
    assert np.ptp(json.loads(independent.out)["r2_interval"]) < 0.7 * np.ptp(expected)
    assert actual["r2_interval"] == pytest.approx(expected, abs=0.02)

    write_plink1(genotypes[:150], tmp_path / "part")
    assert "50 samples" in run_evaluate("--trait height --genotypes part", status=2).err


def test_negative_correlation_logs_warning(sample_table, run_evaluate):
    assert "Higher predictions go with lower" in run_evaluate("--trait sick --case control").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--trait height --prevalence 0.1", "is for binary traits"),
        ("--trait sick --prevalence 10", "0.05 for 5%"),
        ("--trait height --by site", "neither a file nor a column"),
        ("--trait sick --by height", "Give a column of group labels"),
        ("--trait height --column score", "no column 'score'"),
    ],
)
def test_invalid_options_exit_with_error(sample_table, run_evaluate, arguments, message):
    assert message in run_evaluate(arguments, status=2).err


def test_evaluate_imports_no_heavy_library():
    heavy = "{'numba', 'sklearn', 'scipy.stats', 'matplotlib'}"
    code = f"import sys, traitcast.cli.evaluate; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
