import json

import numpy as np
import polars as pl
import pytest

from traitcast import InputError, compare, fit, load, predict, simulate_genotypes
from traitcast.cli import main
from traitcast.models.joint.stacking import select_weights
from traitcast.quality_control.filters import Filters

N_SAMPLES = 300
NAMES = ["a", "b", "c"]
IS_MASKED = np.arange(N_SAMPLES)[:, None] % 3 == np.arange(3)
IDS = pl.DataFrame({"IID": [f"line{index}" for index in range(N_SAMPLES)]})


def write_traits(values):
    table = IDS.hstack(pl.DataFrame(values, NAMES, orient="row")).fill_nan(None)
    table.write_csv("traits.csv")
    return table


def simulate_traits(genetic_correlation, residual_correlation):
    """Write the markers and the masked traits. Return the genetic values and complete traits."""
    rng = np.random.default_rng(0)
    counts = np.asarray(simulate_genotypes(N_SAMPLES, 200, random_state=0))
    IDS.hstack(pl.DataFrame(counts.astype(int))).write_csv("markers.csv")

    def draw_normals(correlation, count):
        return rng.multivariate_normal([0] * 3, correlation + (1 - correlation) * np.eye(3), count)

    genetic = (counts - counts.mean(axis=0)) @ draw_normals(genetic_correlation, 200)
    genetic *= [1, 10, 0.1] / genetic.std(axis=0)
    values = genetic + draw_normals(residual_correlation, N_SAMPLES) * [1, 10, 0.1] + 50
    write_traits(np.where(IS_MASKED, np.nan, values))
    return genetic, values


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit_traits(out="model", phenotypes="traits.csv", trait="all", **options):
    fit(
        genotypes="markers.csv",
        phenotypes=phenotypes,
        trait=trait,
        out=out,
        report=False,
        threads=1,
        **options,
    )
    return predict_traits(out)


def predict_traits(model, **options):
    return predict(model=model, genotypes="markers.csv", out="scores.tsv", **options)


def compute_relative_error(scores, expected):
    errors = (scores.select(NAMES).to_numpy() - expected) / expected.std(axis=0)
    return np.square(errors[IS_MASKED]).mean()


@pytest.mark.parametrize("method", ["lmm", "dpr", "auto"])
def test_correlated_traits_are_predicted_better_together(method, tmp_path):
    genetic, _ = simulate_traits(0.9, 0)
    options = {"method": method, "linear": method == "auto"}
    joint = fit_traits(joint=None if method == "auto" else True, **options)
    single = fit_traits("single", joint=False, **options)
    joint_error = compute_relative_error(joint, genetic + 50)
    assert joint_error < 0.85 * compute_relative_error(single, genetic + 50)
    summary = json.loads((tmp_path / "model" / "summary.json").read_text())
    assert summary["genetic_correlations"]["a"]["b"] == pytest.approx(0.9, abs=0.25)
    assert summary["variance_components"]["b"]["residual"] == pytest.approx(100, rel=0.4)
    assert not (tmp_path / "single" / "summary.json").exists()


def test_auto_keeps_the_single_trait_models_of_independent_traits():
    simulate_traits(0, 0)
    assert fit_traits(linear=True).equals(fit_traits("single", joint=False, linear=True))


def test_conditioning_changes_predictions_but_not_breeding_values():
    _, values = simulate_traits(0.5, 0.8)
    genetic = fit_traits(method="lmm", joint=True)
    conditional = predict_traits("model", phenotypes="traits.csv")
    conditional_error = compute_relative_error(conditional, values)
    assert conditional_error < 0.8 * compute_relative_error(genetic, values)
    assert conditional["a_breeding_value"].equals(genetic["a_breeding_value"])
    values[:, 0] = 0
    write_traits(np.where(IS_MASKED, np.nan, values))
    one_trait = predict_traits("model/a", phenotypes="traits.csv")
    np.testing.assert_allclose(one_trait["prediction"], conditional["a"])


def test_conditioning_needs_the_models_of_one_joint_fit():
    simulate_traits(0.5, 0.5)
    fit_traits(method="lmm", joint=True)
    fit_traits(method="lmm", joint=True, trait="b,c")
    with pytest.raises(InputError, match="different fits"):
        predict_traits("model/a", phenotypes="traits.csv")
    fit_traits(method="lmm")
    with pytest.raises(InputError, match="fitted alone"):
        predict_traits("model", phenotypes="traits.csv")


def test_environments_equal_a_column_for_each_level():
    _, values = simulate_traits(0.9, 0)
    table = write_traits(np.where(IS_MASKED, np.nan, values))
    long = table.unpivot(index="IID", variable_name="site", value_name="yield").drop_nulls()
    long.write_csv("long.csv")
    actual = fit_traits("long", "long.csv", "yield", environment="site", method="lmm", joint=True)
    assert actual.equals(fit_traits(method="lmm", joint=True))
    conditional = predict_traits("long", phenotypes="long.csv")
    assert conditional.equals(predict_traits("model", phenotypes="traits.csv"))
    assert conditional.equals(predict_traits("long", phenotypes="traits.csv"))
    long.filter(site="a").write_csv("one_site.csv")
    residuals = predict_traits("long", phenotypes="one_site.csv")["b_expected_residual"]
    assert np.array_equal(residuals == 0, IS_MASKED[:, 0])
    pl.concat([long, long]).write_csv("plots.csv")
    with pytest.raises(InputError, match="several records of a sample in one level of 'site'"):
        predict_traits("long", phenotypes="plots.csv")


def test_small_environment_gets_the_effects_of_variants_that_are_rare_in_it():
    genetic, values = simulate_traits(0.95, 0)
    values[24:, 0] = np.nan
    write_traits(values)
    scores = fit_traits(method="lmm", joint=True)
    variant_counts = [len(load(f"model/{name}").coef_) for name in NAMES]
    assert variant_counts[0] == variant_counts[1]
    alone = fit_traits("single", method="lmm")
    joint_r, single_r = (np.corrcoef(each["a"], genetic[:, 0])[0, 1] for each in (scores, alone))
    assert joint_r > single_r + 0.2


def test_report_shows_the_genetic_correlations(tmp_path):
    simulate_traits(0.9, 0)
    inputs = {"genotypes": "markers.csv", "phenotypes": "traits.csv", "trait": "all"}
    fit(**inputs, method="lmm", joint=True, out="model", threads=1)
    correlations = json.loads((tmp_path / "model/summary.json").read_text())["genetic_correlations"]
    assert f">{correlations['a']['c']:+.2f}<" in (tmp_path / "model/report.html").read_text()
    assert "one of 3 that were fitted together" in (tmp_path / "model/a/report.html").read_text()
    fit_traits(method="lmm", joint=True)
    assert not (tmp_path / "model/report.html").exists()


def test_replicated_plots_of_environments_are_fitted_together():
    genetic, values = simulate_traits(0.9, 0)
    table = write_traits(np.where(IS_MASKED, np.nan, values))
    long = table.unpivot(index="IID", variable_name="site", value_name="yield").drop_nulls()
    noise = np.random.default_rng(1).normal(0, 0.02, len(long))
    plots = [long.with_columns(pl.col("yield") + sign * noise) for sign in (1, -1)]
    pl.concat(plots).write_csv("plots.csv")
    options = {"environment": "site", "method": "lmm"}
    joint = fit_traits(
        "joint", "plots.csv", "yield", joint=True, breeding_values="rank.tsv", **options
    )
    single = fit_traits("single", "plots.csv", "yield", **options)
    joint_error = compute_relative_error(joint, genetic + 50)
    assert joint_error < 0.85 * compute_relative_error(single, genetic + 50)
    ranking = pl.read_csv("rank.tsv", separator="\t").filter(trait="a").join(joint, on="IID")
    assert np.corrcoef(ranking["breeding_value"], ranking["a_breeding_value"])[0, 1] > 0.999
    untested = IDS.with_columns(truth=genetic[:, 0]).filter(IS_MASKED[:, 0]).join(ranking, on="IID")
    realised = np.corrcoef(untested["breeding_value"], untested["truth"])[0, 1] ** 2
    assert untested["reliability"].mean() == pytest.approx(realised, abs=0.1)


@pytest.mark.parametrize("method", ["lmm", "dpr"])
def test_compare_uses_the_other_traits_of_training_samples_only(method):
    _, values = simulate_traits(0.9, 0)

    def predict_first_fold(values, joint):
        write_traits(values)
        inputs = {"genotypes": "markers.csv", "phenotypes": "traits.csv", "trait": "a,b"}
        compare(**inputs, methods=method, joint=joint, splits=1, out="out", report=False, threads=1)
        return pl.read_csv("out/predictions.tsv", separator="\t").filter(trait="a")

    joint = predict_first_fold(values, True)
    assert not np.allclose(joint["prediction"], predict_first_fold(values, False)["prediction"])
    values[IDS["IID"].is_in(joint["IID"].implode()), 1] += 20
    assert predict_first_fold(values, True)["prediction"].equals(joint["prediction"])


def test_covariates_and_filters_apply_to_each_trait():
    genetic, values = simulate_traits(0.9, 0)
    ages = np.random.default_rng(1).normal(size=N_SAMPLES)
    IDS.with_columns(age=ages).write_csv("covariates.csv")
    write_traits(np.where(IS_MASKED, np.nan, values + ages[:, None] * [5, 50, 0.5]))
    options = {"covariates": "covariates.csv", "filters": Filters(maf=0.1), "pcs": 1}
    joint = fit_traits(method="dpr", joint=True, **options)
    single = fit_traits("single", method="dpr", **options)
    expected = genetic + 50
    assert compute_relative_error(joint, expected) < compute_relative_error(single, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "enet"}, "auto, dpr or lmm"),
        ({"trait": "a"}, "two or"),
        ({"method": "dpr", "chains": 0}, "chains"),
        ({"method": "dpr", "components": "adaptive"}, "neither"),
    ],
)
def test_joint_rejects_what_it_cannot_fit(options, message):
    simulate_traits(0, 0)
    with pytest.raises(InputError, match=message):
        fit_traits(joint=True, **options)


def test_joint_fit_keeps_the_files_of_an_earlier_single_trait_fit(tmp_path):
    simulate_traits(0.5, 0)
    command = "fit --genotypes markers.csv --phenotypes traits.csv --method lmm --out model"
    assert main(f"{command} --trait a --no-joint".split()) == 0
    earlier = {path: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    assert main(f"{command} --trait b,c --joint".split()) == 0
    assert {path: path.read_bytes() for path in earlier} == earlier
    assert "joint" in json.loads((tmp_path / "model" / "b" / "summary.json").read_text())


def test_stacking_keeps_the_single_trait_fit_where_it_is_best():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(3, 1, 1000))
    error_sds = np.array([[1, 0.8, 0.1, 0.8, 0.8]] * 2 + [[0.3, 0.02, 0.8, 0.8, 0.8]])
    columns = signal + error_sds[..., None] * rng.normal(size=(3, 5, 1000))
    weights = select_weights(columns @ columns.mT, np.full(3, 1000)).weights
    assert weights.argmax(axis=1).tolist() == [1, 1, 0]
    assert weights[2, 0] > 0.9
